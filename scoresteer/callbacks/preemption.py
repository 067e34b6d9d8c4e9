"""Stopping all ranks at the same step: at a signal to any of them, or when the time is up."""

import signal
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Timer

from scoresteer import ranks, signals
from scoresteer.callbacks.step import EachStep


def vote() -> None:
    """Raise `Stopped` on every rank if any has had a signal. Every rank must call it."""
    if number := int(ranks.most(signals.received)):
        raise signals.Stopped(number)


class Preemption(EachStep):
    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        super().on_train_start(trainer, module)
        signals.defer(signal.SIGINT)

    def on_step(self, trainer: Trainer, module: Any) -> None:
        if module.progress < 1:
            vote()


class Deadline(Timer):
    """Lightning's timer, less its broadcast at each batch: the ranks agree on the module's progress."""

    def on_fit_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        remaining = self.time_remaining()
        trainer.should_stop = remaining is not None and remaining <= 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        trainer.should_stop = pl_module.progress >= 1
