"""The denoiser that a config describes."""

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor, nn

from scoresteer.diffusion.conditions import Condition, fields
from scoresteer.diffusion.denoiser import NetworkDenoiser, check_labels
from scoresteer.diffusion.schedules import SCHEDULES
from scoresteer.errors import UserError
from scoresteer.networks.autoencoder import Autoencoder
from scoresteer.networks.own import in_data_units, own_network
from scoresteer.networks.text import TextEncoder
from scoresteer.networks.transformer import Transformer
from scoresteer.networks.unet import UNet
from scoresteer.settings.model import Architecture, Signature


class Model(NetworkDenoiser):
    """One of our backbones, sized for the data. Its autoencoder and text encoder load on first use."""

    def __init__(self, architecture: Architecture, signature: Signature) -> None:
        shape, sizes = signature.shape, signature.sizes()
        network: nn.Module
        if architecture.network:
            network = own_network(architecture, signature)
        elif len(shape) != 3:
            raise UserError(
                f"The built-in backbones take samples of shape (C, H, W), not {shape}. "
                "Set model.network=file.py:Class."
            )
        elif architecture.backbone == "unet":
            network = UNet(shape, architecture.unet, **sizes)
        else:
            network = Transformer(shape, architecture.transformer, **sizes)
        super().__init__(
            network, shape, SCHEDULES[architecture.schedule], architecture.prediction, signature.classes
        )
        self.architecture = architecture
        self.signature, self.conditions = signature, signature.conditions

    def output(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        given = fields(condition)
        if self.architecture.bare_condition:
            return super().output(x, t, next(iter(given.values()), None))
        return super().output(x, t, given or None)

    # As cached properties, these two stay out of the state dict.
    @cached_property
    def autoencoder(self) -> Autoencoder | None:
        return Autoencoder(self.signature.autoencoder) if self.signature.autoencoder else None

    @cached_property
    def text_encoder(self) -> TextEncoder | None:
        name = self.signature.text_encoder
        return TextEncoder(name, self.signature.text_length) if name else None

    def decode(self, x: Tensor) -> Tensor:
        if self.signature.center:
            return in_data_units(x, self.signature)
        return x if self.autoencoder is None else self.autoencoder.to(x.device).decode(x)

    def read(self, words: Sequence[str]) -> Condition:
        """Prompts for a model conditioned on text, and otherwise class names or indices."""
        if "text" not in self.signature.conditions or self.text_encoder is None:
            return super().read(words)
        return {"text": self.text_encoder.to(self.device)(list(words))}

    def check(self, condition: Condition) -> None:
        sizes = self.signature.sizes()
        for name, value in fields(condition).items():
            if name not in sizes:
                takes = f"takes only {' and '.join(sizes)}" if sizes else "is unconditional"
                raise UserError(f"This model {takes}, so it cannot be given a {name}.")
            if name == "label":
                check_labels(value, sizes[name])
            elif (width := value.shape[-1] if value.ndim > 1 else 1) != sizes[name]:
                raise UserError(
                    f"This model's {name} has {sizes[name]} numbers, but the one given has {width}."
                )
