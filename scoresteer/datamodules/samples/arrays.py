"""The arrays of a `.npz` or `.npy` file, found by their names and checked. Nothing is unpickled."""

import logging
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from scoresteer.datamodules.samples.labels import label_of
from scoresteer.errors import UserError
from scoresteer.terminal import printable

Arrays = dict[str, np.ndarray]  # By role.
ArrayNames = Mapping[str, Sequence[str]]  # The names that each role's array may have. The first found wins.

ARRAY_NAMES = {
    "image": ("images", "image", "imgs", "x", "data", "arr_0"),
    "label": ("labels", "label", "y", "targets", "arr_1"),
    "caption": ("captions", "caption", "text"),
    "vector": ("vectors", "vector"),
    "control": ("controls", "control"),
    "prompt_image": ("prompt_images", "prompt_image"),
}
_SPLIT_SPELLINGS = {
    "train": ("{}", "{}_train", "train_{}"),
    "validation": ("{}_val", "val_{}", "{}_valid", "{}_validation", "validation_{}"),
}
log = logging.getLogger(__name__)


@contextmanager
def reading_numpy(path: Path) -> Iterator[None]:
    """Raise a `UserError` in place of any error that comes of reading this NumPy file."""
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds pickled objects" if "pickle" in str(error) else error
        raise UserError(f"Cannot read {path} ({cause}). Save plain arrays with numpy.savez.") from None


def read_numpy(
    path: Path, names: ArrayNames, needed: Sequence[str], remedy: str, refuse_unused: bool = False
) -> dict[str, Arrays]:
    """Return the arrays of each split.

    Args:
        path: A `.npz` file, or a `.npy` file, which is taken for the first of `needed`.
        names: The names that each role's array may have.
        needed: The roles that training must have. A split exists if it has the first.
        remedy: The advice for a missing or unused array. It may hold `{role}`.
        refuse_unused: Whether an array of no known role is an error, or only a warning.
    """
    with reading_numpy(path):
        file = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(file, np.ndarray):
            return {"train": {needed[0]: np.asarray(file)}}
        with file:
            stored = list(file)
            splits = {split: _keys_by_role(stored, names, split) for split in _SPLIT_SPELLINGS}
            missing = [role for role in needed if role not in splits["train"]]
            if missing:
                role = missing[0]
                raise UserError(f"{path} has no {role} array in {stored}. {remedy.format(role=role)}.")
            splits = {split: keys for split, keys in splits.items() if needed[0] in keys}
            unused = set(stored) - {key for keys in splits.values() for key in keys.values()}
            if unused and refuse_unused:
                raise UserError(f"{path} has an array {min(unused)!r} of no known use. {remedy}.")
            if unused:
                log.warning("Unused arrays of %s: %s.", path, printable(", ".join(sorted(unused))))
            return {split: {role: file[key] for role, key in keys.items()} for split, keys in splits.items()}


def _keys_by_role(stored: Sequence[str], names: ArrayNames, split: str) -> dict[str, str]:
    """Return the stored key of each role that this split has. Letter case makes no difference."""
    by_lower_case = {key.lower(): key for key in stored}
    keys = {}
    for role, options in names.items():
        candidates = [spelling.format(name) for name in options for spelling in _SPLIT_SPELLINGS[split]]
        found = [by_lower_case[candidate] for candidate in candidates if candidate in by_lower_case]
        if found:
            keys[role] = found[0]
    return keys


def check_counts(arrays: Arrays, path: Path) -> None:
    """Refuse arrays that do not all have the same number of rows."""
    counts = {role: len(np.atleast_1d(array)) for role, array in arrays.items()}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{count} {role}s" for role, count in counts.items())
        raise UserError(f"{path} has unequal counts: {listed}.")


def as_pixels(array: np.ndarray, path: Path) -> np.ndarray:
    """Return uint8 (N, H, W, 1 or 3) from images that have their channels first, last or not at all."""
    if array.ndim == 3:
        array = array[..., None]
    elif array.ndim == 4 and array.shape[3] not in (1, 3) and array.shape[1] in (1, 3):
        array = array.transpose(0, 2, 3, 1)
    if array.ndim != 4 or array.shape[3] not in (1, 3) or not array.size:
        raise UserError(f"{path} has shape {array.shape}. Images are (N, H, W), or have 1 or 3 channels too.")
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "iu" or array.min() < 0 or array.max() > 255:
        raise UserError(
            f"{path} holds {array.dtype} pixels, whose range is ambiguous. Save uint8 from 0 to 255."
        )
    return array.astype(np.uint8)


def as_texts(array: np.ndarray, role: str, path: Path) -> list[str]:
    """Return the text of each row, which must hold one value."""
    if array.size != len(np.atleast_1d(array)):
        raise UserError(f"The {role}s of {path} have shape {array.shape}. Give one for each sample.")
    return array.reshape(-1).astype(str).tolist()


def as_labels(array: np.ndarray, path: Path) -> list[str | None]:
    """Return the label of each row, as `label_of` spells it."""
    texts = as_texts(array, "label", path)
    labels = {text: label_of(text) for text in set(texts)}
    return [labels[text] for text in texts]


def as_vectors(array: np.ndarray, path: Path) -> np.ndarray:
    """Return finite float32 (N, D) from numbers of shape (N,) or (N, D)."""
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
