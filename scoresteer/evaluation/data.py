"""What evaluation needs of real data."""

from collections.abc import Hashable
from typing import Any, Protocol

import torch
from torch import Tensor

from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.randomness import Randomness


class RealData(Hashable, Protocol):
    """Random access to a training set, as `ShardDataModule` gives it."""

    @property
    def info(self) -> Any:
        """Has `count`, `image_shape`, `classes`, and a `fingerprint` of the contents."""

    def images(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 pixels (n, C, H, W), and labels (n,) with -1 for none."""

    def conditions(self, indices: Tensor) -> Condition: ...


def choose(count: int, n: int) -> Tensor:
    """n of the indices below `count`, in a fixed random order. They repeat only when n exceeds `count`."""
    return Randomness.of(0, torch.arange(count)).keys.argsort()[torch.arange(n) % count]
