"""Adaptive projected guidance (Sadat, Hilliges and Weber, 2025)."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from scoresteer.diffusion.conditions import Condition, per_sample
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.errors import UserError
from scoresteer.settings.section import Positive, Section
from scoresteer.steering.cfg import CFG
from scoresteer.steering.rule import rule_method


class Options(Section):
    eta: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The weight of the update's part along the conditional estimate, which saturates colours. CFG has 1."""
    max_rms: Positive | None = None
    """A cap on the update's root mean square: the paper's radius over the root of the sample's size."""
    momentum: Annotated[float, Field(gt=-1, lt=1)] = 0.0
    """The weight of the last step's update in this one. The paper takes -0.75 to -0.5."""


DEFAULTS = Options()


class APG(CFG):
    """D = D_y + (scale - 1) (orthogonal + eta parallel), for the parts of D_y - D_null across and along D_y.

    Before the update is split, it gains `momentum` times that of the step before, and is then shrunk to a
    root mean square of at most `max_rms`. With eta = 1 and neither of those, this is CFG.
    """

    convention = "c + (scale - 1) (c - u, with its part along c times eta): 1 is conditional, as in CFG"
    scales = (1, 2, 4, 8)
    neutral_scale = 1.0
    Options = Options

    def __init__(
        self,
        base: Denoiser,
        scale: float,
        interval: tuple[float, float] | None = None,
        eta: float = DEFAULTS.eta,
        max_rms: float | None = DEFAULTS.max_rms,
        momentum: float = DEFAULTS.momentum,
    ) -> None:
        super().__init__(base, scale, interval)
        self.options = Options(eta=eta, max_rms=max_rms, momentum=momentum)
        self.last_time = 0.0
        self.last_update: Tensor | float = 0.0
        self.carried: Tensor | float = 0.0  # the update of the step before `last_time`

    def forward(self, x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
        scale = self.scale_at(t, x)
        if condition is None or self.scale == 1 or (t.ndim == 0 and scale == 1):
            self.last_time = 0.0
            return self.base(x, t, condition)
        conditional, null = self.branches(x, t, condition)
        update = conditional - null
        if self.options.momentum:
            update = self._with_momentum(update, t)
        if self.options.max_rms:
            update = update * (self.options.max_rms / _mean(update.square()).sqrt()).clamp(max=1)
        size = _mean(conditional.square()).clamp(min=torch.finfo(x.dtype).tiny)
        parallel = _mean(update * conditional) / size * conditional
        return conditional + (scale - 1) * (update - (1 - self.options.eta) * parallel)

    def _with_momentum(self, update: Tensor, t: Tensor) -> Tensor:
        """Add the last step's update. A second call at one time, as Heun's method makes, is the same step."""
        if t.ndim:
            raise UserError("Momentum follows a sampler's steps, so it needs one time for the whole batch.")
        time = t.item()
        if time > self.last_time:  # a new batch has begun
            self.carried = 0.0
        elif time < self.last_time:
            self.carried = self.last_update
        self.last_time = time
        self.last_update = update + self.options.momentum * self.carried
        return self.last_update


def _mean(values: Tensor) -> Tensor:
    """Return each sample's mean, shaped to broadcast over the samples."""
    return per_sample(values.reshape(len(values), -1).mean(1), values)


METHOD = rule_method(APG, "apg")
