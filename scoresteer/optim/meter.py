"""Running means that stay on the device until they are read."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from scoresteer import ranks

BINS = 5  # of the noise fraction sigma / (alpha + sigma)


class Meter:
    """Means of named figures, overall and by noise level. `finite_only` leaves out NaN and infinity."""

    def __init__(self, finite_only: bool = False) -> None:
        self.finite_only = finite_only
        self.sums: dict[str, Tensor] = {}  # (2, BINS + 1) totals and counts; the last bin is "no noise level"

    def add(self, values: dict[str, Tensor], fraction: Tensor | None = None) -> None:
        """Count (B,) values, each in the bin of its sample's noise `fraction` if that is given."""
        for name, value in values.items():
            value = value.detach().float()
            bins = torch.full_like(value, BINS) if fraction is None else (fraction * BINS).clamp(max=BINS - 1)
            if name not in self.sums:
                self.sums[name] = value.new_zeros(2, BINS + 1)
            counted = torch.stack([value, torch.ones_like(value)])
            if self.finite_only:
                counted = torch.where(value.isfinite(), counted, 0)
            self.sums[name].index_add_(1, bins.long(), counted)

    def read(self, prefix: str) -> dict[str, float]:
        """Return the means over all ranks since the last reading. Every rank must call it."""
        # As arrays: rank 0 takes many times longer to unpickle a tensor.
        parts = ranks.gather({name: sums.cpu().numpy() for name, sums in self.sums.items()})
        self.sums = {}
        return ranks.first(lambda: _means(parts, prefix))


def _means(parts: list[dict[str, np.ndarray]], prefix: str) -> dict[str, float]:
    merged: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((2, BINS + 1)))
    for part in parts:
        for name, sums in part.items():
            merged[name] += sums
    means = {}
    for name, (totals, counts) in merged.items():
        if not counts.sum():
            continue
        means[f"{prefix}/{name}"] = (totals.sum() / counts.sum()).item()
        for k in np.flatnonzero(counts[:BINS]).tolist():
            interval = f"{k / BINS:.1f}-{(k + 1) / BINS:.1f}"
            means[f"{prefix}/{name}_by_noise/{interval}"] = (totals[k] / counts[k]).item()
    return means
