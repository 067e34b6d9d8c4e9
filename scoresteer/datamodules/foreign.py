"""Shards that other tools wrote. They are indexed once, into the cache, and then read like ours."""

import logging
import os
import re
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from braceexpand import braceexpand
from filelock import FileLock

from scoresteer.datamodules.bad import BadSample
from scoresteer.datamodules.catalog import Catalog, locate, open_packed
from scoresteer.datamodules.images import decode
from scoresteer.datamodules.labels import CLASSES_FILE, class_indices, parse_classes, sorted_classes
from scoresteer.datamodules.manifest import (
    MANIFEST,
    PICTURES,
    UNFINISHED,
    VERSION,
    Manifest,
    Shard,
    Split,
    Survey,
    class_counts,
    index_name,
    index_type,
    key_of,
)
from scoresteer.datamodules.progress import progress
from scoresteer.datamodules.reader import Reader, parse
from scoresteer.datamodules.remote import describe, filesystem, is_remote, reading
from scoresteer.datamodules.scanning import ROLES, Scan, member_and_key, scan
from scoresteer.datamodules.sources.items import SPLITS
from scoresteer.datamodules.sources.trees import is_litter
from scoresteer.datamodules.workers import prefetch
from scoresteer.errors import UserError
from scoresteer.files import atomic, cache_dir, write_text
from scoresteer.host import cores
from scoresteer.settings.data import Data, Fields

MAX_SHARDS = 10**6
SURVEYED = 256
log = logging.getLogger(__name__)


def open_dataset(path: str, settings: Data) -> Catalog:
    """The dataset at `path`, whether `pack` wrote it or not."""
    location = locate(path)
    if packed := open_packed(location):
        return packed
    splits = {split: describe(names) for split, names in _find(location).items()}
    classes = _classes_beside(splits["train"][0].name)
    folder = cache_dir("index") / key_of(VERSION, splits, classes, settings.fields)
    with FileLock(f"{folder}.lock"):  # One rank indexes while the others wait.
        if not (folder / MANIFEST).exists():
            manifest = _index(location, splits, classes, settings.fields, folder)
            manifest = _surveyed(Catalog(location, manifest, folder), settings.cache_gb)
            write_text(folder / MANIFEST, manifest.model_dump_json())
    return Catalog(location, Manifest.model_validate_json((folder / MANIFEST).read_bytes()), folder)


def _find(location: str) -> dict[str, list[str]]:
    """The shards of each split. A pattern means every shard it names; a folder is split by file names."""
    with reading(location):
        patterns = [location] if Path(location).exists() else [*islice(braceexpand(location), MAX_SHARDS + 1)]
        if len(patterns) > MAX_SHARDS:
            raise UserError(f"{location} names more than {MAX_SHARDS:,} shards, which is the limit.")
        if len(patterns) > 1 or "*" in location or location.partition("?")[0].endswith(".tar"):
            splits = {"train": [name for pattern in patterns for name in _glob(pattern)]}
        elif not filesystem(location).exists(location):
            raise UserError(f"The data {location} does not exist. Check data.path, or run `scoresteer pack`.")
        else:
            splits = _by_split(location, _tars_under(location))
    if not splits.get("train"):
        raise UserError(
            f"{location} has no .tar shards to train on. Decompress them if they are compressed, or make "
            "them: scoresteer pack SOURCE --out SHARDS."
        )
    if UNFINISHED in (Path(name).parent.name for name in splits["train"]):
        raise UserError(f"{location} holds an unfinished pack. Wait for it, or run `scoresteer pack` again.")
    return splits


def _listed(location: str, names: list[str]) -> list[str]:
    full = filesystem(location).unstrip_protocol if is_remote(location) else str
    return sorted(full(name) for name in names if not is_litter(name.rpartition("/")[2]))


def _glob(pattern: str) -> list[str]:
    return _listed(pattern, filesystem(pattern).glob(pattern)) if "*" in pattern else [pattern]


def _tars_under(location: str) -> list[str]:
    names = _listed(location, filesystem(location).find(location, maxdepth=2))
    for folder in (name.rpartition("/")[0] for name in names if name.endswith(index_name("train"))):
        if folder != location:  # Two datasets' class numbers must not be merged.
            raise UserError(f"{location} is not a dataset, but holds one. Set data.path={folder}.")
    return [name for name in names if name.lower().endswith(".tar")]


