"""Saving and restoring the whole state of training."""

import math
from typing import cast

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Timer
from torch import Tensor

from scoresteer import ranks
from scoresteer.callbacks.retention import Retention
from scoresteer.callbacks.rollback import resumed_divergence, roll_back
from scoresteer.callbacks.step import EachStep, objective_of
from scoresteer.lightning_modules.objective import Objective
from scoresteer.networks import checkpoints
from scoresteer.networks.checkpoints import CheckpointData
from scoresteer.networks.weights import collect, copy_into, trained_state
from scoresteer.optim.divergence import Divergence
from scoresteer.optim.logs import logging_period
from scoresteer.optim.overflow import Diverged, Step
from scoresteer.records.run import Run
from scoresteer.records.schemas import CheckpointHeader
from scoresteer.settings.job import Checkpoint
from scoresteer.signals import Stopped


def optimizer_state(trainer: Trainer, module: Objective) -> dict[str, Tensor]:
    """Return the optimiser's live tensors by name, so that they restore under any layout of ranks."""
    named: dict[str, Tensor] = dict(module.model.named_parameters())
    named |= {f"objective/{name}": tensor for name, tensor in module.owned_state().items()}
    state = trainer.optimizers[0].state
    return {f"{name}:{key}": value for name, p in named.items() for key, value in state.get(p, {}).items()}


class Checkpoints(EachStep):
    """Saves and prunes checkpoints, and stops a run that has diverged at its last good one.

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
        self.saved = resume.get("step", 0)
        self.retention = Retention(run, settings, resume)
        self.divergence = Divergence()  # it is kept up on rank 0 alone
        timer.load_state_dict({"time_elapsed": {"train": resume.get("seconds", 0.0)}})

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        objective = objective_of(module)
        objective.on_review = lambda steps: self._observe(steps, objective.tolerated_rise())
        if self.resume:
            self._restore(trainer, objective)

    def _restore(self, trainer: Trainer, module: Objective) -> None:
        copy_into(trained_state(module.model), self.resume["weights"])
        copy_into(optimizer_state(trainer, module), self.resume["optimizer"])
        copy_into(module.owned_state(), self.resume.get("objective", {}))
        module.ema.load(self.resume)
        if self.resume["precision"]:  # the loss scaler's, if the earlier job had one
            trainer.precision_plugin.load_state_dict(self.resume["precision"])
        self.divergence = ranks.first(lambda: resumed_divergence(self.run, self.resume, module))
        cast("dict[str, object]", self.resume).clear()  # the caller holds it too, and it may be gigabytes

    def on_step(self, trainer: Trainer, module: Objective) -> None:
        finished = module.progress >= 1
        callbacks = [c for c in trainer.callbacks if isinstance(c, EachStep)]  # type: ignore[attr-defined]
        periods = [*self.periods, *(callback.checkpoint_every(module) for callback in callbacks)]
        saving = finished or any(map(self.due, periods))
        if saving or self.due(logging_period(trainer)):
            module.review()
            ranks.first(lambda: self._stop_if_diverged(module.watched, finished))
        if saving:
            self.save(trainer, module)

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, Stopped):
            self.save(trainer, objective_of(module))
        elif isinstance(exception, Diverged):
            outcome = ranks.first(lambda: roll_back(self.run, self.divergence.good_checkpoint))
            exception.args = (f"{exception} {outcome}",)

    def save(self, trainer: Trainer, module: Objective) -> None:
        """Save this step, unless it has been saved. Every rank must call it."""
        step = trainer.global_step
        if step == self.saved:
            return
        module.review()
        module.require_finite()
        checkpoint: CheckpointData = {
            **self.header,
            "step": step,
            "seconds": ranks.most(self.timer.time_elapsed()),
            "weights": collect(trained_state(module.model)),
            "optimizer": collect(optimizer_state(trainer, module)),
            "objective": collect(module.owned_state()),
            **module.ema.save(),
            "precision": trainer.precision_plugin.state_dict(),
        }
        ranks.first(lambda: self._write(step, checkpoint, module.progress >= 1))
        self.saved = step

    def _observe(self, steps: list[Step], tolerance: float) -> None:
        for step in steps:
            self.divergence.observe(step.number, step.values, tolerance, step.skipped)

    def _stop_if_diverged(self, figure: str, finished: bool) -> None:
        divergence = self.divergence
        if not divergence.is_lasting(self.step, finished):
            return
        now = f"{divergence.median:.3g}" if math.isfinite(divergence.median) else "NaN or infinite"
        raise Diverged(
            f"Training diverged: the median {figure} was once at most {divergence.lowest_median:.3g}, has "
            f"been high since step {divergence.high_since:,}, and is {now} at step {self.step:,}. Lower "
            "optimizer.lr and run again."
        )

    def _write(self, step: int, checkpoint: CheckpointData, finished: bool) -> None:
        self.divergence.new_checkpoint = step
        checkpoint["divergence"] = self.divergence.state()
        checkpoint["retention"] = self.retention.update(step)
        checkpoints.write(self.run.checkpoint(step), checkpoint)
        ended_well = finished and self.divergence.calm  # no later step will speak for this checkpoint
        self.retention.prune(step if ended_well else self.divergence.good_checkpoint)
