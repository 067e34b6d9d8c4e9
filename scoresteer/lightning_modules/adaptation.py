"""Denoising score matching over an adapter's weights alone."""

import torch
from torch import Tensor

from scoresteer.adapters.adapted import Adapted
from scoresteer.diffusion.conditions import Condition, fields
from scoresteer.diffusion.randomness import Randomness
from scoresteer.lightning_modules.dsm import ConditionalDSM
from scoresteer.lightning_modules.objective import Losses


class Adaptation(ConditionalDSM):
    """min over phi of E w(t) |D_{theta, phi}(x_t, t, y) - x_0|^2, for an `Adapted` model. theta stays frozen.

    A control or prompt image that the batch lacks is derived from the sample: from the condition's `pixels`
    if it has them, and otherwise from x, decoded.
    """

    def losses(self, model: Adapted, x: Tensor, condition: Condition, randomness: Randomness) -> Losses:  # type: ignore[override]
        given = fields(condition)
        if model.pictures:
            with torch.no_grad():
                complete = all(adapter.conditions[0] in given for adapter in model.pictures.values())
                pixels = given.get("pixels", x) if complete or "pixels" in given else model.decode(x)
                given = given | model.derive(pixels, given, randomness.fork("control").uniform([4]))
        given = {name: value for name, value in given.items() if name in model.conditions}
        return super().losses(model, x, given or None, randomness)

    def dropout(self, condition: Condition, draw: Tensor) -> Condition:
        """Controls always stay: without one a ControlNet is off, so there would be nothing to learn."""
        given = fields(condition)
        others = {name: value for name, value in given.items() if not name.startswith("control")}
        return given | fields(super().dropout(others, draw))
