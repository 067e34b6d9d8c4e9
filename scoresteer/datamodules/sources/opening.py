"""Opening any source, by what its path is."""

import logging
import tarfile
import zipfile
from functools import partial
from pathlib import Path

from scoresteer.datamodules.samples.images import is_image
from scoresteer.datamodules.samples.labels import classes_beside
from scoresteer.datamodules.samples.unreadable import BadSample
from scoresteer.datamodules.sources.arrays import idx_items, numpy_items
from scoresteer.datamodules.sources.folders import tree_source
from scoresteer.datamodules.sources.items import File, Source
from scoresteer.datamodules.sources.shards import shard_source
from scoresteer.datamodules.sources.table_rows import TABLE_SUFFIXES
from scoresteer.datamodules.sources.tables import table_items
from scoresteer.datamodules.sources.trees import file_beside, folder_tree, tar_tree, zip_tree
from scoresteer.errors import UserError

log = logging.getLogger(__name__)


def open_source(path: str | Path, columns: dict[str, str] | None = None) -> Source:
    """Return the training and validation samples at `path`, in an order that is the same on every machine.

    `columns` maps a part of a sample, such as "label", to the column, array or member that holds it.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(f"The source {path} does not exist. Give a folder, archive, table, IDX or .npz file.")
    try:
        source = _open(path, columns or {})
    except (OSError, BadSample, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path}: {error}.") from None
    test_count = sum(item.split == "test" for item in source.items)
    if test_count:
        log.warning("Left out the %d samples of the test split of %s.", test_count, path)
        source.items = [item for item in source.items if item.split != "test"]
    if not any(item.split == "train" for item in source.items):
        raise UserError(f"{path} has no training samples.")
    return source


def _open(path: Path, columns: dict[str, str]) -> Source:
    name = path.name.lower()
    suffix = path.suffix.lower()
    if path.is_dir():
        return _open_folder(path, columns)
    if suffix in TABLE_SUFFIXES:
        items = table_items(File(str(path), str(path)), partial(file_beside, path), columns)
        return Source(items, classes_beside(path))
    if suffix in (".npz", ".npy"):
        return Source(numpy_items(path, columns), classes_beside(path))
    if suffix == ".idx" or ("idx" in name and "ubyte" in name):
        return Source(idx_items(path), classes_beside(path))
    if suffix == ".zip":
        return tree_source(zip_tree(path), path, columns)
    if ".tar" in name or tarfile.is_tarfile(path):
        return _open_tar(path, columns)
    raise UserError(f"{path} is not a folder, zip, tar, CSV, TSV, JSONL, IDX (*idx3-ubyte) or NumPy file.")


def _open_folder(path: Path, columns: dict[str, str]) -> Source:
    tree = folder_tree(path)
    holds_shards = any(name.endswith(".tar") for name in tree) and not any(map(is_image, tree))
    return shard_source(path, columns) if holds_shards else tree_source(tree, path, columns)


def _open_tar(path: Path, columns: dict[str, str]) -> Source:
    tree, spool = tar_tree(path)
    is_shard = spool is None and any(name.endswith(".cls") for name in tree)
    if is_shard:
        return shard_source(path, columns)
    source = tree_source(tree, path, columns)
    source.spool = spool
    return source
