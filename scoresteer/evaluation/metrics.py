"""The Frechet distance and the Inception score, in float64."""

import numpy as np
import torch
from torch import Tensor

from scoresteer.evaluation.data import choose
from scoresteer.evaluation.estimates import Estimate, blocks


def moments(count: float, total: Tensor, products: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the unbiased covariance, from n, sum x and sum x x^T."""
    mean = total / count
    return mean, (products - count * mean.outer(mean)) / (count - 1)


def square_root(covariance: Tensor) -> Tensor:
    """Return R (D, r), where R R^T is the covariance and r its rank."""
    values, vectors = torch.linalg.eigh(covariance)
    kept = values >= 1e-14 * values[-1]
    return vectors[:, kept] * values[kept].clamp(min=0).sqrt()


def _products(features: Tensor, rows: Tensor, mean: Tensor, root: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows' mean m; |m - mean|^2 + tr(S + R R^T); and a matrix with the spectrum of R^T S R.

    With Y = (X - m) R / sqrt(n - 1), that matrix is the smaller of Y^T Y and Y Y^T.
    """
    n = len(rows)
    m = torch.stack([block.sum(0) for block in blocks(features, mean, rows)]).sum(0) / n
    spread = torch.stack([(block - m).square().sum() for block in blocks(features, mean, rows)]).sum()
    if n < root.shape[1]:
        y = torch.cat([(block - m) @ root for block in blocks(features, mean, rows)])
        matrix = y @ y.T
    else:
        scatter = mean.new_zeros(len(m), len(m))
        for block in blocks(features, mean, rows):
            offsets = block - m
            scatter.addmm_(offsets.T, offsets)
        matrix = root.T @ scatter @ root
    traces = (m - mean).square().sum() + spread / (n - 1) + root.square().sum()
    return m, traces, matrix / (n - 1)


def frechet_distance(features: Tensor, mean: Tensor, root: Tensor) -> Estimate:
    """Return |m - mean|^2 + tr(S + R R^T - 2 (R^T S R)^1/2) (Heusel et al., 2017).

    m and S are the moments of `features` (n, D), and R = `root` is a square root of the reference covariance.
    R^T S R is symmetric, so the result is real at any n. A sample at offset d from m has the influence
    |m + d - mean|^2 - d^T R (R^T S R)^-1/2 R^T d.
    """
    n = len(features)
    m, traces, matrix = _products(features, torch.arange(n), mean, root)
    values, vectors = torch.linalg.eigh(matrix)
    roots = values.clamp(min=0).sqrt()
    if n < root.shape[1]:
        shared = (n - 1) * vectors.square() @ roots
    else:
        basis = root @ vectors
        inverse = torch.where(roots > 1e-7 * roots.max(), 1 / roots, 0)
        shared = torch.cat([((x - m) @ basis).square() @ inverse for x in blocks(features, mean)])
    own = torch.cat([(x - mean).square().sum(1) for x in blocks(features, mean)])
    return Estimate((traces - 2 * roots.sum()).item(), (own - shared).cpu())


def frechet_bias(distance: float, features: Tensor, mean: Tensor, root: Tensor, strata: Tensor) -> float:
    """Return how far `distance` lies above its limit at infinite n.

    The bias goes as 1 / n (Chong and Forsyth, 2020), so each half of the samples has it twice over. The
    halves split each of the `strata` (n,) evenly.
    """
    n = len(features)
    if n < 4:
        return 0.0
    order = choose(n, n)
    order = order[strata[order].argsort(stable=True)]
    halves = 0.0
    for rows in (order[::2], order[1::2]):
        _, traces, matrix = _products(features, rows, mean, root)
        halves += (traces - 2 * torch.linalg.eigvalsh(matrix).clamp(min=0).sqrt().sum()).item() / 2
    return halves - distance


def inception_score(logits: Tensor) -> tuple[Estimate, float]:
    """Return the mean and deviation of exp E KL(p(y|x) || p(y)) over ten splits (Salimans et al., 2016).

    The splits are torch-fidelity's. A sample's influence is the score times its own KL: that of p(y) is 0.
    """
    n = len(logits)
    order = torch.from_numpy(np.random.RandomState(2020).permutation(n))
    splits = min(10, n)
    influence = logits.new_empty(n, dtype=torch.float64)
    scores = logits.new_empty(splits, dtype=torch.float64)
    for k in range(splits):
        rows = order[k * n // splits : (k + 1) * n // splits]
        marginal = torch.stack([b.softmax(1).sum(0) for b in blocks(logits, scores, rows)]).sum(0) / len(rows)
        chances = (block.softmax(1) for block in blocks(logits, scores, rows))
        divergence = torch.cat([(p.xlogy(p) - p.xlogy(marginal)).sum(1) for p in chances])
        scores[k] = divergence.mean().exp()
        influence[rows] = scores[k] * divergence
    return Estimate(scores.mean().item(), influence.cpu()), scores.std(correction=0).item()
