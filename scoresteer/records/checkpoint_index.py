"""A checkpoint's plain values and the list of its shards, read without torch."""

import filecmp
import hashlib
import io
import json
import pickle
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from scoresteer.errors import Damaged
from scoresteer.files import write_json
from scoresteer.records import contents

NAME = "checkpoint.json"
SHARD_NAME = re.compile(r"(\w[\w.+-]*/)+\d+\.safetensors")


class Shard(NamedTuple):
    """What the index knows of one safetensors file."""

    size: int
    sha256: str


class Index(NamedTuple):
    values: dict[str, Any]  # all of the checkpoint but its tensors
    shards: dict[str, Shard]  # by their paths within the checkpoint


def damaged(path: Path, reason: str) -> Damaged:
    return Damaged(f"{path} is damaged, or not a scoresteer checkpoint ({reason}).")


def _checksum(stored: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(stored).encode()).hexdigest()


def write(folder: Path, index: Index) -> None:
    stored = index.values | {"shards": {name: shard._asdict() for name, shard in index.shards.items()}}
    write_json(folder / NAME, stored | {"checksum": _checksum(stored)})


def read(folder: Path) -> Index:
    """Return the index, or raise `Damaged` unless it has its checksum and each shard has its size."""
    stored: dict[str, Any] = contents.json_object(folder / NAME)
    if stored.pop("checksum", None) != _checksum(stored):
        raise damaged(folder, f"its {NAME} is missing or altered")
    shards = {name: Shard(**shard) for name, shard in stored.pop("shards").items()}
    for name, shard in shards.items():
        path = folder / name
        if not (SHARD_NAME.fullmatch(name) and path.is_file() and path.stat().st_size == shard.size):
            raise damaged(folder, f"{name} is missing or cut short")
    return Index(stored, shards)


def is_checkpoint(path: Path) -> bool:
    """Return whether the path is meant as a checkpoint, which may be a damaged one."""
    return path.is_file() or (path / NAME).exists() or (path.is_dir() and path.suffix == ".pt")


def are_same(first: Path, second: Path) -> bool:
    """Return whether two checkpoints are copies of one another. An index vouches for its shards."""
    files = [path / NAME if path.is_dir() else path for path in (first, second)]
    return all(file.is_file() for file in files) and filecmp.cmp(files[0], files[1])


def plain_values(path: Path) -> dict[str, Any]:
    """Return all of a checkpoint of any format but its tensors, or raise `Damaged`."""
    if path.is_dir():
        return read(path).values
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                [name] = [name for name in archive.namelist() if name.endswith("/data.pkl")]
                return dict(_Tensorless(io.BytesIO(archive.read(name))).load())
        except MemoryError:
            raise
        except Exception as error:  # damage can surface as nearly any error
            raise damaged(path, str(error)) from error


class _Tensorless(pickle.Unpickler):
    """Reads the plain values of formats 1 and 2. It imports nothing, so it can run no code."""

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        return lambda *arguments: {}

    def persistent_load(self, key: object) -> None:
        return None
