"""Doob's h-transform with h estimated by Monte Carlo, with no training and no gradient.

The transformed kernel is p(x_s | x_t) h(s, x_s) / h(t, x_t). Each step draws candidates from the base,
estimates each one's h by psi = exp(r / temperature) at the end of a rollout, and keeps one in proportion
(Li et al., 2024).
"""

import torch
from torch import Tensor

from scoresteer.diffusion.conditions import Condition, take
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.randomness import Randomness
from scoresteer.diffusion.sampling import Request, fitting_batch, integrate, prior
from scoresteer.diffusion.solvers import SDE, Denoise, transition
from scoresteer.errors import UserError
from scoresteer.steering.guide import Steered
from scoresteer.steering.population import (
    Result,
    check_counts,
    flat,
    log_mean_exp,
    populations,
    repeat,
    rewards,
    slices,
    systematic,
)
from scoresteer.steering.reward import RewardLike, as_reward


@torch.no_grad()
def doob_monte_carlo(
    denoiser: Denoiser,
    reward: RewardLike,
    temperature: float = 1.0,
    n: int | Tensor = 4096,
    seed: int = 0,
    *,
    condition: Request = None,
    steps: int = 32,
    rollouts: int = 64,
    rollout_steps: int = 6,
    starts: int = 8,
    batch_size: int | None = None,
) -> Result:
    """Independent samples near the tilt, at about steps * rollouts * rollout_steps network calls each.

    Each starts from one of `starts` candidates, weighted by one full-length rollout each; those also give
    `log_z`. The bias falls as 1 / rollouts, so a sample may miss an event.
    """
    check_counts(
        temperature=temperature, steps=steps, rollouts=rollouts, rollout_steps=rollout_steps, starts=starts
    )
    model, times = Steered(denoiser, as_reward(reward)), denoiser.schedule.times(steps)
    size, samples, weights, reached = batch_size or fitting_batch(model), [], [], False
    for pool in populations(model, n, starts, condition, seed, size):
        y, streams = take(pool.condition, slice(None, None, starts)), pool.randomness.split(starts)
        solver = Rollouts(model, y, temperature, rollouts, rollout_steps, size)
        x = prior(model, times[0], streams)
        weights.append(solver.roll(x, times, pool.condition, streams))
        x = pool.choose(x, _or_even(weights[-1].view(-1, starts)), model.guide.name)
        samples.append(integrate(model, x, times, y, solver, pool.randomness))
        reached = reached or bool(rewards(model, samples[-1], y, size).isfinite().any())
    if not reached:
        raise UserError(
            f"The event never happened: {model.guide.name} forbids every sample. "
            "Check that c(x) <= 0 can hold, or use more rollouts."
        )
    return Result(torch.cat(samples), log_mean_exp(torch.cat(weights)).item())


def _or_even(log_weights: Tensor) -> Tensor:
    """Rows in which every rollout failed say nothing, and so leave the base as it is."""
    return log_weights.masked_fill(log_weights.isneginf().all(1, keepdim=True), 0)


class Rollouts(SDE):
    """A step of the reverse SDE, chosen among `count` candidates by rollouts of at most `depth` steps."""

    def __init__(
        self,
        model: Steered,
        condition: Condition,
        temperature: float,
        count: int,
        depth: int,
        batch_size: int,
    ) -> None:
        super().__init__(model.schedule)
        self.model, self.condition, self.temperature = model, repeat(condition, count), temperature
        self.count, self.depth, self.batch_size = count, depth, batch_size

    def roll(self, x: Tensor, times: Tensor, condition: Condition, streams: Randomness) -> Tensor:
        """log psi(X_0), for one X_0 given each x."""
        ends = torch.cat(
            [
                integrate(
                    self.model,
                    x[rows],
                    times,
                    take(condition, rows),
                    SDE(self.schedule),
                    Randomness(streams.keys[rows]),
                )
                for rows in slices(len(x), self.batch_size)
            ]
        )
        return rewards(self.model, ends, condition, self.batch_size) / self.temperature

    def step(self, denoise: Denoise, x: Tensor, t: Tensor, s: Tensor, randomness: Randomness) -> Tensor:
        mean, deviation = transition(self.schedule, x, self.extrapolate(denoise(x, t), t, s), t, s)
        if s == 0:
            return mean
        streams = randomness.split(self.count)
        candidates = mean.repeat_interleave(self.count, 0) + deviation * streams.normal(x.shape[1:])
        u_t, u_s = self.coordinates(t)[0], self.coordinates(s)[0]
        depth = max(1, min(self.depth, round(u_s / (u_t - u_s))))  # never finer than the sampler itself
        u = torch.linspace(u_s, 0, depth + 1, dtype=t.dtype)
        log_h = self.roll(candidates, self.schedule.time(u / (1 - u)), self.condition, streams)
        chosen = systematic(_or_even(log_h.view(-1, self.count)), randomness.fork("choice").uniform(), 1)
        return candidates[flat(chosen, self.count)]
