"""Opening a dataset: its manifest, its index, and a check that its shards are whole."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np
from pydantic import ValidationError

from scoresteer.datamodules.manifest import (
    FORMAT,
    MANIFEST,
    UNFINISHED,
    VERSION,
    Manifest,
    Shard,
    index_name,
    key_of,
)
from scoresteer.datamodules.remote import describe, filesystem, is_remote, reading
from scoresteer.datamodules.storage import truncated
from scoresteer.errors import UserError
from scoresteer.files import atomic, cache_dir


@dataclass(frozen=True)
class Catalog:
    location: str
    manifest: Manifest  # Its shards' names are full locations.
    folder: Path  # Where the index files are.

    def index(self, split: str) -> np.ndarray:
        """The split's rows, mapped, so that all of a node's processes share one copy."""
        path = self.folder / index_name(split)
        with reading(str(path)):
            return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


def locate(path: str) -> str:
    """An absolute local path, or a URL."""
    path = path.removeprefix("file://")
    if path.startswith("pipe:") or (is_remote(path) and "::" in path.partition("://")[0]):
        raise UserError(f"{path} is a command or a chain of protocols. Give a folder, a pattern or a URL.")
    return path.rstrip("/") if is_remote(path) else str(Path(path).expanduser().absolute())


def open_packed(location: str) -> Catalog | None:
    """The dataset that `pack` wrote at `location`, or None if something else is there."""
    manifest = _read_manifest(location)
    if manifest is None:
        if (Path(location) / UNFINISHED).is_dir():
            raise UserError(f"{location} is an unfinished pack. Wait for it, or run `scoresteer pack` again.")
        return None
    for split in manifest.splits.values():
        names = [f"{location}/{PurePath(shard.name).name}" for shard in split.shards]
        for found, shard in zip(describe(names), split.shards, strict=True):
            if found.bytes != shard.bytes:
                raise truncated(found.name)
        split.shards = [
            Shard(name=n, bytes=s.bytes, stamp=s.stamp) for n, s in zip(names, split.shards, strict=True)
        ]
    return Catalog(
        location, manifest, _fetch_index(location, manifest) if is_remote(location) else Path(location)
    )


def _read_manifest(location: str) -> Manifest | None:
    path = f"{location}/{MANIFEST}"
    if not is_remote(path) and not Path(path).is_file():
        return None
    if is_remote(path) and (location.endswith(".tar") or set("{*?") & set(location)):
        return None
    with reading(path):
        try:
            data = filesystem(path).cat_file(path)
        except FileNotFoundError:
            return None
    if FORMAT.encode() not in data:
        return None
    try:
        if (version := json.loads(data)["version"]) != VERSION:
            raise UserError(f"{path} has format version {version}, not {VERSION}. Upgrade scoresteer.")
        return Manifest.model_validate_json(data)
    except (json.JSONDecodeError, KeyError, ValidationError):
        raise UserError(f"{path} is damaged. Copy or pack the dataset again.") from None


def _fetch_index(location: str, manifest: Manifest) -> Path:
    folder = cache_dir("index") / key_of(
        [s.stamp for split in manifest.splits.values() for s in split.shards]
    )
    for name in map(index_name, manifest.splits):
        if not (folder / name).exists():
            with reading(f"{location}/{name}"), atomic(folder / name) as file:
                file.write(filesystem(location).cat_file(f"{location}/{name}"))
    return folder
