"""What every objective shares: randomness, optimiser, schedule, average, logging and guards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn

from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.randomness import Randomness
from scoresteer.errors import UserError
from scoresteer.networks.hardware import prepare_for_sampling, reduced_dtype, set_autocast
from scoresteer.optim import owned
from scoresteer.optim.ema import Average
from scoresteer.optim.meter import Meter
from scoresteer.optim.muon import Muon
from scoresteer.optim.norms import clip, total_norm
from scoresteer.optim.overflow import Diverged, Journal, RunningStatistics, Step
from scoresteer.optim.schedule import Budget, learning_rate
from scoresteer.optim.sharding import arrange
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
    A subclass's own parameters and submodules are trained and saved too, but are no part of the model or of
    its EMA.
    """

    watched = "loss"  # the figure of `losses` whose lasting rise means that training has diverged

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
        self.meters = {"train": Meter(finite_only=True), "val": Meter()}
        self.journal = Journal()
        self.on_review: Callable[[list[Step]], None] | None = None  # it runs on rank 0
        self.progress, self.samples_per_step, self.arranged = 0.0, 0, False
        self.latest: dict[str, float] = {}
        self.validating: list[nn.Module] = []  # in a list, so that it does not become a submodule

    def losses(self, model: Any, x: Tensor, condition: Condition, randomness: Randomness) -> Losses:
        """The per-sample loss of `model`, which is `self.model` in training and its average in validation."""
        raise NotImplementedError

    def tolerated_rise(self) -> float:
        """Return the rise of the `watched` figure that is never a divergence. Data is of unit scale."""
        return 0.5

    def owned_state(self) -> dict[str, Tensor]:
        """Return the trainable parameters and the buffers that are the objective's, and not the model's."""
        return owned.owned_state(self, self.model)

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
        randomness = Randomness.of(self.seed, position).fork("train", self.global_step)
        if batch_idx % accumulate == 0:
            self.statistics.remember()
        with _seeded(hash((self.seed, self.global_step, part)) % 2**63, x.device):
            values, fraction = self.losses(self.model, x, condition, randomness)
        self.journal.add_values(self.global_step + 1, part, values[self.watched])
        self.meters["train"].add(values, fraction)
        return values["loss"].mean()

    def configure_model(self) -> None:
        if not self.arranged and self._trainer:
            arrange(self.model, self.execution, self.trainer.strategy.root_device, self.device_mesh)
            self.arranged = True

    def configure_optimizers(self) -> Muon:
        self.average.start()
        self.statistics = RunningStatistics(self)
        # DDP keeps all of this module in step over the ranks. FSDP knows of the model alone.
        self.unmanaged = [] if self.device_mesh is None else list(self.owned_state().values())
        owned.broadcast(self.unmanaged)
        dtype = reduced_dtype(str(self.trainer.precision), self.trainer.strategy.root_device)
        return Muon(self, self.optimizer_settings, dtype)

    def on_train_start(self) -> None:
        self.budget = Budget(self.trainer)
        self.progress = self.budget.spent(self.global_step)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """Clip the gradients, and have the optimiser skip an update whose gradients are not finite."""
        owned.average_gradients(self.unmanaged)
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        limit = self.optimizer_settings.clip if gradient_clip_val is None else gradient_clip_val
        norm = clip([p.grad for p in parameters if p.grad is not None], limit)
        self.meters["train"].add({"gradient_norm": norm[None]})
        optimizer.skip = skip = ~norm.isfinite()
        step = self.global_step + 1
        if getattr(self.trainer.precision_plugin, "scaler", None):  # it finds its scale by overflowing
            skip = skip & self.journal.overflowed(step)
        self.statistics.restore_if(skip)
        self.journal.add_skip(step, skip)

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
            self.review()  # from here on the host waits for the device
            self.latest = self.meters["train"].read("train")
            record(self.trainer, self.latest | {"train/lr": rate}, step)

    def descend(self, optimizer: Any, closure: Any) -> None:
        """Update the weights from one step's batches."""
        optimizer.step(closure=closure)

    def review(self) -> None:
        """Read the steps since the last review, and stop if most were skipped. Every rank must call it."""
        if not self.journal.unread:
            return
        last = max(self.journal.unread)
        steps = self.journal.read()
        skipped = sum(step.skipped for step in steps)
        if skipped:
            record(self.trainer, {"train/skipped_steps": skipped}, last)
        if steps and self.on_review:
            self.on_review(steps)
        if self.journal.hopeless(finished=self.progress >= 1):
            raise Diverged(
                f"The loss or its gradient was NaN or infinite in most steps up to step {last:,}. Lower "
                "optimizer.lr and run again. (A network of your own must handle null conditions, which are "
                "-1 or NaN; scoresteer.networks.Embedding does.)"
            )

    def require_finite(self) -> None:
        """Raise on every rank if a weight is not finite, so that such a state is never saved."""
        if not total_norm(p.detach() for p in self.parameters() if p.requires_grad).isfinite():
            raise Diverged(
                f"A weight became NaN or infinite by step {self.global_step:,}. Lower optimizer.lr and run "
                "again."
            )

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


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's own generators for a while, and then put them back as they were.

    Dropout layers draw from them, so a seed for each step lets a resumed run repeat their draws.
    """
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.manual_seed(seed)
        yield
