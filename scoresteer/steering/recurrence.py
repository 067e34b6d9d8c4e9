"""Self-recurrence (Bansal et al., 2023), which gives a gradient method several tries at each step."""

from torch import Tensor

from scoresteer.diffusion.randomness import Randomness
from scoresteer.diffusion.schedules import Schedule
from scoresteer.diffusion.solvers import Denoise, Euler
from scoresteer.errors import UserError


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
        alpha_t, sigma_t = self.schedule(t)
        alpha_s, sigma_s = self.schedule(s)
        deviation = (sigma_t**2 - (alpha_t / alpha_s * sigma_s) ** 2).sqrt()
        for k in range(self.repeats - 1):
            x = super().step(denoise, x, t, s, randomness)
            x = alpha_t / alpha_s * x + deviation * randomness.fork("recur", k).normal(x.shape[1:])
        return super().step(denoise, x, t, s, randomness)
