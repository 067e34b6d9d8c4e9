"""Train a predictor of labels or vectors on clean images, and steer the base by universal guidance."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from scoresteer.errors import UserError
from scoresteer.models.tasks import guides
from scoresteer.models.tasks.guides import base_of, check_data, encoder
from scoresteer.networks.predictor import Predictor
from scoresteer.settings.config import Config
from scoresteer.settings.model import Signature

if TYPE_CHECKING:
    from scoresteer.lightning_modules.objective import Objective

prepare, sweep = guides.prepare, partial(guides.guiding, "universal")


def build(config: Config, signature: Signature) -> Predictor:
    base = base_of(config)
    shape = tuple(base.decode(torch.zeros(1, *base.shape)).shape[1:])
    check_data(base, signature, shape)
    targets = [name for name in ("label", "vector") if name in signature.conditions]
    if len(targets) != 1:
        raise UserError(
            f"A predictor learns one target, and the data gives {' and '.join(targets) or 'none'}. "
            "Set data.conditions to [label] or [vector]."
        )
    classes = signature.classes if targets == ["label"] else ()
    outputs = len(classes) or signature.vector_dim
    return Predictor(shape, outputs, None, classes, encoder(config, shape, outputs))


def objective(config: Config, model: Predictor, **options: Any) -> "Objective":
    from scoresteer.lightning_modules.predictors import CleanPredictor

    base = base_of(config)
    return CleanPredictor(model, lambda x: x if x.shape[1:] == model.shape else base.decode(x), **options)
