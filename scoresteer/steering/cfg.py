"""Classifier-free guidance (Ho and Salimans, 2022), within an interval (Kynkaanniemi et al., 2024)."""

import math

import torch
from torch import Tensor

from scoresteer.diffusion.conditions import Condition, per_sample, unguided, with_null
from scoresteer.diffusion.denoiser import Denoiser, Guided
from scoresteer.errors import UserError


def strength(scale: float, interval: tuple[float, float] | None) -> tuple[float, float, float]:
    """The checked scale, and the lowest and highest noise level at which it applies."""
    low, high = interval or (0.0, math.inf)
    if not (math.isfinite(scale) and scale >= 0):
        raise UserError(f"scale={scale}: it should be at least 0 (0 is unconditional, 1 conditional).")
    if not 0 <= low < high:
        raise UserError(f"interval={interval}: give two noise levels, with 0 <= low < high.")
    return float(scale), low, high


class CFG(Guided):
    """D = D_null + scale (D_y - D_null). Scale 0 is unconditional, 1 conditional; the paper's w is scale - 1.

    The scale is 1 wherever the noise level sigma / alpha lies outside `interval`. Both branches share one
    batch, and one alone runs where the other has no effect. Other scales than 0 and 1 sample no exact tilt.
    """

    def __init__(self, base: Denoiser, scale: float, interval: tuple[float, float] | None = None) -> None:
        super().__init__(base)
        self.scale, self.low, self.high = strength(scale, interval)

    def forward(self, x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
        level = self.schedule.level(t)
        scale = 1 + (self.scale - 1) * ((self.low <= level) & (level <= self.high)).to(x.dtype)
        shared = t.ndim == 0  # then the scale is on the host, and free to read
        if condition is None or self.scale == 1 or (shared and scale == 1):
            return self.base(x, t, condition)
        if shared and scale == 0:
            return self.base(x, t, unguided(condition) or None)
        both = self.base(torch.cat([x, x]), t if shared else torch.cat([t, t]), with_null(condition))
        conditional, null = both.chunk(2)
        return null + per_sample(scale, x) * (conditional - null)
