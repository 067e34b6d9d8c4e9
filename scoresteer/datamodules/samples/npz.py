"""Batches of images in one .npz file, as ADM's evaluation has them, read and written a few rows at a time."""

import math
import weakref
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from scoresteer.datamodules.sources.arrays import KEYS, reading_numpy
from scoresteer.errors import UserError
from scoresteer.files import atomic

SMALL = 2**29  # bytes of any array but the images: a covariance of 8,192 features


class Archive:
    """The arrays of an .npz by lower-case name. Nothing is ever unpickled."""

    def __init__(self, path: Path) -> None:
        with reading_numpy(path):
            self.path, self.zip = path, zipfile.ZipFile(path)
        self.members = {
            member.filename.removesuffix(".npy").lower(): member for member in self.zip.infolist()
        }

    def find(self, role: str) -> str | None:
        return next((name for name in KEYS[role] if name in self.members), None)

    def array(self, name: str) -> np.ndarray:
        if self.members[name].file_size > SMALL:
            raise UserError(f"The array {name} of {self.path} is larger than {SMALL:,} bytes.")
        with reading_numpy(self.path), self.zip.open(self.members[name]) as file:
            return npy.read_array(file, allow_pickle=False)


class Rows:
    """An archive's array, read as it is asked for. Rising indices take one pass, even if it is compressed."""

    def __init__(self, archive: Archive, name: str) -> None:
        self.path, self.member = archive.path, archive.members[name]
        with reading_numpy(self.path):
            self.file = archive.zip.open(self.member)
            weakref.finalize(self, self.file.close)
            header = (
                npy.read_array_header_1_0
                if npy.read_magic(self.file) == (1, 0)
                else npy.read_array_header_2_0
            )
            self.shape, fortran, dtype = header(self.file)
        self.start, self.size = self.file.tell(), math.prod(self.shape[1:])
        self.plain = dtype == np.uint8 and not fortran and len(self.shape) > 0  # else it must be read whole
        if self.plain and self.start + math.prod(self.shape) > self.member.file_size:
            raise UserError(f"The images of {self.path} are cut short. Copy or save the file again.")

    def __getitem__(self, indices: Sequence[int]) -> np.ndarray:
        rows = np.empty((len(indices), *self.shape[1:]), np.uint8)
        with reading_numpy(self.path):
            for row, index in zip(rows, indices, strict=True):
                if (at := self.start + index * self.size) != self.file.tell():
                    self.file.seek(at)
                row[...] = np.frombuffer(self.file.read(self.size), np.uint8).reshape(row.shape)
        return rows


def write_batch(
    path: Path, name: str, n: int, chunks: Iterable[np.ndarray], others: Mapping[str, np.ndarray]
) -> None:
    """The array `name`, from the chunks of its n rows in order; and the `others` as they are."""
    with atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            for k, chunk in enumerate(chunks):
                if k == 0:
                    header = {
                        "descr": chunk.dtype.str,
                        "fortran_order": False,
                        "shape": (n, *chunk.shape[1:]),
                    }
                    npy.write_array_header_1_0(member, header)
                member.write(chunk.tobytes())
        for other, array in others.items():
            with archive.open(f"{other}.npy", "w") as member:
                npy.write_array(member, array, allow_pickle=False)
