"""A grid's result as figures, tables and images for a logger."""

from pathlib import Path
from typing import Any

import wandb
from pytorch_lightning.loggers import WandbLogger

from scoresteer.callbacks.wandb import harmless
from scoresteer.records.result import Result


def grid_figures(result: Result) -> dict[str, float]:
    """The result as curves over training. Only Inception's figures go under FID and IS."""
    protocol, best = result.protocol, result.best
    figures = {f"eval/best_{protocol.names[0]}": best.distance, "eval/best_scale": best.scale}
    titles = dict(zip(("distance", "score"), protocol.names, strict=True))
    for cell in (cell for cell in result.cells if not cell.dropped_at):
        for name, (value, _) in cell.figures.items():
            figures[f"eval/{titles.get(name, name)}/scale_{cell.name}"] = value
    return {key.replace(",", "").replace(" ", "_"): value for key, value in figures.items()}


def log_grid(logger: WandbLogger, result: Result, folder: Path) -> None:
    """Send the table, the trade-off curve and the samples, of the cells that have all n samples."""
    with harmless("logging a grid"):
        (distance, score), cells = result.protocol.names, [c for c in result.cells if not c.dropped_at]
        # The curve's columns have the names that the dashboard knows.
        keys: list[Any] = ["scale", "distance", "error", "score", "agreement"]
        rows = [[c.scale, c.distance, c.distance_error, c.score, c.agreement] for c in cells]
        headings: list[Any] = ["scale", distance, "standard error", score, "label agreement"]
        headings += [result.protocol.title("kid"), "precision", "recall", "variant", "tied with the best"]
        ties = result.ties
        more = [[c.kid, c.precision, c.recall, c.point.variant, c.name in ties] for c in cells]
        across = "scale" if result.best.score is None else "score"
        curve = wandb.Table(keys, rows)
        media: dict[str, Any] = {
            "eval/grid": wandb.Table(headings, [[*a, *b] for a, b in zip(rows, more, strict=True)]),
            "eval/trade_off": wandb.plot.line(curve, across, "distance", title=f"{distance} against {score}"),
            "eval/samples": [
                wandb.Image(str(result.sheet(folder, c.point)), caption=f"scale {c.name}") for c in cells
            ],
        }
        logger.log_metrics(media, result.step)
