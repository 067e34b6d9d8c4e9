"""ControlNet (Zhang, Rao and Agrawala, 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from scoresteer.adapters import controls
from scoresteer.adapters.adapter import Call, Gain, ImageAdapter, on_device, require_network, scaled
from scoresteer.adapters.anatomy import anatomy_of, conventions_of, pixel_shape
from scoresteer.diffusion.denoiser import Denoiser, NetworkDenoiser
from scoresteer.errors import UserError
from scoresteer.networks.compiling import batch_varies
from scoresteer.settings import adaptation

DEFAULT = adaptation.ControlNet()


@dataclass
class ControlCall(Call):
    control: Tensor  # (B, 3, H, W)
    residuals: Sequence[Tensor] = ()  # for each exit, once the encoder has run


class ControlNet(ImageAdapter):
    """h <- h + Z(E(x + Z(control))): a trainable copy E of the encoder, between layers Z that start at zero.

    The condition `control` is (B, 1 or 3, H, W) in [-1, 1], of the decoded samples' size. Where it is null,
    the model is the base. The keywords are the keys of the config's `controlnet` section, with its limits.
    `settings` holds them.

    Args:
        base: The denoiser to adapt.
        control: `shards` if controls come with the data, or else how they are derived from an image:
            `edges`, `lowres` or `mask`. `auto` derives edges.
        factor: How many times coarser than the image a `lowres` control is.
        fade: The noise level above which the strength falls as 1 / level, or None for no fading.
    """

    settings: adaptation.ControlNet
    call: ControlCall | None

    def __init__(
        self,
        base: Denoiser,
        *,
        control: adaptation.Control = DEFAULT.control,
        factor: int = DEFAULT.factor,
        fade: adaptation.Fade = DEFAULT.fade,
    ) -> None:
        super().__init__(base, adaptation.ControlNet(control=control, factor=factor, fade=fade))
        base = require_network(base)
        shape = pixel_shape(base)
        self.encoder = anatomy_of(base).copy_encoder(shape[-1] // base.shape[-1])
        self.conditions = ("control",)
        self.size = shape[1:]
        self.from_data = control == "shards"
        self.image_shape = (3, *self.size) if self.from_data else shape

    def attach(self, network: nn.Module) -> None:
        network.get_submodule(self.encoder.entry).register_forward_pre_hook(self._encode, with_kwargs=True)
        for k, name in enumerate(self.encoder.exits):
            network.get_submodule(name).register_forward_pre_hook(partial(self._add_residual, k))

    def inner_modules(self) -> list[nn.Module]:
        return [self.encoder]

    def prepare(self, u: Tensor, given: dict[str, Tensor], gain: Gain) -> ControlCall | None:
        control = given.get("control")
        if control is None:
            return None
        present = ~control[:, 0, 0, 0].isnan()
        return ControlCall(on_device(gain, u) * present, control.nan_to_num().expand(-1, 3, -1, -1))

    def _encode(self, module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, object]) -> None:
        if self.call is not None:
            self.call.residuals = self.encoder(self.call.control, *args, **kwargs)
            batch_varies(self.call.residuals)

    def _add_residual(self, k: int, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if self.call is None:
            return None
        h = args[0].clone()
        residual = self.call.residuals[k]
        h[:, -residual.shape[1] :] += scaled(residual, self.call.gain)  # in a U-Net, the skip's channels
        return h, *args[1:]

    def check(self, given: dict[str, Tensor]) -> None:
        if "control" not in given:
            return
        shape = tuple(given["control"].shape[1:])
        if shape not in ((1, *self.size), (3, *self.size)):
            raise UserError(f"A control has 1 or 3 channels and the size {self.size}; got {shape}.")

    def derive(self, pixels: Tensor, draw: Tensor | None = None) -> Tensor:
        match self.settings.control:
            case "shards":
                raise UserError("This ControlNet takes its controls from the data, and this data has none.")
            case "lowres":
                return controls.lowres(pixels, self.settings.factor)
            case "mask":
                return controls.mask(pixels, draw)
            case _:
                return controls.edges(pixels)

    def convert(self, pixels: Tensor) -> Tensor:
        return pixels

    def adherence(self, samples: Tensor, condition: Tensor, real: Tensor) -> dict[str, Tensor]:
        """Return the RMS difference between the control and the sample's own, as a share of the range.

        How the shards' controls were made is unknown, so there the sample is compared with the real image.
        """
        difference = samples - real if self.from_data else self.derive(samples) - condition
        return {"control error": torch.square(difference).mean((1, 2, 3)).sqrt() / 2}

    def write_stock(self, base: NetworkDenoiser, out: Path) -> str | None:
        return conventions_of(base).write_controlnet(self.encoder, out)
