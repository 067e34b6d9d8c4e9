"""The Frechet distance and the Inception score, in float64."""

import math

import torch
from torch import Tensor

ERROR_SAMPLES = 4096  # enough to know a standard error to a few percent


def moments(count: float, total: Tensor, products: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the unbiased covariance, from n, sum x and sum x x^T."""
    mean = total / count
    return mean, (products - count * mean.outer(mean)) / (count - 1)


def square_root(covariance: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * values.clamp(min=0).sqrt() @ vectors.T


def frechet_distance(features: Tensor, mean: Tensor, root: Tensor, strata: Tensor) -> tuple[float, float]:
    """|m - mean|^2 + tr(S + R^2 - 2 (R S R)^1/2) (Heusel et al., 2017), and its standard error.

    m and S are the moments of `features` (n, D), and R = `root` is the reference covariance's square root.
    R S R is symmetric, so the result is real at any n. The error is the delta method's: a sample at offset d
    from m has influence 2 (m - mean)^T d + d^T (I - R (R S R)^-1/2 R) d. Samples drawn in fixed numbers per
    class vary only within it, so `strata` (n,) gives each one's class.
    """
    blocks = features.split(ERROR_SAMPLES)
    total = torch.stack([block.double().sum(0) for block in blocks]).sum(0)
    products = torch.zeros_like(root)
    for block in blocks:
        products.addmm_(block.double().T, block.double())
    m, covariance = moments(len(features), total, products)
    values, vectors = torch.linalg.eigh(root @ covariance @ root)
    roots = values.clamp(min=0).sqrt()
    distance = (m - mean).square().sum() + covariance.trace() + root.square().sum() - 2 * roots.sum()

    offsets = blocks[0].double() - m
    inverse = torch.where(roots > 1e-7 * roots.max(), 1 / roots, 0)
    influence = (
        2 * offsets @ (m - mean) + offsets.square().sum(1) - (offsets @ (root @ vectors)).square() @ inverse
    )
    return distance.item(), math.sqrt(_variance_within(influence, strata[: len(offsets)]) / len(features))


def _variance_within(values: Tensor, strata: Tensor) -> float:
    _, group, sizes = strata.unique(return_inverse=True, return_counts=True)
    if 2 * len(sizes) > len(values):  # too few per class to tell; the whole variance is an upper bound
        return values.var().item()
    means = values.new_zeros(len(sizes)).index_add_(0, group, values) / sizes
    return (values - means[group]).square().sum().item() / (len(values) - len(sizes))


def inception_score(logits: Tensor) -> tuple[float, float]:
    """exp E KL(p(y|x) || p(y)) (Salimans et al., 2016): mean and deviation over ten shuffled splits."""
    from torch_fidelity.metric_isc import isc_features_to_metric

    logits = logits.cpu().log_softmax(1).clamp(min=-500)  # a class of probability 0 would give 0 log 0
    scores = isc_features_to_metric(logits, splits=min(10, len(logits)))
    return scores["inception_score_mean"], scores["inception_score_std"]
