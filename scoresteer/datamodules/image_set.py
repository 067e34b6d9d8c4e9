"""Any set of images, read by index without packing it, so that it can be scored."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from scoresteer import cache
from scoresteer.datamodules.samples.images import fit
from scoresteer.datamodules.samples.labels import (
    CLASSES_FILE,
    class_indices,
    label_of,
    read_classes,
    sorted_classes,
)
from scoresteer.datamodules.samples.npz import Archive, Rows
from scoresteer.datamodules.samples.unreadable import BadSample
from scoresteer.datamodules.sources.arrays import _pixels
from scoresteer.datamodules.sources.items import File, load
from scoresteer.datamodules.sources.opening import open_source
from scoresteer.errors import UserError
from scoresteer.files import cache_dir
from scoresteer.terminal import printable

Size = tuple[int, int]
Picture = File | np.ndarray
CHUNK = 256


class _Listing(NamedTuple):
    read: Callable[[Sequence[int]], Sequence[Picture]]
    labels: list[str | None]
    classes: list[str] | None
    files: list[str]  # those on disk that hold the pictures


class ImageSet:
    """The training images of whatever `pack` takes, in colour, as evaluation takes a `ShardDataModule`'s.

    They are cropped and resized to `size` as `pack` would; without one, they must all have the same size.
    An image that cannot be read is an error: skipping it would change n, on which the figures depend.
    """

    def __init__(self, path: Path, size: Size | None = None) -> None:
        self.path, self.size, self.info = path, size, self
        self.read, names, classes, self.files = _batch(path) or _items(path)
        self.count = len(names)
        classes = classes or sorted_classes(filter(None, names))
        known = class_indices(filter(None, names), classes, path)
        self.classes = [printable(name) for name in classes]
        self.labels = torch.tensor([known[name] if name else -1 for name in names])
        self.image_shape = (3, *next(self._each(self._pixels, [0]))[1].shape[:2])

    def _each(self, work: Callable[[Picture], Any], indices: Sequence[int]) -> Iterator[tuple[str, Any]]:
        """The name of each picture and the result of `work` on it. Files are shared among threads."""

        def one(picture: Picture) -> tuple[str, Any]:
            name = picture.name if isinstance(picture, File) else str(self.path)
            try:
                return name, work(picture)
            except BadSample as error:
                raise UserError(f"Cannot read {name}: {error}. Mend or remove it.") from None

        with ThreadPoolExecutor() as threads:
            for start in range(0, len(indices), CHUNK):
                pictures = self.read(indices[start : start + CHUNK])
                yield from threads.map(one, pictures) if isinstance(pictures[0], File) else map(one, pictures)

    def _pixels(self, picture: Picture) -> np.ndarray:
        return fit(load(picture, self.size)[1].pixels, self.size, 3)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the contents. It is remembered for as long as no file changes its size or its times."""
        states = ((file, Path(file).stat()) for file in self.files)
        stamp = repr([(file, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in states] + [self.count])
        path = cache_dir("contents") / hashlib.sha256(stamp.encode()).hexdigest()
        contents = cache.read(path)
        if contents is None:
            sha = hashlib.sha256()
            for _, part in self._each(_digest, range(self.count)):
                sha.update(part)
            contents = sha.digest()
            cache.write(path, contents)
        described = [contents.hex(), self.image_shape, self.classes, self.labels.tolist()]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:32]

    def images(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 pixels (n, 3, H, W), and labels (n,) with -1 for none."""
        batch = np.empty((len(indices), *self.image_shape[1:], 3), np.uint8)
        for row, (name, pixels) in zip(batch, self._each(self._pixels, indices.tolist()), strict=True):
            if pixels.shape != row.shape:
                raise UserError(f"{name} differs in size from the first image of {self.path}. Give --size.")
            row[...] = pixels
        return torch.from_numpy(batch).permute(0, 3, 1, 2), self.labels[indices]


def _digest(picture: Picture) -> bytes:
    return hashlib.sha256(picture.read() if isinstance(picture, File) else picture.tobytes()).digest()


def _batch(path: Path) -> _Listing | None:
    """An .npz of uint8 images, streamed. If it names its classes, its labels are indices of those."""
    if path.suffix.lower() != ".npz" or not (key := (archive := Archive(path)).find("image")):
        return None
    if not (rows := Rows(archive, key)).plain or not rows.shape[0]:
        return None
    count, labelled, beside = rows.shape[0], archive.find("label"), path.with_name(CLASSES_FILE)
    labels = [
        label_of(x) for x in (archive.array(labelled).reshape(-1).tolist() if labelled else [None] * count)
    ]
    if len(labels) != count:
        raise UserError(f"{path} has {count} images and {len(labels)} labels. Give one label for each.")
    classes = read_classes(beside) if beside.is_file() else None
    if "classes" in archive.members:
        classes = read_classes(archive.array("classes").astype(str).reshape(-1).tolist())
        names: dict[str | None, str] = {str(k): name for k, name in enumerate(classes)}
        labels = [names.get(label, label) for label in labels]
    return _Listing(lambda at: list(_pixels(rows[at], path)), labels, classes, [str(path.absolute())])


def _items(path: Path) -> _Listing:
    source = open_source(path)
    source.items = [item for item in source.items if item.split == "train"]
    files = dict.fromkeys(
        item.image.path if isinstance(item.image, File) else str(path) for item in source.items
    )
    return _Listing(
        lambda at: [source.items[k].image for k in at],  # it holds the source, and so its temporary files
        [item.label for item in source.items],
        source.classes,
        [str(Path(file).absolute()) for file in (str(path), *files) if file and Path(file).is_file()],
    )
