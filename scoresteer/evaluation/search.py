"""Successive halving (Karnin, Koren and Somekh, 2013): the better half of the cells get twice the samples."""

from collections.abc import Mapping
from dataclasses import replace

from scoresteer.evaluation.estimates import Estimate
from scoresteer.records.result import Point

FEWEST = 100  # samples on which a cell may be dropped
DOUBT = 0.25  # the standard error of an extrapolation, as a share of its size
HOPELESS = 4.0  # paired standard errors behind the leader, at which a cell goes even from the better half


def _half(cells: int) -> int:
    return 1 if cells <= 2 else max(2, cells // 2)


def _planned(cells: int, n: int) -> int:
    return n if cells == 1 else _planned(_half(cells), n) // 2


def next_size(cells: int, size: int, n: int) -> int:
    """Return the samples for each of this many cells after a round of `size`, so that the last gets n."""
    return min(n, max(_planned(cells, n), 2 * size, FEWEST))


def extrapolated(distance: Estimate, bias: float, size: int, n: int) -> Estimate:
    """The distance that `size` samples, with this bias, would have at n.

    The bias goes as 1 / n only once the samples far outnumber the features, so a part of it is in doubt.
    """
    change = bias * (1 - size / n)
    return replace(distance, value=distance.value - change, doubt=DOUBT * change)


def survivors(distances: Mapping[Point, Estimate]) -> list[Point]:
    """The cells that go on to the next round, in the order given. At strength 0 none can win."""
    able = [point for point in distances if point.strength] or list(distances)
    ranked = sorted(able, key=lambda point: distances[point].value)[: _half(len(distances))]
    gaps = {point: distances[point] - distances[ranked[0]] for point in ranked}
    return [
        point for point in distances if point in gaps and gaps[point].value <= HOPELESS * gaps[point].error()
    ]
