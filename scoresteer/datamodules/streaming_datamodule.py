"""What our LightningDataModules share: an endless stream, divided among ranks and accumulation steps."""

import math
import os
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from pytorch_lightning import LightningDataModule

from scoresteer.datamodules.data_info import DataInfo
from scoresteer.datamodules.samples.unreadable import Budget
from scoresteer.datamodules.stream.batches import Batch, Samples, Stream, TrainingBatches, ValidationBatches
from scoresteer.errors import UserError
from scoresteer.host import cores
from scoresteer.settings.data import Data


class StreamingDataModule(LightningDataModule):
    """The stream is a function of `seed` and the trainer's global step. A subclass supplies the samples."""

    settings: Data
    seed: int
    info: DataInfo
    budget: Budget
    _training: Samples
    _validation: Samples
    _validation_classes: np.ndarray  # Training's number for each held-out class, and -1 last.

    def _share(self) -> tuple[int, int, int, int]:
        """The micro-batch size, the accumulation steps, this rank and the number of ranks."""
        if (trainer := self.trainer) is None:
            return self.settings.batch_size, 1, 0, 1
        steps, ranks = trainer.accumulate_grad_batches, trainer.world_size
        return self.settings.micro_batch(ranks, steps), steps, trainer.global_rank, ranks

    def _stream(self, batches: Any, tasks: Any) -> Stream:
        device = self.trainer.strategy.root_device.type if self.trainer else "cpu"
        workers = self.settings.workers
        if workers is None and self.trainer and device != "cpu":  # On a CPU they take the model's cores.
            mine = int(os.environ.get("SLURM_CPUS_PER_TASK", cores() // self.trainer.num_devices))
            workers = min(max(min(mine, cores()) - 1, 1), 16)
        return Stream(batches, tasks, workers or 0, device == "cuda", self.budget)

    def _check_memory(self, size: int) -> None:
        """Refuse a micro-batch whose float32 samples alone would fill the machine, before any is read."""
        needed = 4 * size * math.prod(self.info.shape)
        if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise UserError(
                f"{size:,} samples of shape {self.info.shape} take {needed / 1e9:,.0f} GB, more than this "
                "machine has. Lower data.batch_size or data.size, or raise trainer.accumulate_grad_batches."
            )

    def train_dataloader(self) -> Stream:
        size, steps, rank, ranks = self._share()
        self._check_memory(size)
        batches = TrainingBatches(self._training, size, rank, ranks, self.seed, self.settings.flip)
        return self._stream(
            batches, lambda: range(self.trainer.global_step * steps if self.trainer else 0, sys.maxsize)
        )

    def val_dataloader(self) -> Iterable[Batch]:
        if not (count := self.info.validation_count):
            return []
        size, _, rank, ranks = self._share()
        start, end = count * rank // ranks, count * (rank + 1) // ranks
        batches = ValidationBatches(self._validation, size, end, self._validation_classes)
        return self._stream(batches, lambda: range(start, end, size))
