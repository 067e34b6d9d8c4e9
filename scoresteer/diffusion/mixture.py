"""A Gaussian mixture, whose denoiser is known exactly: the oracle for samplers and guidance."""

import math

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from scoresteer.diffusion.conditions import Condition, fields
from scoresteer.diffusion.denoiser import Denoiser, check_labels
from scoresteer.diffusion.randomness import Randomness
from scoresteer.diffusion.schedules import Flow, Schedule
from scoresteer.errors import UserError


class GaussianMixture(Denoiser):
    """p(x_0) = sum_k w_k N(mu_k, Sigma_k), for weights (K,), means (K, D) and covariances (K, D, D).

    Given component k, x_t is N(alpha mu_k, C_k) with C_k = alpha^2 Sigma_k + sigma^2 I, and
    E[x_0 | x_t, k] = mu_k + alpha Sigma_k C_k^-1 (x_t - alpha mu_k). The components are its classes.
    """

    weights: Tensor
    means: Tensor
    covariances: Tensor
    variances: Tensor  # (K, D) eigenvalues of the covariances
    axes: Tensor  # (K, D, D) their eigenvectors, in columns

    def __init__(
        self,
        weights: ArrayLike | Tensor,
        means: ArrayLike | Tensor,
        covariances: ArrayLike | Tensor,
        schedule: Schedule = Flow(),  # noqa: B008 (frozen)
    ) -> None:
        w = torch.as_tensor(weights, dtype=torch.float64)
        mu = torch.as_tensor(means, dtype=torch.float64)
        cov = torch.as_tensor(covariances, dtype=torch.float64)
        if mu.ndim != 2 or w.shape != mu.shape[:1] or cov.shape != (*mu.shape, mu.shape[1]):
            shapes = ", ".join(str(tuple(v.shape)) for v in (w, mu, cov))
            raise UserError(
                f"A mixture needs weights (K,), means (K, D), covariances (K, D, D); got {shapes}."
            )
        variances, axes = torch.linalg.eigh(cov)
        bad_weights = (w < 0).any() or w.sum() <= 0
        bad_covariances = (variances <= 0).any() or not torch.allclose(cov, cov.mT, atol=1e-6)
        if bad_weights or bad_covariances:
            raise UserError(
                "A mixture needs non-negative weights and symmetric positive definite covariances."
            )
        super().__init__(schedule, mu.shape[1:], [str(k) for k in range(len(w))])
        self.register_buffer("weights", w / w.sum())
        self.register_buffer("means", mu)
        self.register_buffer("covariances", cov)
        self.register_buffer("variances", variances)
        self.register_buffer("axes", axes)

    def components(self, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return log p_t(x, k) as (K, B), and E[x_0 | x_t, k] as (K, B, D)."""
        alpha, sigma = self.schedule.at(t, x)
        means = self.means.to(x)[:, None]
        variances = self.variances.to(x)[:, None]
        axes = self.axes.to(x)
        offset = (x - alpha * means) @ axes  # in each covariance's eigenbasis, where C_k is diagonal
        spread = alpha**2 * variances + sigma**2
        whitened = offset / spread
        log_normal = -((offset * whitened).sum(-1) + (2 * math.pi * spread).log().sum(-1)) / 2
        log_joint = self.weights.to(x).log()[:, None] + log_normal
        clean = means + (alpha * variances * whitened) @ axes.mT
        return log_joint, clean

    def log_joint(self, x: Tensor, t: Tensor) -> Tensor:
        """Return log p_t(x, k) as (B, K): the exact noisy classifier's logits."""
        return self.components(x, t)[0].T

    def forward(self, x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
        log_joint, clean = self.components(x, t)
        posterior = log_joint.softmax(0)
        label = fields(condition).get("label")
        if label is not None:
            chosen = label == torch.arange(len(clean), device=x.device)[:, None]
            posterior = torch.where(label >= 0, chosen.to(x), posterior)
        return (posterior[..., None] * clean).sum(0)

    def check(self, condition: Condition) -> None:
        for name, value in fields(condition).items():
            if name != "label":
                raise UserError(f"A mixture is conditioned on integer labels, not on a {name}.")
            check_labels(value, len(self.classes))

    def draw(self, n: int, seed: int = 0) -> tuple[Tensor, Tensor]:
        """Return exact samples (n, D) and their components (n,)."""
        randomness = Randomness.of(seed, torch.arange(n, device=self.device))
        k = torch.bucketize(randomness.fork("component").uniform().double(), self.weights.cumsum(0)[:-1])
        offset = self.variances[k].sqrt() * randomness.fork("offset").normal(self.shape)
        return (self.means[k] + (self.axes[k] @ offset[..., None])[..., 0]).float(), k
