"""The shards that a folder, a pattern or a URL stands for."""

import logging
import os
import re
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand

from scoresteer.datamodules.samples.names import SPLITS, is_litter
from scoresteer.datamodules.shards.files import files_under, glob
from scoresteer.datamodules.shards.locations import shown
from scoresteer.datamodules.shards.manifest import UNFINISHED, index_name
from scoresteer.datamodules.shards.requests import Absent
from scoresteer.errors import UserError

MAX_SHARDS = 10**6
log = logging.getLogger(__name__)


def find_shards(location: str) -> dict[str, list[str]]:
    """Return the shards of each split. A pattern means every shard it names; a folder is split by names."""
    where = shown(location)
    patterns = _expanded(location)
    names_shards = len(patterns) > 1 or "*" in location or location.partition("?")[0].endswith(".tar")
    try:
        if names_shards:
            splits = {"train": [name for pattern in patterns for name in _matching(pattern)]}
        else:
            splits = _by_split(location, _tars_under(location))
    except Absent:
        raise UserError(
            f"The data {where} does not exist. Check data.path, or run `scoresteer pack`."
        ) from None
    if not splits.get("train"):
        raise UserError(
            f"{where} has no .tar shards to train on. Decompress them if they are compressed, or make "
            "them: scoresteer pack SOURCE --out SHARDS."
        )
    if UNFINISHED in (Path(name).parent.name for name in splits["train"]):
        raise UserError(f"{where} holds an unfinished pack. Wait for it, or run `scoresteer pack` again.")
    return splits


def _expanded(location: str) -> list[str]:
    """Return the names that braces stand for, unless a file really has this name."""
    if os.path.exists(location):  # noqa: PTH110 (Path.exists raises on a name as long as a signed URL)
        return [location]
    try:
        patterns = list(islice(braceexpand(location), MAX_SHARDS + 1))
    except ValueError:
        raise UserError(f"The braces of {shown(location)} do not pair. Write {{000..127}}.tar.") from None
    if len(patterns) > MAX_SHARDS:
        raise UserError(f"{shown(location)} names more than {MAX_SHARDS:,} shards, which is the limit.")
    return patterns


def _sorted_without_litter(names: list[str]) -> list[str]:
    return sorted(name for name in names if not is_litter(name.rpartition("/")[2]))


def _matching(pattern: str) -> list[str]:
    return _sorted_without_litter(glob(pattern)) if "*" in pattern else [pattern]


def _tars_under(location: str) -> list[str]:
    names = _sorted_without_litter(files_under(location, depth=2))
    for name in names:
        folder = name.rpartition("/")[0]
        # Two datasets' class numbers must not be merged.
        if name.endswith(index_name("train")) and folder != location:
            raise UserError(
                f"{shown(location)} is not a dataset, but holds one. Set data.path={shown(folder)}."
            )
    return [name for name in names if name.lower().endswith(".tar")]


def _named_split(path: str) -> str | None:
    """Return the last split that a word of the path names."""
    words = re.findall("[a-z]+", path.lower())
    return next((SPLITS[word] for word in reversed(words) if word in SPLITS), None)


def _by_split(location: str, names: list[str]) -> dict[str, list[str]]:
    """Return the shards of each split. timm keeps all in one folder, as in imagenet-train-0000.tar."""
    splits: dict[str | None, list[str]] = {}
    for name in names:
        splits.setdefault(_named_split(os.path.relpath(name, location)), []).append(name)
    if len(splits) <= 1:
        return {"train": names}
    if "train" not in splits:
        splits["train"] = splits.pop(None, [])
    unused = [*splits.get(None, []), *splits.get("test", [])]
    if unused:
        example = shown(unused[0])
        log.warning("Left out %d shards that are not named for training, such as %s.", len(unused), example)
    return {split: splits[split] for split in ("train", "validation") if split in splits}
