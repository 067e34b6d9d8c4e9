"""A callback that counts in optimiser steps."""

from typing import Any

from pytorch_lightning import Callback, Trainer


class EachStep(Callback):
    """Calls `on_step` after each optimiser step, and not after the batches that only accumulate."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if trainer.global_step != self.step:
            self.step = trainer.global_step
            self.on_step(trainer, pl_module)

    def on_step(self, trainer: Trainer, module: Any) -> None:
        raise NotImplementedError

    def checkpoint_every(self, module: Any) -> int:
        """Return the period of the steps at which this callback needs a checkpoint, or 0 for none."""
        return 0

    def due(self, every: int) -> bool:
        return every > 0 and self.step > 0 and self.step % every == 0
