"""Schedules, denoisers, losses and samplers, in plain torch."""

from scoresteer.diffusion.denoiser import Denoiser, Guided, Heads, NetworkDenoiser
from scoresteer.diffusion.mixture import GaussianMixture
from scoresteer.diffusion.randomness import Randomness
from scoresteer.diffusion.sampling import integrate, sample
from scoresteer.diffusion.schedules import EDM, VP, Discrete, Flow, Schedule
from scoresteer.diffusion.solvers import SDE, Euler, Heun, Multistep, Solver

__all__ = [
    "EDM",
    "SDE",
    "VP",
    "Denoiser",
    "Discrete",
    "Euler",
    "Flow",
    "GaussianMixture",
    "Guided",
    "Heads",
    "Heun",
    "Multistep",
    "NetworkDenoiser",
    "Randomness",
    "Schedule",
    "Solver",
    "integrate",
    "sample",
]
