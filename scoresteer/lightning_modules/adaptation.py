"""Denoising score matching over an adapter's weights alone."""

import torch
from torch import Tensor

from scoresteer.adapters.adapted import Adapted
from scoresteer.diffusion.conditions import Condition, fields
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.randomness import Randomness
from scoresteer.errors import UserError
from scoresteer.lightning_modules.dsm import ConditionalDSM, Denoising


class Adaptation(ConditionalDSM):
    """min over phi of E w(t) |D_{theta, phi}(x_t, t, y) - x_0|^2, for an `Adapted` model. theta stays frozen.

    A control or prompt image that the batch lacks is derived from the sample: from the condition's `pixels`
    if it has them, and otherwise from x, decoded. The arguments are those of `ConditionalDSM`.
    """

    def denoise(self, model: Denoiser, x: Tensor, condition: Condition, randomness: Randomness) -> Denoising:
        if not isinstance(model, Adapted):
            raise UserError("ss.Adaptation trains an adapter. Give it an Adapted model, or set the key base.")
        given = fields(condition)
        if model.image_adapters:
            with torch.no_grad():
                draw = randomness.fork("control").uniform([4])
                given = given | model.derive(_pixels(model, x, given), given, draw)
        given = {name: value for name, value in given.items() if name in model.conditions}
        return super().denoise(model, x, given or None, randomness)

    def dropout(self, condition: Condition, draw: Tensor) -> Condition:
        """Controls always stay: without one a ControlNet is off, so there would be nothing to learn."""
        given = fields(condition)
        others = {name: value for name, value in given.items() if not name.startswith("control")}
        return given | fields(super().dropout(others, draw))


def _pixels(model: Adapted, x: Tensor, given: dict[str, Tensor]) -> Tensor:
    """Return the images to derive conditioning images from. If the batch lacks none, x is not decoded."""
    if "pixels" in given:
        return given["pixels"]
    if all(adapter.conditions[0] in given for adapter in model.image_adapters.values()):
        return x
    return model.decode(x)
