"""One pass over a tar that someone else wrote, to find where each sample's members lie."""

import hashlib
import io
import json
import shutil
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
from fsspec import AbstractFileSystem

from scoresteer.cache import key_of
from scoresteer.datamodules.samples.images import EXTENSIONS
from scoresteer.datamodules.samples.labels import label_of
from scoresteer.datamodules.samples.parsing import json_value
from scoresteer.datamodules.samples.unreadable import MAX_MEMBER_BYTES
from scoresteer.datamodules.shards.locations import is_http, shown
from scoresteer.datamodules.shards.manifest import LABEL_MEMBER, PICTURES, Shard, index_type
from scoresteer.datamodules.shards.requests import CutShort, request
from scoresteer.datamodules.shards.storage import truncated
from scoresteer.datamodules.sources.trees import is_litter
from scoresteer.errors import UserError
from scoresteer.files import cache_dir
from scoresteer.settings.data import Fields
from scoresteer.terminal import printable

ROLES = (*PICTURES, "caption", "vector")
Members = dict[str, tuple[int, int, bytes]]  # By extension: offset, size and, of a label, the bytes.


@dataclass
class Scan:
    rows: np.ndarray  # Labels count into `labels`.
    labels: list[str]
    digest: str
    extensions: set[str]
    imageless: int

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


def scans_of(shard: Shard) -> Path:
    """Return the folder for what indexing found in one of other people's shards."""
    return cache_dir("scans") / key_of(shard)


def forget_scans(shard: Shard) -> None:
    shutil.rmtree(scans_of(shard), ignore_errors=True)


class _Hashed:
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


def member_and_key(field: str) -> tuple[str, str]:
    """`json:meta.label` is the member `json` and the key `meta.label`."""
    member, _, key = field.partition(":")
    return member.lstrip(".").lower(), key


def scan(location: str, size: int, fields: Fields) -> Scan:
    """Read the shard at `location`, of `size` bytes, and return its samples."""
    label_member = member_and_key(fields.label)[0]
    options = {"block_size": 0, "size": size} if is_http(location) else {}  # One request, with no ranges.

    def read(files: AbstractFileSystem) -> tuple[list[tuple[str, Members]], str]:
        with files.open(location, "rb", **options) as file:
            hashed = _Hashed(file, size)
            return _groups(hashed, shown(location), size, label_member), hashed.hash.hexdigest()

    groups, digest = request(location, read)
    where = shown(location)
    rows = []
    labels: dict[str, int] = {}
    for key, members in groups:
        name = f"{printable(key)} in {where}"
        members = _undotted(members, fields, name)
        spans = [_member(members, role, getattr(fields, role)) for role in ROLES]
        if not spans[0][0]:
            continue
        label = _label(members, fields.label, name)
        number = -1 if label is None else labels.setdefault(label, len(labels))
        at, _, written = members.get(label_member, (0, 0, b""))
        rows.append((0, number, *spans, (at, len(written), zlib.crc32(written))))
    index = np.array(rows, index_type([*ROLES, LABEL_MEMBER]))
    extensions = {printable(extension) for _, members in groups[:100] for extension in members}
    return Scan(index, list(labels), digest, extensions, len(groups) - len(rows))


def _groups(file: _Hashed, location: str, size: int, label: str) -> list[tuple[str, Members]]:
    """Members by WebDataset's key: the path up to the first dot of the file's name."""
    groups, latest = [], dict[str, Members]()
    try:
        with tarfile.open(fileobj=file, mode="r|", bufsize=2**16) as tar:  # type: ignore[call-overload]
            for member in tar:
                if not member.isfile() or member.issparse() or is_litter(member.name):
                    continue
                folder, slash, name = member.name.rpartition("/")
                stem, _, extension = name.partition(".")
                key, extension = folder + slash + stem, extension.lower()
                if key not in latest or extension in latest[key]:
                    latest[key] = {}
                    groups.append((key, latest[key]))
                wanted = f".{extension}".endswith(f".{label}") and member.size <= MAX_MEMBER_BYTES
                data = tar.extractfile(member).read() if wanted else b""
                latest[key][extension] = (member.offset_data, min(member.size, 2**32 - 1), data)
            # tarfile also stops quietly at a cut or a damaged header. A whole tar ends in zeros.
            rest = iter(lambda: tar.fileobj.read(2**20), b"")
            if tar.offset + 512 > size or any(block.strip(b"\0") for block in rest):
                raise truncated(location)
    except tarfile.ReadError:
        if not groups:
            raise UserError(f"{location} is not a whole, uncompressed tar file. Replace it.") from None
        raise truncated(location) from None
    return groups


def _undotted(members: Members, fields: Fields, name: str) -> Members:
    """Mend a sample whose own name has a dot, as in img.v1.jpg with img.v1.cls."""
    if fields.image:
        return members
    images = [extension for extension in members if extension in EXTENSIONS] or [
        extension
        for extension in members
        if extension.rpartition(".")[2] in EXTENSIONS
        and not extension.startswith(PICTURES[1:])
        and extension not in (fields.control, fields.prompt_image)
    ]
    if len(images) > 1:
        raise UserError(
            f"The sample {name} has several images ({printable(', '.join(images[:5]))}). Choose one with "
            "data.fields.image or, if they are separate samples, repack the tar with `scoresteer pack`."
        )
    prefix = images[0][: images[0].rfind(".") + 1] if images else ""
    return {extension.removeprefix(prefix): member for extension, member in members.items()}


def _member(members: Members, role: str, field: str | None) -> tuple[int, int]:
    if field:
        return members.get(member_and_key(field)[0], (0, 0))[:2]
    prefix = "" if role == "image" else f"{role}."
    found = (m for e, m in members.items() if e.startswith(prefix) and e[len(prefix) :] in EXTENSIONS)
    return next(found, (0, 0))[:2]


def _label(members: Members, field: str, name: str) -> str | None:
    member, key = member_and_key(field)
    if member not in members:
        return None
    try:
        value = json_value(members[member][2], key) if key else members[member][2].decode("utf-8-sig")
    except ValueError as error:
        raise UserError(f"The label of {name} is unreadable ({error}). Check data.fields.label.") from None
    if isinstance(value, list | dict) or str(value).startswith("{"):
        raise UserError(f"The label of {name} is not one value. Name its key: data.fields.label=json:KEY.")
    return label_of(value)
