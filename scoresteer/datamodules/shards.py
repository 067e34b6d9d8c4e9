"""The LightningDataModule over WebDataset shards."""

import os
import sys
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pytorch_lightning import LightningDataModule
from torch import Tensor

from scoresteer.datamodules.bad import Budget
from scoresteer.datamodules.foreign import open_dataset
from scoresteer.datamodules.info import condition_shapes, sample_shapes, summarise
from scoresteer.datamodules.labels import class_indices
from scoresteer.datamodules.reader import Reader, Shapes
from scoresteer.datamodules.streams import Batch, Stream, TrainingBatches, ValidationBatches, tensors
from scoresteer.datamodules.workers import cores
from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.randomness import Randomness
from scoresteer.errors import UserError
from scoresteer.networks.autoencoder import Autoencoder
from scoresteer.networks.text import TextEncoder, pad
from scoresteer.settings.data import Data


def _unit(pixels: Tensor) -> Tensor:
    """uint8 pixels as float32 in [-1, 1]."""
    return pixels.float().div_(127.5).sub_(1)


class ShardDataModule(LightningDataModule):
    """An endless stream of `(x, condition)`, which is a function of `seed` and the trainer's global step.

    `settings` are those of `scoresteer.settings.data.Data`. Validation yields `(x, condition, index)`.
    """

    def __init__(self, path: str | Path, *, seed: int = 0, **settings: Any) -> None:
        super().__init__()
        self.settings, self.seed = Data(path=str(path), **settings), seed
        self.catalog = held = open_dataset(self.settings.path, self.settings)
        split = "validation"
        if self.settings.validation:
            held, split = open_dataset(self.settings.validation, self.settings), "train"
        held_count = len(held.index(split)) if split in held.manifest.splits else 0
        self.info = info = summarise(self.catalog, self.settings, held_count)
        self.budget = Budget(info.count, self.settings.max_bad, "data.max_bad")

        conditions = condition_shapes(self.catalog, "train", info)
        self._training = self._reader(sample_shapes(self.catalog, info, self.settings.flip) | conditions)
        self._images, self._conditions = self._reader({"image": info.image_shape}), self._reader(conditions)
        if held_count:
            shapes = sample_shapes(held, info, flip=False) | condition_shapes(held, split, info)
            self._validation = Reader(held, split, shapes, self.settings.cache_gb)
            names = held.manifest.classes
            known = class_indices(names, info.classes, held.location) if "label" in info.conditions else {}
            renumbered = range(len(names)) if names == info.classes else [known.get(n, -1) for n in names]
            self._validation_classes = np.array([*renumbered, -1])

    def _reader(self, shapes: Shapes) -> Reader:
        return Reader(self.catalog, "train", shapes, self.settings.cache_gb)

    @cached_property
    def _autoencoder(self) -> Autoencoder:
        return Autoencoder(str(self.info.autoencoder))

    @cached_property
    def _text_encoder(self) -> TextEncoder:
        return TextEncoder(str(self.info.text_encoder), self.info.text_length)

    def _share(self) -> tuple[int, int, int, int]:
        """The micro-batch size, the accumulation steps, this rank and the number of ranks."""
        trainer, total = self.trainer, self.settings.batch_size
        steps, rank, ranks = (
            (trainer.accumulate_grad_batches, trainer.global_rank, trainer.world_size)
            if trainer
            else (1, 0, 1)
        )
        if total % (steps * ranks):
            raise UserError(
                f"data.batch_size={total} does not divide among {ranks} ranks and {steps} accumulation "
                f"steps. Choose a multiple of {steps * ranks}."
            )
        return total // (steps * ranks), steps, rank, ranks

    def _stream(self, batches: Any, tasks: Any) -> Stream:
        device = self.trainer.strategy.root_device.type if self.trainer else "cpu"
        workers = self.settings.workers
        if workers is None and self.trainer and device != "cpu":  # On a CPU they take the model's cores.
            mine = int(os.environ.get("SLURM_CPUS_PER_TASK", cores() // self.trainer.num_devices))
            workers = min(max(min(mine, cores()) - 1, 1), 16)
        return Stream(batches, tasks, workers or 0, device == "cuda", self.budget)

    def train_dataloader(self) -> Stream:
        size, steps, rank, ranks = self._share()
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

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int = 0) -> tuple:
        training = "position" in batch
        if self.info.autoencoder is None:
            x = _unit(batch["image"])
        else:
            counter, name = (batch["position"], "latent") if training else (batch["index"], "held-out latent")
            noise = Randomness.of(self.seed, counter).fork("data", name).normal(self.info.shape)
            if "latent" in batch:
                mean, std = batch["latent"].float().unbind(1)
                x = mean + std * noise
            else:
                x = self._autoencoder.to(noise.device).encode(_unit(batch["image"]), noise)
        return (x, self._condition(batch)) if training else (x, self._condition(batch), batch["index"])

    def _condition(self, batch: Batch) -> Condition:
        condition = {}
        for name in self.info.conditions:
            if name == "text" and "caption" in batch:
                device = batch["index"].device  # The encoder stays on an accelerator once it has met one.
                encoder = self._text_encoder if device.type == "cpu" else self._text_encoder.to(device)
                condition[name] = pad(encoder(batch["caption"]), self.info.text_length).to(device)
            elif name in ("control", "prompt_image", "pixels"):
                condition[name] = _unit(batch["image" if name == "pixels" else name])
            else:
                condition[name] = batch[name] if name == "label" else batch[name].float()
        return condition or None

    def _fetch(self, reader: Reader, indices: Tensor) -> Batch:
        arrays, causes = reader.read(indices.cpu().numpy())
        self.budget.spend(causes)
        return tensors(arrays)

    def images(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """The unflipped uint8 pixels (n, C, H, W) of these training samples, and their labels or -1."""
        batch = self._fetch(self._images, indices)
        return batch["image"], batch["label"]

    def conditions(self, indices: Tensor) -> Condition:
        """The conditions of these training samples as the model takes them, on the CPU."""
        return self._condition(self._fetch(self._conditions, indices))
