"""Universal guidance (Bansal et al., 2023): forward and backward guidance by a predictor or a reward."""

import math
from dataclasses import replace
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.errors import UserError
from scoresteer.settings.evaluation import Sampling
from scoresteer.settings.section import Positive
from scoresteer.steering.gradient import GradientOptions, Ramp, differentiate, following
from scoresteer.steering.likelihood import CLEAN_PREDICTOR
from scoresteer.steering.method import Method, Sampler
from scoresteer.steering.reward import RewardLike
from scoresteer.steering.reward_gradient import RewardGuidance


class UniversalGuidance(RewardGuidance):
    """s - scale grad loss(f(D(x_t)), y), where the reward is minus the loss: see `Likelihood`.

    Backward guidance also moves D itself, by `backward_steps` of gradient descent on the loss at
    `backward_rate`. Those call the predictor alone. For self-recurrence, sample with `Recurrent`.
    The other arguments are those of `RewardGuidance`.
    """

    def __init__(
        self,
        base: Denoiser,
        reward: RewardLike,
        scale: float = 1.0,
        backward_steps: int = 0,
        backward_rate: float = 0.1,
        *,
        interval: tuple[float, float] | None = None,
        ramp: Ramp = "constant",
        normalize: bool = False,
    ) -> None:
        super().__init__(base, reward, scale, interval, ramp=ramp, normalize=normalize)
        if backward_steps < 0 or not 0 < backward_rate < math.inf:
            raise UserError("backward_steps should be at least 0, and backward_rate above 0.")
        self.backward_steps = backward_steps
        self.backward_rate = backward_rate

    def ascent(self, x: Tensor, t: Tensor, condition: Condition) -> tuple[Tensor, Tensor]:
        clean, gradient = super().ascent(x, t, condition)
        for _ in range(self.backward_steps):
            derivative = differentiate(self._of_clean, clean, t, condition, self)
            clean = clean + self.backward_rate * derivative.gradient
        return clean, gradient

    def _of_clean(self, clean: Tensor, t: Tensor, condition: Condition) -> tuple[Tensor, Tensor]:
        return self.guide.unverified(self.decode(clean), condition), clean

    def idle(self) -> bool:
        return self.scale == 0 and self.backward_steps == 0


class Options(GradientOptions):
    backward_steps: Annotated[int, Field(ge=0, le=10_000)] = 0
    """Backward guidance: steps of gradient descent on the clean estimate."""
    backward_rate: Positive = 0.1
    """The size of those steps."""


def _build(model: Denoiser, guide: nn.Module, options: Options, settings: Sampling) -> Sampler:
    return following(UniversalGuidance, model, options.reward(guide, model), options, settings)


_BY_PREDICTOR = Method(
    name="universal",
    convention="s - scale grad loss: 0 is the base",
    build=_build,
    options=Options,
    scales=(0.5, 1, 2, 4),
    guide=CLEAN_PREDICTOR,
    sampler=Options.sampler,
    has_interval=True,
)
METHOD = replace(_BY_PREDICTOR, guide=None, needs_reward=True, with_guide=_BY_PREDICTOR)
