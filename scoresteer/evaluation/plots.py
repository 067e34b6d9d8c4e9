"""The report's plots, as pictures to put inside a page."""

import base64
import io
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE = "#2563eb", "#ea580c"
Picture = tuple[str, str]  # a title, and a data URL


def embed(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def axes(x: str, y: str) -> Axes:
    plot = Figure(figsize=(4.8, 3.3), layout="constrained").subplots()
    plot.set(xlabel=x, ylabel=y)
    plot.spines[["top", "right"]].set_visible(False)
    plot.grid(alpha=0.25)
    return plot


def picture(plot: Axes, title: str) -> Picture:
    assert isinstance(plot.figure, Figure)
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
            if min(loss for _, loss in points) > 0:
                plot.set_yscale("log")
    if not plot.lines:
        return None
    plot.legend(frameon=False)
    return picture(plot, "Loss")
