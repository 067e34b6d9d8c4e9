"""Opening any shards. Those that other tools wrote are indexed once, into the cache, and read like ours."""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from scoresteer import cache
from scoresteer.datamodules.samples.images import decode
from scoresteer.datamodules.samples.labels import CLASSES_FILE, class_indices, parse_classes, sorted_classes
from scoresteer.datamodules.samples.names import IMAGE_ROLES
from scoresteer.datamodules.samples.parsing import npy_bytes, parse_array
from scoresteer.datamodules.samples.unreadable import BadSample
from scoresteer.datamodules.shards.catalog import Catalog, open_packed
from scoresteer.datamodules.shards.files import describe, heads, read_beside
from scoresteer.datamodules.shards.integrity import CHEAP_BYTES
from scoresteer.datamodules.shards.listing import find_shards
from scoresteer.datamodules.shards.locations import locate, shown
from scoresteer.datamodules.shards.manifest import (
    LABEL_MEMBER,
    MANIFEST,
    VERSION,
    Manifest,
    Shard,
    Split,
    class_counts,
    index_name,
    index_type,
    roles_of,
)
from scoresteer.datamodules.shards.reader import Reader
from scoresteer.datamodules.shards.scanning import ROLES, Scan, cached_scan, member_and_key
from scoresteer.datamodules.shards.survey import Survey
from scoresteer.datamodules.stream.progress import progress
from scoresteer.datamodules.stream.workers import MAX_WORKERS, prefetch
from scoresteer.errors import UserError
from scoresteer.files import cache_dir
from scoresteer.host import cores
from scoresteer.settings.data import Fields

SURVEYED = 256  # The samples from which shapes and statistics are taken.
_PARALLEL_BYTES = 2**25  # Below this, scanning is quicker than starting workers.
log = logging.getLogger(__name__)

_Splits = dict[str, list[Shard]]


def open_dataset(path: str, fields: Fields, cache_gb: float) -> Catalog:
    """Return the dataset at `path`, whether `pack` wrote it or not.

    Args:
        path: A folder, a pattern of shards or a URL.
        fields: The members that hold each part of a sample, in shards that `pack` did not write.
        cache_gb: The bound on the local cache of remote shards.
    """
    location = locate(path)
    packed = open_packed(location)
    if packed:
        return packed
    splits = {split: _identify(names) for split, names in find_shards(location).items()}
    classes = _classes_beside(splits["train"][0].name)
    folder = cache_dir("index") / cache.key_of(VERSION, splits, classes, fields)
    where = shown(location)
    manifest = _load_manifest(folder, splits)
    if manifest is None:
        with FileLock(f"{folder}.lock"):  # One rank indexes while the others wait.
            manifest = _load_manifest(folder, splits)
            if manifest is None:
                manifest = _write_indexes(where, splits, classes, fields, folder)
                _add_survey(Catalog(where, manifest, folder, packed=False), cache_gb)
                _store_manifest(folder, manifest)
    return Catalog(where, manifest, folder, packed=False)


def _identify(names: list[str]) -> list[Shard]:
    """Return the shards, with what tells each from another file of its name and size."""
    found = describe(names)
    # Staging a large dataset with `cp -a` changes its ctimes, and must not index it again for every job.
    is_small = sum(file.bytes for file in found) <= CHEAP_BYTES
    shards = []
    for file, head in zip(found, heads(found), strict=True):
        stamp = cache.key_of(file.stamp, file.changed if is_small else False)
        shards.append(Shard(name=file.name, bytes=file.bytes, stamp=stamp, head=head))
    return shards


def _classes_beside(shard: str) -> list[str] | None:
    data = read_beside(shard, CLASSES_FILE)
    return None if data is None else parse_classes(data, f"The {CLASSES_FILE} beside {shown(shard)}")


def _store_manifest(folder: Path, manifest: Manifest) -> None:
    """Store the manifest without its shards, since a URL may hold a token."""
    splits = {name: Split(count=split.count, shards=[]) for name, split in manifest.splits.items()}
    cache.write(folder / MANIFEST, manifest.model_copy(update={"splits": splits}).model_dump_json().encode())


def _load_manifest(folder: Path, splits: _Splits) -> Manifest | None:
    """Return the stored manifest with these shards, or None if it or an index is absent or damaged."""
    stored = cache.read(folder / MANIFEST)
    if stored is None or not all(cache.is_sound(folder / index_name(split)) for split in splits):
        return None
    manifest = Manifest.model_validate_json(stored)
    for split, shards in splits.items():
        manifest.splits[split].shards = shards
    return manifest


