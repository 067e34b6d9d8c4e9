"""W&B, as a copy of the run folder that can fail without harm."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wandb
from pytorch_lightning.loggers import WandbLogger

from scoresteer.records.result import Result
from scoresteer.records.run import Run
from scoresteer.settings.job import Wandb

log = logging.getLogger(__name__)

AXIS = "trainer/global_step"  # W&B's own step cannot go back, as a resumed run's must
PATIENCE = 30.0  # seconds that W&B may take to start or finish
_reported: set[str] = set()


@contextmanager
def harmless(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if doing not in _reported:
            log.warning("W&B failed while %s (%s). The run folder still gets everything.", doing, error)
        _reported.add(doing)


class Mirror(WandbLogger):
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with harmless("logging"):
            super().log_metrics(metrics, step)

    def alert(self, title: str, text: str) -> None:
        with harmless("sending an alert"):
            self.experiment.alert(title, text, "WARN")


@contextmanager
def mirrored(run: Run, settings: Wandb, job: str) -> Iterator[list[Mirror]]:
    """The logger of this run's `job`, if W&B is wanted and starts. Its id lasts for the life of the run."""
    experiment = None if settings.mode == "disabled" else _start(run, settings, job)
    failed = True
    try:
        yield [Mirror(experiment=experiment)] if experiment else []
        failed = False
    finally:
        if experiment:
            with harmless("finishing"):
                experiment.finish(int(failed))
            with harmless("finishing"):
                wandb.teardown()  # or it would run at exit, where its errors cannot be caught


def _start(run: Run, settings: Wandb, job: str) -> Any:
    identity, online = run.describe(), False
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it would use the network even when offline
    os.environ.setdefault("WANDB_SILENT", "true")
    if settings.mode == "auto" and os.environ.get("WANDB_MODE", "online") == "online":
        with harmless("looking for a login"):
            online = wandb.login(prompt=False, verify=False)
    offline = "disabled" if os.environ.get("WANDB_MODE") == "disabled" else "offline"
    name, suffix = settings.name or run.path.name, "" if job == "train" else f"-{job}"
    modes: list[Any] = ["online", offline] if online else [offline]
    for mode in modes:
        with harmless(f"starting {mode}"):
            experiment = wandb.init(
                **settings.model_dump(include={"project", "entity", "tags"}),
                id=identity["id"] + suffix,
                name=name + suffix,
                group=f"{name}-{identity['id']}",
                job_type=job,
                config=identity["config"],
                dir=run.path,
                mode=mode,
                resume="allow" if mode == "online" else None,
                settings=wandb.Settings(console="off", init_timeout=PATIENCE, finish_timeout=PATIENCE),
            )
            experiment.define_metric("*", step_metric=AXIS)
            log.info("W&B: %s", experiment.url if mode == "online" else f"{mode}, in {run.path / 'wandb'}")
            return experiment
    return None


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
