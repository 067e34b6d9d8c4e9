"""The LightningDataModule over samples that are not images: vectors, signals or fields in a NumPy file."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from scoresteer.cache import key_of
from scoresteer.datamodules.data_info import DataInfo
from scoresteer.datamodules.samples.arrays import Arrays, as_labels, as_vectors, check_counts, read_numpy
from scoresteer.datamodules.samples.labels import class_indices, sorted_classes
from scoresteer.datamodules.samples.outliers import refuse_outliers
from scoresteer.datamodules.samples.unreadable import Budget, Causes
from scoresteer.datamodules.stream.batches import Batch
from scoresteer.datamodules.streaming_datamodule import StreamingDataModule, TrainingBatch
from scoresteer.errors import UserError
from scoresteer.settings.data import DATA_DEFAULTS, ConditionName, Data
from scoresteer.terminal import printable

_ARRAY_NAMES = {
    "sample": ("samples", "sample", "x", "data", "arr_0"),
    "label": ("labels", "label"),
    "vector": ("vectors", "vector"),
}
_SETTINGS_FOR_IMAGES = ("flip", "size", "channels", "autoencoder", "text_encoder", "validation")


@dataclass(frozen=True)
class _SamplesInMemory:
    arrays: Arrays

    @property
    def count(self) -> int:
        return len(self.arrays["sample"])

    def read(self, samples: np.ndarray) -> tuple[Arrays, Causes]:
        arrays = {role: array[samples] for role, array in self.arrays.items()}
        arrays["index"] = samples
        return arrays, {}


class ArrayDataModule(StreamingDataModule):
    """An endless stream of samples that are not images, from a NumPy file that is held in memory.

    Training batches are `(x, condition)`, and validation batches `(x, condition, index)`. `x` (B, ...) is
    (sample - info.center) / info.spread, which is standard along a sample's first axis.

    Args:
        path: A `.npz` file with `samples` (N, ...), and perhaps `labels` (N,) and `vectors` (N, D). Arrays
            named like `samples_val` are held out. A `.npy` file holds samples alone.
        batch_size: Samples per optimiser step, over all ranks and accumulation steps.
        seed: The seed of the order.
        conditions: Which of "label" and "vector" the model is conditioned on. By default, all in the file.
        workers: Loader processes per rank. By default none on a CPU, else the rank's spare cores.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        batch_size: int = DATA_DEFAULTS.batch_size,
        seed: int = 0,
        conditions: Sequence[ConditionName] | None = None,
        workers: int | None = None,
    ) -> None:
        super().__init__()
        self.seed = seed
        self.settings = Data.given(
            {"path": os.fspath(path), "batch_size": batch_size, "conditions": conditions, "workers": workers}
        )
        self.budget = Budget(count=0, limit=0, setting="")  # Every sample is checked on opening.
        self._open(Path(path).expanduser())

    @classmethod
    def from_settings(cls, settings: Data, seed: int = 0) -> Self:
        """Return the DataModule of a config's `data` section."""
        for key in _SETTINGS_FOR_IMAGES:
            if getattr(settings, key):
                raise UserError(
                    f"data.{key} is for shards of images, and {settings.path} holds arrays. Leave it out."
                )
        return cls(
            settings.path,
            batch_size=settings.batch_size,
            seed=seed,
            conditions=settings.conditions,
            workers=settings.workers,
        )

    def _open(self, path: Path) -> None:
        splits = _read_splits(path)
        train = splits["train"]
        classes = sorted_classes(label for label in train.get("label", ()) if label is not None)
        center, spread = _moments(train["sample"], path)
        for arrays in splits.values():
            arrays["label"] = _label_indices(arrays, classes, path)
            arrays["sample"] = _standardised(arrays["sample"], center, spread)

        self._training = _SamplesInMemory(train)
        self._validation = _SamplesInMemory(splits.get("validation", {"sample": np.empty(0)}))
        self._validation_labels = np.array([*range(len(classes)), -1])
        conditions = self._conditions(path, {"label": bool(classes), "vector": "vector" in train})
        self.info = DataInfo(
            count=self._training.count,
            validation_count=self._validation.count,
            shape=train["sample"].shape[1:],
            classes=[printable(name) for name in classes],
            conditions=conditions,
            vector_dim=train["vector"].shape[1] if "vector" in conditions else 0,
            fingerprint=_fingerprint(train, classes),
            center=tuple(center.tolist()),
            spread=tuple(spread.tolist()),
        )

    def _conditions(self, path: Path, available: dict[str, bool]) -> tuple[str, ...]:
        found = [name for name in available if available[name]]
        asked = found if self.settings.conditions is None else self.settings.conditions
        missing = set(asked) - set(found)
        if missing:
            name = min(missing)
            raise UserError(f"{path} has no {name}s to condition on. Leave {name!r} out of data.conditions.")
        return tuple(name for name in found if name in asked)

    def _model_input(self, batch: Batch) -> TrainingBatch:
        condition = {}
        if "label" in self.info.conditions:
            condition["label"] = batch["label"]
        if "vector" in self.info.conditions:
            condition["vector"] = batch["vector"]
        return batch["sample"], condition or None


