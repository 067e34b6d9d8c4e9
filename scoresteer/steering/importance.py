"""Importance resampling (Rubin, 1987) and best-of-N (Stiennon et al., 2020), of finished samples."""

import math

import torch
from torch import Tensor

from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.sampling import Request, sample
from scoresteer.steering.guide import Steered
from scoresteer.steering.population import (
    Result,
    check_counts,
    effective_size,
    log_mean_exp,
    populations,
    rewards,
)
from scoresteer.steering.reward import RewardLike, as_reward


@torch.no_grad()
def importance(
    denoiser: Denoiser,
    reward: RewardLike,
    temperature: float = 1.0,
    n: int | Tensor = 4096,
    seed: int = 0,
    *,
    condition: Request = None,
    particles: int | None = None,
    steps: int = 32,
    sampler: str = "multistep",
    batch_size: int | None = None,
    greedy: bool = False,
) -> Result:
    """Draw from the base, then resample in proportion to exp(r / temperature). Exact as the pool grows.

    One pool of n gives all n samples. Given `particles`, each sample is chosen from its own pool of that
    size, and depends on (seed, its index) alone. `greedy` takes each pool's best.
    """
    check_counts(temperature=temperature)
    model, samples, weights = Steered(denoiser, as_reward(reward)), [], []
    for pool in populations(model, n, particles, condition, seed, batch_size):
        x = sample(
            model, pool.randomness.split(pool.size).keys, pool.condition, steps, seed, sampler, batch_size
        )
        log_weights = (rewards(model, x, pool.condition, batch_size) / temperature).view(-1, pool.size)
        weights.append(log_weights)
        if greedy:
            log_weights = log_weights.masked_fill(log_weights < log_weights.amax(1, keepdim=True), -math.inf)
        samples.append(pool.choose(x, log_weights, model.guide.name))
    log_weights = torch.cat(weights)
    log_z, ess = log_mean_exp(log_weights.flatten()), effective_size(log_weights).mean()
    return Result(torch.cat(samples), log_z.item(), ess.item())


def best_of_n(
    denoiser: Denoiser, reward: RewardLike, particles: int, n: int | Tensor, seed: int = 0, **options: object
) -> Result:
    """Each sample is the best of `particles`. Its KL from the base is at most log N - (N - 1) / N.

    It samples no exponential tilt, and `log_z` is that of temperature 1. The options are `importance`'s.
    """
    return importance(denoiser, reward, 1.0, n, seed, particles=particles, greedy=True, **options)  # type: ignore[arg-type]
