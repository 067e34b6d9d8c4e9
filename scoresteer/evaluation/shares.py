"""An order of classes that keeps their shares in the data."""

import torch
from torch import Tensor

GOLDEN = (5**0.5 - 1) / 2
FEW_CLASSES = 16  # up to here classes start in the order of their indices, as a sample sheet shows them


def proportional_order(counts: Tensor, n: int) -> Tensor:
    """Return n class indices, of which any first m have the shares of `counts` (K,), up to rounding.

    Class k comes for the j-th time at the moment (j + phase_k) / share_k, as seats do in a divisor method of
    apportionment. Equal classes therefore take turns. Phases that step by the golden ratio spread the
    classes which come first evenly over all K, so that fewer samples than classes still span the data.
    """
    classes = counts.nonzero()[:, 0]
    shares = counts[classes].double() / counts.sum()
    ranks = torch.arange(len(classes), dtype=torch.float64)
    if len(classes) <= min(n, FEW_CLASSES):
        phases = (ranks + 0.5) / len(classes)
    else:
        phases = (0.5 + GOLDEN * ranks) % 1

    quotas = (shares * (n + len(classes))).ceil().long()  # enough to reach past the n-th moment
    owners = torch.repeat_interleave(quotas)
    turns = torch.arange(len(owners)) - (quotas.cumsum(0) - quotas)[owners]
    moments = (turns + phases[owners]) / shares[owners]
    return classes[owners[moments.argsort(stable=True)[:n]]]
