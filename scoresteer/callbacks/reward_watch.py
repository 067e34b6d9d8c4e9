"""Watching a fine-tuning run for reward hacking."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import wandb
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.loggers import WandbLogger
from torch import Tensor

from scoresteer import ranks
from scoresteer.callbacks.preemption import vote
from scoresteer.callbacks.step import EachStep
from scoresteer.callbacks.wandb import harmless
from scoresteer.datamodules.prompts import Prompts
from scoresteer.datamodules.shard_datamodule import ShardDataModule
from scoresteer.diffusion.conditions import Condition, apply, fields
from scoresteer.diffusion.denoiser import Denoiser, class_indices
from scoresteer.diffusion.randomness import Randomness
from scoresteer.diffusion.sampling import sample
from scoresteer.errors import UserError
from scoresteer.evaluation.fast_sampling import common_batch
from scoresteer.evaluation.features import Features, load_features
from scoresteer.evaluation.metrics import frechet_distance, square_root
from scoresteer.evaluation.progress import in_step
from scoresteer.evaluation.reference import Reference, reference
from scoresteer.evaluation.requests import Requests, requests
from scoresteer.evaluation.sheets import preview_layout, save_sheet
from scoresteer.files import write_json
from scoresteer.lightning_modules.finetuning import Finetuning
from scoresteer.networks.hardware import in_float32
from scoresteer.optim.logs import record
from scoresteer.pixels import to_pixels
from scoresteer.records.reward_checks import Check
from scoresteer.settings.evaluation import Evaluation
from scoresteer.steering.paths import divergence, roll_out

log = logging.getLogger(__name__)

DEFAULT = Evaluation()
KL_SAMPLES = 64  # a path's KL varies little between samples, and costs two more runs of the sampler


class _Drawn(NamedTuple):
    """What some samples gave, on the CPU."""

    features: Tensor
    logits: Tensor
    rewards: Tensor
    kl: Tensor  # of those among the first KL_SAMPLES
    previews: Tensor  # the images that the sheet shows
    preview_indices: Tensor


def _finetuning(module: LightningModule) -> Finetuning:
    if not isinstance(module, Finetuning):
        raise UserError(f"RewardWatch needs an ss.Finetuning, and {type(module).__name__} is none.")
    return module


class RewardWatch(EachStep):
    """Checks for reward hacking: on the base, every `finetuning.watch_every` steps, and at the end.

    The Trainer's DataModule gives the conditions and the real images. `Prompts` have no images, so the
    base's samples stand in. Samples 2k and 2k + 1 share their condition.

    Args:
        out: The folder for each `Check` and its sheet of samples.
        on_check: Called on rank 0 after each check.

    The other arguments are the keys of the config's `evaluation` section.
    """

    base: Check  # on rank 0, once training has begun

    def __init__(
        self,
        out: str | Path,
        on_check: Callable[[], None] | None = None,
        *,
        n: int = DEFAULT.n,
        steps: int = DEFAULT.steps,
        sampler: str = DEFAULT.sampler,
        seed: int = DEFAULT.seed,
        batch_size: int | None = None,
        features: str = DEFAULT.features,
        weights: str | None = None,
        reference_size: int | None = None,
    ) -> None:
        sampling = {"n": n, "steps": steps, "sampler": sampler, "seed": seed, "batch_size": batch_size}
        scoring = {"features": features, "weights": weights, "reference_size": reference_size}
        self.out = Path(out)
        self.on_check = on_check
        self.settings = Evaluation.given(sampling | scoring)
        self.features: Features | None = None
        self.checked_step: int | None = None  # None until training has begun

    def load(self, data: object, device: torch.device) -> None:
        """Take the DataModule, and load the feature extractor unless it has been set."""
        lacks_images = isinstance(data, Prompts) and self.settings.features == "classifier"
        if lacks_images or not isinstance(data, ShardDataModule | Prompts):
            raise UserError(
                "RewardWatch needs a ShardDataModule, or Prompts and features other than classifier."
            )
        self.data = data
        if self.features is None:
            images = data if isinstance(data, ShardDataModule) else None
            self.features = load_features(self.settings.features, self.settings.weights, images, device)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        super().on_train_start(trainer, module)
        self.begin(trainer, _finetuning(module))
        self.on_step(trainer, module)  # a resumed run may have been stopped in the middle of this check

    def begin(self, trainer: Trainer, module: Finetuning) -> None:
        """Measure the base, and drop the checks of lost steps or other settings: they would not compare."""
        self.load(trainer.datamodule, trainer.strategy.root_device)  # type: ignore[attr-defined]
        assert self.features is not None
        self.requested = self.requests(module.model)
        self.real: Reference | None = None
        if isinstance(self.data, ShardDataModule):
            self.real = reference(self.data, self.features, self.settings.reference_size, vote)
        self.protocol = self.settings.model_dump(include={"steps", "sampler", "seed", "n", "reference_size"})
        self.protocol |= {"features": self.features.digest, "shares": "reference"}
        if trainer.is_global_zero:
            for old in Check.readable_in(self.out):
                if old.step > trainer.global_step or old.protocol != self.protocol:
                    old.delete(self.out)
        self.check(trainer, module, 0)

    def checkpoint_every(self, module: LightningModule) -> int:
        """Return the checks' period: weights that passed a check must be there to go back to."""
        return _finetuning(module).finetuning.watch_every

    def on_step(self, trainer: Trainer, module: LightningModule) -> None:
        if self.due(self.checkpoint_every(module)):
            self.check(trainer, _finetuning(module), trainer.global_step)

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.checked_step is None:  # the run had no steps left
            self.begin(trainer, _finetuning(module))
        if self.checked_step != trainer.global_step:
            self.check(trainer, _finetuning(module), trainer.global_step)

    def requests(self, model: Denoiser) -> Requests:
        """Return the conditions of the n samples, each one twice in a row."""
        n = self.settings.n
        data = self.data
        pairs = torch.arange(n) // 2
        if isinstance(data, Prompts):
            are_classes = data.words and "text" not in model.conditions
            labels = class_indices(data.words, model.classes) if are_classes else torch.tensor([-1])
            return Requests(labels[pairs % len(labels)], lambda index: data.read(model, index // 2))
        wanted = tuple(name for name in model.conditions if name in data.info.conditions)
        single = requests(data, wanted, (n + 1) // 2, self.settings.reference_size)
        return Requests(single.labels[pairs], lambda index: single.condition(index // 2))

    def check(self, trainer: Trainer, module: Finetuning, step: int) -> None:
        """Sample from the EMA, or at step 0 from the base, and write the check. Every rank must call it."""
        model = module.averaged()
        module.reward.to(model.device)
        layout, row_labels = preview_layout(self.requested.labels)
        classes = model.classes if isinstance(self.data, Prompts) else self.data.info.classes
        chunk = self.settings.batch_size or common_batch(model)
        with nullcontext(model) if step else module.base(model) as sampled:
            chunks = in_step(self.settings.n, chunk, vote, "Checking the reward")
            own = [self.draw(module, sampled, index, layout, step) for index in chunks]
        parts = [part for of_rank in ranks.gather(own) for part in of_rank]
        self.checked_step = step

        def finish() -> None:
            drawn = _Drawn(*map(torch.cat, zip(*parts, strict=True)))
            check = self.measure(drawn, step, [classes[label] for label in row_labels])
            if step:
                check = check.model_copy(update={"base": self.base})
            else:
                self.base = check
            previews = drawn.previews[torch.searchsorted(drawn.preview_indices, layout)]
            save_sheet(check.file(self.out, "png"), previews, layout >= 0)
            write_json(check.file(self.out, "json"), check.model_dump())
            if step == trainer.global_step:
                self.publish(trainer, check)

        ranks.first(finish)

    @torch.no_grad()
    def draw(self, module: Finetuning, model: Denoiser, index: Tensor, layout: Tensor, step: int) -> _Drawn:
        """Draw and measure the samples numbered `index`. `layout` holds the numbers that the sheet shows."""
        assert self.features is not None
        settings = self.settings
        condition = apply(lambda value: value.to(model.device), self.requested.condition(index))
        module.reward.check(condition)
        x = sample(
            module.guided(model),
            index,
            condition,
            settings.steps,
            settings.seed,
            settings.sampler,
            len(index),
        )
        decoded = module.model.decode(x)
        images = to_pixels(decoded)
        rewards = module.score(decoded, condition)
        module.reward.verify()
        kl = self.divergence(module, model, index[index < KL_SAMPLES], condition) if step else torch.zeros(0)
        shown = torch.isin(index, layout)
        parts = (*self.features.extract(images), rewards, kl, images[shown], index[shown])
        return _Drawn(*(part.cpu() for part in parts))

    def divergence(self, module: Finetuning, model: Denoiser, index: Tensor, condition: Condition) -> Tensor:
        """Return the KLs of a chunk's first samples, whose numbers are `index`."""
        if not len(index):
            return torch.zeros(0)
        first = {name: value[: len(index)] for name, value in fields(condition).items()} or None
        randomness = Randomness.of(self.settings.seed, index.to(model.device))
        with in_float32(model, model.device):
            paths = roll_out(module.guided(model), first, module.finetuning.steps, randomness)
        with module.base(model) as base, in_float32(base, model.device):
            return divergence(paths, module.guided(base))

    def measure(self, drawn: _Drawn, step: int, rows: list[str]) -> Check:
        """Return the figures of all the samples. `rows` are the classes of the sheet's rows."""
        assert self.features is not None
        features = drawn.features.double()
        agreement = None
        if self.real:
            scores = self.real.scores(
                drawn.features, drawn.logits, self.requested.labels, self.features.knows_classes
            )
            distance = scores.distance
            agreement = scores.agreement
        elif step == 0:
            self.base_moments = features.mean(0), square_root(features.T.cov())
            distance = 0.0
        else:
            distance = frechet_distance(features, *self.base_moments).value
        return Check(
            step=step,
            n=len(features),
            protocol=self.protocol,
            features=self.features.name,
            against="real images" if self.real else "the base's samples",
            reward=drawn.rewards.double().mean().item(),
            reward_std=drawn.rewards.double().std().item(),
            kl=drawn.kl.mean().item() if step else 0.0,
            diversity=features.diff(dim=0)[::2].square().sum(1).mean().item(),
            distance=distance,
            agreement=agreement,
            rows=rows,
        )

    def publish(self, trainer: Trainer, check: Check) -> None:
        """Send a check to the loggers and the terminal."""
        base = self.base
        figures = {"mean": check.reward, "gain": check.gain(base), "diversity": check.variety(base)}
        figures |= check.model_dump(include={"kl", "distance", "agreement"}, exclude_none=True)
        record(trainer, {f"reward/{name}": value for name, value in figures.items()}, check.step)
        log.info("%s: %s.", f"Step {check.step:,}" if check.step else "The base", check.summary(base))
        symptoms = check.symptoms(base)
        if symptoms:
            log.warning("Signs of reward hacking: %s.", "; ".join(symptoms))
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                self._log_sheets(logger, check)
        if self.on_check:
            self.on_check()

    def _log_sheets(self, logger: WandbLogger, check: Check) -> None:
        sheets = {"the base": self.base.file(self.out, "png")}
        if check.step:
            sheets[f"step {check.step}"] = check.file(self.out, "png")
        with harmless("logging samples"):
            images = [wandb.Image(str(path), caption=caption) for caption, path in sheets.items()]
            media: dict[str, Any] = {"reward/samples": images}
            logger.log_metrics(media, check.step)
