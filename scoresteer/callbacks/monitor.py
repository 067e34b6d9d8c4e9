"""How the run is going: a progress bar, throughput figures, the status file and the metrics file."""

import json
import logging
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from scoresteer import ranks
from scoresteer.callbacks.step import EachStep
from scoresteer.callbacks.utilisation import chip, flops_per_sample, utilisation
from scoresteer.errors import DiskFull
from scoresteer.files import writing
from scoresteer.lightning_modules.dsm import ConditionalDSM
from scoresteer.lightning_modules.objective import logging_period, record
from scoresteer.records.run import Run
from scoresteer.terminal import console

log = logging.getLogger(__name__)

STATUS_SECONDS = 5.0
LINE_SECONDS = 30.0


class MetricsFile(Logger):
    """One JSON object per line, in the run's metrics.jsonl.

    On a full disk the lines wait in memory. Stopping there would lose the steps since the last checkpoint,
    and there may be room again by the next one.
    """

    name, version = "", ""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.waiting = b""

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        was_full = bool(self.waiting)
        self.waiting += json.dumps({"step": step, **metrics}).encode() + b"\n"
        try:
            self.flush()
        except DiskFull:
            if not was_full:
                log.warning(
                    "The disk of %s is full. Free some space before the next checkpoint.", self.run.path
                )

    def flush(self) -> None:
        """Write the lines that wait, or raise `DiskFull`."""
        path = self.run.lasting_path / self.run.metrics.name
        while self.waiting:
            with writing(path), path.open("ab", buffering=0) as file:
                written = file.write(self.waiting)
                self.waiting = self.waiting[written:]


class Monitor(EachStep):
    """Reads the host's clock only. It goes last among the callbacks, after the saves and grids of a step."""

    def __init__(self, run: Run, visible: bool) -> None:
        self.run, self.visible = run, visible and ranks.rank() == 0
        columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
        self.bar = Progress(
            *columns,
            console=console,
            refresh_per_second=2,
            disable=not (self.visible and console.is_terminal),
        )
        self.task = self.bar.add_task("starting", total=1)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        super().on_train_start(trainer, module)
        self.idle_since = self.written = self.printed = time.monotonic()
        self.origin: tuple[float, float] | None = None  # time and progress, after the slow first step
        self.window, self.waited, self.speed = (self.idle_since, self.step), 0.0, 0.0
        self.chip, self.flops = chip(module.device) if isinstance(module, ConditionalDSM) else None, 0.0
        if not self.bar.disable:
            self.bar.start()

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, *args: Any) -> None:
        self.waited += time.monotonic() - self.idle_since
        if self.chip and not self.flops:
            self.flops = flops_per_sample(module, batch)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        super().on_train_batch_end(*args, **kwargs)
        self.idle_since = time.monotonic()

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self.idle_since = time.monotonic()

    def on_step(self, trainer: Trainer, module: Any) -> None:
        now, done = time.monotonic(), module.progress >= 1
        seconds = now - self.window[0]
        speed = (self.step - self.window[1]) * module.samples_per_step / seconds
        if self.due(logging_period(trainer)) or done:
            wait = ranks.most(self.waited / seconds)  # the slowest loader sets the pace
            used = utilisation(self.chip, self.flops * speed / trainer.world_size) if self.chip else {}
            record(trainer, {"speed/images_per_second": speed, "speed/data_wait": wait} | used, self.step)
            self.window, self.waited, self.speed = (now, self.step), 0.0, speed
        self.origin = self.origin or (now, module.progress)
        gained = module.progress - self.origin[1]
        left = max(0, round((1 - module.progress) * (now - self.origin[0]) / gained)) if gained else None
        if trainer.is_global_zero:
            self._show(module, now, self.speed or speed, 0 if done else left)

    def _show(self, module: Any, now: float, speed: float, left: int | None) -> None:
        parts = [f"step {self.step:,}", f"{speed:,.0f} images/s"]
        shown = ("reward", "kl") if "train/reward" in module.latest else ("loss",)
        parts += [
            f"{name} {module.latest[key]:.4g}" for name in shown if (key := f"train/{name}") in module.latest
        ]
        parts += [] if left is None else [f"{timedelta(seconds=left)} left"]
        self.bar.update(self.task, completed=module.progress, description=" · ".join(parts))
        if self.visible and self.bar.disable and (now - self.printed > LINE_SECONDS or module.progress >= 1):
            print(f"{min(module.progress, 1):4.0%}", " · ".join(parts), file=sys.stderr, flush=True)
            self.printed = now
        if now - self.written > STATUS_SECONDS or module.progress >= 1:
            with suppress(DiskFull):  # no reason to lose steps; `MetricsFile` reports it
                self.run.update_status(step=self.step, images_per_second=speed, seconds_left=left)
            self.written = now

    def on_train_end(self, *args: Any) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        self.on_train_end()
