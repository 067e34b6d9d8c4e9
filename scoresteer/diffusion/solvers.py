"""One step of the reverse process, from time t to an earlier time s.

Under every schedule, y = x_t / (alpha + sigma) = (1 - u) x_0 + u z, and the probability-flow ODE is
dy/du = (y - D) / u. That field is smooth at both ends, so the ODE solvers integrate in u.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from torch import Tensor

from scoresteer.diffusion.randomness import Randomness
from scoresteer.diffusion.schedules import Schedule

Denoise = Callable[[Tensor, Tensor], Tensor]  # (x_t, t) -> D, with the condition already bound


class Solver(ABC):
    """Made anew for each batch, so it may remember earlier steps. t and s are scalars on the host."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    @abstractmethod
    def step(self, denoise: Denoise, x: Tensor, t: Tensor, s: Tensor, randomness: Randomness) -> Tensor:
        """Return x_s, given x_t. `randomness` is this step's own."""

    def coordinates(self, t: Tensor) -> tuple[float, float]:
        """Return the noise fraction u, and alpha + sigma, by which x_t is larger than y."""
        alpha, sigma = map(float, self.schedule(t))
        return sigma / (alpha + sigma), alpha + sigma

    def fraction(self, t: Tensor) -> float:
        """Return the noise fraction u."""
        return self.coordinates(t)[0]


def ddim(schedule: Schedule, x: Tensor, clean: Tensor, t: Tensor, s: Tensor) -> Tensor:
    """Return x_s = alpha_s D + sigma_s (x_t - alpha_t D) / sigma_t (Song, Meng and Ermon, 2021)."""
    alpha_t, sigma_t = schedule(t)
    alpha_s, sigma_s = schedule(s)
    return sigma_s / sigma_t * x + (alpha_s - alpha_t * sigma_s / sigma_t) * clean


class Euler(Solver):
    """First order, one call per step. Euler's method in u is exactly DDIM."""

    def step(self, denoise: Denoise, x: Tensor, t: Tensor, s: Tensor, randomness: Randomness) -> Tensor:
        return ddim(self.schedule, x, denoise(x, t), t, s)


class Heun(Solver):
    """Second order, two calls per step (Karras et al., 2022). The step onto u = 0 is Euler's."""

    def step(self, denoise: Denoise, x: Tensor, t: Tensor, s: Tensor, randomness: Randomness) -> Tensor:
        u, size = self.coordinates(t)
        u_next, size_next = self.coordinates(s)
        y = x / size
        slope = (y - denoise(x, t)) / u
        y_next = y + (u_next - u) * slope
        if u_next > 0:
            slope_next = (y_next - denoise(size_next * y_next, s)) / u_next
            y_next = y + (u_next - u) * (slope + slope_next) / 2
        return size_next * y_next


class Multistep(Solver):
    """Third order, one call per step: Adams-Bashforth predicts and Adams-Moulton corrects.

    As in UniPC (Zhao et al., 2023), the correction is free, because it reuses the next step's call.
    """

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule)
        self.slopes: list[tuple[float, Tensor]] = []  # (u, dy/du), oldest first
        self.previous: Tensor | None = None  # y at the last step

    def step(self, denoise: Denoise, x: Tensor, t: Tensor, s: Tensor, randomness: Randomness) -> Tensor:
        u, size = self.coordinates(t)
        u_next, size_next = self.coordinates(s)
        y = x / size
        slope = (y - denoise(x, t)) / u
        self.slopes = [*self.slopes[-2:], (u, slope)]
        if self.previous is not None:  # correct the last step, now that the slope at its end is known
            u_previous, _ = self.slopes[-2]
            y = _adams(self.previous, self.slopes, u_previous, u)
        self.previous = y
        return size_next * _adams(y, self.slopes[-2:], u, u_next)


def _adams(y: Tensor, slopes: list[tuple[float, Tensor]], start: float, end: float) -> Tensor:
    """Return y plus the integral from start to end of the polynomial through the slopes."""
    nodes = (np.array([u for u, _ in slopes]) - start) / (end - start)
    weights = np.linalg.solve(np.vander(nodes, increasing=True).T, 1 / np.arange(1, len(nodes) + 1))
    for weight, (_, slope) in zip(weights, slopes, strict=True):
        y = y.add(slope, alpha=weight * (end - start))
    return y


def transition(schedule: Schedule, x: Tensor, clean: Tensor, t: Tensor, s: Tensor) -> tuple[Tensor, float]:
    """Return the mean and deviation of q(x_s | x_t, x_0 = clean): the reverse SDE while D stays fixed.

    With r = (level_s / level_t)^2: mean = r (alpha_s / alpha_t) x_t + (1 - r) alpha_s D, and
    variance = (1 - r) sigma_s^2.
    """
    alpha_t, sigma_t = map(float, schedule(t))
    alpha_s, sigma_s = map(float, schedule(s))
    r = (sigma_s * alpha_t / (sigma_t * alpha_s)) ** 2
    mean = r * alpha_s / alpha_t * x + (1 - r) * alpha_s * clean
    return mean, sigma_s * math.sqrt(1 - r)


class SDE(Solver):
    """The reverse SDE (Anderson, 1982), one call per step.

    Holding D fixed over a step loses variance. Extrapolating it from the step before, as DPM-Solver++
    does (Lu et al., 2022), restores that to first order.
    """

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule)
        self.previous: tuple[float, Tensor] | None = None  # (u, D) at the last step

    def extrapolate(self, clean: Tensor, t: Tensor, s: Tensor) -> Tensor:
        """Return D at the middle of the step, linear in u, and remember this step's D."""
        u = self.fraction(t)
        u_next = self.fraction(s)
        previous = self.previous
        self.previous = u, clean
        if previous is None or u_next == 0:
            return clean
        u_previous, clean_previous = previous
        return clean + (u_next - u) / (2 * (u - u_previous)) * (clean - clean_previous)

    def step(self, denoise: Denoise, x: Tensor, t: Tensor, s: Tensor, randomness: Randomness) -> Tensor:
        mean, deviation = transition(self.schedule, x, self.extrapolate(denoise(x, t), t, s), t, s)
        return mean + deviation * randomness.normal(x.shape[1:])


SOLVERS: dict[str, type[Solver]] = {
    "multistep": Multistep,
    "euler": Euler,
    "ddim": Euler,
    "heun": Heun,
    "sde": SDE,
}