def _read_splits(path: Path) -> dict[str, Arrays]:
    """Return the checked arrays of each split. Labels are still names."""
    remedy = "Name its arrays samples, labels and vectors; or, for images, run `scoresteer pack` on it"
    stored = read_numpy(path, _ARRAY_NAMES, ["sample"], remedy, refuse_unused=True)
    splits = {name: _checked(arrays, path) for name, arrays in stored.items()}
    shapes = [{role: array.shape[1:] for role, array in arrays.items()} for arrays in splits.values()]
    if shapes[0] != shapes[-1]:
        raise UserError(f"The held-out arrays of {path} must have the training ones' kinds and shapes.")
    for role in ("sample", "vector"):
        if role in splits["train"]:
            refuse_outliers({name: arrays[role] for name, arrays in splits.items()}, role, path)
    return splits


def _checked(arrays: Arrays, path: Path) -> Arrays:
    samples = arrays["sample"]
    if samples.dtype == np.uint8 and samples.ndim > 2:
        raise UserError(f"{path} holds images. Make shards of them: scoresteer pack {path} --out SHARDS.")
    if samples.ndim == 0 or not samples.size or samples.dtype.kind not in "biuf":
        raise UserError(f"The samples of {path} are {samples.dtype} {samples.shape}. Save numbers, (N, ...).")
    finite = np.isfinite(samples).reshape(len(samples), -1).all(1)
    if not finite.all():
        raise UserError(f"Sample {finite.argmin()} of {path} holds NaN or infinity. Mend or remove it.")
    labels = arrays.get("label")
    if labels is not None and labels.dtype.kind == "f" and (labels % 1 != 0).any():
        raise UserError(f"The labels of {path} are not whole numbers. Call a continuous condition `vectors`.")
    check_counts(arrays, path)

    checked = {"sample": samples[:, None] if samples.ndim == 1 else samples}
    if labels is not None:
        checked["label"] = np.asarray(as_labels(labels, path))
    if "vector" in arrays:
        checked["vector"] = as_vectors(arrays["vector"], path)
    return checked


def _label_indices(arrays: Arrays, classes: list[str], path: Path) -> np.ndarray:
    """Return each sample's index in `classes`, or -1, as int64 (N,)."""
    if "label" not in arrays:
        return np.full(len(arrays["sample"]), -1, np.int64)
    indices = class_indices(set(arrays["label"]) - {None}, classes, path)
    return np.array([indices.get(label, -1) for label in arrays["label"]], np.int64)


def _moments(samples: np.ndarray, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the standard deviation (C,) of samples (N, C, ...).

    They are rounded to float32, which hides the order of summation from a resumed run.
    """
    axes = (0, *range(2, samples.ndim))
    varies = samples.max(axes) != samples.min(axes)
    center = samples.mean(axes, np.float64).astype(np.float32)
    spread = (varies * samples.std(axes, np.float64)).astype(np.float32)
    resolved = spread > 100 * np.spacing(abs(center))
    unresolved = varies & ~resolved
    if unresolved.any():
        k = unresolved.argmax()
        raise UserError(
            f"Coordinate {k} of {path} is {center[k]:g} ± {spread[k]:g}, which float32 cannot resolve. "
            "Subtract its offset first."
        )
    return center, spread


def _standardised(samples: np.ndarray, center: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Return (samples - center) / spread in float32. A constant coordinate becomes 0."""
    along_channels = (-1, *[1] * (samples.ndim - 2))
    divisor = np.where(spread > 0, spread, np.inf)
    return ((samples - center.reshape(along_channels)) / divisor.reshape(along_channels)).astype(np.float32)


def _fingerprint(train: Arrays, classes: list[str]) -> str:
    content = hashlib.sha256()
    for array in train.values():
        content.update(np.ascontiguousarray(array).data)
    return key_of(content.hexdigest(), classes)
