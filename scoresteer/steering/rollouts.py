"""Doob's h-transform with h estimated by Monte Carlo, with no training and no gradient.

The transformed kernel is p(x_s | x_t) h(s, x_s) / h(t, x_t). Each step draws candidates from the base,
estimates each one's h by psi = exp(r / temperature) at the end of a rollout, and keeps one in proportion
(Li et al., 2024).
"""

import torch
from torch import Tensor

from scoresteer.diffusion.batches import fitting_batch
from scoresteer.diffusion.conditions import Condition, take
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.randomness import Randomness
from scoresteer.diffusion.sampling import Request, integrate, prior, resolve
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
    unverified_rewards,
)
from scoresteer.steering.reward import RewardLike, as_reward

ATTEMPTS = 8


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
    """Draw independent samples near the tilt, at about steps * rollouts * rollout_steps network calls each.

    Each starts from one of `starts` candidates, weighted by one full-length rollout each; those also give
    `log_z`. The bias falls as 1 / rollouts, and a sample that misses an event is drawn again. The other
    arguments are those of `importance`.
    """
    check_counts(
        n=n if isinstance(n, int) else len(n),
        temperature=temperature,
        steps=steps,
        rollouts=rollouts,
        rollout_steps=rollout_steps,
        starts=starts,
    )
    model = Steered(denoiser, as_reward(reward))
    times = denoiser.schedule.times(steps)
    size = batch_size or fitting_batch(model)

    def attempt(index: Tensor, y: Condition, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return samples, whether each is forbidden, and the log weights of the starts."""
        parts = []
        for population in populations(model, index, starts, y, seed, size):
            own = population.group_condition
            streams = population.randomness.split(starts)
            solver = Rollouts(model, own, temperature, rollouts, rollout_steps, size)
            x = prior(model, times[0], streams)
            weights = solver.roll(x, times, population.condition, streams)
            x = population.choose(x, _or_even(weights.view(-1, starts)), model.guide.name)
            x = integrate(model, x, times, own, solver, population.randomness)
            parts.append((x, rewards(model, x, own, size).isneginf(), weights))
        samples, forbidden, weights = map(torch.cat, zip(*parts, strict=True))
        return samples, forbidden.cpu(), weights

    index = n.cpu() if isinstance(n, Tensor) else torch.arange(n)
    y = resolve(model, condition, len(index))
    samples, forbidden, weights = attempt(index, y, seed)
    for retry in range(1, ATTEMPTS):
        rows = forbidden.nonzero()[:, 0]
        if len(rows) == 0:
            break
        samples[rows], forbidden[rows], _ = attempt(index[rows], take(y, rows), seed ^ (retry << 56))
    if forbidden.any():
        raise UserError(
            f"The event never happened for {int(forbidden.sum())} of {len(index)} samples, in {ATTEMPTS} "
            f"attempts each: {model.guide.name} forbids them. Check that c(x) <= 0 can hold, "
            "or use more rollouts."
        )
    return Result(samples, log_mean_exp(weights).item())


def _or_even(log_weights: Tensor) -> Tensor:
    """Return the weights, made even in rows where every rollout failed, so that those follow the base."""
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
        self.model = model
        self.condition = repeat(condition, count)
        self.temperature = temperature
        self.count = count
        self.depth = depth
        self.batch_size = batch_size

    def roll(self, x: Tensor, times: Tensor, condition: Condition, streams: Randomness) -> Tensor:
        """Return (B,) values of log psi(X_0), for one X_0 drawn from each x."""
        ends = []
        for rows in slices(len(x), self.batch_size):
            randomness = Randomness(streams.keys[rows])
            ends.append(
                integrate(self.model, x[rows], times, take(condition, rows), SDE(self.schedule), randomness)
            )
        return unverified_rewards(self.model, torch.cat(ends), condition, self.batch_size) / self.temperature

    def step(self, denoise: Denoise, x: Tensor, t: Tensor, s: Tensor, randomness: Randomness) -> Tensor:
        mean, deviation = transition(self.schedule, x, self.extrapolate(denoise(x, t), t, s), t, s)
        if s == 0:
            return mean
        streams = randomness.split(self.count)
        candidates = mean.repeat_interleave(self.count, 0) + deviation * streams.normal(x.shape[1:])
        u_t = self.fraction(t)
        u_s = self.fraction(s)
        depth = max(1, min(self.depth, round(u_s / (u_t - u_s))))  # never finer than the sampler itself
        u = torch.linspace(u_s, 0, depth + 1, dtype=t.dtype)
        log_h = self.roll(candidates, self.schedule.time(u / (1 - u)), self.condition, streams)
        chosen = systematic(_or_even(log_h.view(-1, self.count)), randomness.fork("choice").uniform(), 1)
        return candidates[flat(chosen, self.count)]
