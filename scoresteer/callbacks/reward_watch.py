"""Watching a fine-tuning run for reward hacking."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import wandb
from pytorch_lightning import Trainer
from pytorch_lightning.loggers import WandbLogger
from torch import Tensor

from scoresteer import ranks
from scoresteer.callbacks.preemption import vote
from scoresteer.callbacks.step import EachStep
from scoresteer.callbacks.wandb import harmless
from scoresteer.datamodules.prompts import Prompts
from scoresteer.diffusion.conditions import Condition, apply, fields
from scoresteer.diffusion.denoiser import Denoiser, class_indices
from scoresteer.diffusion.randomness import Randomness
from scoresteer.diffusion.sampling import fitting_batch, sample
from scoresteer.errors import UserError
from scoresteer.evaluation.features import Features, load_features
from scoresteer.evaluation.metrics import frechet_distance, square_root
from scoresteer.evaluation.progress import in_step
from scoresteer.evaluation.reference import reference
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

KL_SAMPLES = 64  # a path's KL varies little between samples, and costs two more runs of the sampler


class _Drawn(NamedTuple):
    features: Tensor
    logits: Tensor
    rewards: Tensor
    kl: Tensor
    previews: Tensor
    previewed: Tensor


class RewardWatch(EachStep):
    """Writes a `Check` and its samples to `out`: of the base, at `finetuning.watch_every`, and at the end.

    `settings` are the keys of the config's `evaluation` section. The Trainer's data module gives the
    conditions and the real images; `Prompts` have none, so the base's samples stand in. Samples 2k and
    2k + 1 share their condition. `on_check` runs on rank 0.
    """

    base: Check  # on rank 0, once training has begun

    def __init__(self, out: str | Path, on_check: Callable[[], None] | None = None, **settings: Any) -> None:
        self.out, self.on_check, self.settings = Path(out), on_check, Evaluation(**settings)
        self.features: Features | None = None

    def load(self, data: Any, device: torch.device) -> None:
        if data is None or (isinstance(data, Prompts) and self.settings.features == "classifier"):
            raise UserError(
                "RewardWatch needs a ShardDataModule, or Prompts and features other than classifier."
            )
        self.data = data
        if self.features is None:
            self.features = load_features(self.settings.features, self.settings.weights, data, device)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        super().on_train_start(trainer, module)
        self.begin(trainer, module)
        self.on_step(trainer, module)  # a resumed run may have been stopped in the middle of this check

    def begin(self, trainer: Trainer, module: Finetuning) -> None:
        """Measure the base, and drop the checks of lost steps or other settings: they would not compare."""
        self.load(trainer.datamodule, trainer.strategy.root_device)  # type: ignore[attr-defined]
        assert self.features is not None
        self.asked, self.real, self.checked = self.requests(module.model), None, trainer.global_step - 1
        if not isinstance(self.data, Prompts):
            self.real = reference(self.data, self.features, self.settings.reference_size, vote)
        self.protocol = self.settings.model_dump(include={"steps", "sampler", "seed", "n", "reference_size"})
        self.protocol |= {"features": self.features.digest, "shares": "reference"}
        for old in Check.readable_in(self.out) if trainer.is_global_zero else ():
            if old.step > trainer.global_step or old.protocol != self.protocol:
                old.delete(self.out)
        self.check(trainer, module, 0)

    def checkpoint_every(self, module: Any) -> int:
        """Return the checks' period: weights that passed a check must be there to go back to."""
        return module.finetuning.watch_every

    def on_step(self, trainer: Trainer, module: Any) -> None:
        if self.due(module.finetuning.watch_every):
            self.check(trainer, module, trainer.global_step)

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        if not hasattr(self, "asked"):  # the run had no steps left
            self.begin(trainer, module)
        if self.checked != trainer.global_step:
            self.check(trainer, module, trainer.global_step)

    def requests(self, model: Denoiser) -> Requests:
        n, data = self.settings.n, self.data
        if isinstance(data, Prompts):
            named = data.words and "text" not in model.conditions
            labels = class_indices(data.words, model.classes) if named else torch.tensor([-1])
            return Requests(labels[torch.arange(n) // 2 % len(labels)], lambda i: data.read(model, i // 2))
        wanted = tuple(name for name in model.conditions if name in data.info.conditions)
        single = requests(data, wanted, (n + 1) // 2, self.settings.reference_size)
        return Requests(single.labels[torch.arange(n) // 2], lambda index: single.condition(index // 2))

    def check(self, trainer: Trainer, module: Finetuning, step: int) -> None:
        model, (layout, rows), mine = module.averaged(), preview_layout(self.asked.labels), []
        classes = model.classes if isinstance(self.data, Prompts) else self.data.info.classes
        module.reward.to(model.device)
        chunk = self.settings.batch_size or fitting_batch(model)
        with nullcontext(model) if step else module.base(model) as sampled:
            for index in in_step(self.settings.n, chunk, vote, "Checking the reward"):
                mine.append(self.draw(module, sampled, index, layout, step))
        parts, self.checked = [part for rank in ranks.gather(mine) for part in rank], step

        def finish() -> None:
            drawn = _Drawn(*map(torch.cat, zip(*parts, strict=True)))
            found = self.judge(drawn, step, [classes[label] for label in rows])
            if step:
                found = found.model_copy(update={"base": self.base})
            else:
                self.base = found
            previews = drawn.previews[torch.searchsorted(drawn.previewed, layout)]
            save_sheet(found.file(self.out, "png"), previews, layout >= 0)
            write_json(found.file(self.out, "json"), found.model_dump())
            if step == trainer.global_step:
                self.publish(trainer, found)

        ranks.first(finish)

    @torch.no_grad()
    def draw(self, module: Finetuning, model: Denoiser, index: Tensor, layout: Tensor, step: int) -> _Drawn:
        assert self.features is not None
        given, condition = self.settings, apply(lambda v: v.to(model.device), self.asked.condition(index))
        module.reward.check(condition)
        x = sample(module.guided(model), index, condition, given.steps, given.seed, given.sampler, len(index))
        decoded = module.model.decode(x)
        images, rewards = to_pixels(decoded), module.score(decoded, condition)
        module.reward.verify()
        kl = self.divergence(module, model, index[index < KL_SAMPLES * bool(step)], condition)
        shown = torch.isin(index, layout)
        parts = (*self.features.extract(images), rewards, kl, images[shown], index[shown])
        return _Drawn(*(part.cpu() for part in parts))

    def divergence(self, module: Finetuning, model: Denoiser, index: Tensor, condition: Condition) -> Tensor:
        """The KLs of a chunk's first samples, whose indices these are."""
        if not len(index):
            return torch.zeros(0)
        first = {name: value[: len(index)] for name, value in fields(condition).items()} or None
        randomness = Randomness.of(self.settings.seed, index.to(model.device))
        with in_float32(model, model.device):
            paths = roll_out(module.guided(model), first, module.finetuning.steps, randomness)
        with module.base(model) as base, in_float32(base, model.device):
            return divergence(paths, module.guided(base))

    def judge(self, drawn: _Drawn, step: int, rows: list[str]) -> Check:
        assert self.features is not None
        values, agreement = drawn.features.double(), None
        if self.real:
            scores = self.real.scores(*drawn[:2], self.asked.labels, self.features.knows_classes)
            distance, agreement = scores.distance, scores.agreement
        else:
            if step == 0:
                self.moments = values.mean(0), square_root(values.T.cov())
            distance = frechet_distance(values, *self.moments).value if step else 0.0
        return Check(
            step=step,
            n=len(values),
            protocol=self.protocol,
            features=self.features.name,
            against="real images" if self.real else "the base's samples",
            reward=drawn.rewards.double().mean().item(),
            reward_std=drawn.rewards.double().std().item(),
            kl=drawn.kl.mean().item() if step else 0.0,
            diversity=values.diff(dim=0)[::2].square().sum(1).mean().item(),
            distance=distance,
            agreement=agreement,
            rows=rows,
        )

    def publish(self, trainer: Trainer, found: Check) -> None:
        base = self.base
        figures = {"mean": found.reward, "gain": found.gain(base), "diversity": found.variety(base)}
        figures |= found.model_dump(include={"kl", "distance", "agreement"}, exclude_none=True)
        record(trainer, {f"reward/{name}": value for name, value in figures.items()}, found.step)
        log.info("%s: %s.", f"Step {found.step:,}" if found.step else "The base", found.summary(base))
        if symptoms := found.symptoms(base):
            log.warning("Signs of reward hacking: %s.", "; ".join(symptoms))
        for logger in (logger for logger in trainer.loggers if isinstance(logger, WandbLogger)):
            with harmless("logging samples"):
                sheets = {"the base": base} | ({f"step {found.step}": found} if found.step else {})
                images = [wandb.Image(str(c.file(self.out, "png")), caption=k) for k, c in sheets.items()]
                media: dict[str, Any] = {"reward/samples": images}
                logger.log_metrics(media, found.step)
        if self.on_check:
            self.on_check()
