"""A callback that counts in optimiser steps."""

from pytorch_lightning import Callback, LightningModule, Trainer

from scoresteer.errors import UserError
from scoresteer.lightning_modules.objective import Objective


def objective_of(module: LightningModule) -> Objective:
    """Return the module that Lightning hands to a callback, as the objective that it must be."""
    if not isinstance(module, Objective):
        raise UserError(f"scoresteer's callbacks need an ss.Objective, and {type(module).__name__} is none.")
    return module


class EachStep(Callback):
    """Calls `on_step` after each optimiser step, and not after the batches that only accumulate."""

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if trainer.global_step != self.step:
            self.step = trainer.global_step
            self.on_step(trainer, objective_of(module))

    def on_step(self, trainer: Trainer, module: Objective) -> None:
        raise NotImplementedError

    def checkpoint_every(self, module: Objective) -> int:
        """Return the period of the steps at which this callback needs a checkpoint, or 0 for none."""
        return 0

    def due(self, every: int) -> bool:
        """Return whether this step is a multiple of the period. A period of 0 is never due."""
        return every > 0 and self.step > 0 and self.step % every == 0
