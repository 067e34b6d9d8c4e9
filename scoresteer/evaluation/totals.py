"""The pass over the real images, which keeps its work when it is stopped.

The images are cut into the same chunks on any number of ranks, and rank 0 adds their features in order. So
neither the ranks nor a stop change a bit of the totals.
"""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from scoresteer import ranks
from scoresteer.errors import DiskFull
from scoresteer.evaluation.cache import read_tensors, write_tensors
from scoresteer.evaluation.data import Images
from scoresteer.evaluation.features import Features
from scoresteer.evaluation.pairs import REAL_IN_PAIRS
from scoresteer.evaluation.progress import Poll, polled
from scoresteer.signals import Stopped

log = logging.getLogger(__name__)

CHUNK = 256
SAVE_SECONDS = 60  # the most work that a kill or a crash can cost


class Kept(NamedTuple):
    """Those of the real images that are compared pair by pair, on the CPU."""

    features: Tensor  # (M, D)
    logits: Tensor  # (M, K)
    labels: Tensor  # (M,)


class _Chunk(NamedTuple):
    features: Tensor  # (n, D)
    labels: Tensor  # (n,)
    kept: Kept


@dataclass
class Totals:
    """Sums over features x (D,), in float64. Row 0 of `sizes` and `sums` is for unlabelled images."""

    sizes: Tensor  # (classes + 1,), the number of images
    sums: Tensor  # (classes + 1, D), of x
    products: Tensor  # (D, D), of x x^T, on the features' device
    kept_parts: list[Kept]

    @classmethod
    def zeros(cls, classes: int, width: int, device: torch.device) -> Self:
        return cls(
            sizes=torch.zeros(classes + 1, dtype=torch.float64),
            sums=torch.zeros(classes + 1, width, dtype=torch.float64),
            products=torch.zeros(width, width, dtype=torch.float64, device=device),
            kept_parts=[],
        )

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], device: torch.device) -> Self:
        # Those of a file are not aligned in memory as new ones are, and BLAS then rounds differently.
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        kept = Kept(*(tensors[name] for name in Kept._fields))
        return cls(tensors["sizes"], tensors["sums"], tensors["products"].to(device), [kept])

    def tensors(self) -> dict[str, Tensor]:
        return {"sizes": self.sizes, "sums": self.sums, "products": self.products, **self.kept()._asdict()}

    @property
    def count(self) -> int:
        return int(self.sizes.sum())

    def kept(self) -> Kept:
        return Kept(*map(torch.cat, zip(*self.kept_parts, strict=True)))

    def add(self, chunk: _Chunk) -> None:
        x = chunk.features.to(self.products)
        self.products.addmm_(x.T, x)
        self.sums.index_add_(0, chunk.labels + 1, chunk.features.double())
        self.sizes += (chunk.labels + 1).bincount(minlength=len(self.sizes))
        if len(chunk.kept.labels) or not self.kept_parts:
            self.kept_parts.append(chunk.kept)


class _Tally:
    """The totals so far, and the file that keeps them. Only rank 0's ever has any."""

    def __init__(self, path: Path, classes: int, device: torch.device) -> None:
        self.path = path
        self.classes = classes
        self.device = device
        self.totals: Totals | None = None
        self._saved_at = time.monotonic()

    def resume(self) -> int:
        """Take up the totals of an earlier job, and return how many images they cover."""
        tensors = read_tensors(self.path)
        if tensors is None:
            return 0
        self.totals = Totals.from_tensors(tensors, self.device)
        log.info("Resuming the statistics of the real images after %d of them.", self.totals.count)
        return self.totals.count

    def add(self, chunks: list[_Chunk | None]) -> None:
        for chunk in filter(None, chunks):
            if self.totals is None:
                self.totals = Totals.zeros(self.classes, chunk.features.shape[1], self.device)
            self.totals.add(chunk)
        if time.monotonic() >= self._saved_at + SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if self.totals is not None:
            write_tensors(self.path, self.totals.tensors())
        self._saved_at = time.monotonic()


def feature_totals(data: Images, features: Features, chosen: Tensor, poll: Poll, path: Path) -> Totals | None:
    """Return the totals of the `chosen` images, on rank 0. Every rank must call it, and shares the work.

    The first `REAL_IN_PAIRS` of them are kept. Unfinished totals are saved at `path`, and resumed from there.
    """
    order, places = chosen.sort()

    def extract(start: int) -> _Chunk | None:
        if start >= len(order):
            return None
        images, labels = data.images(order[start : start + CHUNK])
        values, logits = (output.cpu() for output in features.extract(images))
        keep = places[start : start + CHUNK] < REAL_IN_PAIRS
        return _Chunk(values, labels, Kept(values[keep], logits[keep], labels[keep]))

    tally = _Tally(path, len(data.info.classes), features.device)
    rounds = range(ranks.first(tally.resume), len(order), CHUNK * ranks.count())
    try:
        for start in polled(rounds, poll, "Reading real images"):
            chunks = ranks.collect(partial(extract, start + CHUNK * ranks.rank()))
            ranks.first(partial(tally.add, chunks))
    except Stopped:
        with suppress(DiskFull):  # the job has yet to save its checkpoint
            tally.save()
        raise
    return tally.totals
