"""Successive halving (Karnin, Koren and Somekh, 2013): the better half of the cells get twice the samples."""

from collections.abc import Mapping
from dataclasses import replace

from scoresteer.evaluation.estimates import Estimate
from scoresteer.records.cells import Point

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
    """Return the distance that `size` samples, with this bias, would have at n.

    The bias goes as 1 / n only once the samples far outnumber the features, so a part of it is in doubt.
    """
    change = bias * (1 - size / n)
    return replace(distance, value=distance.value - change, doubt=DOUBT * change)


def survivors(estimates: Mapping[Point, Estimate], sign: int = 1) -> list[Point]:
    """Return the cells that go on to the next round, in the order given. At strength 0 none can win.

    `sign` is 1 if a lower figure is better, and -1 if a higher one is.
    """
    able = [point for point in estimates if point.strength] or list(estimates)
    better_half = sorted(able, key=lambda point: sign * estimates[point].value)[: _half(len(estimates))]

    def is_hopeless(point: Point) -> bool:
        gap = estimates[point] - estimates[better_half[0]]
        return gap.has_error and sign * gap.value > HOPELESS * gap.error()

    return [point for point in estimates if point in better_half and not is_hopeless(point)]
