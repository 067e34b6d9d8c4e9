"""Saving, pruning and restoring the whole state of training."""

from collections.abc import Sequence
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Timer
from torch import Tensor

from scoresteer import ranks
from scoresteer.callbacks.step import EachStep
from scoresteer.lightning_modules.objective import Objective
from scoresteer.networks import checkpoints
from scoresteer.networks.weights import collect, copy_into, trained_state
from scoresteer.records.result import Result
from scoresteer.records.run import Run
from scoresteer.settings.job import Checkpoint
from scoresteer.signals import Stopped


def training_state(trainer: Trainer, module: Objective) -> dict[str, dict[str, Tensor]]:
    """The live tensors, by parameter name, so that they can be restored under any layout of ranks."""
    state = trainer.optimizers[0].state
    optimizer = {
        f"{name}:{key}": value
        for name, p in module.model.named_parameters()
        for key, value in state.get(p, {}).items()
    }
    own = dict(module.named_buffers(recurse=False))
    return {"weights": trained_state(module.model), "optimizer": optimizer, "objective": own}


def to_keep(steps: Sequence[int], results: Sequence[Result], settings: Checkpoint) -> set[int]:
    """The newest checkpoints, the milestones, and the best one under each evaluation protocol."""
    scored = [result for result in results if result.step in steps and result.complete]
    best = {r.protocol.key: r.step for r in sorted(scored, key=lambda r: r.best.distance, reverse=True)}
    milestones = [step for step in steps if settings.milestones and step % settings.milestones == 0]
    return {*sorted(steps)[-settings.keep :], *milestones, *best.values()}


class Checkpoints(EachStep):
    """Each checkpoint gets `header`. `resume` is the one to go on from, `also_every` the grid's period."""

    def __init__(
        self,
        run: Run,
        settings: Checkpoint,
        timer: Timer,
        header: dict[str, Any],
        resume: dict[str, Any],
        also_every: int,
    ) -> None:
        self.run, self.settings, self.timer, self.header, self.resume = run, settings, timer, header, resume
        self.periods = settings.every, settings.milestones, also_every
        self.saved = resume.get("step", 0)
        timer.load_state_dict({"time_elapsed": {"train": resume.get("seconds", 0.0)}})

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        if self.resume:
            for part, live in training_state(trainer, module).items():
                copy_into(live, self.resume.get(part, {}))
            module.average.load(self.resume)
            if self.resume["precision"]:  # the loss scaler's, if the earlier job had one
                trainer.precision_plugin.load_state_dict(self.resume["precision"])
            self.resume.clear()

    def on_step(self, trainer: Trainer, module: Any) -> None:
        if module.progress >= 1 or any(map(self.due, self.periods)):
            self.save(trainer, module)

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if isinstance(exception, Stopped):
            self.save(trainer, module)

    def save(self, trainer: Trainer, module: Objective) -> None:
        if (step := trainer.global_step) == self.saved:
            return
        module.require_finite()
        state = {part: collect(live) for part, live in training_state(trainer, module).items()}
        state |= module.average.save()
        progress = {"step": step, "seconds": ranks.most(self.timer.time_elapsed())}
        checkpoint = self.header | progress | state | {"precision": trainer.precision_plugin.state_dict()}
        ranks.first(lambda: self._write(step, checkpoint))
        self.saved = step

    def _write(self, step: int, checkpoint: dict[str, Any]) -> None:
        checkpoints.write(self.run.checkpoint(step), checkpoint)
        existing = self.run.checkpoints()
        for old in existing.keys() - to_keep(list(existing), self.run.results(), self.settings):
            existing[old].unlink()
