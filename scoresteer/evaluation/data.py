"""What evaluation needs of real data."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import class_indices
from scoresteer.diffusion.randomness import Randomness


class RealData(Hashable, Protocol):
    """Random access to a training set, as `ShardDataModule` gives it."""

    @property
    def info(self) -> Any:
        """Has `count`, `image_shape`, `classes`, and a `fingerprint` of the contents."""

    @property
    def labels(self) -> Tensor:
        """The (count,) labels of all samples, with -1 for none."""

    def images(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 pixels (n, C, H, W), and labels (n,) with -1 for none."""

    def conditions(self, indices: Tensor) -> Condition: ...


def choose(count: int, n: int) -> Tensor:
    """n of the indices below `count`, in a fixed random order. They repeat only when n exceeds `count`."""
    return Randomness.of(0, torch.arange(count)).keys.argsort()[torch.arange(n) % count]


def reference_indices(data: RealData, size: int | None, classes: Sequence[str] = ()) -> Tensor:
    """Return the indices of the real images that samples are compared with, in a fixed random order.

    They are at most `size` many and, if `classes` are named, of those classes alone.
    """
    indices = choose(data.info.count, data.info.count)
    if classes:
        indices = indices[torch.isin(data.labels[indices], class_indices(classes, data.info.classes))]
    return indices[:size]
