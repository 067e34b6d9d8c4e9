"""A sample before it is packed: where its parts are."""

import os
import zipfile
import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from scoresteer.datamodules.samples.images import Decoded, Size, decode
from scoresteer.datamodules.samples.unreadable import BadSample, check_size


@lru_cache(maxsize=1)
def _open_zip(path: str, _process: int, _modified: int) -> zipfile.ZipFile:
    """Return the archive, opened once in each process: forked ones would share a file position."""
    return zipfile.ZipFile(path)


class File(NamedTuple):
    """A file on disk, a member of a zip, or a span (offset, size) of a tar. Nothing is ever extracted."""

    name: str  # For messages.
    path: str | None  # None if a table names what its archive lacks.
    member: str | tuple[int, int] | None = None

    def exists(self) -> bool:
        return self.path is not None and os.path.isfile(self.path)  # noqa: PTH113 (Path raises on a long name)

    def read(self) -> bytes:
        """Return the file's bytes, or raise `BadSample`."""
        if self.path is None:
            raise BadSample("it is not in the archive")
        try:
            status = Path(self.path).stat()
            if isinstance(self.member, str):
                archive = _open_zip(self.path, os.getpid(), status.st_mtime_ns)
                size = archive.getinfo(self.member).file_size
                check_size(size)
                with archive.open(self.member) as member:
                    return member.read(size)
            offset, size = self.member or (0, status.st_size)
            check_size(size)
            if not size:  # This also keeps a pipe or a device from being opened.
                return b""
            with Path(self.path).open("rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)
        except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise BadSample(getattr(error, "strerror", None) or str(error)) from None


StoredImage = File | np.ndarray  # An image file, or uint8 pixels (H, W, C).


@dataclass(slots=True)
class Item:
    """One sample of a source."""

    name: str  # For messages.
    image: StoredImage
    label: str | None = None
    caption: File | str | None = None
    vector: np.ndarray | None = None
    control: StoredImage | None = None
    prompt_image: StoredImage | None = None
    split: str = "train"


@dataclass
class Source:
    items: list[Item]
    classes: list[str] | None = None  # If the source lists them.
    spool: IO[bytes] | None = None  # A temporary file that the items point into, and that goes with this.


def load_image(image: StoredImage, size: Size | None) -> tuple[bytes, Decoded]:
    """Return the image's bytes, which are empty unless it is a file, and its pixels."""
    if isinstance(image, np.ndarray):
        return b"", Decoded(image, extension=None, lossy=False)
    data = image.read()
    return data, decode(data, size)
