"""Items from IDX files (MNIST's format) and NumPy arrays."""

import gzip
import logging
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from scoresteer.datamodules.samples.labels import label_of
from scoresteer.datamodules.shards.manifest import PICTURES
from scoresteer.datamodules.sources.items import Item, Source
from scoresteer.errors import UserError, suggest
from scoresteer.terminal import printable

KEYS = {
    "image": ("images", "image", "imgs", "x", "data", "arr_0"),
    "label": ("labels", "label", "y", "targets", "arr_1"),
    "caption": ("captions", "caption", "text"),
    "vector": ("vectors", "vector"),
    "control": ("controls", "control"),
    "prompt_image": ("prompt_images", "prompt_image"),
}
_SPELLINGS = {
    "train": ("{}", "{}_train", "train_{}"),
    "validation": ("{}_val", "val_{}", "{}_valid", "{}_validation", "validation_{}"),
}
log = logging.getLogger(__name__)


def read_idx(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(path) if zipped else path.open("rb") as file:
            zeros, kind, dims = struct.unpack(">HBB", file.read(4))
            if (zeros, kind) != (0, 8) or not 1 <= dims <= 4:
                raise ValueError("it does not begin like one")
            shape = struct.unpack(f">{dims}I", file.read(4 * dims))
            data = bytearray()  # In blocks, so that a wrong header cannot claim the memory.
            while len(data) <= math.prod(shape) and (block := file.read(2**24)):
                data += block
            return np.frombuffer(data, np.uint8).reshape(shape)
    except (ValueError, EOFError, struct.error, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is not a whole IDX file of bytes ({error}). Download it again.") from None


def idx_source(path: Path) -> Source:
    """The labels are in the file beside it that has "labels" for "images" and "idx1" for "idx3"."""
    arrays = {"image": read_idx(path)}
    name = path.name.replace("images", "labels").replace("idx3", "idx1").removesuffix(".gz")
    beside = [other for other in (path.with_name(name), path.with_name(f"{name}.gz")) if other.is_file()]
    if beside and path not in beside:
        arrays["label"] = read_idx(beside[0])
    elif arrays["image"].ndim > 1:
        log.warning("%s has no labels: there is no %s beside it.", path, name)
    return Source(_items(arrays, path, "train"))


def numpy_source(path: Path, columns: dict[str, str]) -> Source:
    for role in columns.keys() - KEYS.keys():
        raise UserError(f"Unknown part {role!r} in --column. {suggest(role, KEYS)}")
    names = KEYS | {role: (key.lower(),) for role, key in columns.items()}
    splits = read_numpy(path, names, ["image", *columns], "Name one: --column {role}=KEY")
    return Source([item for split, arrays in splits.items() for item in _items(arrays, path, split)])


@contextmanager
def reading_numpy(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds pickled objects" if "pickle" in str(error) else error
        raise UserError(f"Cannot read {path} ({cause}). Save plain arrays with numpy.savez.") from None


def read_numpy(
    path: Path, names: dict[str, tuple[str, ...]], needed: list[str], remedy: str, strict: bool = False
) -> dict[str, dict[str, np.ndarray]]:
    """Each split's arrays by role. A `.npy` file is the first `needed`. `strict` refuses unused arrays."""
    with reading_numpy(path):
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"train": {needed[0]: np.asarray(loaded)}}
        with loaded:
            keys = {key.lower(): key for key in loaded}
            splits = {split: _choose(keys, names, spellings) for split, spellings in _SPELLINGS.items()}
            for role in (role for role in needed if role not in splits["train"]):
                raise UserError(f"{path} has no {role} array in {list(loaded)}. {remedy.format(role=role)}.")
            splits = {split: chosen for split, chosen in splits.items() if needed[0] in chosen}
            if unused := set(loaded) - {key for chosen in splits.values() for key in chosen.values()}:
                if strict:
                    raise UserError(f"{path} has an array {min(unused)!r} of no known use. {remedy}.")
                log.warning("Unused arrays of %s: %s.", path, printable(", ".join(sorted(unused))))
            return {s: {role: loaded[key] for role, key in chosen.items()} for s, chosen in splits.items()}


def _choose(
    keys: dict[str, str], names: dict[str, tuple[str, ...]], spellings: tuple[str, ...]
) -> dict[str, str]:
    found = {
        role: [keys[key] for name in options for form in spellings if (key := form.format(name)) in keys]
        for role, options in names.items()
    }
    return {role: matches[0] for role, matches in found.items() if matches}


def _pixels(array: np.ndarray, path: Path) -> np.ndarray:
    """(N, H, W, 1 or 3) uint8."""
    if array.ndim == 3:
        array = array[..., None]
    elif array.ndim == 4 and array.shape[3] not in (1, 3):
        array = array.transpose(0, 2, 3, 1) if array.shape[1] in (1, 3) else array
    if array.ndim != 4 or array.shape[3] not in (1, 3) or not array.size:
        raise UserError(f"{path} has shape {array.shape}. Images are (N, H, W), or have 1 or 3 channels too.")
    if array.dtype != np.uint8 and not (array.dtype.kind in "iu" and 0 <= array.min() <= array.max() <= 255):
        raise UserError(
            f"{path} holds {array.dtype} pixels, whose range is ambiguous. Save uint8 from 0 to 255."
        )
    return array.astype(np.uint8, copy=False)


def conditions_of(arrays: dict[str, np.ndarray], count: int, path: Path) -> dict[str, Any]:
    """The labels, captions and vectors among the arrays, checked against the `count` of samples."""
    if any(len(np.atleast_1d(array)) != count for array in arrays.values()):
        counts = ", ".join(f"{len(np.atleast_1d(array))} {role}s" for role, array in arrays.items())
        raise UserError(f"{path} has unequal counts: {counts}.")
    parts: dict[str, Any] = {}
    for role, array in arrays.items():
        if role in ("label", "caption"):
            if array.size != count:
                raise UserError(f"The {role}s of {path} have shape {array.shape}. Give one for each sample.")
            values = array.reshape(-1).astype(str).tolist()
            spelt = {value: label_of(value) if role == "label" else value for value in set(values)}
            parts[role] = [spelt[value] for value in values]
        elif role == "vector":
            parts[role] = _vectors(array, path)
    return parts


def _vectors(array: np.ndarray, path: Path) -> np.ndarray:
    """Return float32 (N, D)."""
    if array.ndim not in (1, 2) or array.dtype.kind not in "biuf":
        raise UserError(f"The vectors of {path} must be finite numbers of shape (N, D).")
    with np.errstate(over="ignore"):
        vectors = array.astype(np.float32).reshape(len(array), -1)
    finite = np.isfinite(vectors).all(1)
    if not finite.all():
        raise UserError(
            f"The vectors of {path} must be finite in float32, and that of sample {finite.argmin()} is not. "
            "Mend or remove it."
        )
    return vectors


def _items(arrays: dict[str, np.ndarray], path: Path, split: str) -> list[Item]:
    parts: dict[str, Any] = {role: _pixels(arrays[role], path) for role in PICTURES if role in arrays}
    parts |= conditions_of(arrays, count := len(parts["image"]), path)
    kind = "sample" if split == "train" else "held-out sample"
    return [
        Item(f"{kind} {i} of {path}", **{role: part[i] for role, part in parts.items()}, split=split)
        for i in range(count)
    ]
