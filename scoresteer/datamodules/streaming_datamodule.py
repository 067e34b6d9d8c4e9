"""What our LightningDataModules share: an endless stream, divided among ranks and accumulation steps."""

import math
import os
import sys
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor

from scoresteer.datamodules.data_info import DataInfo
from scoresteer.datamodules.samples.unreadable import Budget
from scoresteer.datamodules.stream.batches import Batch, Samples, Stream, TrainingBatches, ValidationBatches
from scoresteer.datamodules.stream.workers import MAX_WORKERS
from scoresteer.diffusion.conditions import Condition
from scoresteer.errors import UserError
from scoresteer.host import own_cores
from scoresteer.settings.data import Data

TrainingBatch = tuple[Tensor, Condition]  # x and its condition.
ValidationBatch = tuple[Tensor, Condition, Tensor]  # The same, and the samples' indices.


class _Share(NamedTuple):
    """This rank's part of each optimiser step."""

    size: Fraction  # The mean of the micro-batches, which differ by at most one sample.
    accumulation: int = 1
    rank: int = 0
    ranks: int = 1


class StreamingDataModule(LightningDataModule):
    """A stream that is a function of `seed` and the Trainer's global step, and so needs no saved state.

    A subclass sets the attributes below, and implements `_model_input`.
    """

    settings: Data
    seed: int
    info: DataInfo
    budget: Budget
    _training: Samples
    _validation: Samples  # This and the next are needed only if `info.validation_count` is above 0.
    _validation_labels: np.ndarray  # Training's index for each held-out class, and -1 last.

    def _model_input(self, batch: Batch) -> TrainingBatch:
        """Return x and its condition, from a batch that is on the device."""
        raise NotImplementedError

    def on_after_batch_transfer(
        self, batch: Batch, dataloader_idx: int = 0
    ) -> TrainingBatch | ValidationBatch:
        x, condition = self._model_input(batch)
        if "position" in batch:
            return x, condition
        return x, condition, batch["index"]

    def train_dataloader(self) -> Stream:
        share = self._share()
        self._check_memory(math.ceil(share.size))

        def remaining() -> range:
            step = self.trainer.global_step if self.trainer else 0
            return range(step * share.accumulation, sys.maxsize)

        batches = TrainingBatches(
            self._training, share.size, share.rank, share.ranks, self.seed, self.settings.flip
        )
        return self._stream(batches, remaining)

    def example(self, size: int, device: torch.device) -> TrainingBatch:
        """Return the stream's first samples as the model would get them, with no effect on training."""
        batch = TrainingBatches(self._training, size, 0, 1, self.seed, self.settings.flip)(0)
        del batch["unreadable"]
        return self._model_input(move_data_to_device(batch, device))

    def val_dataloader(self) -> Iterable[Batch]:
        count = self.info.validation_count
        if not count:
            return []
        share = self._share()
        start = count * share.rank // share.ranks
        end = count * (share.rank + 1) // share.ranks
        size = math.ceil(share.size)
        batches = ValidationBatches(self._validation, size, end, self._validation_labels)
        return self._stream(batches, lambda: range(start, end, size))

    def _share(self) -> _Share:
        if self.trainer is None:
            return _Share(Fraction(self.settings.batch_size))
        accumulation = self.trainer.accumulate_grad_batches
        ranks = self.trainer.world_size
        return _Share(
            self.settings.mean_part(ranks, accumulation), accumulation, self.trainer.global_rank, ranks
        )

    def _stream(self, load: Callable[[int], Batch], numbers: Callable[[], range]) -> Stream:
        device = self.trainer.strategy.root_device.type if self.trainer else "cpu"
        return Stream(load, numbers, self._workers(device), pin_memory=device == "cuda", budget=self.budget)

    def _workers(self, device: str) -> int:
        if self.settings.workers is not None:
            return self.settings.workers
        if self.trainer is None or device == "cpu":  # Workers would take the model's cores.
            return 0
        spare = own_cores(self.trainer.num_devices) - 1
        return min(max(spare, 1), MAX_WORKERS)

    def _check_memory(self, size: int) -> None:
        """Refuse a micro-batch whose float32 samples alone would fill the machine, before any is read."""
        needed = 4 * size * math.prod(self.info.shape)
        if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise UserError(
                f"{size:,} samples of shape {self.info.shape} take {needed / 1e9:,.0f} GB, more than this "
                "machine has. Lower data.batch_size or data.size, or raise trainer.accumulate_grad_batches."
            )
