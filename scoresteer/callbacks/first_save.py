"""Recording that a run has had a checkpoint, so that it never starts over when they are out of sight."""

from contextlib import suppress

from pytorch_lightning import LightningModule, Trainer

from scoresteer.callbacks.checkpoints import Checkpoints
from scoresteer.callbacks.step import EachStep
from scoresteer.errors import DiskFull
from scoresteer.lightning_modules.objective import Objective
from scoresteer.optim.overflow import Diverged
from scoresteer.records.run import Run


class FirstSave(EachStep):
    """Sets `has_saved` in run.json. It goes right after `saver` among the callbacks."""

    def __init__(self, run: Run, saver: Checkpoints) -> None:
        self.run = run
        self.saver = saver
        self.recorded = False

    def on_step(self, trainer: Trainer, module: Objective) -> None:
        self._record(trainer)

    def _record(self, trainer: Trainer) -> None:
        if trainer.is_global_zero and self.saver.saved and not self.recorded:
            with suppress(DiskFull):  # the next step tries again
                self.run.update_identity(has_saved=True)
                self.recorded = True

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if not trainer.is_global_zero or self.run.was_deleted():
            return
        if isinstance(exception, Diverged) and not self.saver.divergence.good_checkpoint:
            with suppress(DiskFull):  # no checkpoint was good, so the run is meant to start over
                self.run.update_identity(has_saved=False)
        else:
            self._record(trainer)  # a stop signal may have caused the first save
