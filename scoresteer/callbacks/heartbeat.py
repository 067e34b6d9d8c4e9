"""Training's signs of life, for the watchdog."""

import math
import time
from contextlib import ExitStack

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from scoresteer.watchdog import pulse

QUICK_SHARE = 0.1  # of `hang_seconds`: after so quick a batch, the next has no excuse for taking all of it


class Heartbeat(Callback):
    """Marks how far this rank has come in each batch. It goes first among the callbacks."""

    def __init__(self, hang_seconds: float) -> None:
        self.quick_seconds = QUICK_SHARE * hang_seconds
        self.batch_seconds = math.inf
        self.compiling = ExitStack()

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        torch._dynamo.on_compile_start(self._on_compile_start)
        torch._dynamo.on_compile_end(self._on_compile_end)

    def _on_compile_start(self, _: object) -> None:
        self.compiling.enter_context(pulse.patient())

    def _on_compile_end(self, _: object) -> None:
        self.compiling.close()

    def on_train_batch_start(self, *args: object, **kwargs: object) -> None:
        self.started = time.monotonic()
        pulse.milestone()
        pulse.set_steady(self.batch_seconds < self.quick_seconds)

    def on_before_backward(self, *args: object, **kwargs: object) -> None:
        pulse.milestone()

    def on_after_backward(self, *args: object, **kwargs: object) -> None:
        pulse.milestone()

    def on_train_batch_end(self, *args: object, **kwargs: object) -> None:
        self.batch_seconds = time.monotonic() - self.started
        pulse.milestone()
        pulse.set_steady(False)

    def on_validation_batch_end(self, *args: object, **kwargs: object) -> None:
        pulse.beat()

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        pulse.set_steady(False)
        handler = torch._dynamo.callback_handler
        if self._on_compile_start in handler.start_callbacks:
            handler.remove_start_callback(self._on_compile_start)
            handler.remove_end_callback(self._on_compile_end)

    def on_exception(self, *args: object, **kwargs: object) -> None:
        self.on_train_end()
