"""Conditions without images, for objectives that draw their own samples."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor

from scoresteer.datamodules.stream.order import LANES, samples_at
from scoresteer.diffusion.conditions import Condition, apply
from scoresteer.diffusion.denoiser import Denoiser
from scoresteer.errors import UserError
from scoresteer.settings.data import Data
from scoresteer.settings.finetuning import NO_DATA

LARGEST = 2**28  # bytes of a file of prompts: over a million of them


def read_prompts(path: Path) -> list[str]:
    """The lines of a text file that are not blank."""
    try:
        if path.stat().st_size > LARGEST:
            raise UserError(f"{path} is over {LARGEST >> 20} MB. Give fewer prompts.")
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {path} ({error}). Give a UTF-8 file with one prompt a line.") from None
    if not (prompts := [line.strip() for line in lines if line.strip()]):
        raise UserError(f"{path} is empty. Write one prompt or class name a line.")
    return prompts


class Prompts(LightningDataModule):
    """Prompts or class names, for the Trainer's model to read; with none, the samples are unconditional.

    They come equally often, in an order that is a function of `seed` and the step. `batch_size` is over
    all ranks.
    """

    info: Any  # what a run records of its data

    def __init__(self, words: Sequence[str] = (), batch_size: int = 64, seed: int = 0) -> None:
        super().__init__()
        self.words, self.seed, self.settings = list(words), seed, Data(path=NO_DATA, batch_size=batch_size)

    def read(self, model: Denoiser, numbers: Tensor) -> Condition:
        """The condition of these words. The numbers wrap around."""
        if not self.words:
            return None
        distinct, rows = (numbers.cpu() % len(self.words)).unique(return_inverse=True)
        with torch.no_grad():
            condition = model.read([self.words[k] for k in distinct.tolist()])
        return apply(lambda value: value[rows].to(model.device, non_blocking=True), condition)

    def train_dataloader(self) -> "_Endless":
        return _Endless(self)

    def val_dataloader(self) -> list[Any]:
        return []

    def batches(self) -> Iterator[tuple[Tensor, Condition]]:
        trainer: Any = self.trainer
        ranks, parts = trainer.world_size, trainer.accumulate_grad_batches
        size = self.settings.micro_batch(ranks, parts)
        count = math.ceil(LANES / (words := len(self.words) or 1)) * words  # short epochs are slow to order
        for number in itertools.count(trainer.global_step * parts):
            positions = number * ranks * size + np.arange(ranks * size)
            numbers = torch.from_numpy(samples_at(positions, count, self.seed))
            # Every rank reads all ranks' words, so that texts are padded alike.
            condition = self.read(trainer.lightning_module.model, numbers)
            yield torch.zeros(size), apply(lambda value: value.chunk(ranks)[trainer.global_rank], condition)


class _Endless:
    """Each iteration starts from the Trainer's step."""

    def __init__(self, prompts: Prompts) -> None:
        self.prompts = prompts

    def __iter__(self) -> Iterator[tuple[Tensor, Condition]]:
        return self.prompts.batches()
