"""report.html: one file, with every picture inside it."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scoresteer.evaluation.tables import caption, columns
from scoresteer.files import write_text
from scoresteer.records.result import Result
from scoresteer.records.run import Run

BLUE, ORANGE = "#2563eb", "#ea580c"


def write_report(run: Run) -> None:
    """Show the loss, and the newest result of each protocol, the newest of all first."""
    results = [result for result in run.results() if result.cells]
    newest = {result.protocol.key: result for result in results}.values()
    sections = [
        _section(result, [other for other in results if other.protocol == result.protocol], run.evaluations)
        for result in sorted(newest, key=lambda result: (result.step, result.updated), reverse=True)
    ]
    pages = jinja2.Environment(loader=jinja2.PackageLoader("scoresteer.evaluation", "."), autoescape=True)
    page = pages.get_template("report.html.jinja").render(
        name=run.path.name,
        sections=sections,
        loss=_loss_curve(run.history()),
        config=run.config.read_text("utf-8") if run.config.exists() else None,
    )
    write_text(run.report, page)


def _section(result: Result, history: list[Result], folder: Path) -> dict[str, object]:
    entries = columns(result)
    sheets = {cell.name: result.sheet(folder, cell.scale, cell.strength) for cell in result.cells}
    return {
        "result": result,
        "caption": caption(result),
        "headings": list(entries),
        "rows": list(zip(result.cells, zip(*entries.values(), strict=True), strict=True)),
        "plots": [_trade_off(result), *([_progress(history)] if len(history) > 1 else [])],
        "sheets": {
            scale: _embed(path.read_bytes(), "png") for scale, path in sheets.items() if path.exists()
        },
    }


def _embed(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _axes(x: str, y: str) -> Axes:
    axes = Figure(figsize=(4.8, 3.3), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _picture(axes: Axes, title: str) -> tuple[str, str]:
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(svg := io.BytesIO(), format="svg")
    return title, _embed(svg.getvalue(), "svg+xml")


def _loss_curve(history: Sequence[dict[str, float]]) -> tuple[str, str] | None:
    axes = _axes("step", "loss")
    for key, label, colour in [
        ("train/loss", "training", BLUE),
        ("val/loss", "validation (average)", ORANGE),
    ]:
        if points := [(row["step"], row[key]) for row in history if key in row]:
            axes.plot(
                *zip(*points, strict=True), ".-" if len(points) < 30 else "-", label=label, color=colour
            )
            if min(loss for _, loss in points) > 0:
                axes.set_yscale("log")
    if not axes.lines:
        return None
    axes.legend(frameon=False)
    return _picture(axes, "Loss")


def _trade_off(result: Result) -> tuple[str, str]:
    """Distance against score, or against scale where the features give no score."""
    distance, score = result.protocol.names
    scored = result.best.score is not None
    axes = _axes(f"{score} (higher is better)" if scored else "scale", f"{distance} (lower is better)")
    x = [cell.scale if cell.score is None else cell.score for cell in result.cells]
    y, errors = zip(*((cell.distance, cell.distance_error) for cell in result.cells), strict=True)
    axes.errorbar(x, y, errors, fmt="o-", color=BLUE, capsize=2)
    for cell, point in zip(result.cells, zip(x, y, strict=True), strict=True):
        axes.annotate(cell.name, point, xytext=(6, 5), textcoords="offset points")
        if cell is result.best:
            axes.plot(*point, "*", color=ORANGE, markersize=15, zorder=3)
    axes.margins(0.12)
    return _picture(axes, "The trade-off, labelled by scale")


def _progress(history: list[Result]) -> tuple[str, str]:
    axes = _axes("step", history[0].protocol.names[0])
    for name in dict.fromkeys(cell.name for result in history for cell in result.cells):
        points = [(r.step, cell.distance) for r in history for cell in r.cells if cell.name == name]
        axes.plot(*zip(*points, strict=True), "o-", markersize=4, label=name)
    axes.legend(title="scale", frameon=False)
    return _picture(axes, "Distance during training")
