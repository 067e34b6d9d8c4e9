"""Items from IDX files (MNIST's format) and NumPy arrays."""

import gzip
import logging
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from scoresteer.datamodules.samples.arrays import (
    ARRAY_NAMES,
    Arrays,
    as_labels,
    as_pixels,
    as_texts,
    as_vectors,
    check_counts,
    read_numpy,
)
from scoresteer.datamodules.samples.names import IMAGE_ROLES, check_parts
from scoresteer.datamodules.sources.items import Item
from scoresteer.errors import UserError

_GZIP_MAGIC = b"\x1f\x8b"
_IDX_UNSIGNED_BYTES = 8
log = logging.getLogger(__name__)


def read_idx(path: Path) -> np.ndarray:
    """Return the uint8 array of an IDX file, which may be gzipped."""
    with path.open("rb") as file:
        zipped = file.read(2) == _GZIP_MAGIC
    try:
        with gzip.open(path) if zipped else path.open("rb") as file:
            zeros, kind, dims = struct.unpack(">HBB", file.read(4))
            if zeros != 0 or kind != _IDX_UNSIGNED_BYTES or not 1 <= dims <= 4:
                raise ValueError("it does not begin like one")
            shape = struct.unpack(f">{dims}I", file.read(4 * dims))
            data = bytearray()
            while len(data) <= math.prod(shape):  # In blocks, so that a wrong header cannot claim the memory.
                block = file.read(2**24)
                if not block:
                    break
                data += block
            return np.frombuffer(data, np.uint8).reshape(shape)
    except (ValueError, EOFError, struct.error, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is not a whole IDX file of bytes ({error}). Download it again.") from None


def idx_items(path: Path) -> list[Item]:
    """Return the images of an IDX file, labelled by the file beside it that is named as MNIST's is."""
    arrays = {"image": read_idx(path)}
    name = path.name.replace("images", "labels").replace("idx3", "idx1").removesuffix(".gz")
    label_files = [file for file in (path.with_name(name), path.with_name(f"{name}.gz")) if file.is_file()]
    if label_files and path not in label_files:
        arrays["label"] = read_idx(label_files[0])
    elif arrays["image"].ndim > 1:
        log.warning("%s has no labels: there is no %s beside it.", path, name)
    return _items(arrays, path, "train")


def numpy_items(path: Path, columns: dict[str, str]) -> list[Item]:
    """Return the samples of a `.npz` or `.npy` file. `columns` maps a part of a sample to an array's name."""
    check_parts(columns, ARRAY_NAMES)
    names = ARRAY_NAMES | {role: (key.lower(),) for role, key in columns.items()}
    splits = read_numpy(path, names, ["image", *columns], "Name one: --column {role}=KEY")
    return [item for split, arrays in splits.items() for item in _items(arrays, path, split)]


def _items(arrays: Arrays, path: Path, split: str) -> list[Item]:
    images = {role: as_pixels(arrays[role], path) for role in IMAGE_ROLES if role in arrays}
    check_counts(arrays, path)
    absent = [None] * len(images["image"])
    labels = as_labels(arrays["label"], path) if "label" in arrays else absent
    captions = as_texts(arrays["caption"], "caption", path) if "caption" in arrays else absent
    vectors = as_vectors(arrays["vector"], path) if "vector" in arrays else absent
    controls = images.get("control", absent)
    prompt_images = images.get("prompt_image", absent)
    kind = "sample" if split == "train" else "held-out sample"
    return [
        Item(
            name=f"{kind} {row} of {path}",
            image=image,
            label=labels[row],
            caption=captions[row],
            vector=vectors[row],
            control=controls[row],
            prompt_image=prompt_images[row],
            split=split,
        )
        for row, image in enumerate(images["image"])
    ]
