"""Results in the terminal."""

from rich import box
from rich.console import Group
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from scoresteer.records.display.columns import (
    Columns,
    between_methods,
    columns,
    marks,
    places,
    ranking,
    scored_columns,
)
from scoresteer.records.display.words import caption, scored_caption, verdict
from scoresteer.records.figures import Scored
from scoresteer.records.result import Result
from scoresteer.terminal import printable

WIDTH = 80  # of a terminal


def _table(entries: Columns, bold: int | None = None, title: str | None = None) -> Table:
    table = Table(title=title, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in entries:
        table.add_column(Text(printable(heading)), justify="right", overflow="fold")
    for k, row in enumerate(zip(*entries.values(), strict=True)):
        table.add_row(*(Text(printable(entry)) for entry in row), style="bold" if k == bold else None)
    return table


def _width(entries: Columns) -> int:
    return sum(2 + max(map(len, [*heading.split(), *column])) for heading, column in entries.items())


def _fitted(where: Columns, figures: Columns) -> list[Columns]:
    """Split the figures into tables that fit a terminal, each of which starts with the columns `where`."""
    parts: list[Columns] = []
    for heading, column in figures.items():
        if not parts or _width(parts[-1] | {heading: column}) > WIDTH:
            parts.append(dict(where))
        parts[-1][heading] = column
    return parts


def terminal_table(result: Result) -> Group:
    """Return the ranking, the other figures, the differences between methods, and what they show."""
    marked = marks(result)
    best = marked.index("best")
    first = ranking(result)
    others = {heading: column for heading, column in columns(result).items() if heading not in first}
    first[""] = [f"← {mark}" if mark else "" for mark in marked]
    tables = [_table(first, best, f"Step {result.step:,}")]
    tables += [_table(part, best) for part in _fitted(places(result), others)]
    if result.comparisons:
        tables.append(_table(between_methods(result), title="Between methods"))
    return Group(
        *(Padding(table, (0, 0, 1, 0), expand=False) for table in tables),
        Text(printable(caption(result)), "dim"),
        Text(printable(verdict(result)), "bold"),
    )


def scored_table(scored: Scored) -> Group:
    """Return the figures of one set of images."""
    return Group(_table(scored_columns(scored)), "", Text(scored_caption(scored), "dim"))
