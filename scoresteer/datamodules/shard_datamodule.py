"""The LightningDataModule over WebDataset shards."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scoresteer.datamodules.data_info import condition_shapes, sample_shapes, summarise
from scoresteer.datamodules.samples.labels import class_indices
from scoresteer.datamodules.samples.unreadable import Budget
from scoresteer.datamodules.shards.indexing import open_dataset
from scoresteer.datamodules.shards.reader import Reader, Shapes
from scoresteer.datamodules.stream.batches import Batch, tensors
from scoresteer.datamodules.streaming_datamodule import StreamingDataModule
from scoresteer.diffusion.conditions import Condition
from scoresteer.diffusion.randomness import Randomness
from scoresteer.networks.autoencoder import Autoencoder
from scoresteer.networks.text import TextEncoder, pad
from scoresteer.pixels import from_pixels
from scoresteer.settings.data import Data


class ShardDataModule(StreamingDataModule):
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

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int = 0) -> tuple:
        training = "position" in batch
        if self.info.autoencoder is None:
            x = from_pixels(batch["image"])
        else:
            counter, name = (batch["position"], "latent") if training else (batch["index"], "held-out latent")
            noise = Randomness.of(self.seed, counter).fork("data", name).normal(self.info.shape)
            if "latent" in batch:
                mean, std = batch["latent"].float().unbind(1)
                x = mean + std * noise
            else:
                x = self._autoencoder.to(noise.device).encode(from_pixels(batch["image"]), noise)
        return (x, self._condition(batch)) if training else (x, self._condition(batch), batch["index"])

    def _condition(self, batch: Batch) -> Condition:
        condition = {}
        for name in self.info.conditions:
            if name == "text" and "caption" in batch:
                device = batch["index"].device  # The encoder stays on an accelerator once it has met one.
                encoder = self._text_encoder if device.type == "cpu" else self._text_encoder.to(device)
                condition[name] = pad(encoder(batch["caption"]), self.info.text_length).to(device)
            elif name in ("control", "prompt_image", "pixels"):
                condition[name] = from_pixels(batch["image" if name == "pixels" else name])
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

    @cached_property
    def labels(self) -> Tensor:
        """The (count,) labels of all training samples, with -1 for none. No image is read."""
        return torch.from_numpy(self._images.index["label"].astype(np.int64))

    def conditions(self, indices: Tensor) -> Condition:
        """The conditions of these training samples as the model takes them, on the CPU."""
        return self._condition(self._fetch(self._conditions, indices))