def _write_indexes(
    location: str, splits: _Splits, classes: list[str] | None, fields: Fields, folder: Path
) -> Manifest:
    """Scan the shards, write each split's index into `folder`, and return a manifest that lacks shapes."""
    scans = {split: _scan_split(split, shards, fields) for split, shards in splits.items()}
    _check_fields(location, scans["train"], fields)
    labels = {label for found in scans.values() for scan in found for label in scan.labels}
    if not labels or not classes:
        classes = sorted_classes(labels)
    label_indices = class_indices(labels, classes, location)
    roles = [role for role in ROLES if any(scan.has(role) for scan in scans["train"])]
    if labels:
        roles.append(LABEL_MEMBER)
    indexes = {split: _join(found, roles, label_indices) for split, found in scans.items()}
    for split, index in indexes.items():
        cache.write(folder / index_name(split), npy_bytes(index))
    return Manifest(
        splits={split: Split(count=len(indexes[split]), shards=shards) for split, shards in splits.items()},
        classes=classes,
        class_counts=class_counts(indexes["train"], len(classes)),
        json_keys={"caption": member_and_key(fields.caption)[1], "vector": member_and_key(fields.vector)[1]},
        digest=cache.key_of([scan.digest for scan in scans["train"]], classes, fields),
    )


def _scan_split(split: str, shards: list[Shard], fields: Fields) -> list[Scan]:
    workers = 0
    if sum(shard.bytes for shard in shards) > _PARALLEL_BYTES:
        workers = min(cores(), MAX_WORKERS, len(shards) // 2)
    scans = []
    with progress(f"Indexing {split} shards", len(shards)) as advance:
        for scan in prefetch(partial(_scan_one, shards, fields), range(len(shards)), workers):
            scans.append(scan)
            advance(1)
    return scans


def _scan_one(shards: list[Shard], fields: Fields, number: int) -> Scan:
    return cached_scan(shards[number], fields)


def _check_fields(location: str, scans: list[Scan], fields: Fields) -> None:
    """Refuse shards that have no images, or that lack a field that the user named."""
    named = [role for role, field in fields if field != Fields.model_fields[role].default]
    for role in ("image", *sorted(named)):
        if not any(scan.has(role) for scan in scans):
            extensions = sorted({extension for scan in scans for extension in scan.extensions})
            members = ", ".join(extensions[:20]) or "none"
            raise UserError(
                f"No sample of {location} has its {role}. Set data.fields.{role}; members: {members}."
            )
    imageless = sum(scan.imageless for scan in scans)
    if imageless:
        log.warning("Left out %d entries of %s that have no image.", imageless, location)


def _join(scans: list[Scan], roles: list[str], label_indices: dict[str, int]) -> np.ndarray:
    """Return one index from the scans of a split's shards, each of which numbers its labels its own way."""
    parts = []
    for number, scan in enumerate(scans):
        rows = scan.rows[["shard", "label", *roles]].astype(index_type(roles))
        renumbered = np.array([*(label_indices[label] for label in scan.labels), -1])
        rows["shard"] = number
        rows["label"] = renumbered[rows["label"]]
        parts.append(rows)
    return np.concatenate(parts)


def _add_survey(catalog: Catalog, cache_gb: float) -> None:
    """Set the manifest's shapes and statistics, from samples spread evenly over the data."""
    manifest = catalog.manifest
    reader = Reader(catalog, "train", {}, cache_gb)
    survey = Survey()
    for role in IMAGE_ROLES:
        members = _spread_members(reader, role)
        for member in members:
            with suppress(BadSample):
                survey.see(role, decode(member).pixels)
        if members and role not in survey.channels:
            raise UserError(f"No {role} of {catalog.location} can be decoded. Check data.fields.{role}.")
    survey.record_in(manifest)
    for member in _spread_members(reader, "vector"):
        with suppress(BadSample):
            vector = parse_array("vector", member, manifest.json_keys["vector"])
            if vector is not None:
                manifest.vector_dim = len(vector)


def _spread_members(reader: Reader, role: str) -> list[bytes]:
    """Return this member of up to `SURVEYED` evenly spread samples that have it."""
    if role not in roles_of(reader.index):
        return []
    present = np.flatnonzero(reader.index[role]["at"])
    chosen = np.linspace(0, len(present) - 1, min(SURVEYED, len(present))).astype(int)
    return reader.members(reader.index[present[chosen]], role)
