"""The report's plots, as images to put inside a page."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from scoresteer.records.display.plots import BLUE, HEIGHT, ORANGE, WIDTH, as_url, panels, plain, style
from scoresteer.records.result import Result

MOST_CURVES = 7


class Picture(NamedTuple):
    title: str
    url: str


def new_plot() -> Axes:
    """Return empty axes at a fixed place in their figure, as a layout engine would draw everything twice."""
    return Figure(figsize=(WIDTH, HEIGHT)).add_axes((0.17, 0.15, 0.8, 0.82))


def picture(plot: Axes, title: str) -> Picture:
    assert isinstance(plot.figure, Figure)
    return Picture(title, as_url(plot.figure))


def loss_curve(history: Sequence[Mapping[str, float]]) -> Picture | None:
    """Return the training and validation loss by step, or None if neither was logged."""
    plot = new_plot()
    style(plot, "step", "loss")
    for key, label, colour in [("train/loss", "training", BLUE), ("val/loss", "validation (EMA)", ORANGE)]:
        rows = [row for row in history if key in row]
        if rows:
            line = ".-" if len(rows) < 30 else "-"
            plot.plot(
                [row["step"] for row in rows], [row[key] for row in rows], line, label=label, color=colour
            )
    if not plot.lines:
        return None
    if 0 < 5 * plot.dataLim.y0 < plot.dataLim.y1:
        plot.set_yscale("log")
        plot.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
        plot.yaxis.set_major_formatter("{x:g}")
    plot.legend(frameon=False)
    return picture(plot, "Loss")


def of_grid(history: Sequence[Result]) -> list[Picture]:
    """Return the plots of the newest of one protocol's results, and of their course during training."""
    pictures = []
    for title, draw in panels(history[-1]).items():
        plot = new_plot()
        draw(plot)
        pictures.append(picture(plot, title))
    if len(history) > 1:
        pictures.append(_progress(history))
    return pictures


def _progress(history: Sequence[Result]) -> Picture:
    newest = history[-1]
    protocol = newest.protocol
    plot = new_plot()
    style(plot, "step", protocol.title(protocol.rank_by))
    if protocol.search:
        values = [result.value(result.best) for result in history]
        plot.plot([result.step for result in history], values, "o-", label="the winner")
    else:
        leaders = sorted(newest.cells, key=newest.standing)[:MOST_CURVES]
        for point in [cell.point for cell in newest.cells if cell in leaders]:
            curve = {r.step: r.value(cell) for r in history for cell in r.cells if cell.point == point}
            plot.plot(list(curve), list(curve.values()), "o-", markersize=4, label=plain(point.name))
    plot.legend(title="scale", frameon=False, fontsize=8)
    subject = "Distance" if protocol.by_distance else protocol.title(protocol.rank_by)
    return picture(plot, f"{subject} during training")
