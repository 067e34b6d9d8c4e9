"""A grid's result as figures, tables and images for a logger."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import wandb
from pytorch_lightning.loggers import WandbLogger

from scoresteer.callbacks.wandb import harmless
from scoresteer.records.cells import Cell, Comparison
from scoresteer.records.result import Result


def grid_figures(result: Result) -> dict[str, float]:
    """Return the result as points of curves over training. Only Inception's figures go under FID and IS."""
    protocol = result.protocol
    titles = dict(zip(("distance", "score"), protocol.names, strict=True))
    ranking = titles.get(protocol.rank_by, protocol.rank_by)
    figures = {f"eval/best_{ranking}": result.value(result.best), "eval/best_scale": result.best.scale}
    for cell in _whole_cells(result):
        for name, (value, _) in cell.figures.items():
            figures[f"eval/{titles.get(name, name)}/scale_{cell.name}"] = value
    for comparison in result.comparisons:
        key = f"eval/{ranking}_difference/{comparison.method}_minus_{comparison.baseline}"
        figures[key] = comparison.figures[protocol.rank_by].difference
        if protocol.rank_by in comparison.ci95:
            figures[f"{key}_low"], figures[f"{key}_high"] = comparison.ci95[protocol.rank_by]
    return {key.replace(",", "").replace(" ", "_"): value for key, value in figures.items()}


def log_grid(logger: WandbLogger, result: Result, folder: Path) -> None:
    """Send the tables, the trade-off curve and the samples, of the cells that have all n samples."""
    with harmless("logging a grid"):
        cells = _whole_cells(result)
        distance, score = result.protocol.names
        curve = _table([_curve_row(cell) for cell in cells])
        across = "scale" if result.best.score is None else "score"
        ties = result.ties
        media = {
            "eval/grid": _table([_grid_row(result, cell, cell.name in ties) for cell in cells]),
            "eval/trade_off": wandb.plot.line(curve, across, "distance", title=f"{distance} against {score}"),
            "eval/samples": [
                wandb.Image(str(result.sheet(folder, cell.point)), caption=f"scale {cell.name}")
                for cell in cells
            ],
        }
        if result.comparisons:
            rows = [_comparison_row(result, each, "best") for each in result.comparisons]
            rows += [_comparison_row(result, each, "same") for each in result.comparisons_by_scale]
            media["eval/methods"] = _table(rows)
        logger.log_metrics(media, result.step)  # type: ignore[arg-type]  # it takes media too


def _whole_cells(result: Result) -> list[Cell]:
    return [cell for cell in result.cells if not cell.dropped_at]


def _table(rows: Sequence[Mapping[str, object]]) -> wandb.Table:
    return wandb.Table(list(rows[0]), [list(row.values()) for row in rows])


def _curve_row(cell: Cell) -> dict[str, object]:
    """Return the cell's figures under the names that the dashboard knows, whatever the features are."""
    return {
        "scale": cell.scale,
        "distance": cell.distance,
        "error": cell.distance_error,
        "score": cell.score,
        "agreement": cell.agreement,
    }


def _grid_row(result: Result, cell: Cell, is_tied: bool) -> dict[str, object]:
    title = result.protocol.title
    row: dict[str, object] = {"scale": cell.scale, title("distance"): cell.distance}
    row["standard error"] = cell.distance_error
    for figure in ("score", "agreement", "kid", "precision", "recall"):
        row[title(figure)] = getattr(cell, figure)
    row["variant"] = cell.point.variant
    row["tied with the best"] = is_tied
    if cell.method:
        row["method"] = cell.method
    return row | cell.metrics


def _comparison_row(result: Result, comparison: Comparison, cells: str) -> dict[str, object]:
    figure = result.protocol.rank_by
    return {
        "cells": cells,
        **comparison.model_dump(include={"method", "baseline", "scale", "baseline_scale", "variant", "n"}),
        f"difference in {result.protocol.title(figure)}": comparison.figures[figure].difference,
        "95% margin": comparison.margin(figure),
    }
