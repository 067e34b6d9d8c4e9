"""Guidance by a worse version of the model itself (Karras et al., 2024)."""

from torch import Tensor

from scoresteer.diffusion.conditions import Condition, per_sample
from scoresteer.diffusion.denoiser import Denoiser, Guided
from scoresteer.steering.cfg import strength
from scoresteer.steering.guide import check_classes, check_partner


class Autoguidance(Guided):
    """D = D_guide + scale (D_base - D_guide), both given the condition. Scale 1 is the base.

    The guide is an earlier checkpoint or a smaller model. The scale is 1 at noise levels outside `interval`.
    """

    def __init__(
        self, base: Denoiser, guide: Denoiser, scale: float, interval: tuple[float, float] | None = None
    ) -> None:
        super().__init__(base)
        check_partner(base, guide, "The guiding model")
        check_classes(base, guide.classes, "The guiding model")
        self.guide = guide.to(base.device)
        self.scale, self.low, self.high = strength(scale, interval)

    def forward(self, x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
        level = self.schedule.level(t)
        extra = (self.scale - 1) * ((self.low <= level) & (level <= self.high)).to(x.dtype)
        clean = self.base(x, t, condition)
        if self.scale == 1 or (t.ndim == 0 and extra == 0):
            return clean
        return clean + per_sample(extra, x) * (clean - self.guide(x, t, condition))

    def check(self, condition: Condition) -> None:
        super().check(condition)
        self.guide.check(condition)
