"""The metrics that compare samples pair by pair: KID, precision and recall."""

from collections.abc import Iterator

import torch
from torch import Tensor

from scoresteer.evaluation.data import choose
from scoresteer.evaluation.estimates import Estimate

NEIGHBOURS = 3
FEWEST_FOR_BALLS = NEIGHBOURS + 2
PAIRS = 2**20  # at a time
# Comparing every pair takes quadratic time, so these metrics use at most as many images as ADM's evaluation.
REAL_IN_PAIRS = 10_000
SAMPLES_IN_PAIRS = 50_000


def at_most(rows: Tensor, limit: int) -> Tensor:
    """Return the rows, or a fixed random choice of `limit` of them if there are more."""
    return rows[choose(len(rows), limit)] if len(rows) > limit else rows


def _products(x: Tensor, y: Tensor, start: Tensor, alpha: float) -> Iterator[tuple[slice, Tensor]]:
    """Yield start + alpha x y^T, for each few rows of x.

    Every block reuses one buffer, which is small beside y (n, D). Callers fill results that they made in
    advance: small tensors kept between large ones would fragment the heap.
    """
    size = max(1, y.shape[1] // 16, PAIRS // len(y))
    buffer = x.new_empty(min(size, len(x)), len(y))
    for first in range(0, len(x), size):
        rows = slice(first, first + size)
        part = x[rows]
        yield rows, torch.addmm(start, part, y.T, alpha=alpha, out=buffer[: len(part)])


def kernel_sums(x: Tensor, y: Tensor) -> Tensor:
    """Return sum_j k(x_i, y_j) as (n,), for k(a, b) = (a^T b / D + 1)^3. If y is x, j = i is left out."""
    width = x.shape[1]
    sums = x.new_empty(len(x), dtype=torch.float64)
    for rows, block in _products(x, y, x.new_ones(()), 1 / width):
        sums[rows] = block.pow_(3).sum(1)
    if y is x:
        sums -= (torch.linalg.vector_norm(x, dim=1).double().square() / width + 1) ** 3
    return sums


def mean_kernel(x: Tensor) -> Tensor:
    """Return the mean kernel between distinct rows of x (n, D)."""
    return kernel_sums(x, x).mean() / (len(x) - 1)


def kernel_distance(x: Tensor, real: Tensor, among_real: Tensor) -> Estimate:
    """Return the unbiased squared MMD over all pairs (Binkowski et al., 2018).

    x (n, D) and `real` (M, D) are features, and `among_real` is the `mean_kernel` of the real ones.
    """
    within = kernel_sums(x, x) / (len(x) - 1)
    across = kernel_sums(x, real) / len(real)
    return Estimate((within.mean() - 2 * across.mean() + among_real).item(), 2 * (within - across).cpu())


def _distances(x: Tensor, y: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield the squared distances to y of each few rows of x."""
    for rows, block in _products(x, y, torch.linalg.vector_norm(y, dim=1).square(), -2):
        yield rows, block.add_(x[rows].square().sum(1, keepdim=True))


def nearest(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the squared distances and indices (n, NEIGHBOURS + 2) of each row's nearest, itself first."""
    distances = x.new_empty(len(x), NEIGHBOURS + 2)
    indices = torch.empty_like(distances, dtype=torch.int64)
    for rows, block in _distances(x, x):
        distances[rows], indices[rows] = block.topk(NEIGHBOURS + 2, largest=False)
    return distances, indices


def ball_radii(x: Tensor) -> Tensor:
    """Return the squared distance (n,) of each row to its third nearest neighbour."""
    distances, _ = nearest(x)
    return distances[:, NEIGHBOURS]


def precision_and_recall(x: Tensor, real: Tensor, real_radii: Tensor) -> tuple[Estimate, Estimate]:
    """Return the share of each set within a ball about a point of the other (Kynkaanniemi et al., 2019).

    A ball reaches to its centre's third nearest neighbour; `real_radii` are the squared radii of the real
    ones. Recall is no mean over the samples, so its influences are the jackknife's: leaving a sample out
    removes its ball, and widens to the next neighbour each ball that it bounded.
    """
    n = len(x)
    radii, neighbours = nearest(x)
    radius = radii[:, NEIGHBOURS].contiguous()
    wider = radii[:, NEIGHBOURS + 1].contiguous()
    precise = x.new_zeros(n, dtype=torch.bool)
    recalled = x.new_zeros(())
    change = x.new_zeros(n)  # in the number of recalled real images, if that sample were left out
    for rows, distances in _distances(real, x):
        row, ball = (distances <= wider).nonzero().T
        inside = distances[row, ball] <= radius[ball]
        covers = row[inside].bincount(minlength=len(distances))
        recalled += (covers > 0).sum()
        # A real image in one ball alone is lost with that ball.
        sole = torch.full_like(covers, -1).index_put_((row[inside],), ball[inside])
        change -= sole[covers == 1].bincount(minlength=n)
        # One just outside a ball is gained when a neighbour of its centre goes.
        near = ~inside & (covers[row] <= 1)
        pairs = (row[near, None] * n + neighbours[ball[near], 1 : NEIGHBOURS + 1]).unique()
        point = pairs // n
        left_out = pairs % n
        change += left_out[(covers[point] == 0) | (sole[point] == left_out)].bincount(minlength=n)
        precise |= distances.sub_(real_radii[rows, None]).amin(0) <= 0
    influence = (1 - n) / len(real) * change.double().cpu()
    return Estimate.share(precise), Estimate(recalled.item() / len(real), influence, 2 / len(real) ** 2)
