"""The report's plots, as pictures to put inside a page."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from scoresteer.records.result import Point, Result, standing

BLUE, ORANGE = "#2563eb", "#ea580c"
COLOURS = BLUE, "#059669", "#9333ea", "#db2777", "#a16207", "#0891b2"
Picture = tuple[str, str]  # a title, and a data URL


class Place(NamedTuple):
    """A point of a plot, with the ends of its interval in y."""

    x: float
    y: float
    low: float
    high: float


def embed(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def axes(x: str, y: str) -> Axes:
    plot = Figure(figsize=(4.8, 3.3)).add_axes((0.17, 0.15, 0.8, 0.82))  # a layout engine would draw twice
    plot.set(xlabel=x, ylabel=y)
    plot.spines[["top", "right"]].set_visible(False)
    plot.grid(alpha=0.25)
    plot.locator_params("x", nbins=5)
    return plot


def picture(plot: Axes, title: str) -> Picture:
    assert isinstance(plot.figure, Figure)
    with rc_context({"svg.fonttype": "none"}):  # the browser sets the text
        plot.figure.savefig(svg := io.BytesIO(), format="svg")
    return title, embed(svg.getvalue(), "svg+xml")


def loss_curve(history: Sequence[dict[str, float]]) -> Picture | None:
    plot = axes("step", "loss")
    for key, label, colour in [
        ("train/loss", "training", BLUE),
        ("val/loss", "validation (average)", ORANGE),
    ]:
        if points := [(row["step"], row[key]) for row in history if key in row]:
            plot.plot(
                *zip(*points, strict=True), ".-" if len(points) < 30 else "-", label=label, color=colour
            )
    if not plot.lines:
        return None
    if 0 < 5 * plot.dataLim.y0 < plot.dataLim.y1:
        plot.set_yscale("log")
        plot.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
        plot.yaxis.set_major_formatter("{x:g}")
    plot.legend(frameon=False)
    return picture(plot, "Loss")


def of_grid(result: Result, history: Sequence[Result]) -> list[Picture]:
    """Those plots that the result has figures for. Cells that a search dropped appear only by their gaps."""
    whole, best = [cell for cell in result.cells if not cell.dropped_at], result.best
    pictures = [_gaps(result)] if len(result.cells) > 1 else []
    for x, y, title in [
        ("score", "distance", "The trade-off"),
        ("recall", "precision", "Fidelity and coverage"),
    ]:
        if len(cells := [cell for cell in whole if {x, y} <= cell.figures.keys()]) > 1:
            better = "lower" if y == "distance" else "higher"
            names = result.protocol.title
            plot = axes(f"{names(x)} (higher is better)", f"{names(y)} ({better} is better)")
            places = {}
            for cell in cells:
                value = cell.figures[y][0]
                places[cell.point] = Place(cell.figures[x][0], value, *cell.ci95.get(y, (value, value)))
            _curves(plot, places, best.point, labelled=True)
            pictures.append(picture(plot, f"{title}, labelled by scale"))
    return pictures + ([_progress(history)] if len(history) > 1 else [])


def _curves(plot: Axes, places: dict[Point, Place], best: Point, labelled: bool) -> None:
    """One line through the places of each variant's scales. Only the first few have a colour."""
    variants = sorted(dict.fromkeys(point.variant for point in places), key=lambda name: name != best.variant)
    for k, variant in enumerate(variants):
        line = [place for point, place in places.items() if point.variant == variant]
        colour, label = (COLOURS[k], variant or "the default") if k < len(COLOURS) else ("#d1d5db", None)
        xs = [place.x for place in line]
        ys = [place.y for place in line]
        margins = [[place.y - place.low for place in line], [place.high - place.y for place in line]]
        layer = 2 - k / len(variants)
        plot.errorbar(
            xs, ys, margins, fmt="o-", markersize=4, capsize=2, color=colour, label=label, zorder=layer
        )
    for point, (x, y, _, _) in places.items():
        if labelled and point.variant == best.variant:
            plot.annotate(f"{point.scale:g}", (x, y), xytext=(6, 5), textcoords="offset points")
        if point == best:
            plot.plot(x, y, "*", color=ORANGE, markersize=15, zorder=3)
    if len(variants) > 1:
        plot.legend(frameon=False, fontsize=7)
    plot.margins(0.12)


def _gaps(result: Result) -> Picture:
    plot, best = axes("scale", f"{result.protocol.names[0]} above the best"), result.best
    places = {}
    for cell in result.cells:
        gap, margin = (0.0, 0.0) if cell is best else result.gap(cell)
        places[cell.point] = Place(cell.scale, gap, gap - margin, gap + margin)
    plot.axhline(0, color=ORANGE, linewidth=0.8)
    _curves(plot, places, best.point, labelled=False)
    return picture(plot, "Gaps: a bar that reaches the line is a tie")


def _progress(history: Sequence[Result]) -> Picture:
    plot = axes("step", history[0].protocol.names[0])
    leaders = sorted((cell for cell in history[-1].cells if not cell.dropped_at), key=standing)[:7]
    if history[-1].protocol.search:
        plot.plot(*zip(*((r.step, r.best.distance) for r in history), strict=True), "o-", label="the winner")
    for name in () if plot.lines else [cell.name for cell in history[-1].cells if cell in leaders]:
        points = [(r.step, cell.distance) for r in history for cell in r.cells if cell.name == name]
        plot.plot(*zip(*points, strict=True), "o-", markersize=4, label=name)
    plot.legend(title="scale", frameon=False, fontsize=8)
    return picture(plot, "Distance during training")
