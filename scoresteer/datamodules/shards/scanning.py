"""One pass over a tar that someone else wrote, to find where each sample's members lie."""

import hashlib
import io
import json
import shutil
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np
from fsspec import AbstractFileSystem

from scoresteer import cache
from scoresteer.datamodules.samples.images import EXTENSIONS, is_image
from scoresteer.datamodules.samples.labels import label_of
from scoresteer.datamodules.samples.names import IMAGE_ROLES, is_litter
from scoresteer.datamodules.samples.parsing import json_value
from scoresteer.datamodules.samples.unreadable import MAX_MEMBER_BYTES
from scoresteer.datamodules.shards.local_storage import truncated
from scoresteer.datamodules.shards.locations import is_http, shown
from scoresteer.datamodules.shards.manifest import LABEL_MEMBER, VERSION, Shard, index_type
from scoresteer.datamodules.shards.requests import CutShort, request
from scoresteer.errors import UserError
from scoresteer.files import cache_dir
from scoresteer.settings.data import Fields
from scoresteer.terminal import printable

ROLES = (*IMAGE_ROLES, "caption", "vector")
_MAX_INDEXED_SIZE = 2**32 - 1


class _Member(NamedTuple):
    offset: int
    size: int
    data: bytes  # Read only if it may hold the label.


_ABSENT = _Member(0, 0, b"")
_Members = dict[str, _Member]  # By extension.


class _Sample(NamedTuple):
    key: str  # WebDataset's: the path up to the first dot of the file's name.
    members: _Members


@dataclass
class Scan:
    """What one shard holds."""

    rows: np.ndarray  # Its part of the index. Labels count into `labels`.
    labels: list[str]
    digest: str
    extensions: set[str]  # Of the members of its first samples, for messages.
    imageless: int  # How many entries have no image.

    def has(self, role: str) -> bool:
        """Return whether any sample has this part."""
        return bool(self.labels) if role == "label" else bool(self.rows[role]["at"].any())

    def to_bytes(self) -> bytes:
        about = [self.labels, self.digest, sorted(self.extensions), self.imageless]
        file = io.BytesIO()
        np.savez_compressed(file, rows=self.rows, about=json.dumps(about).encode())
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            labels, digest, extensions, imageless = json.loads(arrays["about"].item())
            return cls(arrays["rows"], labels, digest, set(extensions), imageless)


def cached_scan(shard: Shard, fields: Fields, head_bytes: int | None = None) -> Scan:
    """Return the shard's scan. Each is kept, so that a failure or a changed shard costs that shard alone."""
    path = _scan_path(shard, fields, head_bytes)
    stored = cache.read(path)
    if stored:
        return Scan.from_bytes(stored)
    found = scan(shard, fields, head_bytes)
    cache.write(path, found.to_bytes())
    return found


def is_scanned(shard: Shard, fields: Fields) -> bool:
    """Return whether the cache has a scan of the whole shard."""
    return _scan_path(shard, fields).exists()


def _scan_path(shard: Shard, fields: Fields, head_bytes: int | None = None) -> Path:
    key = cache.key_of(VERSION, fields)
    return _scans_folder(shard) / (f"{key}-{head_bytes}" if head_bytes else key)


def forget_scans(shard: Shard) -> None:
    shutil.rmtree(_scans_folder(shard), ignore_errors=True)


def _scans_folder(shard: Shard) -> Path:
    return cache_dir("scans") / cache.key_of(shard)


def member_and_key(field: str) -> tuple[str, str]:
    """Return the member and the JSON key of a field: `json:meta.label` is `json` and `meta.label`."""
    member, _, key = field.partition(":")
    return member.lstrip(".").lower(), key


def scan(shard: Shard, fields: Fields, head_bytes: int | None = None) -> Scan:
    """Return the shard's samples: all of them, or those in about its first `head_bytes`."""
    label_member, _ = member_and_key(fields.label)
    samples, digest = request(shard.name, lambda files: _read_shard(files, shard, label_member, head_bytes))
    where = shown(shard.name)
    rows = []
    labels: dict[str, int] = {}
    for sample in samples:
        name = f"{printable(sample.key)} in {where}"
        members = _without_name_dots(sample.members, fields, name)
        found = {role: _find_member(members, role, getattr(fields, role)) for role in ROLES}
        if found["image"] is _ABSENT:
            continue
        label = _label(members, fields.label, name)
        label_number = -1 if label is None else labels.setdefault(label, len(labels))
        spans = [(member.offset, member.size) for member in found.values()]
        written = members.get(label_member, _ABSENT)
        rows.append((0, label_number, *spans, (written.offset, len(written.data), zlib.crc32(written.data))))
    return Scan(
        rows=np.array(rows, index_type([*ROLES, LABEL_MEMBER])),
        labels=list(labels),
        digest=digest,
        extensions={printable(extension) for sample in samples[:100] for extension in sample.members},
        imageless=len(samples) - len(rows),
    )


