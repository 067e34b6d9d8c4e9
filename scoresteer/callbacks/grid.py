"""The guidance grid during training."""

import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.loggers import WandbLogger

from scoresteer.callbacks.grid_logging import grid_figures, log_grid
from scoresteer.callbacks.preemption import vote
from scoresteer.callbacks.step import EachStep, objective_of
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.errors import UserError
from scoresteer.evaluation.data import RealData
from scoresteer.evaluation.drawing import Candidate, Variants
from scoresteer.evaluation.grid import Grid
from scoresteer.evaluation.own_metrics import MetricSources
from scoresteer.lightning_modules.objective import Objective
from scoresteer.optim.logs import record
from scoresteer.records.result import Result
from scoresteer.settings.evaluation import Evaluation
from scoresteer.steering.sweep import Sweep, cfg_sweep


class GuidanceGrid(EachStep):
    """Scores the EMA weights at each cell of a grid, `every` so many steps and at the end.

    The newest result is kept as `result`. The best cell's distance is the Trainer's `eval/distance`, and its
    value of another ranking figure is `eval/` and that figure's name.

    Args:
        out: The folder for the results.
        data: The real images. By default, the Trainer's DataModule.
        sweep: Given the model and the settings, it returns what the scale varies. By default, CFG.
        on_result: Called on rank 0 with each result.
        metrics: Further columns, as `ss.evaluate` takes them.
        rank_by: The figure that decides the best cell.

    The other arguments are the keys of the config's `evaluation` section, and None is that key's default.
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        data: RealData | None = None,
        sweep: Callable[[Denoiser, Evaluation], Sweep] = cfg_sweep,
        on_result: Callable[[Result], None] | None = None,
        *,
        metrics: MetricSources | None = None,
        rank_by: str = "distance",
        every: int | None = None,
        n: int | None = None,
        scales: Sequence[float] | None = None,
        internal_scales: Sequence[float] | None = None,
        strengths: Sequence[float] | None = None,
        steps: int | None = None,
        step_counts: Sequence[int] | None = None,
        interval: Sequence[float] | str | None = None,
        intervals: Sequence[Sequence[float] | str | None] | None = None,
        ema_lengths: Sequence[float] | str | None = None,
        search: bool | None = None,
        sampler: str | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
        features: str | None = None,
        weights: str | None = None,
        reference_size: int | None = None,
    ) -> None:
        keys = {
            "every": every,
            "n": n,
            "scales": scales,
            "internal_scales": internal_scales,
            "strengths": strengths,
            "steps": steps,
            "step_counts": step_counts,
            "interval": interval,
            "intervals": intervals,
            "ema_lengths": ema_lengths,
            "search": search,
            "sampler": sampler,
            "seed": seed,
            "batch_size": batch_size,
            "features": features,
            "weights": weights,
            "reference_size": reference_size,
        }
        self.settings = Evaluation.given({key: value for key, value in keys.items() if value is not None})
        self.out = Path(out)
        self.data = data
        self.sweep = sweep
        self.on_result = on_result
        self.metrics = metrics
        self.rank_by = rank_by
        self.grid: Grid | None = None
        self.result: Result | None = None

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if self.grid is not None or not self.settings.every:
            return
        data = self.data or trainer.datamodule  # type: ignore[attr-defined]
        if data is None:
            raise UserError("GuidanceGrid needs real images: give it data=ShardDataModule(...).")
        if self.sweep is cfg_sweep and data.info.conditions and not objective_of(module).model.conditions:
            raise UserError("The data has labels, so build the denoiser with classes=data.info.classes.")
        self.grid = Grid(data, self.settings, trainer.strategy.root_device, vote, self.metrics, self.rank_by)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        super().on_train_start(trainer, module)
        objective = objective_of(module)
        settings = self.settings
        has_axes = settings.intervals or settings.ema_lengths or settings.step_counts
        if self.grid and (has_axes or settings.internal_scales != (1.0,) or self.metrics):
            self.grid.plan([self._candidate(objective)])  # a mistake should not wait for the first grid
        self.on_step(trainer, objective)  # a resumed run may have been stopped during this step's grid

    def on_step(self, trainer: Trainer, module: Objective) -> None:
        if self.due(self.settings.every):
            self.evaluate(trainer, module)

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.evaluate(trainer, objective_of(module))

    def _candidate(self, module: Objective) -> Candidate:
        averaged = lru_cache(1)(module.averaged)

        def sweep(settings: Evaluation, length: float | None) -> Sweep:
            return self.sweep(averaged(length), settings)

        return Candidate(sweep(self.settings, None), self.settings, Variants(sweep, list(module.ema.kept)))

    def evaluate(self, trainer: Trainer, module: Objective) -> None:
        """Score and log this step's grid, unless that has been done."""
        if self.grid is None or (self.result and self.result.step == trainer.global_step):
            return
        result = self.grid.compare([self._candidate(module)], self.out, trainer.global_step)
        self.result = result
        trainer.callback_metrics["eval/distance"] = torch.tensor(result.best.distance)
        trainer.callback_metrics[f"eval/{self.rank_by}"] = torch.tensor(result.value(result.best))
        record(trainer, grid_figures(result), result.step)
        if not trainer.is_global_zero:
            return
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                log_grid(logger, result, self.out)
        if self.on_result:
            self.on_result(result)
