"""ControlNet (Zhang, Rao and Agrawala, 2023)."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from scoresteer.adapters import controls
from scoresteer.adapters.adapter import Call, Gain, ImageAdapter, scaled
from scoresteer.adapters.anatomy import kind_of, pixel_shape
from scoresteer.adapters.encoders import COPIES
from scoresteer.errors import UserError
from scoresteer.settings import adaptation


class ControlNet(ImageAdapter):
    """h <- h + Z(E(x + Z(control))): a trainable copy E of the encoder, between layers Z that start at zero.

    The condition `control` is (B, 1 or 3, H, W) in [-1, 1], of the decoded samples' size. Where it is null,
    the model is the base. `settings` are the keys of the config's `controlnet` section.
    """

    settings: adaptation.ControlNet

    def __init__(self, base: Any, **settings: Any) -> None:
        self.settings = adaptation.ControlNet(**settings)
        super().__init__(base, self.settings)
        if (kind := kind_of(base.network)) not in COPIES:
            raise UserError(
                f"ControlNet cannot copy the encoder of this {type(base.network).__name__}. It knows "
                f"these of scoresteer and diffusers: {', '.join(COPIES)}."
            )
        self.conditions, self.size = ("control",), pixel_shape(base)[1:]
        self.from_data = self.settings.control == "shards"
        self.picture_shape = (3, *self.size) if self.from_data else pixel_shape(base)
        self.encoder = COPIES[kind](base.network, self.size[0] // base.shape[1])

    def attach(self, network: nn.Module) -> None:
        network.get_submodule(self.encoder.entry).register_forward_pre_hook(self._encode, with_kwargs=True)
        for k, name in enumerate(self.encoder.exits):
            network.get_submodule(name).register_forward_pre_hook(partial(self._join, k))

    def prepare(self, u: Tensor, given: dict[str, Tensor], gain: Gain) -> Call:
        if (control := given.get("control")) is None:
            return Call()
        present = ~control[:, 0, 0, 0].isnan()
        return Call(control=control.nan_to_num().expand(-1, 3, -1, -1), gain=gain * present)

    def _encode(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if self.call:
            self.call["residuals"] = self.encoder(self.call["control"], *args, **kwargs)

    def _join(self, k: int, module: nn.Module, args: tuple) -> tuple | None:
        if not self.call:
            return None
        h, residual = args[0].clone(), self.call["residuals"][k]
        h[:, -residual.shape[1] :] += scaled(residual, self.call["gain"])  # in a U-Net, the skip's channels
        return h, *args[1:]

    def check(self, given: dict[str, Tensor]) -> None:
        if "control" in given and (shape := given["control"].shape[1:]) not in [
            (c, *self.size) for c in (1, 3)
        ]:
            raise UserError(f"A control has 1 or 3 channels and the size {self.size}; got {tuple(shape)}.")

    def derive(self, pixels: Tensor, draw: Tensor | None = None) -> Tensor:
        match self.settings.control:
            case "shards":
                raise UserError("This ControlNet takes its controls from the data, and this data has none.")
            case "lowres":
                return controls.lowres(pixels, self.settings.factor)
            case "mask":
                return controls.mask(pixels, draw)
        return controls.edges(pixels)

    def convert(self, pixels: Tensor) -> Tensor:
        return pixels

    def adherence(self, samples: Tensor, condition: Tensor, real: Tensor) -> dict[str, Tensor]:
        """The RMS difference between the control and the sample's own, as a share of the range.

        How the shards' controls were made is unknown, so there the sample is compared with the real image.
        """
        found, wanted = (samples, real) if self.from_data else (self.derive(samples), condition)
        return {"control error": torch.square(found - wanted).mean((1, 2, 3)).sqrt() / 2}
