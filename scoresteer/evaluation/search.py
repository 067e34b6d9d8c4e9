"""Successive halving (Karnin, Koren and Somekh, 2013): the better half of the cells get twice the samples."""

from collections.abc import Mapping

from scoresteer.evaluation.estimates import Estimate
from scoresteer.records.result import Point

FEWEST = 100  # samples on which a cell may be dropped
HOPELESS = 4.0  # paired standard errors behind the leader, at which a cell goes even from the better half


def _half(cells: int) -> int:
    return 1 if cells <= 2 else max(2, cells // 2)


def round_size(cells: int, n: int) -> int:
    """Samples for each of this many cells, so that halving them ends with n for the last."""
    return n if cells == 1 else max(min(n, FEWEST), round_size(_half(cells), n) // 2)


def survivors(distances: Mapping[Point, Estimate]) -> list[Point]:
    """The cells that go on to the next round, in the order given. At strength 0 none can win."""
    able = [point for point in distances if point.strength] or list(distances)
    ranked = sorted(able, key=lambda point: distances[point].value)[: _half(len(distances))]
    gaps = {point: distances[point] - distances[ranked[0]] for point in ranked}
    return [
        point for point in distances if point in gaps and gaps[point].value <= HOPELESS * gaps[point].error()
    ]
