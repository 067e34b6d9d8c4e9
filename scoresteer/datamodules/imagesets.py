"""Any set of images, read by index without packing it, so that it can be scored."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from scoresteer.datamodules.bad import BadSample
from scoresteer.datamodules.images import fit
from scoresteer.datamodules.labels import label_of, sorted_classes
from scoresteer.datamodules.npz import Archive, Rows
from scoresteer.datamodules.sources.arrays import _pixels
from scoresteer.datamodules.sources.items import File, load
from scoresteer.datamodules.sources.opening import open_source
from scoresteer.errors import UserError

Size = tuple[int, int]
Read = Callable[[list[int]], Sequence[tuple[str, File | np.ndarray]]]  # the name and picture at each index


class ImageSet:
    """The training images of whatever `pack` takes. It gives evaluation what a `ShardDataModule` does.

    They are cropped and resized to `size` as `pack` would; without one, they must all have the same size.
    An image that cannot be read is an error: skipping it would change n, on which the figures depend.
    """

    def __init__(self, path: Path, size: Size | None = None, channels: int = 3) -> None:
        self.path, self.size, self.info = path, size, self
        self.read, self.names, classes, self.contents = _batch(path) or _items(path)
        self.count, self.classes = len(self.names), classes or sorted_classes(filter(None, self.names))
        known = {str(k): k for k in range(len(self.classes))} | {
            name: k for k, name in enumerate(self.classes)
        }
        self.labels = torch.tensor([known.get(name or "", -1) for name in self.names])
        self.image_shape = (channels, *(size or self._pixels(*self.read([0])[0]).shape[:2]))

    @cached_property
    def fingerprint(self) -> str:
        sha = hashlib.sha256(json.dumps([self.image_shape, self.classes, self.names]).encode())
        for content in self.contents():
            sha.update(content)
        return sha.hexdigest()[:32]

    def _pixels(self, name: str, picture: File | np.ndarray) -> np.ndarray:
        try:
            return load(picture, self.size)[1].pixels
        except BadSample as error:
            raise UserError(f"Cannot read {name}: {error}. Mend or remove it.") from None

    def images(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 pixels (n, C, H, W), and labels (n,) with -1 for none."""
        channels, *size = self.image_shape
        batch = np.empty((len(indices), *size, channels), np.uint8)
        for row, (name, picture) in zip(batch, self.read(indices.tolist()), strict=True):
            pixels = fit(self._pixels(name, picture), self.size, channels)
            if pixels.shape != row.shape:
                raise UserError(f"{name} differs in size from the first image of {self.path}. Give --size.")
            row[...] = pixels
        return torch.from_numpy(batch).permute(0, 3, 1, 2), self.labels[indices]


Opened = tuple[Read, list[str | None], list[str] | None, Callable[[], Iterable[bytes]]]


def _batch(path: Path) -> Opened | None:
    """An .npz of uint8 images, streamed."""
    if path.suffix.lower() != ".npz" or not (key := (archive := Archive(path)).find("image")):
        return None
    if not (rows := Rows(archive, key)).plain or not rows.shape[0]:
        return None
    count, labelled = rows.shape[0], archive.find("label")
    labels = archive.array(labelled).reshape(-1).tolist() if labelled else [None] * count
    if len(labels) != count:
        raise UserError(f"{path} has {count} images and {len(labels)} labels. Give one label for each.")
    classes = archive.array("classes").astype(str).tolist() if "classes" in archive.members else None
    return (
        lambda indices: [(str(path), pixels) for pixels in _pixels(rows[indices], path)],
        [label_of(label) for label in labels],
        classes,
        lambda: _chunks(archive, key),
    )


def _chunks(archive: Archive, key: str) -> Iterable[bytes]:
    rows = Rows(archive, key)
    return (rows[[index]].tobytes() for index in range(rows.shape[0]))


def _items(path: Path) -> Opened:
    source = open_source(path)
    source.items = [item for item in source.items if item.split == "train"]

    def contents() -> Iterable[bytes]:
        for item in source.items:
            try:
                yield item.image.read() if isinstance(item.image, File) else item.image.tobytes()
            except BadSample as error:
                raise UserError(f"Cannot read {item.name}: {error}. Mend or remove it.") from None

    return (
        lambda indices: [(source.items[k].name, source.items[k].image) for k in indices],
        [item.label for item in source.items],
        source.classes,
        contents,
    )
