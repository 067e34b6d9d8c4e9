"""One night's work on a run: score its new checkpoints, and compare each with those before it."""

import json
import logging
import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import torch

from scoresteer import ranks
from scoresteer.callbacks.mirror import grid_figures, log_grid, mirrored
from scoresteer.evaluation.grid import Grid
from scoresteer.evaluation.report import write_report
from scoresteer.files import write_json
from scoresteer.launch.config import Config
from scoresteer.launch.data import open_data
from scoresteer.launch.loading import open_on_every_rank
from scoresteer.networks.checkpoints import Damaged
from scoresteer.records.result import Result
from scoresteer.records.run import Run

log = logging.getLogger(__name__)


def score_new(run: Run, device: torch.device) -> list[dict[str, Any]]:
    """Returns the new entries of the run's nightly history. Every rank must call it."""
    if not ranks.first(run.checkpoints):
        return []
    config = Config(**run.describe()["config"])
    assert config.data is not None
    settings = config.evaluation.model_copy(update={"n": config.nightly.n or config.evaluation.n})
    with ExitStack() as stack:
        ranks.first(lambda: stack.enter_context(run.locked("nightly")))
        pinned = ranks.first(lambda: stack.enter_context(_pinned(run)))
        grid, protocol = Grid(open_data(config.data), settings, device), None
        for step, path in pinned.items():
            if protocol and ranks.first(partial(_is_scored, run, step, protocol.key)):
                continue
            try:
                sweep = open_on_every_rank(str(path), None, device).sweep(settings)
            except Damaged as error:
                log.warning("Skipping step %d: %s", step, error)
                continue
            protocol = grid(sweep, run.evaluations, step).protocol
        return ranks.first(lambda: _judge(run, config, protocol.key)) if protocol else []


def _is_scored(run: Run, step: int, key: str) -> bool:
    return any((r.step, r.protocol.key) == (step, key) and not r.missing for r in run.results())


@contextmanager
def _pinned(run: Run) -> Iterator[dict[int, Path]]:
    """Hard links to the checkpoints, which outlast any pruning by the training job."""
    folder, links = run.nightly / "pinned", {}
    folder.mkdir(parents=True, exist_ok=True)
    for path in run.checkpoints().values():
        with suppress(FileNotFoundError):  # pruned just now
            (folder / path.name).unlink(missing_ok=True)
            (folder / path.name).hardlink_to(path)
    for link in sorted(folder.iterdir()):  # with those that an interrupted night left
        links[int(link.stem.removeprefix("step-"))] = link
    yield links
    shutil.rmtree(folder)


def regression(result: Result, earlier: Sequence[Result], sigmas: float) -> Result | None:
    """The best earlier result, if this one is worse than it by more than sampling noise explains."""
    if not earlier:
        return None
    best = min(earlier, key=lambda other: other.best.distance)
    noise = math.hypot(result.best.distance_error, best.best.distance_error)
    return best if result.best.distance - best.best.distance > sigmas * noise else None


def _judge(run: Run, config: Config, key: str) -> list[dict[str, Any]]:
    """Add the results that the history lacks to it and to W&B, whichever job computed them."""
    path = run.nightly / "history.json"
    history = json.loads(path.read_bytes()) if path.exists() else []
    known = {(entry["result"], entry["weights"]) for entry in history}
    results = [result for result in run.results() if result.protocol.key == key and not result.missing]
    new = [
        (index, result) for index, result in enumerate(results) if (result.name, result.weights) not in known
    ]
    if not new:
        return []
    entries = []
    with mirrored(run, config.wandb, "nightly") as mirrors:
        for index, result in new:
            better = regression(result, results[:index], config.nightly.sigmas)
            entries.append(entry := _entry(run, result, better))
            for mirror in mirrors:
                mirror.log_metrics(grid_figures(result), result.step)
                log_grid(mirror, result, run.evaluations)
                if better:
                    mirror.alert(f"Regression at step {result.step}", describe(entry))
    write_json(path, history + entries)
    write_report(run)
    return entries


def _entry(run: Run, result: Result, better: Result | None) -> dict[str, Any]:
    return {
        "run": run.path.name,
        "night": datetime.now().astimezone().isoformat(timespec="seconds"),
        "result": result.name,
        "weights": result.weights,
        "step": result.step,
        "metric": result.protocol.names[0],
        **result.best.model_dump(include={"scale", "distance", "distance_error"}),
        "regression": better and {"step": better.step, "distance": better.best.distance},
    }


def describe(entry: dict[str, Any]) -> str:
    line = "{run}, step {step:,}: {metric} {distance:.2f} ± {distance_error:.2f} at scale {scale:g}".format(
        **entry
    )
    if entry["regression"]:
        line += ". REGRESSION from {distance:.2f} at step {step:,}".format(**entry["regression"])
    return line
