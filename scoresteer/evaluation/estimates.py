"""A figure, with each sample's part in its error."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from scoresteer.records.figures import FIGURES, Scores

BLOCK = 1024  # rows at a time, so that working memory does not grow with the number of samples


@dataclass(frozen=True)
class Estimate:
    """To first order, value - E[value] is the mean of `influence` (n,), up to a constant (the delta method).

    Two figures of samples that share their noise subtract sample by sample, which pairs their errors.
    """

    value: float
    influence: Tensor
    floor: float = 0.0  # a variance that the influences cannot show
    doubt: float = 0.0  # a systematic error, which cancels as far as two estimates share it

    @classmethod
    def mean(cls, values: Tensor) -> "Estimate":
        return cls(values.double().mean().item(), values.double().cpu())

    @classmethod
    def share(cls, hits: Tensor) -> "Estimate":
        """A proportion. The floor gives the rule of three, 3 / n, when all or none are hits."""
        return replace(cls.mean(hits), floor=2 / len(hits) ** 2)

    def __sub__(self, other: "Estimate") -> "Estimate":
        floor, doubt = self.floor + other.floor, self.doubt - other.doubt
        return Estimate(self.value - other.value, self.influence - other.influence, floor, doubt)

    def within(self, strata: Tensor) -> "Estimate":
        """Return the estimate for samples drawn in fixed numbers per class, `strata` (n,).

        Such samples vary only within their class. A class of one shows no variation, so those are pooled
        into one stratum, whose variance is an upper bound (Cochran's collapsed strata).
        """
        n = len(strata)
        _, group, sizes = strata.unique(return_inverse=True, return_counts=True)
        _, group, sizes = group.where(sizes[group] > 1, -1).unique(return_inverse=True, return_counts=True)
        means = self.influence.new_zeros(len(sizes)).index_add_(0, group, self.influence) / sizes
        means = means.where(sizes > 1, self.influence.mean())
        unbiased = (sizes / (sizes - 1).clamp(min=1) * (n - 1) / n).sqrt()
        return replace(self, influence=(self.influence - means[group]) * unbiased[group])

    def error(self, strata: Tensor | None = None) -> float:
        """The standard error."""
        values = self.influence if strata is None else self.within(strata).influence
        return math.sqrt(
            (values.var().item() / len(values) if len(values) > 1 else 0) + self.floor + self.doubt**2
        )


@dataclass(frozen=True)
class Measured:
    """Every figure of one set of images."""

    estimates: dict[str, Estimate]
    distance_bias: float
    score_std: float | None

    def scores(self) -> Scores:
        fields: dict[str, Any] = {"adherence": {}, "adherence_error": {}}
        for name, estimate in self.estimates.items():
            if name in FIGURES:
                fields[name], fields[f"{name}_error"] = estimate.value, estimate.error()
            else:
                fields["adherence"][name], fields["adherence_error"][name] = estimate.value, estimate.error()
        return Scores(**fields, distance_bias=self.distance_bias, score_std=self.score_std)


def blocks(values: Tensor, like: Tensor, rows: Tensor | None = None) -> Iterator[Tensor]:
    """These rows, by default all, a few at a time, with the device and dtype of `like`."""
    for part in (torch.arange(len(values)) if rows is None else rows).split(BLOCK):
        yield values[part].to(like)
