"""Gaussian mixtures under tilts with closed forms, shared by the steering benchmarks and tests."""

import torch

import scoresteer as ss
from scoresteer.steering.exact import HalfSpace, Quadratic, Tilt


def mixture(dimensions: int) -> ss.GaussianMixture:
    """Three unequal components with correlated coordinates, about four units apart."""
    generator = torch.Generator().manual_seed(dimensions)
    means = 0.4 * torch.randn(3, dimensions, generator=generator)
    means[:, :2] = torch.tensor([[-2.0, 0.0], [1.5, 1.5], [1.0, -2.0]])
    factors = torch.randn(3, dimensions, dimensions, generator=generator) / dimensions**0.5
    return ss.GaussianMixture(
        [0.5, 0.3, 0.2], means, 0.15 * factors @ factors.mT + 0.1 * torch.eye(dimensions)
    )


def problems(dimensions: int) -> dict[str, Tilt]:
    """Each tilt moves a mode's weight by at least 0.4, involves every coordinate, and makes SMC resample."""
    toy = mixture(dimensions)
    rest = torch.full((dimensions - 2,), 0.5 / dimensions**0.5)
    direction = torch.cat([torch.tensor([1.0, -0.2]), rest])
    precision = torch.diag(torch.cat([torch.tensor([1.2, 0.6]), rest]))
    return {
        "linear": Quadratic(toy, 1.1 * direction),
        "quadratic": Quadratic(toy, precision @ direction, precision),
        "half-space": HalfSpace(toy, -direction, -1.5),
    }
