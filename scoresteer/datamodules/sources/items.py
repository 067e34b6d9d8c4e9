"""A sample before it is packed: where its parts are."""

import os
import zipfile
import zlib
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scoresteer.datamodules.samples.images import Decoded, decode
from scoresteer.datamodules.samples.unreadable import BadSample, check_size

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation", "dev"), "validation"
)


@lru_cache(maxsize=1)
def _zip(path: str, _process: int, _modified: int) -> zipfile.ZipFile:
    """One for each process: forked ones would share a file position."""
    return zipfile.ZipFile(path)


class File(NamedTuple):
    """A file on disk, a member of a zip, or a span (offset, size) of a tar. Nothing is ever extracted."""

    name: str  # For messages.
    path: str | None  # None if a table names what its archive lacks.
    member: str | tuple[int, int] | None = None

    def read(self) -> bytes:
        if self.path is None:
            raise BadSample("it is not in the archive")
        try:
            status = Path(self.path).stat()
            if isinstance(self.member, str):
                archive = _zip(self.path, os.getpid(), status.st_mtime_ns)
                check_size(size := archive.getinfo(self.member).file_size)
                with archive.open(self.member) as member:
                    return member.read(size)
            at, size = self.member or (0, status.st_size)
            check_size(size)
            if not size:  # Nor is a pipe or a device opened.
                return b""
            with Path(self.path).open("rb", 0) as file:
                return os.pread(file.fileno(), size, at)
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise BadSample(getattr(error, "strerror", None) or str(error)) from None


@dataclass(slots=True)
class Item:
    name: str
    image: File | np.ndarray  # Pixels are uint8 (H, W, C).
    label: str | None = None
    caption: File | str | None = None
    vector: np.ndarray | None = None
    control: File | np.ndarray | None = None
    prompt_image: File | np.ndarray | None = None
    split: str = "train"


@dataclass
class Source:
    items: list[Item]
    classes: list[str] | None = None  # If the source lists them.
    keep: list[Any] = field(default_factory=list)  # Temporary files that the items point into.


def load(picture: File | np.ndarray, size: tuple[int, int] | None) -> tuple[bytes, Decoded]:
    """The picture's bytes, if it is a file, and its pixels."""
    if isinstance(picture, np.ndarray):
        return b"", Decoded(picture, None, False)
    data = picture.read()
    return data, decode(data, size)
