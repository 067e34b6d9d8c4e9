"""report.html: one file, with every image inside it."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from markupsafe import Markup

from scoresteer.errors import UserError
from scoresteer.evaluation.report import plots
from scoresteer.evaluation.report.hacking import hacking_section
from scoresteer.files import write_text
from scoresteer.locks import file_lock
from scoresteer.records.display.html import render, tables_html
from scoresteer.records.display.plots import embed
from scoresteer.records.display.words import heading
from scoresteer.records.ranking import headline, own_results
from scoresteer.records.result import Result
from scoresteer.records.run import Run
from scoresteer.settings.evaluation import Evaluation
from scoresteer.settings.job import without_secrets
from scoresteer.settings.writing import as_yaml

MOST_SHEETS = 12  # of the best cells: each is megabytes when the images are large


class Section(NamedTuple):
    """What the page shows of one result."""

    result: Result
    heading: str
    tables: Markup
    plots: list[plots.Picture]
    sheets: dict[str, str]  # data URLs, by the name of the cell


def check_report_is_ours(run: Run) -> None:
    """Refuse a folder in which the report would replace a file of the user's own."""
    if run.path.is_file():
        raise UserError(f"--out {run.path} is a file. Give a folder.")
    if not run.exists():
        run.refuse_foreign(run.report)


def write_report(run: Run) -> None:
    """Show the loss, and the newest result of each model and protocol, the run's headline first."""
    # Else the page of a job that read the results earlier could replace that of one which read more.
    with file_lock(run.evaluations / ".report.lock"):
        write_text(run.report, _page(run))


def _page(run: Run) -> str:
    # A folder of results alone may hold the user's own config.yaml and metrics.jsonl.
    config = without_secrets(run.describe()["config"]) if run.exists() else None
    results = run.results()
    own = own_results(run, results)
    first = headline(own, Evaluation.given(config["evaluation"])) if config else None
    histories = defaultdict(list)
    for result in results:
        if result.cells:
            histories[result.model, result.protocol.key].append(result)

    def prominence(history: list[Result]) -> tuple[bool, bool, int, float]:
        is_own = any(result in own for result in history)
        return first in history, is_own, history[-1].step, history[-1].updated

    ordered = sorted(histories.values(), key=prominence, reverse=True)
    return render(
        Path(__file__).with_name("page.html.jinja"),
        name=run.path.name,
        hacking=hacking_section(run) if config else "",
        sections=[_section(history, run) for history in ordered],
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


def _section(history: list[Result], run: Run) -> Section:
    result = history[-1]
    leaders = sorted(result.cells, key=result.standing)[:MOST_SHEETS]
    files = {cell.name: result.sheet(run.evaluations, cell.point) for cell in result.cells if cell in leaders}
    return Section(
        result=result,
        heading=_subject(result, run) + heading(result),
        tables=tables_html(result),
        plots=plots.of_grid(history),
        sheets={name: embed(path.read_bytes(), "png") for name, path in files.items() if path.exists()},
    )
