"""The guidance grid during training."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.loggers import WandbLogger

from scoresteer.callbacks.grid_logging import grid_figures, log_grid
from scoresteer.callbacks.preemption import vote
from scoresteer.callbacks.step import EachStep
from scoresteer.errors import UserError
from scoresteer.evaluation.data import RealData
from scoresteer.evaluation.drawing import Variants
from scoresteer.evaluation.grid import Grid
from scoresteer.optim.logs import record
from scoresteer.records.result import Result
from scoresteer.settings.evaluation import Evaluation
from scoresteer.steering.sweep import Sweep, cfg_sweep


class GuidanceGrid(EachStep):
    """Scores the averaged weights at each cell, `every` so many steps and at the end, into the folder `out`.

    `settings` are the keys of the config's `evaluation` section. `data` is the real data, by default the
    Trainer's data module. `sweep(model, settings)` says what the scale varies. `on_result` runs on rank 0.
    """

    def __init__(
        self,
        out: str | Path,
        data: RealData | None = None,
        sweep: Callable[[Any, Evaluation], Sweep] = cfg_sweep,
        on_result: Callable[[Result], None] | None = None,
        **settings: Any,
    ) -> None:
        self.out, self.data, self.sweep, self.on_result = Path(out), data, sweep, on_result
        self.settings = Evaluation(**settings)
        self.grid: Grid | None = None
        self.result: Result | None = None

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        if self.grid is None and self.settings.every:
            data = self.data or trainer.datamodule  # type: ignore[attr-defined]
            if data is None:
                raise UserError("GuidanceGrid needs real images: give it data=ShardDataModule(...).")
            if self.sweep is cfg_sweep and data.info.conditions and not module.model.conditions:
                raise UserError("The data has labels, so build the denoiser with classes=data.info.classes.")
            self.grid = Grid(data, self.settings, trainer.strategy.root_device, vote)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        super().on_train_start(trainer, module)
        settings = self.settings
        if self.grid and (settings.intervals or settings.ema_lengths or settings.step_counts):
            variants = self._variants(module)  # a mistake in the axes should not wait for the first grid
            self.grid.plan(variants.sweep(settings, None), variants=variants)
        self.on_step(trainer, module)  # a resumed run may have been stopped in the middle of this step's grid

    def _variants(self, module: Any) -> Variants:
        model = lru_cache(1)(module.averaged)
        return Variants(lambda settings, length: self.sweep(model(length), settings), list(module.ema.kept))

    def on_step(self, trainer: Trainer, module: Any) -> None:
        if self.due(self.settings.every):
            self.evaluate(trainer, module)

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        self.evaluate(trainer, module)

    def evaluate(self, trainer: Trainer, module: Any) -> None:
        if self.grid is None or (self.result and self.result.step == trainer.global_step):
            return
        variants = self._variants(module)
        sweep = variants.sweep(self.settings, None)
        self.result = result = self.grid(sweep, self.out, trainer.global_step, variants)
        trainer.callback_metrics["eval/distance"] = torch.tensor(result.best.distance)
        record(trainer, grid_figures(result), result.step)
        if trainer.is_global_zero:
            for logger in trainer.loggers:
                if isinstance(logger, WandbLogger):
                    log_grid(logger, result, self.out)
            if self.on_result:
                self.on_result(result)
