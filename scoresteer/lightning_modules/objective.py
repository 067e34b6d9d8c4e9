"""What every objective shares: randomness, optimiser, schedule, average, logging and the NaN guard."""

import math
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn

from scoresteer import ranks
from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.randomness import Randomness
from scoresteer.errors import UserError
from scoresteer.lightning_modules.average import Average
from scoresteer.lightning_modules.budget import Budget, learning_rate
from scoresteer.lightning_modules.meter import Meter
from scoresteer.lightning_modules.muon import Muon
from scoresteer.lightning_modules.parallel import arrange
from scoresteer.networks.hardware import prepare_for_sampling, reduced_dtype, set_autocast
from scoresteer.settings import training as settings
from scoresteer.settings.section import Given

Losses = tuple[
    dict[str, Tensor], Tensor | None
]  # (B,) figures, "loss" among them; and each one's noise fraction


def logging_period(trainer: Any) -> int:
    return trainer.log_every_n_steps or 50  # a barebones Trainer has none, and NaN must still be noticed


def record(trainer: Trainer, metrics: dict[str, Any], step: int) -> None:
    """Log on the axis of optimiser steps, which neither accumulation nor a resume disturbs."""
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step)


class Objective(LightningModule):
    """Trains the trainable part of `model` on `losses`. A batch is x, (x,) or (x, condition).

    `optimizer`, `ema` and `execution` take the keys of the config's sections of those names.
    """

    def __init__(
        self,
        model: nn.Module,
        seed: int = 0,
        optimizer: Given[settings.Optimizer] = None,
        ema: Given[settings.Average] = None,
        execution: Given[settings.Execution] = None,
    ) -> None:
        super().__init__()
        set_autocast(model, None)  # it may have been loaded for sampling; here the Trainer's precision holds
        self.model, self.seed = model, seed
        self.optimizer_settings, self.execution = (
            settings.Optimizer.given(optimizer),
            settings.Execution.given(execution),
        )
        self.average = Average(model, **settings.Average.given(ema).model_dump())
        self.meters = {"train": Meter(), "val": Meter()}
        self.progress, self.samples_per_step, self.arranged = 0.0, 0, False
        self.latest: dict[str, float] = {}
        self.validating: list[nn.Module] = []  # in a list, so that it does not become a submodule

    def losses(self, model: Any, x: Tensor, condition: Condition, randomness: Randomness) -> Losses:
        """The per-sample loss of `model`, which is `self.model` in training and its average in validation."""
        raise NotImplementedError

    def averaged(self, length: float | None = None) -> Any:
        """A frozen copy of the model with the averaged weights: the one to sample from."""
        model, trainer = self.average.model(length), self._trainer
        device = trainer.strategy.root_device if trainer else self.device
        prepare_for_sampling(model, str(trainer.precision) if trainer else "auto", device)
        return model

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        x, condition, _ = unpack(batch)
        accumulate, world = self.trainer.accumulate_grad_batches, self.trainer.world_size
        part = batch_idx % accumulate * world + self.global_rank
        self.samples_per_step = len(x) * world * accumulate
        position = torch.arange(part * len(x), (part + 1) * len(x), device=x.device)
        _seed_dropout_layers(hash((self.seed, self.global_step, part)) % 2**63, x.device)
        randomness = Randomness.of(self.seed, position).fork("train", self.global_step)
        values, fraction = self.losses(self.model, x, condition, randomness)
        self.meters["train"].add(values, fraction)
        return values["loss"].mean()

    def configure_model(self) -> None:
        if not self.arranged and self._trainer:
            arrange(self.model, self.execution, self.trainer.strategy.root_device, self.device_mesh)
            self.arranged = True

    def configure_optimizers(self) -> Muon:
        self.average.start()
        dtype = reduced_dtype(str(self.trainer.precision), self.trainer.strategy.root_device)
        return Muon(self.model, self.optimizer_settings, dtype)

    def on_train_start(self) -> None:
        self.budget = Budget(self.trainer)
        self.progress = self.budget.spent(self.global_step)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        limit = self.optimizer_settings.clip if gradient_clip_val is None else gradient_clip_val
        norm = nn.utils.clip_grad_norm_(parameters, limit or math.inf, foreach=True)
        self.meters["train"].add({"gradient_norm": ranks.whole(norm)[None]})

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        step = self.global_step + 1
        rate = learning_rate(self.progress + 0.5 / self.budget.steps, self.optimizer_settings)
        for group in optimizer.param_groups:
            group["lr"] = rate
        self.descend(optimizer, optimizer_closure)
        self.average.update(step)
        self.progress = self.budget.spent(step)
        if step % logging_period(self.trainer) == 0 or self.progress >= 1:
            self.latest = self.meters["train"].read("train")  # the only wait for the device
            _require(math.isfinite(self.latest["train/loss"]), step)
            record(self.trainer, self.latest | {"train/lr": rate}, step)

    def descend(self, optimizer: Any, closure: Any) -> None:
        """Update the weights from one step's batches."""
        optimizer.step(closure=closure)

    def require_finite(self) -> None:
        """Raise on every rank if a weight is not finite, so that such a state is never saved."""
        weights = [p.detach() for p in self.model.parameters() if p.requires_grad]
        _require(bool(ranks.whole(nn.utils.get_total_norm(weights)).isfinite()), self.global_step)

    def on_validation_start(self) -> None:
        self.validating, self.validated = [self.averaged()], 0

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        """The loss of the averaged weights. A sample gets the same time and noise in every validation."""
        x, condition, index = unpack(batch)
        if index is None:
            index = (
                self.validated + torch.arange(len(x), device=x.device)
            ) * self.trainer.world_size + self.global_rank
        self.validated += len(x)
        randomness = Randomness.of(0, index).fork("validation")
        self.meters["val"].add(*self.losses(self.validating[0], x, condition, randomness))

    def on_validation_epoch_end(self) -> None:
        metrics, self.validating = self.meters["val"].read("val"), []
        if metrics and not self.trainer.sanity_checking:
            self.trainer.callback_metrics["val/loss"] = torch.tensor(metrics["val/loss"])
            record(self.trainer, metrics, self.global_step)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.require_finite()
        checkpoint |= self.average.save()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.average.load(checkpoint)


def unpack(batch: Any) -> tuple[Tensor, Condition, Tensor | None]:
    """x, the condition, and the samples' indices if the loader gives them."""
    parts: list[Any] = [*batch, None, None] if isinstance(batch, list | tuple) else [batch, None, None]
    if not (isinstance(parts[0], Tensor) and parts[0].is_floating_point()):
        raise UserError(
            "A batch should be x or (x, condition), where x is a float tensor of about unit scale."
        )
    return parts[0], parts[1], parts[2]


def _seed_dropout_layers(seed: int, device: torch.device) -> None:
    """They draw from torch's own generator. Seeding it by step lets a resumed run repeat their draws."""
    (torch.cuda.manual_seed if device.type == "cuda" else torch.default_generator.manual_seed)(seed)


def _require(finite: bool, step: int) -> None:
    def stop() -> None:
        raise UserError(
            f"The loss or a weight became NaN or infinite by step {step}, so training stopped. The "
            "checkpoints so far are sound: lower optimizer.lr and run again. (A network of your own must "
            "handle null conditions, which are -1 or NaN; scoresteer.networks.Embedding does.)"
        )

    if not finite:
        ranks.first(stop)
