"""What the tasks that train a guide share. The base gives the schedule and samples, and is never saved."""

from collections.abc import Sequence

from scoresteer import ranks
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.errors import UserError
from scoresteer.models import bases
from scoresteer.models.loading import open_on_every_rank
from scoresteer.models.steering import as_denoiser, steered_sweep
from scoresteer.networks.hardware import prepare_for_sampling
from scoresteer.networks.predictor import Encoder, Predictor
from scoresteer.records.run import Run
from scoresteer.settings.config import Config
from scoresteer.settings.evaluation import Sampling
from scoresteer.settings.model import Signature
from scoresteer.settings.steering import METHODS, Steering
from scoresteer.steering.guide import check_classes
from scoresteer.steering.sweep import Sweep


def prepare(config: Config, run: Run) -> Config:
    """The config with its base pinned. A run that began without a pin, as in release 0.1, goes on so."""

    def pinned() -> Config:
        unpinned = run.checkpoints() and not run.describe()["config"]["base_digest"]
        return config if unpinned else bases.pin(config, run)[0]

    return ranks.first(pinned)


def base_of(config: Config) -> Denoiser:
    return as_denoiser(bases.open_base(config)[0].model, f"base={config.base}")


def check_data(base: Denoiser, signature: Signature, *shapes: Sequence[int]) -> None:
    """Refuse data of another shape than these or the base's, or of other classes."""
    if signature.shape not in (base.shape, *shapes):
        raise UserError(
            f"The data has shape {signature.shape}, and the base {base.shape}. Set data.size, data.channels "
            "and data.autoencoder to those that the base was trained with."
        )
    check_classes(base, signature.classes, "The data")


def encoder(config: Config, shape: Sequence[int], outputs: int) -> Encoder:
    return Encoder(shape, outputs, **config.predictor.model_dump())


def guiding(method: str, config: Config, guide: Predictor, settings: Sampling) -> Sweep:
    """The pinned base, steered by the guide."""
    if (needed := METHODS[method].sampler) not in (None, settings.sampler):
        raise UserError(f"This guide always samples by {needed}, not by {settings.sampler}.")
    base = open_on_every_rank(*bases.source(config), guide.bias.device).model
    bases.verify(config, base, config.base)
    prepare_for_sampling(base, str(config.trainer.precision), guide.bias.device)
    return steered_sweep(base, guide, Steering.model_validate({"method": method, "guide": "own"}), settings)
