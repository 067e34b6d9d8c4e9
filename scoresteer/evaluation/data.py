"""What evaluation needs of real data."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import torch
from torch import Tensor

from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import class_indices
from scoresteer.diffusion.randomness import Randomness


class ImagesInfo(Protocol):
    """What is known of a set of images before any is read."""

    @property
    def count(self) -> int: ...

    @property
    def image_shape(self) -> tuple[int, ...]:
        """(C, H, W), or nothing for data that holds arrays."""

    @property
    def classes(self) -> list[str]: ...

    @property
    def fingerprint(self) -> str:
        """A hash of the contents."""


class Images(Protocol):
    """Random access to a set of images."""

    @property
    def info(self) -> ImagesInfo: ...

    @property
    def labels(self) -> Tensor:
        """The (count,) labels of all samples, with -1 for none."""

    def images(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return uint8 pixels (n, C, H, W), and labels (n,) with -1 for none."""


class TrainingInfo(ImagesInfo, Protocol):
    @property
    def conditions(self) -> tuple[str, ...]:
        """The fields of the samples' conditions, such as ("label",)."""


class RealData(Images, Protocol):
    """A training set with its conditions, as `ShardDataModule` gives it."""

    @property
    def info(self) -> TrainingInfo: ...

    def conditions(self, indices: Tensor) -> Condition:
        """Return the conditions of these samples, as a model takes them."""


@lru_cache(4)  # each variant of a grid asks again, for the data's count and for the samples'
def _shuffled(count: int) -> Tensor:
    return Randomness.of(0, torch.arange(count)).keys.argsort()


def choose(count: int, n: int) -> Tensor:
    """Return n of the indices below `count`, in a fixed random order. They repeat only if n is larger."""
    return _shuffled(count)[torch.arange(n) % count]


def reference_indices(data: Images, size: int | None, classes: Sequence[str] = ()) -> Tensor:
    """Return the indices of the real images that samples are compared with, in a fixed random order.

    They are at most `size` many and, if `classes` are named, of those classes alone.
    """
    indices = choose(data.info.count, data.info.count)
    if classes:
        indices = indices[torch.isin(data.labels[indices], class_indices(classes, data.info.classes))]
    return indices[:size]