class _HashedFile:
    """A file of `size` bytes that hashes what is read from it."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self.file = file
        self.left = size
        self.hash = hashlib.sha256()

    def read(self, size: int) -> bytes:
        data = self.file.read(size)
        if not data and self.left > 0:  # A lost connection, which must not pass for a truncated shard.
            raise CutShort
        self.left -= len(data)
        self.hash.update(data)
        return data


def _read_shard(
    files: AbstractFileSystem, shard: Shard, label_member: str, head_bytes: int | None
) -> tuple[list[_Sample], str]:
    """Return the shard's samples and its SHA-256."""
    # Over HTTP, these make it one request with no ranges.
    options = {"block_size": 0, "size": shard.bytes} if is_http(shard.name) else {}
    with files.open(shard.name, "rb", **options) as file:
        hashed = _HashedFile(file, shard.bytes)
        return _read_samples(hashed, shard, label_member, head_bytes), hashed.hash.hexdigest()


def _read_samples(
    file: _HashedFile, shard: Shard, label_member: str, head_bytes: int | None
) -> list[_Sample]:
    samples: list[_Sample] = []
    latest: dict[str, _Members] = {}  # By key. A key that repeats an extension starts another sample.
    try:
        with tarfile.open(fileobj=file, mode="r|", bufsize=2**16) as tar:  # type: ignore[call-overload]
            for member in tar:
                if not member.isfile() or member.issparse() or is_litter(member.name):
                    continue
                key, extension = _key_and_extension(member.name)
                if key not in latest or extension in latest[key]:
                    if head_bytes and member.offset > head_bytes:
                        return samples
                    latest[key] = {}
                    samples.append(_Sample(key, latest[key]))
                is_label = f".{extension}".endswith(f".{label_member}") and member.size <= MAX_MEMBER_BYTES
                data = tar.extractfile(member).read() if is_label else b""
                size = min(member.size, _MAX_INDEXED_SIZE)
                latest[key][extension] = _Member(member.offset_data, size, data)
            # tarfile also stops quietly at a cut or a damaged header. A whole tar ends in zeros.
            rest = iter(lambda: tar.fileobj.read(2**20), b"")
            if tar.offset + tarfile.BLOCKSIZE > shard.bytes or any(block.strip(b"\0") for block in rest):
                raise truncated(shard.name)
    except tarfile.ReadError:
        if samples:
            raise truncated(shard.name) from None
        raise UserError(f"{shown(shard.name)} is not a whole, uncompressed tar file. Replace it.") from None
    return samples


def _key_and_extension(path: str) -> tuple[str, str]:
    folder, slash, name = path.rpartition("/")
    stem, _, extension = name.partition(".")
    return folder + slash + stem, extension.lower()


def _without_name_dots(members: _Members, fields: Fields, name: str) -> _Members:
    """Return the members by their real extensions, where a sample's own name has a dot, as in img.v1.jpg."""
    if fields.image:
        return members
    images = [extension for extension in members if extension in EXTENSIONS]
    if not images:
        images = [
            extension
            for extension in members
            if is_image(extension)
            and not extension.startswith(("control", "prompt_image"))
            and extension not in (fields.control, fields.prompt_image)
        ]
    if not images:
        return members
    if len(images) > 1:
        raise UserError(
            f"The sample {name} has several images ({printable(', '.join(images[:5]))}). Choose one with "
            "data.fields.image or, if they are separate samples, repack the tar with `scoresteer pack`."
        )
    rest_of_name, dot, _ = images[0].rpartition(".")
    return {extension.removeprefix(rest_of_name + dot): member for extension, member in members.items()}


def _find_member(members: _Members, role: str, field: str | None) -> _Member:
    """Return the member that `field` names or, without one, the image file that is named for the role."""
    if field:
        extension, _ = member_and_key(field)
        return members.get(extension, _ABSENT)
    prefix = "" if role == "image" else f"{role}."
    for extension, member in members.items():
        if extension.startswith(prefix) and extension.removeprefix(prefix) in EXTENSIONS:
            return member
    return _ABSENT


def _label(members: _Members, field: str, name: str) -> str | None:
    extension, key = member_and_key(field)
    if extension not in members:
        return None
    data = members[extension].data
    try:
        value = json_value(data, key) if key else data.decode("utf-8-sig")
    except ValueError as error:
        raise UserError(f"The label of {name} is unreadable ({error}). Check data.fields.label.") from None
    if isinstance(value, list | dict) or str(value).startswith("{"):
        raise UserError(f"The label of {name} is not one value. Name its key: data.fields.label=json:KEY.")
    return label_of(value)
