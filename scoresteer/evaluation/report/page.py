"""report.html: one file, with every picture inside it."""

from collections import defaultdict

import filelock
import jinja2

from scoresteer.errors import UserError
from scoresteer.evaluation.report import plots
from scoresteer.evaluation.report.hacking import hacking_section
from scoresteer.evaluation.report.tables import caption, columns, marks, verdict
from scoresteer.files import write_text
from scoresteer.records.ranking import headline, own_results
from scoresteer.records.result import Result, standing
from scoresteer.records.run import Run
from scoresteer.settings.job import without_secrets
from scoresteer.settings.writing import as_yaml

MOST_SHEETS = 12  # of the best cells: each is megabytes when the images are large


def check_report_is_ours(run: Run) -> None:
    """Refuse a folder in which the report would replace a file of the user's own."""
    if run.path.is_file():
        raise UserError(f"--out {run.path} is a file. Give a folder.")
    if not run.exists():
        run.refuse_foreign(run.report)


def write_report(run: Run) -> None:
    """Show the loss, and the newest result of each model and protocol, the run's headline first."""
    # Else the page of a job that read the results earlier could replace that of one which read more.
    with filelock.FileLock(run.evaluations / ".report.lock"):
        write_text(run.report, _page(run))


def _page(run: Run) -> str:
    # A folder of results alone may hold the user's own config.yaml and metrics.jsonl.
    config = without_secrets(run.describe()["config"]) if run.exists() else None
    own = own_results(run)
    first = headline(own, config["evaluation"]) if config else None
    histories = defaultdict(list)
    for result in run.results():
        if result.cells:
            histories[result.model, result.protocol.key].append(result)

    def prominence(history: list[Result]) -> tuple[bool, bool, int, float]:
        return (
            first in history,
            any(result in own for result in history),
            history[-1].step,
            history[-1].updated,
        )

    sections = [
        _section(history, run) for history in sorted(histories.values(), key=prominence, reverse=True)
    ]
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("scoresteer.evaluation.report", "."), autoescape=True
    )
    return pages.get_template("page.html.jinja").render(
        name=run.path.name,
        hacking=hacking_section(run) if config else "",
        sections=sections,
        loss=plots.loss_curve(run.history()) if config else None,
        config=as_yaml(config) if config else None,
    )


def _subject(result: Result, run: Run) -> str:
    """Say what was scored, unless it is the run's own model on its own data."""
    if result.model:
        return f"{result.model}. "
    if "adapters" in result.protocol.method:
        return "With stacked adapters. "
    if run.exists() and result.protocol.reference != run.describe()["data"]:
        return "Against other data. "
    return ""


def _section(history: list[Result], run: Run) -> dict[str, object]:
    result = history[-1]
    folder = run.evaluations
    entries, shown = columns(result), sorted(result.cells, key=standing)[:MOST_SHEETS]
    sheets = {cell.name: result.sheet(folder, cell.point) for cell in result.cells if cell in shown}
    return {
        "result": result,
        "subject": _subject(result, run),
        "verdict": verdict(result),
        "caption": caption(result),
        "headings": list(entries),
        "rows": list(zip(marks(result), zip(*entries.values(), strict=True), strict=True)),
        "plots": plots.of_grid(result, history),
        "sheets": {
            name: plots.embed(path.read_bytes(), "png") for name, path in sheets.items() if path.exists()
        },
    }
