"""Sequential Monte Carlo along the reverse SDE (Wu et al., 2023; Singhal et al., 2025)."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor

from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.diffusion.sampling import Request, integrate, prior
from scoresteer.errors import UserError, suggest
from scoresteer.settings.section import NonNegative
from scoresteer.settings.training import Fraction
from scoresteer.steering import tilt
from scoresteer.steering.guide import Steered
from scoresteer.steering.method import Method
from scoresteer.steering.particles import Particles
from scoresteer.steering.population import (
    Result,
    check_counts,
    log_mean_exp,
    populations,
)
from scoresteer.steering.reward import RewardLike, as_reward

PROPOSALS = ("base", "guided")


@torch.no_grad()
def smc(
    denoiser: Denoiser,
    reward: RewardLike,
    temperature: float = 1.0,
    n: int | Tensor = 4096,
    seed: int = 0,
    *,
    condition: Request = None,
    particles: int | None = None,
    steps: int = 64,
    proposal: str = "base",
    tempering: float = 2.0,
    threshold: float = 0.5,
    batch_size: int | None = None,
) -> Result:
    """Draws from p(x) exp(r(x) / temperature) / Z, exact as the particles and steps grow.

    One population of n gives all n samples. Given `particles`, each sample is chosen from its own population
    of that size, and depends on (seed, its index) alone. The `base` proposal takes any black-box reward;
    the `guided` one follows its gradient. On the way, the reward of the clean estimate counts by the factor
    (1 - u)^tempering at noise fraction u. A population is resampled when its effective size falls below
    `threshold` of its size. Networks and rewards see `batch_size` particles at once.
    """
    check_counts(temperature=temperature, steps=steps)
    if proposal not in PROPOSALS:
        raise UserError(f"Unknown proposal {proposal!r}. {suggest(proposal, PROPOSALS)}")
    if not (0 <= threshold <= 1 and tempering >= 0):
        raise UserError("threshold should be from 0 to 1, and tempering at least 0.")
    model, times = Steered(denoiser, as_reward(reward)), denoiser.schedule.times(steps)
    samples, figures = [], []
    for population in populations(model, n, particles, condition, seed, batch_size):
        solver = Particles(
            model, population, temperature, proposal == "guided", tempering, threshold, batch_size
        )
        streams = population.randomness.split(population.size)
        x = integrate(model, prior(model, times[0], streams), times, population.condition, solver, streams)
        samples.append(solver.finish(x))
        figures.append(solver.figures())
    log_z, *sizes = torch.cat(figures, 1)
    return Result(torch.cat(samples), log_mean_exp(log_z).item(), *(size.mean().item() for size in sizes))


class Options(tilt.TiltOptions):
    particles: tilt.Count = 16
    """Size of the population from which each sample is chosen."""
    proposal: Literal["base", "guided"] = "base"
    """`guided` moves particles along the reward's gradient; `base` needs none."""
    tempering: NonNegative = 2.0
    """On the way, the reward counts by (1 - u) to this power."""
    threshold: Fraction = 0.5
    """Resample when the effective sample size falls below this share of the particles."""


METHOD = Method(
    name="smc",
    convention=tilt.CONVENTION,
    build=partial(tilt.tilting, smc),
    options=Options,
    scales=tilt.SCALES,
    needs_reward=True,
    sampler=lambda options: "sde",
)
