"""Shards that other tools wrote. They are indexed once, into the cache, and then read like ours."""

import io
import logging
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from scoresteer import cache
from scoresteer.cache import key_of
from scoresteer.datamodules.samples.images import decode
from scoresteer.datamodules.samples.labels import CLASSES_FILE, class_indices, parse_classes, sorted_classes
from scoresteer.datamodules.samples.parsing import parse
from scoresteer.datamodules.samples.unreadable import BadSample
from scoresteer.datamodules.shards.catalog import Catalog, open_packed
from scoresteer.datamodules.shards.integrity import CHEAP_BYTES
from scoresteer.datamodules.shards.listing import find_shards
from scoresteer.datamodules.shards.locations import locate, shown
from scoresteer.datamodules.shards.manifest import (
    LABEL_MEMBER,
    MANIFEST,
    PICTURES,
    VERSION,
    Manifest,
    Shard,
    Split,
    Survey,
    class_counts,
    index_name,
    index_type,
    roles_of,
)
from scoresteer.datamodules.shards.reader import Reader
from scoresteer.datamodules.shards.remote import describe, heads, read_beside
from scoresteer.datamodules.shards.scanning import ROLES, Scan, member_and_key, scan, scans_of
from scoresteer.datamodules.stream.progress import progress
from scoresteer.datamodules.stream.workers import prefetch
from scoresteer.errors import UserError
from scoresteer.files import cache_dir
from scoresteer.host import cores
from scoresteer.settings.data import Data, Fields

SURVEYED = 256
log = logging.getLogger(__name__)


def open_dataset(path: str, settings: Data) -> Catalog:
    """The dataset at `path`, whether `pack` wrote it or not."""
    location = locate(path)
    packed = open_packed(location)
    if packed:
        return packed
    splits = {split: _identified(names) for split, names in find_shards(location).items()}
    classes = _classes_beside(splits["train"][0].name)
    folder = cache_dir("index") / key_of(VERSION, splits, classes, settings.fields)
    catalog = _cached(shown(location), splits, folder)
    if catalog:
        return catalog
    with FileLock(f"{folder}.lock"):  # One rank indexes while the others wait.
        catalog = _cached(shown(location), splits, folder)
        if catalog:
            return catalog
        manifest = _index(shown(location), splits, classes, settings.fields, folder)
        manifest = _surveyed(Catalog(shown(location), manifest, folder, packed=False), settings.cache_gb)
        # The shards' names stay out of the cache, as a URL may hold a token.
        stored = manifest.model_copy(
            update={"splits": {name: Split(count=s.count, shards=[]) for name, s in manifest.splits.items()}}
        )
        cache.write(folder / MANIFEST, stored.model_dump_json().encode())
    return Catalog(shown(location), manifest, folder, packed=False)


def _identified(names: list[str]) -> list[Shard]:
    """Return the shards, with what tells each from another file of its name and size."""
    found = describe(names)
    # Staging a large dataset with `cp -a` changes its ctimes, and must not index it again for every job.
    small = sum(file.bytes for file in found) <= CHEAP_BYTES
    return [
        Shard(name=file.name, bytes=file.bytes, stamp=key_of(file.stamp, small and file.changed), head=head)
        for file, head in zip(found, heads(found), strict=True)
    ]


def _cached(location: str, splits: dict[str, list[Shard]], folder: Path) -> Catalog | None:
    """Return the catalog that is in `folder`, or None if any of its files is absent or damaged."""
    stored = cache.read(folder / MANIFEST)
    if stored is None or not all(cache.is_sound(folder / index_name(split)) for split in splits):
        return None
    manifest = Manifest.model_validate_json(stored)
    for split, shards in splits.items():
        manifest.splits[split].shards = shards
    return Catalog(location, manifest, folder, packed=False)


def _classes_beside(shard: str) -> list[str] | None:
    data = read_beside(shard, CLASSES_FILE)
    return None if data is None else parse_classes(data, f"The {CLASSES_FILE} beside {shown(shard)}")


def _scan(shards: list[Shard], fields: Fields, number: int) -> Scan:
    """Return one shard's scan. Each is kept, so that a failure or a changed shard costs that shard alone."""
    shard = shards[number]
    path = scans_of(shard) / key_of(VERSION, fields)
    stored = cache.read(path)
    if stored:
        return Scan.from_bytes(stored)
    found = scan(shard.name, shard.bytes, fields)
    cache.write(path, found.to_bytes())
    return found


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
    if labels:
        roles.append(LABEL_MEMBER)
    indexes = {split: _joined(found, roles, numbers) for split, found in scans.items()}
    for split, index in indexes.items():
        file = io.BytesIO()
        np.save(file, index)
        cache.write(folder / index_name(split), file.getvalue())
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
    for role in {*PICTURES, "vector"}.intersection(roles_of(reader.index)):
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
