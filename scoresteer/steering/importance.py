"""Importance resampling of finished samples (Rubin, 1987)."""

import math
from functools import partial

import torch
from torch import Tensor

from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.sampling import Request, sample
from scoresteer.settings.evaluation import Sampling
from scoresteer.steering import tilt
from scoresteer.steering.guide import Steered
from scoresteer.steering.method import Method, Sampler
from scoresteer.steering.population import (
    Result,
    check_counts,
    effective_size,
    log_mean_exp,
    populations,
    rewards,
)
from scoresteer.steering.reward import Reward, RewardLike, as_reward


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


class Options(tilt.TiltOptions):
    particles: tilt.Count = 16
    """Size of the population from which each sample is chosen."""


def _build(model: Denoiser, reward: Reward, options: Options, settings: Sampling) -> Sampler:
    return tilt.tilting(partial(importance, sampler=settings.sampler), model, reward, options, settings)


METHOD = Method(
    name="importance",
    convention=tilt.CONVENTION,
    build=_build,
    options=Options,
    scales=tilt.SCALES,
    needs_reward=True,
)
