"""Whether shards are the ones that an index and a manifest describe, without reading them all."""

import hashlib
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from scoresteer.datamodules.samples.images import decode
from scoresteer.datamodules.samples.outliers import LIMITS, check_magnitude
from scoresteer.datamodules.samples.parsing import parse
from scoresteer.datamodules.samples.unreadable import BadSample
from scoresteer.datamodules.shards.locations import shown
from scoresteer.datamodules.shards.manifest import (
    LABEL_MEMBER,
    PICTURES,
    Manifest,
    Split,
    class_counts,
    roles_of,
)
from scoresteer.datamodules.shards.remote import Found, heads, read_file
from scoresteer.datamodules.shards.storage import Span
from scoresteer.errors import Damaged

CHEAP_BYTES = 2**29  # What a start may read in full: two shards of the usual size.
_LABEL_BYTES = 12  # Any class number, and at least one NUL of the tar's padding.


def compare_labels(
    rows: np.ndarray, read: Callable[[Sequence[Span]], list[bytes]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks of the index's `rows`: the shard has another label there; it has no label at all."""
    other = np.zeros(len(rows), bool)
    garbled = np.zeros(len(rows), bool)
    labelled = rows["label"] >= 0
    rows = rows[labelled]
    shards = rows["shard"].tolist()
    if LABEL_MEMBER in (rows.dtype.names or ()):
        member = rows[LABEL_MEMBER]
        found = read(list(zip(shards, member["at"].tolist(), member["size"].tolist(), strict=True)))
        other[labelled] = member["checksum"] != list(map(zlib.crc32, found))
        return other, garbled
    # `pack` puts the label first, so it lies one block of data and one header before the next member.
    starts = np.stack([rows[role]["at"] for role in roles_of(rows)]).astype(np.int64)
    places = np.where(starts > 0, starts, starts.max(0)).min(0) - 1024
    found = read([(shard, at, _LABEL_BYTES) for shard, at in zip(shards, places.tolist(), strict=True)])
    labels = np.array(found, f"S{_LABEL_BYTES}")
    garbled[labelled] = ~np.char.isdigit(labels)
    other[labelled] = labels != rows["label"].astype(labels.dtype)
    return other & ~garbled, garbled


def wrong_index(name: str) -> Damaged:
    return Damaged(f"The index {shown(name)} is damaged, or is another dataset's. Copy or pack it again.")


def check_index(index: np.ndarray, name: str, split: str, manifest: Manifest) -> None:
    """Refuse an index that is not the manifest's. Older manifests have no hash of it, only its counts."""
    listed = manifest.splits[split]
    if listed.index_hash:
        sound = hashlib.sha256(index.data).hexdigest() == listed.index_hash
    else:
        sound = _fits(index, listed, len(manifest.classes))
        if sound and split == "train":
            sound = class_counts(index, len(manifest.classes)) == manifest.class_counts
    if not sound:
        raise wrong_index(name)


def _fits(index: np.ndarray, listed: Split, classes: int) -> bool:
    if index.shape != (listed.count,) or "image" not in roles_of(index):
        return False
    if index["shard"].max() >= len(listed.shards):
        return False
    sizes = np.array([shard.bytes for shard in listed.shards])
    inside = (index["image"]["at"] >= 512) & (index["image"]["at"] < sizes[index["shard"]])
    return bool(inside.all() and index["label"].min() >= -1 and index["label"].max() < classes)


def check_shards(
    manifest: Manifest, found: dict[str, list[Found]], indexes: dict[str, np.ndarray], exact: bool
) -> None:
    """Compare the head of every shard, and the whole of those that changed last, up to `CHEAP_BYTES`."""
    files = []
    for split, listed in manifest.splits.items():
        for number, (file, head) in enumerate(zip(found[split], heads(found[split]), strict=True)):
            files.append((file.changed, split, number, listed.shards[number].head not in ("", head)))
    passed = 0
    for _, split, number, suspect in sorted(files, reverse=True):
        file = found[split][number]
        passed += file.bytes
        if passed > CHEAP_BYTES and not suspect:
            continue
        rows = indexes[split][indexes[split]["shard"] == number]
        stamp = manifest.splits[split].shards[number].stamp
        if file.bytes > CHEAP_BYTES or not _is_own(read_file(file.name), rows, stamp, exact):
            raise Damaged(
                f"The shard {shown(file.name)} has been changed, or the index beside it is not its own. "
                "Copy or pack the dataset again."
            )


def _is_own(data: bytes, rows: np.ndarray, stamp: str, exact: bool) -> bool:
    """Return whether `data` is the shard of these rows, whose members the writer hashed into `stamp`."""
    other, garbled = compare_labels(rows, lambda spans: [data[at : at + size] for _, at, size in spans])
    if other.any():
        return False
    content = hashlib.sha256()
    for _, label, *members in rows.tolist():
        if label >= 0:
            content.update(b"%d" % label)
        for at, size in sorted(members):
            content.update(data[at : at + size])
    if content.hexdigest() == stamp and not garbled.any():
        return True
    if exact:
        return False
    # Damage spoils a few samples, which training names and skips. Another shard has none bad, or most.
    bad = garbled | [not _is_readable(data, row, roles_of(rows)) for row in rows]
    return 0 < bad.sum() <= len(rows) / 4


def _is_readable(data: bytes, row: np.void, roles: Sequence[str]) -> bool:
    try:
        for role in roles:
            at, size = row[role].item()
            if size and role in PICTURES:
                decode(data[at : at + size])
            elif size and role in LIMITS:
                check_magnitude(role, parse(role, data[at : at + size], None))
    except BadSample:
        return False
    return True
