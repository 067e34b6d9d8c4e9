"""Whether shards are the ones that an index and a manifest describe, without reading them all."""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from tarfile import BLOCKSIZE
from typing import NamedTuple

import numpy as np

from scoresteer.datamodules.samples.images import decode
from scoresteer.datamodules.samples.names import IMAGE_ROLES
from scoresteer.datamodules.samples.outliers import LIMITS, check_magnitude
from scoresteer.datamodules.samples.parsing import parse_array
from scoresteer.datamodules.samples.unreadable import BadSample
from scoresteer.datamodules.shards.files import Found, heads, read_file
from scoresteer.datamodules.shards.local_storage import Span
from scoresteer.datamodules.shards.locations import shown
from scoresteer.datamodules.shards.manifest import (
    LABEL_MEMBER,
    Manifest,
    Split,
    class_counts,
    roles_of,
)
from scoresteer.errors import Damaged

CHEAP_BYTES = 2**29  # What a start may read in full: two shards of the usual size.
_LABEL_BYTES = 12  # Room for a class number, and at least one NUL of the tar's padding.
_Read = Callable[[Sequence[Span]], list[bytes]]


def compare_labels(rows: np.ndarray, read: _Read) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks of the index's `rows`: the shard has another label there; it has no label at all."""
    different = np.zeros(len(rows), bool)
    garbled = np.zeros(len(rows), bool)
    labelled = rows["label"] >= 0
    rows = rows[labelled]
    if LABEL_MEMBER in roles_of(rows):
        different[labelled] = rows[LABEL_MEMBER]["checksum"] != _label_checksums(rows, read)
        return different, garbled
    labels = _packed_labels(rows, read)
    garbled[labelled] = ~np.char.isdigit(labels)
    different[labelled] = labels != rows["label"].astype(labels.dtype)
    return different & ~garbled, garbled


def _label_checksums(rows: np.ndarray, read: _Read) -> list[int]:
    """Return the CRC-32 of each row's label as it now is in other people's shards."""
    member = rows[LABEL_MEMBER]
    spans = zip(rows["shard"].tolist(), member["at"].tolist(), member["size"].tolist(), strict=True)
    return list(map(zlib.crc32, read(list(spans))))


def _packed_labels(rows: np.ndarray, read: _Read) -> np.ndarray:
    """Return the bytes of each row's label as it now is in shards that `pack` wrote."""
    starts = np.stack([rows[role]["at"] for role in roles_of(rows)]).astype(np.int64)
    first_starts = np.where(starts > 0, starts, starts.max(0)).min(0)
    # `pack` puts the label first, so it lies one block of data and one header before the next member.
    offsets = first_starts - 2 * BLOCKSIZE
    places = zip(rows["shard"].tolist(), offsets.tolist(), strict=True)
    return np.array(read([(shard, offset, _LABEL_BYTES) for shard, offset in places]), f"S{_LABEL_BYTES}")


def wrong_index(name: str) -> Damaged:
    return Damaged(f"The index {shown(name)} is damaged, or is another dataset's. Copy or pack it again.")


def check_index(index: np.ndarray, name: str, split: str, manifest: Manifest) -> None:
    """Refuse an index that is not the manifest's. Older manifests have no hash of it, only its counts."""
    listed = manifest.splits[split]
    if listed.index_hash:
        sound = hashlib.sha256(index.data).hexdigest() == listed.index_hash
    else:
        sound = _is_plausible(index, listed, len(manifest.classes))
        if sound and split == "train":
            sound = class_counts(index, len(manifest.classes)) == manifest.class_counts
    if not sound:
        raise wrong_index(name)


def _is_plausible(index: np.ndarray, listed: Split, classes: int) -> bool:
    """Return whether the index has the split's length, and points only at shards and classes that exist."""
    if index.shape != (listed.count,) or "image" not in roles_of(index):
        return False
    if index["shard"].max() >= len(listed.shards):
        return False
    sizes = np.array([shard.bytes for shard in listed.shards])
    inside = (index["image"]["at"] >= BLOCKSIZE) & (index["image"]["at"] < sizes[index["shard"]])
    return bool(inside.all() and index["label"].min() >= -1 and index["label"].max() < classes)


class _Candidate(NamedTuple):
    """A shard that may be read in full. They sort by when they changed."""

    changed: float
    split: str
    number: int
    head_differs: bool


def check_shards(
    manifest: Manifest, found: dict[str, list[Found]], indexes: dict[str, np.ndarray], exact: bool
) -> None:
    """Compare the head of every shard, and the whole of those that changed last, up to `CHEAP_BYTES`."""
    candidates = []
    for split, listed in manifest.splits.items():
        for number, head in enumerate(heads(found[split])):
            head_differs = listed.shards[number].head not in ("", head)
            candidates.append(_Candidate(found[split][number].changed, split, number, head_differs))
    total_bytes = 0
    for _, split, number, head_differs in sorted(candidates, reverse=True):
        file = found[split][number]
        total_bytes += file.bytes
        if total_bytes > CHEAP_BYTES and not head_differs:
            continue
        rows = indexes[split][indexes[split]["shard"] == number]
        stamp = manifest.splits[split].shards[number].stamp
        if file.bytes > CHEAP_BYTES or not _is_own(read_file(file.name), rows, stamp, exact):
            raise Damaged(
                f"The shard {shown(file.name)} has been changed, or the index beside it is not its own. "
                "Copy or pack the dataset again."
            )


def _is_own(data: bytes, rows: np.ndarray, stamp: str, exact: bool) -> bool:
    """Return whether `data` is the shard that the index's `rows` describe.

    Args:
        data: The shard's bytes.
        rows: The rows of the index that point into this shard.
        stamp: The hash that `pack` took of the shard's labels and members.
        exact: Whether the hash must match. If not, a shard also passes if some of its samples, at most a
            quarter, are unreadable.
    """
    different, garbled = compare_labels(rows, lambda spans: [data[at : at + size] for _, at, size in spans])
    if different.any():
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
            if size and role in IMAGE_ROLES:
                decode(data[at : at + size])
            elif size and role in LIMITS:
                values = parse_array(role, data[at : at + size])
                if values is not None:
                    check_magnitude(role, values)
    except BadSample:
        return False
    return True
