"""What evaluation needs of real data."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.denoiser import class_indices
from scoresteer.diffusion.randomness import Randomness
from scoresteer.settings.evaluation import reference_limit
from scoresteer.watchdog import beat

HASHED_AT_ONCE = 2**16  # indices, which then stay in the processor's cache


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

    def labels_at(self, indices: Tensor) -> Tensor:
        """Return the labels (n,) of these samples, with -1 for none. No image is read."""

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


def _first_in_order(count: int, n: int, allows: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """Return the n indices below `count` with the smallest random keys, in the order of their keys.

    It holds about 2n of them at a time. `allows` maps indices to a mask of those that may be chosen.
    """
    candidates: list[Tensor] = [torch.empty(0, dtype=torch.int64)]
    held = 0
    limit = torch.iinfo(torch.int64).max  # no larger key can be among the n smallest
    for start in range(0, count, HASHED_AT_ONCE):
        beat()
        indices = torch.arange(start, min(start + HASHED_AT_ONCE, count))
        indices = indices[_keys(indices) <= limit]
        if allows:
            indices = indices[allows(indices)]
        candidates.append(indices)
        held += len(indices)
        if held > 2 * n > 0:
            keys = _keys(torch.cat(candidates))
            limit = int(np.partition(keys.numpy(), n - 1)[n - 1])
            candidates = [torch.cat(candidates)[keys <= limit]]
            held = n
    indices = torch.cat(candidates)
    return indices[_keys(indices).argsort()[:n]]


def _keys(indices: Tensor) -> Tensor:
    """Return a random int64 for each index. No two are equal."""
    return Randomness.of(0, indices).keys


_first_of_all = lru_cache(8)(_first_in_order)  # each grid, and each of its variants, asks again


def choose(count: int, n: int) -> Tensor:
    """Return n of the indices below `count`, in a fixed random order. They repeat only if n is larger."""
    return _first_of_all(count, min(n, count))[torch.arange(n) % count]


def reference_indices(data: Images, size: int | None, classes: Sequence[str] = ()) -> Tensor:
    """Return the indices of the real images that samples are compared with, in a fixed random order.

    They are at most `reference_limit(size)` many and, if `classes` are named, of those classes alone.
    """
    n = min(reference_limit(size), data.info.count)
    if not classes:
        return choose(data.info.count, n)
    wanted = class_indices(classes, data.info.classes)
    return _first_in_order(data.info.count, n, lambda indices: torch.isin(data.labels_at(indices), wanted))
