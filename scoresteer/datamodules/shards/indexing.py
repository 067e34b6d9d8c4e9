"""Opening any shards. Those that other tools wrote are indexed once, into the cache, and read like ours."""

import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from scoresteer import cache
from scoresteer.datamodules.samples.images import decode
from scoresteer.datamodules.samples.labels import CLASSES_FILE, class_indices, parse_classes, sorted_classes
from scoresteer.datamodules.samples.names import IMAGE_ROLES
from scoresteer.datamodules.samples.parsing import parse_array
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
from scoresteer.watchdog import beat, locked

SURVEYED = 256  # The samples from which shapes and statistics are taken.
_PARALLEL_BYTES = 2**25  # Below this, scanning is quicker than starting workers.
log = logging.getLogger(__name__)

_Splits = dict[str, list[Shard]]


@dataclass(frozen=True)
class ForeignShards:
    """Shards that `pack` did not write, as they are now."""

    location: str  # For messages.
    splits: _Splits
    classes: list[str] | None  # Those of a `classes.txt` beside them.
    fields: Fields
    head_bytes: int | None = None  # If given, only so much of each shard is indexed.

    @cached_property
    def folder(self) -> Path:
        """The folder of their index."""
        key = cache.key_of(VERSION, self.splits, self.classes, self.fields)
        return cache_dir("index") / (f"{key}-{self.head_bytes}" if self.head_bytes else key)

    def indexed(self) -> Catalog | None:
        """Return the dataset, or None if its index is absent or damaged."""
        manifest = _load_manifest(self.folder, self.splits)
        return Catalog(self.location, manifest, self.folder, packed=False) if manifest else None

    def scan(self, shard: Shard) -> Scan:
        """Return what the shard holds, from the cache if it has been read before."""
        return cached_scan(shard, self.fields, self.head_bytes)

    def index(self, cache_gb: float) -> Catalog:
        """Return the dataset, having read the shards that were never scanned. Other processes wait."""
        with locked(f"{self.folder}.lock"):
            catalog = self.indexed()
            if catalog is None:
                catalog = Catalog(self.location, _write_indexes(self), self.folder, packed=False)
                _add_survey(catalog, cache_gb)
                _store_manifest(self.folder, catalog.manifest)
        return catalog


def open_dataset(path: str, fields: Fields, cache_gb: float) -> Catalog:
    """Return the dataset at `path`, whether `pack` wrote it or not.

    Args:
        path: A folder, a pattern of shards or a URL.
        fields: The members that hold each part of a sample, in shards that `pack` did not write.
        cache_gb: The bound on the local cache of remote shards.
    """
    found = find_dataset(path, fields)
    return found if isinstance(found, Catalog) else found.index(cache_gb)


def find_dataset(path: str, fields: Fields) -> Catalog | ForeignShards:
    """Return the dataset at `path` if it has an index, and otherwise its shards."""
    location = locate(path)
    packed = open_packed(location)
    if packed:
        return packed
    shards = foreign_shards(location, find_shards(location), fields)
    return shards.indexed() or shards


def foreign_shards(location: str, names: dict[str, list[str]], fields: Fields) -> ForeignShards:
    """Return the shards that `names` lists for each split, having checked that each can be read."""
    splits = {split: _identify(listed) for split, listed in names.items()}
    return ForeignShards(shown(location), splits, _classes_beside(names["train"][0]), fields)


def scans_of(dataset: ForeignShards, shards: Sequence[Shard], processes: int) -> Iterator[Scan]:
    """Yield the scan of each of these shards, which up to so many processes read."""
    workers = 0
    if sum(shard.bytes for shard in shards) > _PARALLEL_BYTES:
        workers = min(processes, MAX_WORKERS, len(shards) // 2)
    return prefetch(partial(_scan_one, dataset, shards), range(len(shards)), workers)


def _scan_one(dataset: ForeignShards, shards: Sequence[Shard], number: int) -> Scan:
    return dataset.scan(shards[number])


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


@dataclass
class _Contents:
    """What the shards of one split hold, without the rows, which may be too many for memory."""

    count: int = 0
    roles: set[str] = field(default_factory=set)  # That some sample has; "label" is one.
    labels: set[str] = field(default_factory=set)
    digests: list[str] = field(default_factory=list)
    extensions: set[str] = field(default_factory=set)
    imageless: int = 0

    def add(self, scan: Scan) -> None:
        self.count += len(scan.rows)
        self.roles.update(filter(scan.has, (*ROLES, "label")))
        self.labels.update(scan.labels)
        self.digests.append(scan.digest)
        self.extensions |= scan.extensions
        self.imageless += scan.imageless


def _write_indexes(dataset: ForeignShards) -> Manifest:
    """Scan the shards, write each split's index, and return a manifest that lacks shapes."""
    fields = dataset.fields
    contents = {split: _scan_split(dataset, split) for split in dataset.splits}
    train = contents["train"]
    _check_fields(dataset.location, train, fields)
    labels = {label for found in contents.values() for label in found.labels}
    classes = dataset.classes if labels and dataset.classes else sorted_classes(labels)
    label_indices = class_indices(labels, classes, dataset.location)
    roles = [role for role in ROLES if role in train.roles]
    if labels:
        roles.append(LABEL_MEMBER)
    for split, found in contents.items():
        parts = _index_file(dataset, split, found.count, roles, label_indices)
        cache.write_parts(dataset.folder / index_name(split), parts)
    index = np.lib.format.open_memmap(dataset.folder / index_name("train"), mode="r")
    return Manifest(
        splits={name: Split(count=contents[name].count, shards=dataset.splits[name]) for name in contents},
        classes=classes,
        class_counts=class_counts(index, len(classes)),
        json_keys={"caption": member_and_key(fields.caption)[1], "vector": member_and_key(fields.vector)[1]},
        digest="" if dataset.head_bytes else cache.key_of(train.digests, classes, fields),
    )


def _scan_split(dataset: ForeignShards, split: str) -> _Contents:
    shards = dataset.splits[split]
    contents = _Contents()
    with progress(f"Indexing {split} shards", len(shards)) as advance:
        for scan in scans_of(dataset, shards, cores()):
            contents.add(scan)
            advance(1)
    return contents


def _check_fields(location: str, contents: _Contents, fields: Fields) -> None:
    """Refuse shards that have no images, or that lack a field that the user named."""
    named = [role for role, member in fields if member != Fields.model_fields[role].default]
    for role in ("image", *sorted(named)):
        if role not in contents.roles:
            members = ", ".join(sorted(contents.extensions)[:20]) or "none"
            raise UserError(
                f"No sample of {location} has its {role}. Set data.fields.{role}; members: {members}."
            )
    if contents.imageless:
        log.warning("Left out %d entries of %s that have no image.", contents.imageless, location)


def _index_file(
    dataset: ForeignShards, split: str, count: int, roles: list[str], label_indices: dict[str, int]
) -> Iterator[bytes]:
    """Yield the split's index as a .npy file, a shard at a time. Each scan numbers its labels its own way."""
    row_type = index_type(roles)
    header = io.BytesIO()
    described = {"descr": np.lib.format.dtype_to_descr(row_type), "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(header, described)
    yield header.getvalue()
    for number, shard in enumerate(dataset.splits[split]):
        scan = dataset.scan(shard)
        rows = scan.rows[["shard", "label", *roles]].astype(row_type)
        renumbered = np.array([*(label_indices[label] for label in scan.labels), -1])
        rows["shard"] = number
        rows["label"] = renumbered[rows["label"]]
        yield rows.tobytes()
        beat()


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
