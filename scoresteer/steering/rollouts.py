"""Doob's h-transform with h estimated by Monte Carlo, with no training and no gradient.

The transformed denoiser is E[psi(X_0) X_0 | x_t] / E[psi(X_0) | x_t], for psi = exp(r / temperature). By
Tweedie's formula (Efron, 2011), that is D + (sigma^2 / alpha) grad log h. Rollouts of the base estimate it.
"""

import torch
from torch import Tensor

from scoresteer.diffusion.conditions import Condition, take
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.randomness import Randomness
from scoresteer.diffusion.sampling import Request, fitting_batch, integrate, prior
from scoresteer.diffusion.solvers import SDE, Denoise
from scoresteer.errors import UserError
from scoresteer.steering.guide import Steered
from scoresteer.steering.population import (
    Result,
    check_counts,
    log_mean_exp,
    populations,
    repeat,
    rewards,
    slices,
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
    rollouts: int = 32,
    rollout_steps: int = 8,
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
        weights.append(solver.roll(x, times, pool.condition, streams)[1])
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
    """The reverse SDE of D + sum_j (w_j - 1 / M) X_j, for M rollouts X_j with normalised weights w_j.

    Taking away their plain mean cancels most of the rollouts' noise and discretisation error.
    """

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

    def roll(
        self, x: Tensor, times: Tensor, condition: Condition, streams: Randomness
    ) -> tuple[Tensor, Tensor]:
        """X_0 given x, and log psi(X_0)."""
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
        return ends, rewards(self.model, ends, condition, self.batch_size) / self.temperature

    def step(self, denoise: Denoise, x: Tensor, t: Tensor, s: Tensor, randomness: Randomness) -> Tensor:
        clean = denoise(x, t)
        u = self.schedule.fraction(t) * torch.linspace(1, 0, self.depth + 1, dtype=t.dtype)
        copies, streams = x.repeat_interleave(self.count, 0), randomness.split(self.count)
        ends, log_weights = self.roll(copies, self.schedule.time(u / (1 - u)), self.condition, streams)
        weights = _or_even(log_weights.view(-1, self.count)).softmax(1).to(x) - 1 / self.count
        shift = (weights[:, None] @ ends.view(len(x), self.count, -1)).view_as(x)
        return super().step(lambda x, t: clean + shift, x, t, s, randomness)
