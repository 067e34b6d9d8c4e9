"""Universal guidance (Bansal et al., 2023): forward and backward guidance, and self-recurrence."""

import math
from typing import Any

from torch import Tensor

from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.randomness import Randomness
from scoresteer.diffusion.schedules import Schedule
from scoresteer.diffusion.solvers import Denoise, Euler
from scoresteer.errors import UserError
from scoresteer.steering.gradient import differentiate
from scoresteer.steering.reward import RewardLike
from scoresteer.steering.reward_gradient import RewardGuidance


class UniversalGuidance(RewardGuidance):
    """s - scale grad loss(f(D(x_t)), y), where the reward is minus the loss: see `Likelihood`.

    Backward guidance also moves D itself, by `backward_steps` of gradient descent on the loss at
    `backward_rate`. Those call the predictor alone. For self-recurrence, sample with `Recurrent`.
    """

    def __init__(
        self,
        base: Denoiser,
        reward: RewardLike,
        scale: float = 1.0,
        backward_steps: int = 0,
        backward_rate: float = 0.1,
        **options: Any,
    ) -> None:
        super().__init__(base, reward, scale, **options)
        if backward_steps < 0 or not 0 < backward_rate < math.inf:
            raise UserError("backward_steps should be at least 0, and backward_rate above 0.")
        self.backward_steps, self.backward_rate = backward_steps, backward_rate

    def ascent(self, x: Tensor, t: Tensor, condition: Condition) -> tuple[Tensor, Tensor]:
        clean, gradient = super().ascent(x, t, condition)
        for _ in range(self.backward_steps):
            *_, step = differentiate(self._of_clean, clean, t, condition, f"The reward {self.guide.name}")
            clean = clean + self.backward_rate * step
        return clean, gradient

    def _of_clean(self, clean: Tensor, t: Tensor, condition: Condition) -> tuple[Tensor, Tensor]:
        return self.guide(self.decode(clean), condition), clean

    def idle(self) -> bool:
        return self.scale == 0 and self.backward_steps == 0


class Recurrent(Euler):
    """Takes each DDIM step `repeats` times, and diffuses x_s back to time t in between.

    Use it as `sample(..., sampler=functools.partial(Recurrent, repeats=3))`.
    """

    def __init__(self, schedule: Schedule, repeats: int = 2) -> None:
        super().__init__(schedule)
        if repeats < 1:
            raise UserError(f"repeats={repeats}: it should be at least 1.")
        self.repeats = repeats

    def step(self, denoise: Denoise, x: Tensor, t: Tensor, s: Tensor, randomness: Randomness) -> Tensor:
        (alpha_t, sigma_t), (alpha_s, sigma_s) = self.schedule(t), self.schedule(s)
        deviation = (sigma_t**2 - (alpha_t / alpha_s * sigma_s) ** 2).sqrt()
        for k in range(self.repeats - 1):
            x = super().step(denoise, x, t, s, randomness)
            x = alpha_t / alpha_s * x + deviation * randomness.fork("recur", k).normal(x.shape[1:])
        return super().step(denoise, x, t, s, randomness)
