"""One night's work on a run: score its new checkpoints, and compare each with those before it."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path

import torch

from scoresteer import ranks
from scoresteer.callbacks.grid_logging import grid_figures, log_grid
from scoresteer.callbacks.wandb import Mirror, mirrored
from scoresteer.errors import Damaged, UserError
from scoresteer.evaluation.grid import Grid
from scoresteer.evaluation.report.page import write_report
from scoresteer.files import link_tree, remove
from scoresteer.jobs.evaluation import variants_of
from scoresteer.models import pins
from scoresteer.models.data import open_shards
from scoresteer.models.loading import open_on_every_rank
from scoresteer.records.nights import Entry, merged, read_history, write_history
from scoresteer.records.ranking import own_results
from scoresteer.records.result import Result
from scoresteer.records.run import Run
from scoresteer.settings.config import Config

log = logging.getLogger(__name__)


def score_new(run: Run, device: torch.device, search: bool = False) -> tuple[list[Entry], list[str]]:
    """Return the new entries of the run's history, and what could not be scored. Every rank must call it.

    The newest checkpoint comes first. Each is judged and let go as soon as it is scored, so a night that is
    cut short keeps its work.
    """
    failures: list[str] = []
    if not ranks.first(run.checkpoints):
        return [], failures
    identity = run.describe()
    config = Config(**identity["config"])
    assert config.data is not None
    changes = {"n": config.nightly.n or config.evaluation.n, "search": search or config.evaluation.search}
    settings = config.evaluation.model_copy(update=changes)
    with ExitStack() as stack:
        ranks.first(lambda: stack.enter_context(run.locked("nightly")))
        pins.hold_revisions(config)  # the data's encoders too are in the cache at these revisions alone
        data = open_shards(config.data)
        if identity["data"] not in (None, data.info.fingerprint):
            raise UserError(
                f"{config.data.path} no longer holds the data that {run.path} trained on. Put that back, or "
                "score the run with `evaluate --data`."
            )
        mirrors = cache(lambda: stack.enter_context(mirrored(run, config.wandb, "nightly")))
        night = Night(run, config.nightly.sigmas, mirrors)
        pinned = ranks.first(partial(_pin, run))
        data.encode_text_on(device)
        grid = Grid(data, settings, device)
        for step, link in reversed(pinned.items()):
            if not ranks.first(partial(night.has_scored, step)):
                try:
                    opened = open_on_every_rank(str(link), None, device)
                    variants = variants_of(opened, None, device)
                    result = grid(variants.sweep(settings, None), run.evaluations, step, variants)
                except UserError as error:
                    failures.append(f"{run.path}, step {step}: {error}")
                else:
                    ranks.first(partial(night.add, result))
            ranks.first(partial(night.let_go, step, link))
    return ranks.first(lambda: night.entries), failures


def _pin(run: Run) -> dict[int, Path]:
    """Return hard links to the checkpoints, which outlast pruning, and any that an interrupted night left."""
    folder = run.nightly / "pinned"
    folder.mkdir(parents=True, exist_ok=True)
    for partial_link in list(folder.glob(".*.partial")):
        remove(partial_link)
    for path in run.checkpoints().values():
        with suppress(FileNotFoundError):  # pruned just now
            link_tree(path, folder / path.name)
    links = {}
    for link in folder.iterdir():
        match = re.fullmatch(r"step-(\d+)\.pt", link.name)
        if match:
            links[int(match[1])] = link
    return dict(sorted(links.items()))


def regression(result: Result, earlier: Sequence[Result], sigmas: float) -> Result | None:
    """Return the best earlier result, if this one is worse than it by more than sampling noise explains."""
    if not earlier:
        return None
    best = min(earlier, key=_distance)
    noise = math.hypot(result.best.distance_error, best.best.distance_error)
    return best if result.best.distance - best.best.distance > sigmas * noise else None


def _distance(result: Result) -> float:
    return result.best.distance


class Night:
    """The run's results under tonight's protocol, and its history. Only rank 0 calls its methods.

    The protocol depends on the model, so it is known, and the folder is read, with the first result.
    """

    def __init__(self, run: Run, sigmas: float, mirrors: Callable[[], list[Mirror]]) -> None:
        self.run = run
        self.sigmas = sigmas
        self.mirrors = mirrors
        self.results: dict[int, Result] = {}  # by step
        self.best: Result | None = None
        self.history: list[Entry] = []
        self.entries: list[Entry] = []  # tonight's

    def has_scored(self, step: int) -> bool:
        return step in self.results

    def add(self, result: Result) -> None:
        """Take in a checkpoint's result, and judge it."""
        if not self.results:
            alike = (other for other in own_results(self.run) if other.protocol.key == result.protocol.key)
            self.results = {other.step: other for other in alike}
            self.history = self._read_history()
        self.results[result.step] = result
        self.best = min(self.results.values(), key=_distance)
        self.judge()

    def _read_history(self) -> list[Entry]:
        """Return the history. A damaged one is made again from the results that are older than the file."""
        try:
            return read_history(self.run)
        except Damaged:
            path = self.run.nightly_history
        log.warning("%s is damaged, and is made again from the results.", path)
        written = path.stat().st_mtime
        older = [(result, better) for result, better in self._compared() if result.updated <= written]
        history = [Entry.of(self.run, result, better) for result, better in older]
        write_history(self.run, history)
        return history

    def _compared(self) -> list[tuple[Result, Result | None]]:
        """Return each result by step, with the earlier one that it fell behind, if any."""
        pairs = []
        best_so_far: list[Result] = []
        for _, result in sorted(self.results.items()):
            pairs.append((result, regression(result, best_so_far, self.sigmas)))
            best_so_far = [min([*best_so_far, result], key=_distance)]
        return pairs

    def judge(self) -> None:
        """Add the new results to the history and to W&B, whichever job computed them.

        A result that is there already becomes a regression when an earlier step, scored later, beats it.
        """
        known = {entry.key: entry for entry in self.history}
        entries = []
        for result, better in self._compared():
            entry = Entry.of(self.run, result, better)
            before = known.get(entry.key)
            if before and (before.regression or not better):
                continue
            entries.append(entry)
            for mirror in self.mirrors():
                if not before:
                    mirror.log_metrics(grid_figures(result), result.step)
                    log_grid(mirror, result, self.run.evaluations)
                if better:
                    mirror.alert(f"Regression at step {result.step}", entry.describe())
        if entries:
            for mirror in self.mirrors():  # W&B would summarise the run by the last step to be logged
                mirror.summarise(grid_figures(self.results[max(self.results)]))
            self.history = merged(self.history, entries)
            self.entries = merged(self.entries, entries)
            write_history(self.run, self.history)
            write_report(self.run)

    def let_go(self, step: int, link: Path) -> None:
        """Remove the link. If training pruned the checkpoint before it proved the best, put it back."""
        if self.best and self.best.step == step:
            kept = self.run.checkpoints()
            if step not in kept and step < max(kept, default=0):
                link_tree(link, self.run.checkpoint(step))
        remove(link)
