"""Batches of images in one .npz file, as ADM's evaluation has them, read and written a few rows at a time."""

import math
import weakref
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from scoresteer.datamodules.samples.arrays import ARRAY_NAMES, reading_numpy
from scoresteer.errors import UserError
from scoresteer.files import atomic

MAX_ARRAY_BYTES = 2**29  # Of any array but the images. It is a covariance of 8,192 features.


class Archive:
    """The arrays of an .npz file, by lower-case name. It keeps no file open, and unpickles nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading_numpy(path), zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        self.members = {member.filename.removesuffix(".npy").lower(): member for member in members}

    def find(self, role: str) -> str | None:
        """Return the name of the array that holds this part of the samples, or None."""
        return next((name for name in ARRAY_NAMES[role] if name in self.members), None)

    def open(self, name: str) -> IO[bytes]:
        """Return the array's `.npy` file. Closing it closes the archive too."""
        with zipfile.ZipFile(self.path) as archive:
            return archive.open(self.members[name])

    def array(self, name: str) -> np.ndarray:
        """Return a whole array."""
        if self.members[name].file_size > MAX_ARRAY_BYTES:
            raise UserError(f"The array {name} of {self.path} is larger than {MAX_ARRAY_BYTES:,} bytes.")
        with reading_numpy(self.path), self.open(name) as file:
            return npy.read_array(file, allow_pickle=False)


class Rows:
    """An archive's array, read as it is asked for. Rising indices take one pass, even if it is compressed.

    Only uint8 in C order can be read so, which `streamable` tells.
    """

    def __init__(self, archive: Archive, name: str) -> None:
        self.path = archive.path
        with reading_numpy(self.path):
            self._file = archive.open(name)
            weakref.finalize(self, self._file.close)
            if npy.read_magic(self._file) == (1, 0):
                self.shape, fortran_order, dtype = npy.read_array_header_1_0(self._file)
            else:
                self.shape, fortran_order, dtype = npy.read_array_header_2_0(self._file)
        self._start = self._file.tell()
        self._row_bytes = math.prod(self.shape[1:])
        self.streamable = dtype == np.uint8 and not fortran_order and len(self.shape) > 0
        if self.streamable and self._start + math.prod(self.shape) > archive.members[name].file_size:
            raise UserError(f"The images of {self.path} are cut short. Copy or save the file again.")

    def __getitem__(self, indices: Sequence[int]) -> np.ndarray:
        rows = np.empty((len(indices), *self.shape[1:]), np.uint8)
        with reading_numpy(self.path):
            for row, index in zip(rows, indices, strict=True):
                offset = self._start + index * self._row_bytes
                if offset != self._file.tell():
                    self._file.seek(offset)
                row[...] = np.frombuffer(self._file.read(self._row_bytes), np.uint8).reshape(row.shape)
        return rows


def write_batch(
    path: Path, name: str, n: int, chunks: Iterable[np.ndarray], others: Mapping[str, np.ndarray]
) -> None:
    """Write an .npz file with the array `name`, from the `chunks` of its n rows, and the `others` whole."""
    with atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            for number, chunk in enumerate(chunks):
                if number == 0:
                    shape = (n, *chunk.shape[1:])
                    header = {"descr": chunk.dtype.str, "fortran_order": False, "shape": shape}
                    npy.write_array_header_1_0(member, header)
                member.write(chunk.tobytes())
        for other, array in others.items():
            with archive.open(f"{other}.npy", "w") as member:
                npy.write_array(member, array, allow_pickle=False)
