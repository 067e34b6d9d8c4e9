"""Learn Doob's h for a reward, and steer the base with it. Loading the result never loads the reward."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from scoresteer.models import pins
from scoresteer.models.steering import open_reward
from scoresteer.models.tasks import guides
from scoresteer.models.tasks.guides import base_of, check_data, encoder
from scoresteer.networks.predictor import LogH
from scoresteer.settings.config import Config
from scoresteer.settings.model import Signature
from scoresteer.steering.reward import as_event

if TYPE_CHECKING:
    from scoresteer.lightning_modules.objective import Objective

prepare, sweep = guides.prepare, partial(guides.guiding, "doob")


def build(config: Config, signature: Signature) -> LogH:
    base = base_of(config)
    check_data(base, signature)
    classes = signature.classes if config.h.labels == "all" else config.h.labels
    return LogH(base.shape, base.schedule, classes, encoder(config, base.shape, len(classes) or 1))


def objective(config: Config, model: LogH, **options: Any) -> "Objective":
    from scoresteer.lightning_modules.learned_h import LearnedH

    reward = open_reward(pins.reward_of(config), torch.device("cpu"))
    reward = as_event(reward) if config.h.event else reward
    return LearnedH(
        model, reward, config.h.temperature, base_of(config).decode, times=config.loss.times, **options
    )
