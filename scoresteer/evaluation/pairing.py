"""Paired differences between the cells of a grid, whose samples share their noise and labels."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import combinations

from scoresteer.evaluation.estimates import Estimate
from scoresteer.records.cells import Cell, Comparison, Gap, Point, tie_factor
from scoresteer.records.result import Result

Estimates = Callable[[Point, int], Mapping[str, Estimate]]  # of a cell's first n samples, by figure


def pair_cells(result: Result, estimates: Estimates) -> None:
    """Fill in each cell's gaps to the best one, and the comparisons between the methods."""
    pairing = _Pairing(result, estimates)
    best = result.best
    for cell in result.cells:
        cell.versus_best = {} if cell is best else pairing.gaps(cell, best)

    by_method: dict[str, dict[Point, Cell]] = {}
    for label in result.methods:
        cells = {cell.point._replace(method=None): cell for cell in result.cells if cell.method == label}
        if cells:
            by_method[label] = cells
    leaders = {label: min(cells.values(), key=result.standing) for label, cells in by_method.items()}
    choices = {label: pairing.count_contenders(leader) for label, leader in leaders.items()}

    result.comparisons = []
    result.comparisons_by_scale = []
    for baseline, method in combinations(by_method, 2):
        pairs = choices[method] * choices[baseline]
        result.comparisons.append(pairing.comparison(leaders[method], leaders[baseline], pairs))
        for point, cell in by_method[method].items():
            if point in by_method[baseline]:
                result.comparisons_by_scale.append(pairing.comparison(cell, by_method[baseline][point]))


class _Pairing:
    def __init__(self, result: Result, estimates: Estimates) -> None:
        self.result = result
        self.estimates = estimates
        self.of_other = lru_cache(16)(estimates)  # a few cells are subtracted from all the rest

    def shared_samples(self, cell: Cell, other: Cell) -> int:
        n = self.result.protocol.n
        return min(cell.dropped_at or n, other.dropped_at or n)

    def gaps(self, cell: Cell, other: Cell) -> dict[str, Gap]:
        """Return each figure of `cell` minus that of `other`, on the samples that both have."""
        n = self.shared_samples(cell, other)
        own = self.estimates(cell.point, n)
        others = self.of_other(other.point, n)
        differences = {name: own[name] - others[name] for name in own if name in others}
        return {
            name: Gap(difference=difference.value, error=difference.error() if difference.has_error else None)
            for name, difference in differences.items()
        }

    def count_contenders(self, leader: Cell) -> int:
        """Return how many cells of its method could have led instead, with the leader itself.

        A leader among near equals is the luckiest of them, and intervals that involve it must allow for that.
        """
        protocol = self.result.protocol
        cells = [cell for cell in self.result.cells if cell.method == leader.method]
        count = 1
        for cell in cells:
            if cell is leader or not cell.strength:
                continue
            gap = self.gaps(cell, leader)[protocol.rank_by]
            if protocol.sign * gap.difference <= (gap.error or 0) * tie_factor(len(cells)):
                count += 1
        return count

    def comparison(self, cell: Cell, baseline: Cell, choices: int = 1) -> Comparison:
        return Comparison(
            method=str(cell.method),
            baseline=str(baseline.method),
            scale=cell.scale,
            baseline_scale=baseline.scale,
            variant=cell.point.variant,
            baseline_variant=baseline.point.variant,
            n=self.shared_samples(cell, baseline),
            choices=choices,
            figures=self.gaps(cell, baseline),
        )
