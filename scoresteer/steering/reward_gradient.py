"""Guidance by the gradient of a reward of the clean estimate (Chung et al., 2023; Yu et al., 2023)."""

from typing import Any

from torch import Tensor

from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.steering.gradient import GradientGuidance, differentiate
from scoresteer.steering.reward import RewardLike, as_reward


class RewardGuidance(GradientGuidance):
    """s + scale grad r(decode(D(x_t))), through the Jacobian of the denoiser and the decoder.

    This is the tilt by exp(scale r) only for Gaussian data and a linear reward. The default interval
    stops at level 100: the exact Jacobian falls as alpha does, but a network's error in it does not, and is
    divided by alpha.
    """

    def __init__(
        self,
        base: Denoiser,
        reward: RewardLike,
        scale: float = 1.0,
        interval: tuple[float, float] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(base, as_reward(reward), scale, interval or (0, 100), **options)

    def ascent(self, x: Tensor, t: Tensor, condition: Condition) -> tuple[Tensor, Tensor]:
        return differentiate(self._objective, x, t, condition, f"The reward {self.guide.name}")[1:]

    def _objective(self, x: Tensor, t: Tensor, condition: Condition) -> tuple[Tensor, Tensor]:
        clean = self.base(x, t, self.for_base(condition))
        return self.guide(self.decode(clean), condition), clean
