"""Importance resampling of finished samples (Rubin, 1987)."""

import math
from functools import partial

import torch
from torch import Tensor

from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.sampling import Request, sample
from scoresteer.steering import tilt
from scoresteer.steering.guide import Steered
from scoresteer.steering.method import Method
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
    """Draw from the base, then resample in proportion to exp(r / temperature). Exact as particles grow.

    Args:
        denoiser: The base.
        reward: A function from decoded samples to (B,) numbers.
        temperature: The lower it is, the more the reward counts.
        n: The number of samples, or a tensor of their indices.
        particles: Choose each sample from its own population of this size, so that it depends on the seed and
            its index alone. By default one population of n gives all n samples.
        greedy: Take the best of each population.

    The other arguments are those of `ss.sample`.
    """
    check_counts(temperature=temperature)
    model = Steered(denoiser, as_reward(reward))
    samples = []
    all_weights = []
    for population in populations(model, n, particles, condition, seed, batch_size):
        keys = population.randomness.split(population.size).keys
        x = sample(model, keys, population.condition, steps, seed, sampler, batch_size)
        values = rewards(model, x, population.condition, batch_size)
        log_weights = (values / temperature).view(-1, population.size)
        all_weights.append(log_weights)
        if greedy:
            log_weights = log_weights.masked_fill(log_weights < log_weights.amax(1, keepdim=True), -math.inf)
        samples.append(population.choose(x, log_weights, model.guide.name))
    log_weights = torch.cat(all_weights)
    log_z = log_mean_exp(log_weights.flatten()).item()
    return Result(torch.cat(samples), log_z, ess=effective_size(log_weights).mean().item())


class Options(tilt.TiltOptions):
    particles: tilt.Count = 16
    """Size of the population from which each sample is chosen."""


METHOD = Method(
    name="importance",
    convention=tilt.CONVENTION,
    build=partial(tilt.tilting_finished, importance),
    options=Options,
    scales=tilt.SCALES,
    needs_reward=True,
)
