"""Fine-tune an adapter of a frozen base toward a reward. Loading the result never loads the reward."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from scoresteer import ranks
from scoresteer.adapters import Adapted
from scoresteer.errors import UserError
from scoresteer.models import pins
from scoresteer.models.bases import open_base, pin
from scoresteer.models.steering import open_reward
from scoresteer.models.tasks import adaptation
from scoresteer.networks.own import makes_arrays
from scoresteer.networks.pretrained.latent import StableDiffusion
from scoresteer.networks.pretrained.pipeline import UNetDenoiser
from scoresteer.records.reward_checks import FOLDER
from scoresteer.records.run import Run
from scoresteer.settings.config import Config
from scoresteer.settings.evaluation import Sampling
from scoresteer.settings.finetuning import NO_DATA, without_images
from scoresteer.settings.model import Signature
from scoresteer.steering.sweep import Sweep, cfg_sweep

if TYPE_CHECKING:
    from scoresteer.callbacks.reward_watch import RewardWatch
    from scoresteer.lightning_modules.objective import Objective

build = adaptation.build


class _Described(Signature):
    fingerprint: str


def prepare(config: Config, run: Run) -> Config:
    """The config with its base pinned, and with the scale at which that base is trained and evaluated."""
    assert config.data is not None
    changes: dict[str, Any] = {}
    if without_images(config.data.path):
        config = ranks.first(lambda: pin(config, run)[0])
        if config.evaluation.features == "classifier":  # it would have no images to learn from
            changes = {"features": "dinov2", "weights": "facebook/dinov2-small"}
    else:
        config = adaptation.prepare(config, run)
    return ranks.first(lambda: _suited_to_base(config, changes))


def _suited_to_base(config: Config, changes: dict[str, Any]) -> Config:
    """`changes` are to the evaluation. The scale stays None where there is nothing to guide by."""
    assert config.data is not None
    scale, opened = config.finetuning.scale, open_base(config)[0]
    has_null = not isinstance(opened.model, UNetDenoiser) and opened.sweep(config.evaluation).only is None
    if has_null and config.data.conditions != []:
        scale = scale or (5.0 if isinstance(opened.model, StableDiffusion) else 2.0)
        changes = changes | ({"scales": (scale,)} if config.evaluation.scales == (1.0,) else {})
    elif scale in (None, 1):
        scale = None
    else:
        raise UserError(f"finetuning.scale={scale:g} needs a condition, and a base that takes a null one.")
    if makes_arrays(opened.model):  # the checks are of images
        changes = changes | {"every": 0}
    finetuning = config.finetuning.model_copy(update={"scale": scale})
    evaluation = config.evaluation.model_copy(update=changes)
    return config.model_copy(update={"finetuning": finetuning, "evaluation": evaluation})


def prompts(config: Config) -> Any:
    """The data module of a config that names no images."""
    from scoresteer.datamodules.prompts import Prompts, read_prompts
    from scoresteer.datamodules.shards.manifest import key_of

    assert config.data is not None
    base, path = open_base(config)[0].model, config.data.path
    signature = adaptation.signature_of(base)
    words = list(signature.labels) if path == NO_DATA else read_prompts(Path(path))
    if path == NO_DATA and (others := set(base.conditions) - {"label"}):
        remedy = "a .txt file of prompts, or to shards" if "text" in others else "shards"
        raise UserError(f"The base is conditioned on {min(others)}. Set data.path to {remedy} that hold it.")
    if words and "text" not in base.conditions:
        try:
            base.check(base.read(words))
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
    data = Prompts(words, config.data.batch_size, config.seed)
    data.info = _Described(**signature.model_dump(), fingerprint=key_of(*words))
    return data


def objective(config: Config, model: Adapted, **options: Any) -> "Objective":
    from scoresteer.lightning_modules import adjoint, ddpo, draft

    reward = ranks.leading(lambda: open_reward(pins.reward_of(config), torch.device("cpu")))
    options |= {"finetuning": config.finetuning}
    if config.task == "ddpo":
        return ddpo.DDPO(model, reward, config.ddpo, **options)
    if config.task == "draft":
        return draft.DRaFT(model, reward, config.draft, **options)
    return adjoint.AdjointMatching(model, reward, **options)


def watch(config: Config, run: Run, on_check: Callable[[], None]) -> "RewardWatch":
    from scoresteer.callbacks.reward_watch import RewardWatch

    return RewardWatch(run.path / FOLDER, on_check, **config.evaluation.model_dump())


def sweep(config: Config, model: Adapted, settings: Sampling) -> Sweep:
    guided = replace(cfg_sweep(model, settings), reusable=True)
    scale = config.finetuning.scale
    return replace(guided, usual=scale) if scale else replace(guided, only=1.0, usual=1.0)
