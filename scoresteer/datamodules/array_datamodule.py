"""The LightningDataModule over samples that are not images: vectors, signals or fields in a NumPy file."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from scoresteer.cache import key_of
from scoresteer.datamodules.data_info import DataInfo
from scoresteer.datamodules.samples.labels import class_indices, sorted_classes
from scoresteer.datamodules.samples.outliers import refuse_outliers
from scoresteer.datamodules.samples.unreadable import Budget
from scoresteer.datamodules.sources.arrays import conditions_of, read_numpy
from scoresteer.datamodules.stream.batches import Batch
from scoresteer.datamodules.streaming_datamodule import StreamingDataModule
from scoresteer.errors import UserError
from scoresteer.settings.data import Data
from scoresteer.terminal import printable

KEYS = {
    "sample": ("samples", "sample", "x", "data", "arr_0"),
    "label": ("labels", "label"),
    "vector": ("vectors", "vector"),
}
FOR_IMAGES = ("flip", "size", "channels", "autoencoder", "text_encoder", "validation")


@dataclass(frozen=True)
class _Split:
    arrays: dict[str, np.ndarray]

    @property
    def count(self) -> int:
        return len(self.arrays["sample"])

    def read(self, samples: np.ndarray) -> tuple[dict[str, Any], dict[str, str]]:
        return {role: array[samples] for role, array in self.arrays.items()} | {"index": samples}, {}


class ArrayDataModule(StreamingDataModule):
    """The `samples` (N, ...) of a `.npz` file, with its `labels` (N,) or `vectors` (N, D) as conditions.

    Batches hold (sample - info.center) / info.spread, which is standard along a sample's first axis. Arrays
    named like `samples_val` are held out. `settings` are the keys of the config's `data` section.
    """

    def __init__(self, path: str | Path, *, seed: int = 0, **settings: Any) -> None:
        super().__init__()
        self.settings, self.seed, path = Data(path=str(path), **settings), seed, Path(path).expanduser()
        for key in (key for key in FOR_IMAGES if getattr(self.settings, key)):
            raise UserError(f"data.{key} is for shards of images, and {path} holds arrays. Leave it out.")
        remedy = "Name its arrays samples, labels and vectors; or, for images, run `scoresteer pack` on it"
        stored = read_numpy(path, KEYS, ["sample"], remedy, strict=True)
        splits = {name: _checked(arrays, path) for name, arrays in stored.items()}
        train = splits["train"]
        if len({tuple((role, part.shape[1:]) for role, part in s.items()) for s in splits.values()}) > 1:
            raise UserError(f"The held-out arrays of {path} must have the training ones' kinds and shapes.")
        for role in train.keys() & {"sample", "vector"}:
            refuse_outliers({name: split[role] for name, split in splits.items()}, role, path)
        classes = sorted_classes(label for label in train.get("label", ()) if label is not None)
        center, spread = _moments(train["sample"], path)
        content = hashlib.sha256()
        for name, split in splits.items():
            labels: Any = split.get("label", [None] * len(split["sample"]))
            numbers = class_indices(set(labels) - {None}, classes, path)
            split["label"] = np.array([numbers.get(label, -1) for label in labels], np.int64)
            split["sample"] = _standardised(split["sample"], center, spread)
            for array in split.values() if name == "train" else ():
                content.update(np.ascontiguousarray(array).data)
        self._training = _Split(train)
        self._validation = _Split(splits.get("validation", {"sample": np.empty(0)}))
        self._validation_classes, self.budget = np.array([*range(len(classes)), -1]), Budget(0, 0, "")
        conditions = self._conditions(path, ["label"] * bool(classes) + ["vector"] * ("vector" in train))
        self.info = DataInfo(
            count=self._training.count,
            validation_count=self._validation.count,
            shape=train["sample"].shape[1:],
            classes=[printable(name) for name in classes],
            conditions=conditions,
            vector_dim=train["vector"].shape[1] if "vector" in conditions else 0,
            fingerprint=key_of(content.hexdigest(), classes),
            center=tuple(center.tolist()),
            spread=tuple(spread.tolist()),
        )

    def _conditions(self, path: Path, found: list[str]) -> tuple[str, ...]:
        asked = found if self.settings.conditions is None else self.settings.conditions
        for name in sorted(set(asked) - set(found)):
            raise UserError(f"{path} has no {name}s to condition on. Leave {name!r} out of data.conditions.")
        return tuple(name for name in found if name in asked)

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int = 0) -> tuple:
        pair = batch["sample"], {name: batch[name] for name in self.info.conditions} or None
        return pair if "position" in batch else (*pair, batch["index"])


def _checked(arrays: dict[str, np.ndarray], path: Path) -> dict[str, np.ndarray]:
    samples = arrays["sample"]
    if samples.dtype == np.uint8 and samples.ndim > 2:
        raise UserError(f"{path} holds images. Make shards of them: scoresteer pack {path} --out SHARDS.")
    if samples.ndim == 0 or not samples.size or samples.dtype.kind not in "biuf":
        raise UserError(f"The samples of {path} are {samples.dtype} {samples.shape}. Save numbers, (N, ...).")
    if not (finite := np.isfinite(samples).reshape(len(samples), -1).all(1)).all():
        raise UserError(f"Sample {finite.argmin()} of {path} holds NaN or infinity. Mend or remove it.")
    if (labels := arrays.get("label")) is not None and labels.dtype.kind == "f" and (labels % 1 != 0).any():
        raise UserError(f"The labels of {path} are not whole numbers. Call a continuous condition `vectors`.")
    conditions = {role: np.asarray(part) for role, part in conditions_of(arrays, len(samples), path).items()}
    return {"sample": samples[:, None] if samples.ndim == 1 else samples} | conditions


def _moments(samples: np.ndarray, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation in float32, which hides the order of summation from a resumed run."""
    axes = (0, *range(2, samples.ndim))
    center, varies = samples.mean(axes, np.float64).astype(np.float32), samples.max(axes) != samples.min(axes)
    spread = (varies * samples.std(axes, np.float64)).astype(np.float32)
    if (blurred := varies & ~(100 * np.spacing(abs(center)) < spread)).any():
        k = blurred.argmax()
        raise UserError(
            f"Coordinate {k} of {path} is {center[k]:g} ± {spread[k]:g}, which float32 cannot resolve. "
            "Subtract its offset first."
        )
    return center, spread


def _standardised(samples: np.ndarray, center: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """A constant coordinate has no spread. It becomes 0, and comes back exactly."""
    center, spread = (values.reshape(-1, *[1] * (samples.ndim - 2)) for values in (center, spread))
    return ((samples - center) / np.where(spread > 0, spread, np.inf)).astype(np.float32)