def _by_split(location: str, names: list[str]) -> dict[str, list[str]]:
    """timm keeps all splits in one folder, as in imagenet-train-0000.tar and imagenet-validation-00.tar."""
    splits: dict[str | None, list[str]] = {}
    for name in names:
        words = re.findall("[a-z]+", os.path.relpath(name, location).lower())
        splits.setdefault(next((SPLITS[w] for w in reversed(words) if w in SPLITS), None), []).append(name)
    if len(splits) <= 1:
        return {"train": names}
    if "train" not in splits:
        splits["train"] = splits.pop(None, [])
    if unused := [*splits.get(None, []), *splits.get("test", [])]:
        log.warning("Left out %d shards that are not named for training, such as %s.", len(unused), unused[0])
    return {split: splits[split] for split in ("train", "validation") if split in splits}


def _classes_beside(shard: str) -> list[str] | None:
    path = f"{shard.rpartition('/')[0]}/{CLASSES_FILE}"
    if not filesystem(path).exists(path):
        return None
    with reading(path):
        return parse_classes(filesystem(path).cat_file(path), path)


def _scan(shards: list[Shard], fields: Fields, number: int) -> Scan:
    return scan(shards[number].name, shards[number].bytes, fields)


def _index(
    location: str, splits: dict[str, list[Shard]], classes: list[str] | None, fields: Fields, folder: Path
) -> Manifest:
    scans = {}
    for split, shards in splits.items():
        workers = min(cores(), 16, len(shards) // 2) if sum(shard.bytes for shard in shards) > 2**25 else 0
        with progress(f"Indexing {split} shards", len(shards)) as advance:
            results = prefetch(partial(_scan, shards, fields), range(len(shards)), workers)
            scans[split] = [advance(1) or result for result in results]
    every = [scan for split in scans.values() for scan in split]
    _check(location, scans["train"], fields)
    labels = {label for scan in every for label in scan.labels}
    classes = (classes or sorted_classes(labels)) if labels else []
    numbers = class_indices(labels, classes, location)
    roles = [role for role in ROLES if any(scan.rows[role]["at"].any() for scan in scans["train"])]
    indexes = {split: _joined(found, roles, numbers) for split, found in scans.items()}
    for split, index in indexes.items():
        with atomic(folder / index_name(split)) as file:
            np.save(file, index)
    return Manifest(
        splits={split: Split(count=len(indexes[split]), shards=shards) for split, shards in splits.items()},
        classes=classes,
        class_counts=class_counts(indexes["train"], len(classes)),
        json_keys={role: member_and_key(getattr(fields, role))[1] for role in ("caption", "vector")},
        digest=key_of([scan.digest for scan in scans["train"]], classes, fields),
    )


def _check(location: str, scans: list[Scan], fields: Fields) -> None:
    """A field that the user named must be there, and so must images."""
    named = {role for role, field in fields if field != Fields.model_fields[role].default}
    for role in ("image", *sorted(named)):
        if not any(scan.labels if role == "label" else scan.rows[role]["at"].any() for scan in scans):
            members = ", ".join(sorted(set().union(*(scan.extensions for scan in scans)))[:20]) or "none"
            raise UserError(
                f"No sample of {location} has its {role}. Set data.fields.{role}; members: {members}."
            )
    if imageless := sum(scan.imageless for scan in scans):
        log.warning("Left out %d entries of %s that have no image.", imageless, location)


def _joined(scans: list[Scan], roles: list[str], numbers: dict[str, int]) -> np.ndarray:
    parts = []
    for shard, found in enumerate(scans):
        rows = found.rows[["shard", "label", *roles]].astype(index_type(roles))
        rows["shard"] = shard
        rows["label"] = np.array([*(numbers[label] for label in found.labels), -1])[rows["label"]]
        parts.append(rows)
    return np.concatenate(parts)


def _surveyed(catalog: Catalog, cache_gb: float) -> Manifest:
    """The manifest, with shapes and statistics from samples spread evenly over the data."""
    reader, survey, vector_dim = Reader(catalog, "train", {}, cache_gb), Survey(), 0
    for role in {*PICTURES, "vector"}.intersection(reader.index.dtype.names or ()):
        present = np.flatnonzero(reader.index[role]["at"])
        spread = present[np.linspace(0, len(present) - 1, min(SURVEYED, len(present))).astype(int)]
        for member in reader.members(reader.index[spread], role):
            with suppress(BadSample):
                if role in PICTURES:
                    survey.see(role, decode(member).pixels)
                elif (vector := parse(role, member, catalog.manifest.json_keys[role])) is not None:
                    vector_dim = len(vector)
        if role in PICTURES and role not in survey.channels:
            raise UserError(f"No {role} of {catalog.location} can be decoded. Check data.fields.{role}.")
    return Manifest.model_validate(dict(catalog.manifest) | survey.findings() | {"vector_dim": vector_dim})
