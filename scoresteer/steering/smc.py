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
    """Draw from p(x) exp(r(x) / temperature) / Z, exactly as the particles and steps grow.

    Args:
        denoiser: The base.
        reward: A function from decoded samples to (B,) numbers, or an `Event`.
        temperature: The lower it is, the more the reward counts.
        n: The number of samples, or a tensor of their indices.
        particles: Choose each sample from its own population of this size, so that it depends on the seed and
            its index alone. By default one population of n gives all n samples.
        proposal: `base` takes any black-box reward, and `guided` follows its gradient.
        tempering: On the way, the reward of the clean estimate counts by (1 - u) to this power, at noise
            fraction u.
        threshold: Resample a population when its effective size falls below this share of its size.
        batch_size: The most particles that networks and rewards see at once.

    The other arguments are those of `ss.sample`.
    """
    check_counts(temperature=temperature, steps=steps)
    if proposal not in PROPOSALS:
        raise UserError(f"Unknown proposal {proposal!r}. {suggest(proposal, PROPOSALS)}")
    if not (0 <= threshold <= 1 and tempering >= 0):
        raise UserError("threshold should be from 0 to 1, and tempering at least 0.")
    model = Steered(denoiser, as_reward(reward))
    model.through_base = proposal == "guided"
    times = denoiser.schedule.times(steps)
    samples = []
    figures = []
    for population in populations(model, n, particles, condition, seed, batch_size):
        solver = Particles(
            model, population, temperature, proposal == "guided", tempering, threshold, batch_size
        )
        streams = population.randomness.split(population.size)
        x = integrate(model, prior(model, times[0], streams), times, population.condition, solver, streams)
        samples.append(solver.finish(x))
        figures.append(solver.figures())
    log_z, ess, lowest_ess, ancestors = torch.cat(figures, 1)
    return Result(
        torch.cat(samples),
        log_z=log_mean_exp(log_z).item(),
        ess=ess.mean().item(),
        lowest_ess=lowest_ess.mean().item(),
        ancestors=ancestors.mean().item(),
    )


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
