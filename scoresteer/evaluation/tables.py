"""A result in words and figures, for the terminal and the report alike."""

from rich import box
from rich.table import Table
from rich.text import Text

from scoresteer.records.result import Result


def columns(result: Result) -> dict[str, list[str]]:
    """Each heading, with its entry for every cell. A metric that does not apply is left out."""
    (distance, score), cells = result.protocol.names, result.cells
    table = {
        "scale": [f"{cell.scale:g}" for cell in cells],
        "strength": [f"{cell.strength:g}" for cell in cells if any(c.strength != 1 for c in cells)],
        distance: [f"{cell.distance:.2f} ± {cell.distance_error:.2f}" for cell in cells],
        score: [f"{cell.score:.2f}" for cell in cells if cell.score is not None],
        "label agreement": [f"{cell.agreement:.1%}" for cell in cells if cell.agreement is not None],
    }
    for name in cells[0].adherence if cells else ():
        table[name] = [f"{cell.adherence[name]:.3f}" for cell in cells]
    return {heading: entries for heading, entries in table.items() if entries}


def caption(result: Result) -> str:
    p = result.protocol
    real = (
        ""
        if result.real_agreement is None
        else f" Real images agree {result.real_agreement:.1%} of the time."
    )
    return (
        f"{p.n:,} samples per scale ({p.method['name']}, {p.steps} {p.sampler} steps) against "
        f"{p.reference_count:,} real images, with {p.features} features. ± is one standard error.{real}"
    )


def terminal_table(result: Result) -> Table:
    entries = columns(result)
    table = Table(title=f"Step {result.step:,}", caption=Text(caption(result)), box=box.SIMPLE_HEAD)
    for heading in (*entries, ""):
        table.add_column(heading, justify="right")
    for cell, *row in zip(result.cells, *entries.values(), strict=True):
        best = cell is result.best
        table.add_row(*row, "← best" if best else "", style="bold" if best else None)
    return table
