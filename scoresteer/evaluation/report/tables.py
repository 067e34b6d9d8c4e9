"""A result in words and figures, for the terminal and the report alike."""

import math
from collections.abc import Callable, Sequence

from rich import box
from rich.console import Group
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from scoresteer.records.figures import FIGURES, SHARES, Z95, Basis, Scored, Scores, with_interval
from scoresteer.records.result import Cell, Result
from scoresteer.terminal import printable

GAP = "behind the best"
WIDTH = 80  # of a terminal
Columns = dict[str, list[str]]  # each heading, with its entry for every cell


def _entries(name: str, rows: Sequence[Scores]) -> list[str]:
    """One figure of each row with its 95% margin, to as many decimals as the smallest margin needs."""
    figures = [row.figures.get(name) for row in rows]
    margin = min((Z95 * figure[1] for figure in figures if figure and figure[1]), default=0.1)
    digits = 1 if name in SHARES else min(6, max(2, 1 - math.floor(math.log10(margin))))
    return [with_interval(name, *figure, digits) if figure else "" for figure in figures]


def _figures(basis: Basis, rows: Sequence[Scores]) -> Columns:
    names = dict.fromkeys([*FIGURES, *(name for row in rows for name in row.adherence)])
    return {basis.title(name): entries for name in names if any(entries := _entries(name, rows))}


def places(result: Result) -> Columns:
    """The axes that the grid has."""
    axes, cells = result.protocol.axes, result.cells
    table: dict[str, tuple[bool, Callable[[Cell], str]]] = {
        "scale": (True, lambda c: f"{c.scale:g}"),
        "strength": (any(c.strength != 1 for c in cells), lambda c: f"{c.strength:g}"),
        "steps": ("steps" in axes, lambda c: f"{c.steps}"),
        "interval": ("interval" in axes, lambda c: "{:g},{:g}".format(*c.interval) if c.interval else "all"),
        "EMA": ("ema" in axes, lambda c: f"{c.ema:g}"),
        "n": (result.protocol.search, lambda c: f"{c.dropped_at or result.protocol.n:,}"),
    }
    return {heading: list(map(entry, cells)) for heading, (shown, entry) in table.items() if shown}


def columns(result: Result) -> Columns:
    """A metric that does not apply is left out."""
    best, figures = result.best, _figures(result.protocol, result.cells)
    gaps = ["" if cell is best else "{:.2f} ± {:.2f}".format(*result.gap(cell)) for cell in result.cells]
    distance = result.protocol.names[0]
    return places(result) | {distance: figures[distance]} | ({GAP: gaps} if any(gaps) else {}) | figures


def marks(result: Result) -> list[str]:
    best, ties = result.best, result.ties
    return ["best" if cell is best else "tie" if cell.name in ties else "" for cell in result.cells]


def verdict(result: Result) -> str:
    """Whether the best cell really beats the others, and whether the grid was wide enough."""
    best, rivals, ties, sentences = result.best, result.rivals, result.ties, []
    if ties:
        named = ties[0] + (f", or from {len(ties) - 1} more (marked as ties)" if ties[1:] else "")
        sentences.append(f"Scale {best.name} leads, but these samples cannot tell it from scale {named}.")
    elif rivals:
        lead = "{:.2f} ± {:.2f}".format(*result.gap(rivals[0]))
        sentences.append(f"Scale {best.name} beats every other cell, and scale {rivals[0].name} by {lead}.")
    scales = [cell.scale for cell in result.cells]
    if not ties and min(scales) < max(scales) and best.scale in (min(scales) or None, max(scales)):
        end = "highest" if best.scale == max(scales) else "lowest"
        sentences.append(f"It is the {end} scale tried, so a better one may lie beyond it.")
    bases = [result.gap(cell) for cell in result.cells if best.strength and not cell.strength]
    if any(difference <= margin for difference, margin in bases):
        sentences.append("It has not been shown to beat the base, at strength 0.")
    return " ".join(sentences)


def _against(basis: Basis, published: bool = False) -> str:
    images = [f"{basis.reference_count:,} real images"] * bool(basis.reference_count)
    real = " and ".join(["published statistics"] * published + images)
    return f"against {real}, with {basis.features} features. ± is a 95% interval"


def caption(result: Result) -> str:
    p = result.protocol
    steps = p.sampler if "steps" in p.axes else f"{p.steps} {p.sampler}"
    text = f"{p.n:,} samples {'for the winner' if p.search else 'per cell'} "
    text += f"({p.method['name']}, {steps} steps) {_against(p)}"
    text += "; gaps are paired, on the same noise." if any(c.versus_best for c in result.cells) else "."
    if p.classes:
        text += f" They are those of the model's {len(p.classes)} class(es)."
    if p.shares == "equal" and result.rows:
        text += " Classes were asked for equally, whatever their shares in the data."
    if p.search:
        drawn = sum(cell.dropped_at or p.n for cell in result.cells)
        text += (
            f" The search drew {drawn / (p.n * len(result.cells)):.0%} of the full grid's samples. Figures "
            "compare only at equal n, so each gap is to the winner's first n samples."
        )
    if result.real_agreement is not None:
        text += f" Real images agree {result.real_agreement:.1%} of the time."
    return text


def _table(entries: Columns, bold: int | None = None, title: str | None = None) -> Table:
    table = Table(title=title, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in entries:
        table.add_column(Text(printable(heading)), justify="right", overflow="fold")
    for k, row in enumerate(zip(*entries.values(), strict=True)):
        table.add_row(*row, style="bold" if k == bold else None)
    return table


def _width(entries: Columns) -> int:
    return sum(2 + max(map(len, [*heading.split(), *column])) for heading, column in entries.items())


def terminal_table(result: Result) -> Group:
    """The ranking, and below it the other figures, in as many tables as they need to fit a terminal."""
    entries, where, best = columns(result), places(result), marks(result).index("best")
    ranking = {name: entries.pop(name) for name in (*where, result.protocol.names[0], GAP) if name in entries}
    ranking[""] = [mark and f"← {mark}" for mark in marks(result)]
    others: list[Columns] = []
    for heading, column in entries.items():
        if not others or _width(others[-1] | {heading: column}) > WIDTH:
            others.append(dict(where))
        others[-1][heading] = column
    tables = [_table(ranking, best, f"Step {result.step:,}"), *(_table(part, best) for part in others)]
    return Group(
        *(Padding(table, (0, 0, 1, 0), expand=False) for table in tables),
        Text(printable(caption(result)), "dim"),
        Text(verdict(result), "bold"),
    )


def scored_table(scored: Scored) -> Group:
    figures, basis = _figures(scored.protocol, [scored]), scored.protocol
    table = _table({"figure": list(figures), "value": [entry for (entry,) in figures.values()]})
    note = f"{basis.n:,} images of {'x'.join(map(str, scored.shape))} {_against(basis, scored.published)}."
    if (bias := scored.distance_bias or 0) > 0:
        note += f" About {bias:.2f} of the {basis.names[0]} is the bias at this n."
    return Group(table, "", Text(note, "dim"))
