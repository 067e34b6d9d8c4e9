"""report.html: one file, with every picture inside it."""

from pathlib import Path

import jinja2

from scoresteer.evaluation import plots
from scoresteer.evaluation.hacking_report import hacking_section
from scoresteer.evaluation.tables import caption, columns, marks, verdict
from scoresteer.files import write_text
from scoresteer.records.result import Result, standing
from scoresteer.records.run import Run

MOST_SHEETS = 12  # of the best cells: each is megabytes when the images are large


def write_report(run: Run) -> None:
    """Show the loss, and the newest result of each protocol, the newest of all first."""
    results = [result for result in run.results() if result.cells]
    newest = {result.protocol.key: result for result in results}.items()
    sections = [
        _section(result, [other for other in results if other.protocol.key == key], run.evaluations)
        for key, result in sorted(newest, key=lambda item: (item[1].step, item[1].updated), reverse=True)
    ]
    pages = jinja2.Environment(loader=jinja2.PackageLoader("scoresteer.evaluation", "."), autoescape=True)
    page = pages.get_template("report.html.jinja").render(
        name=run.path.name,
        hacking=hacking_section(run),
        sections=sections,
        loss=plots.loss_curve(run.history()),
        config=run.config.read_text("utf-8") if run.config.exists() else None,
    )
    write_text(run.report, page)


def _section(result: Result, history: list[Result], folder: Path) -> dict[str, object]:
    entries, shown = columns(result), sorted(result.cells, key=standing)[:MOST_SHEETS]
    sheets = {cell.name: result.sheet(folder, cell.point) for cell in result.cells if cell in shown}
    return {
        "result": result,
        "verdict": verdict(result),
        "caption": caption(result),
        "headings": list(entries),
        "rows": list(zip(marks(result), zip(*entries.values(), strict=True), strict=True)),
        "plots": plots.of_grid(result, history),
        "sheets": {
            name: plots.embed(path.read_bytes(), "png") for name, path in sheets.items() if path.exists()
        },
    }
