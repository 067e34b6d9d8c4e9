"""From sample numbers to a batch of decoded arrays."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from scoresteer.datamodules.samples.images import pixels_of, raw_header
from scoresteer.datamodules.samples.outliers import check_magnitude
from scoresteer.datamodules.samples.parsing import parse
from scoresteer.datamodules.samples.unreadable import MAX_MEMBER_BYTES, BadSample, check_size
from scoresteer.datamodules.shards.catalog import Catalog
from scoresteer.datamodules.shards.integrity import compare_labels
from scoresteer.datamodules.shards.locations import shown
from scoresteer.datamodules.shards.manifest import MANIFEST, PICTURES
from scoresteer.datamodules.shards.pages import open_storage
from scoresteer.datamodules.shards.scanning import forget_scans
from scoresteer.errors import Damaged, UserError
from scoresteer.terminal import printable

MAX_REPLACEMENTS = 100
Shapes = dict[str, tuple[int, ...]]


class Reader:
    """Reads the roles in `shapes` from one split. Pictures come as uint8 (n, C, H, W)."""

    def __init__(self, catalog: Catalog, split: str, shapes: Shapes, cache_gb: float) -> None:
        self.catalog, self.split, self.shapes = catalog, split, shapes
        self.storage = open_storage(catalog.manifest.splits[split].shards, cache_gb)
        self.count = len(self.index)

    @cached_property
    def index(self) -> np.ndarray:
        return self.catalog.index(self.split)

    def __getstate__(self) -> dict:
        return {key: value for key, value in vars(self).items() if key != "index"}

    def members(self, rows: np.ndarray, role: str) -> list[bytes]:
        """Each row's bytes; empty where it has none, or too many."""
        sizes = np.where(rows[role]["size"] <= MAX_MEMBER_BYTES, rows[role]["size"], 0)
        spans = zip(rows["shard"].tolist(), rows[role]["at"].tolist(), sizes.tolist(), strict=True)
        return self.storage.read(list(spans))

    def name(self, sample: int) -> str:
        """The image's shard and name. Its tar header lies just before it."""
        row = self.index[sample]
        [header] = self.storage.read([(int(row["shard"]), int(row["image"]["at"]) - 512, 100)])
        member = header.partition(b"\0")[0].decode(errors="replace")
        return f"{printable(member)} (sample {sample}) in {shown(self.storage.shards[row['shard']].name)}"

    def check_labels(self, rows: np.ndarray) -> dict[int, str]:
        """Stop if a shard has another label than the index. Return the causes, by row, of damaged labels."""
        other, garbled = compare_labels(rows, self.storage.read)
        if other.any():
            raise self._changed(int(rows["shard"][other.argmax()]))
        return dict.fromkeys(np.flatnonzero(garbled).tolist(), "its label is damaged")

    def _changed(self, number: int) -> Damaged:
        """Drop what is cached of this shard, so that the next start sees it as it is. Return the error."""
        shard = self.storage.shards[number]
        self.storage.forget(number)
        remedy = "Copy or pack the dataset again."
        if not self.catalog.packed:
            forget_scans(shard)
            (self.catalog.folder / MANIFEST).unlink(missing_ok=True)
            remedy = "Put the old one back, or start again to index this one."
        return Damaged(f"The shard {shown(shard.name)} has other labels than its index. {remedy}")

    def read(self, samples: np.ndarray) -> tuple[dict[str, Any], dict[str, str]]:
        """The batch, and the causes by name of its bad samples.

        A bad sample gives way to one that depends on it alone. The batch's `index` says which were read.
        """
        batch, failed = self._attempt(samples)
        batch["index"] = samples = samples.copy()
        causes: dict[str, str] = {}
        for attempt in range(MAX_REPLACEMENTS):
            if not failed:
                return batch, causes
            causes |= {self.name(samples[row]): cause for row, cause in failed.items()}
            rows = list(failed)
            # The next sample is already in the page cache. Longer strides get out of a damaged stretch.
            samples[rows] = (samples[rows] + 1 + attempt**4) % self.count
            again, failed = self._attempt(samples[rows])
            for role, values in again.items():
                batch[role][rows] = values
            failed = {rows[row]: cause for row, cause in failed.items()}
        name, cause = causes.popitem()
        raise UserError(f"No sample can be read. One is {name}: {cause}. Check the data and data.fields.")

    def _attempt(self, samples: np.ndarray) -> tuple[dict[str, Any], dict[int, str]]:
        rows = self.index[samples]
        # Labels alone pair with nothing in a shard, and are not worth a download.
        failed = self.check_labels(rows) if self.shapes else {}
        batch = {"label": rows["label"].astype(np.int64)}
        for role, shape in self.shapes.items():
            members = self.members(rows, role)
            if role in PICTURES and (raw := _raw_pixels(members, shape)) is not None:
                batch[role] = raw
                continue
            batch[role] = out = _blank(role, len(rows), shape)
            for row, member in enumerate(members):
                try:
                    if role in PICTURES and member:
                        out[row] = pixels_of(member, shape).transpose(2, 0, 1)  # type: ignore[arg-type]
                    else:
                        check_size(int(rows[role]["size"][row]))
                        self._fill(role, out, row, member)
                except BadSample as error:
                    failed[row] = str(error)
        return batch, failed

    def _fill(self, role: str, out: np.ndarray, row: int, member: bytes) -> None:
        if not member and role in (*PICTURES, "latent"):
            raise BadSample(f"its {role} is missing or empty")
        value = parse(role, member, self.catalog.manifest.json_keys.get(role)) if member else None
        if role == "caption":
            out[row] = value or ""
        elif value is not None:
            target = out[row, : len(value)] if role == "text" else out[row]
            if value.shape != target.shape:
                raise BadSample(f"its {role} has shape {value.shape}, not {out.shape[1:]}")
            check_magnitude(role, value)
            target[...] = value


def _blank(role: str, count: int, shape: tuple[int, ...]) -> np.ndarray:
    if role in PICTURES:
        return np.empty((count, *shape), np.uint8)
    if role == "caption":
        return np.empty(count, object)
    return np.full((count, *shape), np.nan, np.float32 if role == "vector" else np.float16)


def _raw_pixels(members: Sequence[bytes], shape: tuple[int, ...]) -> np.ndarray | None:
    """The whole batch at once, if every member is a PPM file of the right shape."""
    channels, height, width = shape
    header = np.frombuffer(raw_header(height, width, channels), np.uint8)
    if set(map(len, members)) != {len(header) + channels * height * width}:
        return None
    files = np.frombuffer(b"".join(members), np.uint8).reshape(len(members), -1)
    if (files[:, : len(header)] != header).any():
        return None
    return files[:, len(header) :].reshape(-1, height, width, channels).transpose(0, 3, 1, 2).copy()
