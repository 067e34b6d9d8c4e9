"""Stopping all ranks at the same step: at a signal to any of them, or when the time is up."""

import signal

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Timer

from scoresteer import ranks, signals
from scoresteer.callbacks.step import EachStep, objective_of
from scoresteer.lightning_modules.objective import Objective
from scoresteer.optim.tally import Tally


def vote() -> None:
    """Raise `Stopped` on every rank if any has had a signal. Every rank must call it."""
    _stop_at(ranks.most(signals.received))


def _stop_at(number: float) -> None:
    if number:
        raise signals.Stopped(int(number))


class Preemption(EachStep):
    """Stops training at the same step on all ranks, soon after any has had a signal."""

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        super().on_train_start(trainer, module)
        signals.defer(signal.SIGINT)
        self.signals = Tally()

    def on_step(self, trainer: Trainer, module: Objective) -> None:
        if module.progress < 1:
            _stop_at(self.signals.update(signals.received))


class Deadline(Timer):
    """Lightning's timer, less its broadcast at each batch: the ranks agree on the module's progress."""

    def on_fit_start(self, trainer: Trainer, *args: object, **kwargs: object) -> None:
        remaining = self.time_remaining()
        trainer.should_stop = remaining is not None and remaining <= 0

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: object, **kwargs: object
    ) -> None:
        trainer.should_stop = objective_of(pl_module).progress >= 1
