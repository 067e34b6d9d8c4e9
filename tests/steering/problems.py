"""Tilts of a Gaussian mixture whose weights, Z and h are known: the oracle for every steering method."""

from abc import ABC, abstractmethod

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scoresteer.diffusion.conditions import per_sample
from scoresteer.diffusion.mixture import GaussianMixture
from scoresteer.steering.reward import Event, Reward


class Tilt(ABC):
    """p(x) exp(r(x)) / Z. Given its component and x_t, x_0 is Gaussian, so one integral gives Z and h."""

    reward: Reward
    bound: float  # the most that r is, to within a negligible mass

    def __init__(self, mixture: GaussianMixture) -> None:
        self.mixture = mixture
        self.schedule = mixture.schedule
        masses = (
            mixture.weights.log() + self.integral(mixture.means[:, None], mixture.covariances[:, None])[:, 0]
        )
        self.weights = masses.softmax(0)
        self.log_z = masses.logsumexp(0).item()

    @abstractmethod
    def integral(self, mean: Tensor, covariance: Tensor) -> Tensor:
        """log E[exp r(X)] as (K, B), for Gaussians of means (K, B, D) and covariances (K, 1 or B, D, D)."""

    def log_h(self, x: Tensor, t: Tensor) -> Tensor:
        """log E[exp r(X_0) | X_t = x]."""
        toy = self.mixture
        log_joint, means = toy.components(x.double(), t)
        alpha, sigma = self.schedule(per_sample(t, x).double())
        variances = toy.variances[:, None]
        axes = toy.axes[:, None]
        variances = variances * sigma**2 / (alpha**2 * variances + sigma**2)
        covariances = axes * variances[..., None, :] @ axes.mT
        return (log_joint.log_softmax(0) + self.integral(means, covariances)).logsumexp(0)

    def error(self, samples: Tensor) -> float:
        """The largest error in a mode's weight."""
        found = self.mixture.log_joint(samples.double(), torch.tensor(0.0)).softmax(1).mean(0)
        return (found - self.weights).abs().max().item()


class Quadratic(Tilt):
    """r(x) = b.x - x.A x / 2, with A positive semi-definite. Without A it is linear."""

    def __init__(
        self, mixture: GaussianMixture, b: ArrayLike | Tensor, a: ArrayLike | Tensor | None = None
    ) -> None:
        self.b = torch.as_tensor(b).to(mixture.means)
        self.a = torch.zeros_like(mixture.covariances[0]) if a is None else torch.as_tensor(a).to(self.b)
        self.reward = Reward(self.quadratic)
        if a is None:  # five deviations above the highest mode
            self.bound = (
                (mixture.means @ self.b + 5 * (mixture.covariances @ self.b @ self.b).sqrt()).max().item()
            )
        else:
            self.bound = (self.b @ self.a.pinverse() @ self.b / 2).item()
        super().__init__(mixture)

    def quadratic(self, x: Tensor) -> Tensor:
        return x @ self.b.to(x) - (x @ self.a.to(x) * x).sum(-1) / 2

    def integral(self, mean: Tensor, covariance: Tensor) -> Tensor:
        widening = torch.eye(len(self.b)).to(self.a) + covariance @ self.a
        slope = self.b - mean @ self.a
        step = torch.einsum("kbij,kbj->kbi", torch.linalg.solve(widening, covariance), slope)
        return self.quadratic(mean) + ((slope * step).sum(-1) - widening.logdet()) / 2


class HalfSpace(Tilt):
    """The event normal.x <= offset."""

    def __init__(self, mixture: GaussianMixture, normal: ArrayLike | Tensor, offset: float) -> None:
        self.normal = torch.as_tensor(normal).to(mixture.means)
        self.offset = offset
        self.reward = Event(self.half_space)
        self.bound = 0.0
        super().__init__(mixture)

    def half_space(self, x: Tensor) -> Tensor:
        return x @ self.normal.to(x) - self.offset

    def integral(self, mean: Tensor, covariance: Tensor) -> Tensor:
        return torch.special.log_ndtr(
            -self.half_space(mean) / (covariance @ self.normal @ self.normal).sqrt()
        )


def mixture(dimensions: int) -> GaussianMixture:
    """Three unequal components with correlated coordinates, about four units apart."""
    generator = torch.Generator().manual_seed(dimensions)
    means = 0.4 * torch.randn(3, dimensions, generator=generator)
    means[:, :2] = torch.tensor([[-2.0, 0.0], [1.5, 1.5], [1.0, -2.0]])
    factors = torch.randn(3, dimensions, dimensions, generator=generator) / dimensions**0.5
    return GaussianMixture([0.5, 0.3, 0.2], means, 0.15 * factors @ factors.mT + 0.1 * torch.eye(dimensions))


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
