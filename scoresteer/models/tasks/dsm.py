"""Train a denoiser from scratch, and guide it with CFG."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from scoresteer.networks.model import Model
from scoresteer.networks.pretrained.latent import Latent
from scoresteer.settings.config import Config
from scoresteer.settings.evaluation import Sampling
from scoresteer.settings.model import Signature
from scoresteer.steering.sweep import Sweep, cfg_sweep

if TYPE_CHECKING:
    from scoresteer.lightning_modules.objective import Objective


def build(config: Config, signature: Signature) -> Model:
    return Model(config.model, signature)


def objective(config: Config, model: Model, **options: Any) -> "Objective":
    from scoresteer.lightning_modules.dsm import ConditionalDSM

    return ConditionalDSM(model, config.loss, **options)


def sweep(config: Config, model: Model, settings: Sampling) -> Sweep:
    guided = replace(cfg_sweep(model, settings), reusable=True)
    pretrained_null = any(isinstance(part, Latent) for part in model.modules())
    if config.loss.condition_dropout or pretrained_null:
        return guided
    return replace(guided, only=1.0)  # no null branch was trained
