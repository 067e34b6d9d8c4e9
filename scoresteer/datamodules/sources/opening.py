"""Any source, by what its path is."""

import logging
import tarfile
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scoresteer.datamodules.bad import BadSample, Budget
from scoresteer.datamodules.images import fit
from scoresteer.datamodules.labels import CLASSES_FILE, read_classes
from scoresteer.datamodules.sources.arrays import idx_source, numpy_source
from scoresteer.datamodules.sources.folders import is_image, tree_source
from scoresteer.datamodules.sources.items import File, Item, Source, load
from scoresteer.datamodules.sources.shards import shard_source
from scoresteer.datamodules.sources.tables import TABLES, table_items
from scoresteer.datamodules.sources.trees import beside, folder_tree, tar_tree, zip_tree
from scoresteer.errors import UserError

log = logging.getLogger(__name__)


def open_source(path: str | Path, columns: dict[str, str] | None = None) -> Source:
    """The items of a folder, archive, table or array, in an order that is the same on every machine."""
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(f"The source {path} does not exist. Give a folder, archive, table, IDX or .npz file.")
    try:
        source = _open(path, columns or {})
    except (OSError, BadSample, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path}: {error}.") from None
    if tests := sum(item.split == "test" for item in source.items):
        log.warning("Left out the %d samples of the test split of %s.", tests, path)
        source.items = [item for item in source.items if item.split != "test"]
    if not any(item.split == "train" for item in source.items):
        raise UserError(f"{path} has no training samples.")
    return source


def _open(path: Path, columns: dict[str, str]) -> Source:
    suffix = path.suffix.lower()
    if path.is_dir():
        tree = folder_tree(path)
        if any(name.endswith(".tar") for name in tree) and not any(map(is_image, tree)):
            return shard_source(path, columns)
        return tree_source(tree, path, columns)
    if suffix in TABLES:
        source = Source(table_items(File(str(path), str(path)), partial(beside, path), columns))
    elif suffix in (".npz", ".npy"):
        source = numpy_source(path, columns)
    elif ("idx" in path.name.lower() and "ubyte" in path.name.lower()) or suffix == ".idx":
        source = idx_source(path)
    elif suffix == ".zip":
        return tree_source(zip_tree(path), path, columns)
    elif ".tar" in path.name.lower() or tarfile.is_tarfile(path):
        keep: list[Any] = []
        tree = tar_tree(path, keep)
        if not keep and any(name.endswith(".cls") for name in tree):
            return shard_source(path, columns)
        source = tree_source(tree, path, columns)
        return Source(source.items, source.classes, keep)
    else:
        raise UserError(
            f"{path} is not a folder, zip, tar, CSV, TSV, JSONL, IDX (*idx3-ubyte) or NumPy file."
        )
    if (names := path.with_name(CLASSES_FILE)).is_file():
        source.classes = read_classes(names)
    return source


def image_batches(
    source: str | Path | Source, shape: tuple[int, int, int] | None = None, batch_size: int = 256
) -> Iterator[Tensor]:
    """The training images of a source as uint8 (n, C, H, W), without packing.

    Without `shape` they must all have one size, and a batch is greyscale only if all of its images are.
    """
    source = source if isinstance(source, Source) else open_source(source)
    items = [item for item in source.items if item.split == "train"]
    budget, size = Budget(len(items), None, "the share of readable images"), shape and (shape[1], shape[2])
    sizes = set()
    for start in range(0, len(items), batch_size):
        images = [
            pixels for item in items[start : start + batch_size] for pixels in _read(item, size, budget)
        ]
        sizes |= {pixels.shape[:2] for pixels in images}
        if len(sizes) > 1:
            raise UserError(f"{items[start].name} and the images after it differ in size. Give a size.")
        if images:
            channels = shape[0] if shape else max(pixels.shape[2] for pixels in images)
            batch = np.stack([fit(pixels, None, channels) for pixels in images])
            yield torch.from_numpy(batch).permute(0, 3, 1, 2).contiguous()


def _read(item: Item, size: tuple[int, int] | None, budget: Budget) -> Iterator[np.ndarray]:
    try:
        yield fit(load(item.image, size)[1].pixels, size)
    except BadSample as error:
        budget.spend({item.name: str(error)})
