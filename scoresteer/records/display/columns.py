"""A result's tables, as columns of text."""

import math
from collections.abc import Iterable, Sequence

from scoresteer.records.cells import Comparison
from scoresteer.records.figures import FIGURES, SHARES, Z95, Basis, Scored, Scores, with_interval
from scoresteer.records.result import Result

GAP = "behind the best"
Columns = dict[str, list[str]]  # each heading, with its entry for every row


def decimals(figure: str, margins: Iterable[float | None]) -> int:
    """Return as many decimals as the smallest margin needs."""
    if figure in SHARES:
        return 1
    smallest = min(filter(None, margins), default=None)
    if smallest is None:
        return 2 if figure in FIGURES else 4
    return min(6, max(2, 1 - math.floor(math.log10(smallest))))


def entries(figure: str, rows: Sequence[Scores]) -> list[str]:
    """Return one figure of each row, with its 95% margin."""
    found = [row.figures.get(figure) for row in rows]
    digits = decimals(figure, [Z95 * pair[1] for pair in found if pair and pair[1]])
    return [with_interval(figure, *pair, digits) if pair else "" for pair in found]


def differences(figure: str, rows: Sequence[tuple[float, float | None]], sign: str = "") -> list[str]:
    """Return each (difference, margin) of a figure as text. With `sign="+"`, gains are marked too."""
    margins = [margin for _, margin in rows if margin]
    # Two cells that differ by rounding alone have a tiny margin, which should not set everyone's decimals.
    digits = decimals(figure, [margin for margin in margins if margin > max(margins) / 100])
    unit = "%" if figure in SHARES else ""
    factor = 100 if unit else 1
    texts = []
    for difference, margin in rows:
        text = f"{factor * difference:{sign}.{digits}f}"
        if margin is not None:
            text += f" ± {factor * margin:.{digits}f}"
        texts.append(text + unit)
    return texts


def _figures(basis: Basis, rows: Sequence[Scores]) -> Columns:
    names = dict.fromkeys(name for row in rows for name in row.figures)
    return {basis.title(name): entries(name, rows) for name in names}


def places(result: Result) -> Columns:
    """Return the axes that the grid has."""
    axes = result.protocol.axes
    cells = result.cells
    table = {}
    if result.methods:
        table["method"] = [str(cell.method) for cell in cells]
    table["scale"] = [f"{cell.scale:g}" for cell in cells]
    if "internal_scale" in axes:
        table["internal scale"] = [f"{cell.internal_scale:g}" for cell in cells]
    if any(cell.strength != 1 for cell in cells):
        table["strength"] = [f"{cell.strength:g}" for cell in cells]
    if "steps" in axes:
        table["steps"] = [f"{cell.steps}" for cell in cells]
    if "interval" in axes:
        table["interval"] = ["{:g},{:g}".format(*cell.interval) if cell.interval else "all" for cell in cells]
    if "ema" in axes:
        table["EMA"] = [f"{cell.ema:g}" for cell in cells]
    if result.protocol.search:
        table["n"] = [f"{cell.dropped_at or result.protocol.n:,}" for cell in cells]
    return table


def ranking(result: Result) -> Columns:
    """Return the axes, the figure that ranks the cells, and each cell's gap to the best."""
    figure = result.protocol.rank_by
    table = places(result) | {result.protocol.title(figure): entries(figure, result.cells)}
    if len(result.cells) > 1:
        best = result.best
        table[GAP] = differences(figure, [result.gap(cell) for cell in result.cells if cell is not best])
        table[GAP].insert(result.cells.index(best), "")
    return table


def columns(result: Result) -> Columns:
    """Return the `ranking`, and then every other figure that applies."""
    return ranking(result) | _figures(result.protocol, result.cells)


def marks(result: Result) -> list[str]:
    """Return "best", "tie" or nothing for each cell."""
    marked = dict.fromkeys(result.ties, "tie") | {result.best.name: "best"}
    return [marked.get(cell.name, "") for cell in result.cells]


def leader(result: Result, comparison: Comparison) -> str | None:
    """Return the method that the comparison shows to be better, or None if its interval reaches 0."""
    figure = result.protocol.rank_by
    difference = result.protocol.sign * comparison.figures[figure].difference
    if abs(difference) <= (comparison.margin(figure) or 0):
        return None
    return comparison.method if difference < 0 else comparison.baseline


def between_methods(result: Result) -> Columns:
    """Return the paired differences of the ranking figure: between the best cells, and scale by scale."""
    figure = result.protocol.rank_by
    rows = [*result.comparisons, *result.comparisons_by_scale]
    where = [f"best: {row.scale:g} and {row.baseline_scale:g}" for row in result.comparisons]
    for row in result.comparisons_by_scale:
        where.append(f"{row.scale:g} at {row.variant}" if row.variant else f"{row.scale:g}")
    table = {"methods": [f"{row.method} - {row.baseline}" for row in rows], "scale": where}
    if result.protocol.search:
        table["n"] = [f"{row.n:,}" for row in rows]
    gaps = [(row.figures[figure].difference, row.margin(figure)) for row in rows]
    table[f"difference in {result.protocol.title(figure)}"] = differences(figure, gaps, sign="+")
    table["ahead"] = [leader(result, row) or "tie" for row in rows]
    return table


def scored_columns(scored: Scored) -> Columns:
    """Return a row for each figure of one set of images."""
    figures = _figures(scored.protocol, [scored])
    return {"figure": list(figures), "value": [entry for (entry,) in figures.values()]}
