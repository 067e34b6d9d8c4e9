"""One night's work on a run: score its new checkpoints, and compare each with those before it."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from scoresteer import ranks
from scoresteer.callbacks.mirror import Mirror, grid_figures, log_grid, mirrored
from scoresteer.errors import UserError
from scoresteer.evaluation.grid import Grid
from scoresteer.evaluation.report import write_report
from scoresteer.files import write_json
from scoresteer.launch.config import Config
from scoresteer.launch.data import open_data
from scoresteer.launch.evaluating import variants_of
from scoresteer.launch.loading import open_on_every_rank
from scoresteer.records.figures import Z95
from scoresteer.records.result import Result
from scoresteer.records.run import Run


def score_new(run: Run, device: torch.device, search: bool = False) -> tuple[list[dict[str, Any]], list[str]]:
    """The new entries of the run's history, and what could not be scored. Every rank must call it.

    Each checkpoint is judged and let go as soon as it is scored, so a night that is cut short keeps its work.
    """
    entries: list[dict[str, Any]] = []
    failures: list[str] = []
    if not ranks.first(run.checkpoints):
        return entries, failures
    config = Config(**run.describe()["config"])
    assert config.data is not None
    changes = {"n": config.nightly.n or config.evaluation.n, "search": search or config.evaluation.search}
    settings = config.evaluation.model_copy(update=changes)
    with ExitStack() as stack:
        ranks.first(lambda: stack.enter_context(run.locked("nightly")))
        mirrors = cache(lambda: stack.enter_context(mirrored(run, config.wandb, "nightly")))
        pinned, key = ranks.first(lambda: _pin(run)), None
        grid = Grid(open_data(config.data), settings, device)
        for step, link in pinned.items():
            try:
                if not ranks.first(partial(_is_scored, run, step, key)):
                    variants = variants_of(open_on_every_rank(str(link), None, device), None, device)
                    key = grid(variants.sweep(settings, None), run.evaluations, step, variants).protocol.key
            except UserError as error:
                failures.append(f"{run.path}, step {step}: {error}")
            entries += ranks.first(partial(_judge, run, config.nightly.sigmas, key, step, mirrors))
            ranks.first(partial(_let_go, run, key, step, link))
    return entries, failures


def _scored(run: Run, key: str | None) -> list[Result]:
    return [result for result in run.results() if result.protocol.key == key and result.complete]


def _is_scored(run: Run, step: int, key: str | None) -> bool:
    return any(result.step == step for result in _scored(run, key))


def _pin(run: Run) -> dict[int, Path]:
    """Hard links to the checkpoints, which outlast pruning; with any that an interrupted night left."""
    folder = run.nightly / "pinned"
    folder.mkdir(parents=True, exist_ok=True)
    for path in run.checkpoints().values():
        with suppress(FileNotFoundError):  # pruned just now
            (folder / path.name).unlink(missing_ok=True)
            (folder / path.name).hardlink_to(path)
    return {int(link.stem.removeprefix("step-")): link for link in sorted(folder.iterdir())}


def _let_go(run: Run, key: str | None, step: int, link: Path) -> None:
    """Training may have pruned this checkpoint before it was known to be the best. Then it goes back."""
    best = min(_scored(run, key), key=lambda result: result.best.distance, default=None)
    if best and best.step == step < max(run.checkpoints(), default=0) and step not in run.checkpoints():
        run.checkpoint(step).hardlink_to(link)
    link.unlink()


def regression(result: Result, earlier: Sequence[Result], sigmas: float) -> Result | None:
    """The best earlier result, if this one is worse than it by more than sampling noise explains."""
    if not earlier:
        return None
    best = min(earlier, key=lambda other: other.best.distance)
    noise = math.hypot(result.best.distance_error, best.best.distance_error)
    return best if result.best.distance - best.best.distance > sigmas * noise else None


def _judge(
    run: Run, sigmas: float, key: str | None, step: int, mirrors: Callable[[], list[Mirror]]
) -> list[dict[str, Any]]:
    """Add the results up to `step` that the history lacks to it and to W&B, whichever job computed them."""
    path = run.nightly / "history.json"
    history = json.loads(path.read_bytes()) if path.exists() else []
    known, results, entries = {(e["result"], e["weights"]) for e in history}, _scored(run, key), []
    for index, result in enumerate(results):
        if result.step > step or (result.name, result.weights) in known:
            continue
        better = regression(result, results[:index], sigmas)
        entries.append(entry := _entry(run, result, better))
        for mirror in mirrors():
            mirror.log_metrics(grid_figures(result), result.step)
            log_grid(mirror, result, run.evaluations)
            if better:
                mirror.alert(f"Regression at step {result.step}", describe(entry))
    if entries:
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
        "cell": result.best.name,
        "ties": result.ties,
        "regression": better and {"step": better.step, "distance": better.best.distance},
    }


def describe(entry: dict[str, Any]) -> str:
    line = "{run}, step {step:,}: {metric} {distance:.2f}".format(**entry)
    line += f" ± {Z95 * entry['distance_error']:.2f} at scale {entry['cell']}"
    if entry["regression"]:
        line += ". REGRESSION from {distance:.2f} at step {step:,}".format(**entry["regression"])
    return line
