"""The batches of one rank."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from scoresteer.datamodules.samples.unreadable import Budget
from scoresteer.datamodules.stream.order import samples_at
from scoresteer.datamodules.stream.workers import prefetch
from scoresteer.diffusion.randomness import Randomness

Batch = dict[str, Any]


class Samples(Protocol):
    """Random access to one split, as `Reader` gives it."""

    @property
    def count(self) -> int: ...

    def read(self, samples: np.ndarray) -> tuple[dict[str, Any], dict[str, str]]: ...


def tensors(arrays: dict[str, np.ndarray]) -> Batch:
    return {role: v.tolist() if role == "caption" else torch.from_numpy(v) for role, v in arrays.items()}


@dataclass(frozen=True)
class TrainingBatches:
    """Micro-batch m of rank r among W holds the stream's positions (m W + r) size + [0, size)."""

    reader: Samples
    size: int
    rank: int
    ranks: int
    seed: int
    flip: bool

    def __call__(self, number: int) -> Batch:
        positions = (number * self.ranks + self.rank) * self.size + np.arange(self.size)
        arrays, causes = self.reader.read(samples_at(positions, self.reader.count, self.seed))
        arrays["position"] = positions
        flipped = np.zeros(self.size, bool)
        if self.flip:
            random = Randomness.of(self.seed, torch.from_numpy(positions)).fork("data.flip")
            flipped = (random.uniform() < 0.5).numpy()
            for role in arrays.keys() & {"image", "control"}:
                arrays[role][flipped] = arrays[role][flipped, :, :, ::-1]
        if "latent" in arrays:
            arrays["latent"] = arrays["latent"][np.arange(self.size), flipped.astype(int)]
        return tensors(arrays) | {"bad": causes}


@dataclass(frozen=True)
class ValidationBatches:
    """The samples from `start`, short of `end`, less the bad ones. `classes` maps labels to training's."""

    reader: Samples
    size: int
    end: int
    classes: np.ndarray

    def __call__(self, start: int) -> Batch:
        samples = np.arange(start, min(start + self.size, self.end))
        arrays, causes = self.reader.read(samples)
        arrays = {role: values[arrays["index"] == samples] for role, values in arrays.items()}
        arrays["label"] = self.classes[arrays["label"]]
        if "latent" in arrays:
            arrays["latent"] = arrays["latent"][:, 0]
        return tensors(arrays) | {"bad": causes}


@dataclass
class Stream:
    """Not a DataLoader, so Lightning adds no sampler. `tasks` is asked anew by each iteration."""

    batches: Callable[[int], Batch]
    tasks: Callable[[], range]
    workers: int
    pin: bool
    budget: Budget

    def __iter__(self) -> Iterator[Batch]:
        for batch in prefetch(self.batches, self.tasks(), self.workers, self.pin):
            self.budget.spend(batch.pop("bad"))
            if len(batch["index"]):
                yield batch
