"""Train a noisy classifier on the base's schedule, and guide the base with it."""

from functools import partial
from typing import TYPE_CHECKING, Any

from scoresteer.errors import UserError
from scoresteer.models.tasks import guides
from scoresteer.models.tasks.guides import base_of, check_data, encoder
from scoresteer.networks.predictor import Predictor
from scoresteer.settings.config import Config
from scoresteer.settings.model import Signature

if TYPE_CHECKING:
    from scoresteer.lightning_modules.objective import Objective

prepare, sweep = guides.prepare, partial(guides.guiding, "classifier")


def build(config: Config, signature: Signature) -> Predictor:
    base, count = base_of(config), len(signature.classes)
    check_data(base, signature)
    if "label" not in signature.conditions or count < 2:
        raise UserError("A classifier needs labels of two or more classes. Set data.path to labelled shards.")
    return Predictor(base.shape, count, base.schedule, signature.classes, encoder(config, base.shape, count))


def objective(config: Config, model: Predictor, **options: Any) -> "Objective":
    from scoresteer.lightning_modules.predictors import NoisyClassifier

    return NoisyClassifier(model, config.loss.times, **options)
