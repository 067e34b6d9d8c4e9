"""Any source, by what its path is."""

import logging
import tarfile
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

from scoresteer.datamodules.samples.labels import CLASSES_FILE, read_classes
from scoresteer.datamodules.samples.unreadable import BadSample
from scoresteer.datamodules.sources.arrays import idx_source, numpy_source
from scoresteer.datamodules.sources.folders import is_image, tree_source
from scoresteer.datamodules.sources.items import File, Source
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
