"""Saving and restoring the whole state of training."""

import math
from contextlib import suppress
from functools import partial
from typing import cast

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Timer
from torch import Tensor

from scoresteer import ranks
from scoresteer.callbacks.retention import Retention
from scoresteer.callbacks.rollback import RolledBack, recover, resumed_divergence
from scoresteer.callbacks.step import EachStep, objective_of
from scoresteer.errors import DiskFull
from scoresteer.lightning_modules.objective import Objective
from scoresteer.networks.checkpoints.restoring import restore
from scoresteer.networks.checkpoints.schema import CheckpointData
from scoresteer.networks.checkpoints.writer import Writer
from scoresteer.networks.weights import trained_state
from scoresteer.optim.divergence import Divergence
from scoresteer.optim.logs import logging_period
from scoresteer.optim.overflow import Diverged, Step
from scoresteer.records.run import Run
from scoresteer.records.schemas import CheckpointHeader
from scoresteer.settings.job import Checkpoint
from scoresteer.signals import Stopped


def optimizer_state(trainer: Trainer, module: Objective) -> dict[str, Tensor]:
    """Return the optimiser's tensors on this rank by name, so that they restore under any layout of ranks."""
    named: dict[str, Tensor] = dict(module.model.named_parameters())
    named |= {f"objective/{name}": tensor for name, tensor in module.owned_state().items()}
    state = trainer.optimizers[0].state
    return {f"{name}:{key}": value for name, p in named.items() for key, value in state.get(p, {}).items()}


def training_tensors(trainer: Trainer, module: Objective) -> CheckpointData:
    """Return the tensors of a checkpoint, as far as this rank holds them."""
    ema = module.ema
    return {
        "weights": trained_state(module.model),
        "optimizer": optimizer_state(trainer, module),
        "objective": module.owned_state(),
        "ema": ema.state(),
        "averages": {length: ema.state(length) for length in ema.kept if length != ema.length},
    }


class Checkpoints(EachStep):
    """Saves and prunes checkpoints, and takes a run that has diverged back to its last good one.

    Every rank must make one.

    Args:
        run: The folder to save in.
        settings: The config's `checkpoint` section.
        timer: The clock of the time budget, which is saved and restored too.
        header: What each checkpoint says of its run.
        resume: The checkpoint to resume from, or an empty one. It is emptied once it has been restored.
        also_every: One more period at which to save: that of the guidance grid.
    """

    def __init__(
        self,
        run: Run,
        settings: Checkpoint,
        timer: Timer,
        header: CheckpointHeader,
        resume: CheckpointData,
        also_every: int,
    ) -> None:
        self.run = run
        self.timer = timer
        self.header = header
        self.resume = resume
        self.periods = settings.every, settings.milestones, also_every
        self.resumed = resume.get("step", 0)
        self.saved = self.resumed
        self.writer = Writer()
        self.retention = Retention(run, settings, resume)
        self.divergence = Divergence()  # it is kept up on rank 0 alone
        timer.load_state_dict({"time_elapsed": {"train": resume.get("seconds", 0.0)}})

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        objective_of(module).state_on_owners = True  # every rank writes its part of these checkpoints

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        objective = objective_of(module)
        objective.on_review = lambda steps: self._observe(steps, objective.tolerated_rise())
        windows = ranks.first(lambda: self.run.describe().get("left_out", []))
        objective.left_out = {step for first, last in windows for step in range(first, last + 1)}
        if self.resume:
            self._restore(trainer, objective)

    def _restore(self, trainer: Trainer, module: Objective) -> None:
        restore(trained_state(module.model), self.resume["weights"])
        restore(module.owned_state(), self.resume.get("objective", {}))
        restore(optimizer_state(trainer, module), self.resume["optimizer"], is_whole=False)
        others = self.resume.get("averages", {})
        for length, weights in module.ema.kept.items():  # a new length starts from the main EMA
            restore(weights, others.get(length, self.resume["ema"]), is_whole=False)
        if self.resume["precision"]:  # the loss scaler's, if the earlier job had one
            trainer.precision_plugin.load_state_dict(self.resume["precision"])
        self.divergence = ranks.first(lambda: resumed_divergence(self.run, self.resume, module))
        cast("dict[str, object]", self.resume).clear()  # the caller holds it too, and it may map gigabytes

    def on_step(self, trainer: Trainer, module: Objective) -> None:
        finished = module.progress >= 1
        callbacks = [c for c in trainer.callbacks if isinstance(c, EachStep)]  # type: ignore[attr-defined]
        periods = [*self.periods, *(callback.checkpoint_every(module) for callback in callbacks)]
        saving = finished or any(map(self.due, periods))
        if saving or self.due(logging_period(trainer)):
            module.review()
            ranks.first(partial(self._check, module.watched, finished))
        if saving:
            self.save(trainer, module)
        elif self.step == self.resumed + 1:  # this job's first step
            self.writer.prepare(training_tensors(trainer, module))
        if finished:
            self.writer.finish()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.writer.finish()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, Stopped):
            try:
                self.save(trainer, objective_of(module))
            except Diverged as diverged:  # after a rollback, the signal stops the next try
                self._recover(diverged)
                raise
            self.writer.finish()
        elif isinstance(exception, Diverged):
            self._recover(exception)
        elif isinstance(exception, Exception):
            self.writer.join()  # a checkpoint that was on its way is worth the wait

    def _recover(self, diverged: Diverged) -> None:
        """Raise `RolledBack` if the run may try again, and otherwise add to the error what is left of it."""
        self.writer.finish()
        outcome = ranks.first(partial(recover, self.run, self.divergence))
        if outcome is None:
            raise RolledBack from diverged
        diverged.args = (f"{diverged} {outcome}",)

    def save(self, trainer: Trainer, module: Objective) -> None:
        """Start to save this step, unless that has been done. Every rank must call it."""
        step = trainer.global_step
        if step == self.saved:
            return
        module.review()
        module.require_finite()
        self.writer.finish()
        checkpoint: CheckpointData = {
            **self.header,
            **training_tensors(trainer, module),
            "step": step,
            "seconds": ranks.most(self.timer.time_elapsed()),
            "precision": trainer.precision_plugin.state_dict(),
            "retention": ranks.first(partial(self.retention.update, step)),
        }
        self.divergence.new_checkpoint = step
        checkpoint["divergence"] = self.divergence.state()
        ended_well = module.progress >= 1 and self.divergence.calm  # no later step will speak for this one
        last_good = step if ended_well else self.divergence.good_checkpoint
        self.writer.start(self.run.lasting_checkpoint(step), checkpoint, partial(self._tidy, last_good))
        self.saved = step

    def _tidy(self, last_good: int) -> None:
        self.retention.prune(last_good)
        with suppress(DiskFull):  # the next save tries again
            self.run.update_identity(has_saved=True)

    def _observe(self, steps: list[Step], tolerance: float) -> None:
        for step in steps:
            self.divergence.observe(step.number, step.values, tolerance, step.skipped)

    def _check(self, figure: str, finished: bool) -> None:
        """Raise if a save has failed, or if the loss has been high for too long."""
        self.writer.check()
        divergence = self.divergence
        if not divergence.is_lasting(self.step, finished):
            return
        now = f"{divergence.median:.3g}" if math.isfinite(divergence.median) else "NaN or infinite"
        raise Diverged(
            f"Training diverged: the median {figure} was once at most {divergence.lowest_median:.3g}, has "
            f"been high since step {divergence.high_since:,}, and is {now} at step {self.step:,}. Lower "
            "optimizer.lr and run again."
        )
