"""Reading, listing and describing files that may be remote.

fsspec's `exists`, `find` and `glob` take a failed request for a missing file, so they get no URLs.
"""

import hashlib
import math
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path

from fsspec import AbstractFileSystem
from fsspec.utils import glob_translate

from scoresteer.datamodules.shards.locations import is_http, is_remote, shown
from scoresteer.datamodules.shards.manifest import HEAD_BYTES
from scoresteer.datamodules.shards.requests import Absent, CutShort, Denied, filesystem, request
from scoresteer.errors import UserError

THREADS = 16
_VALIDATORS = ("ETag", "etag", "Last-Modified", "LastModified", "updated", "mtime")


@dataclass(frozen=True)
class Found:
    """A file as it is now."""

    name: str
    bytes: int
    stamp: str  # Its time of modification or ETag; empty if the server gives none.
    changed: float  # When it was put there. On a disk this is the ctime, which no copy preserves.


def read_file(location: str) -> bytes:
    return request(location, lambda files: files.cat_file(location))


def read_if_present(location: str) -> bytes | None:
    try:
        return read_file(location)
    except Absent:
        return None


def read_beside(shard: str, name: str) -> bytes | None:
    """Return the bytes of the file `name` in the shard's folder, or None if there is none."""
    folder = shard.partition("?")[0].rpartition("/")[0] if is_remote(shard) else Path(shard).parent
    try:
        return read_if_present(f"{folder}/{name}")
    except Denied:
        # A bucket that may not be listed says "forbidden" for "not found". It then says so of any name.
        try:
            read_if_present(f"{folder}/no-such-{name}")
        except Denied:
            describe([shard])  # It fails if the credentials have lapsed.
            return None
        raise


def describe(locations: Sequence[str]) -> list[Found]:
    """Return the size and the times of each file."""
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(lambda location: request(location, partial(_describe_one, location)), locations))


def _describe_one(location: str, files: AbstractFileSystem) -> Found:
    if not is_remote(location):
        status = Path(location).stat()
        return Found(location, status.st_size, str(status.st_mtime_ns), status.st_ctime)
    info = files.info(location)
    if info["size"] is None:
        raise UserError(f"The server does not state the size of {shown(location)}. Use one that does.")
    stamp = " ".join(str(info[key]) for key in _VALIDATORS if info.get(key))
    modified = info.get("LastModified") or info.get("mtime")
    with suppress(KeyError, ValueError):
        modified = parsedate_to_datetime(info["Last-Modified"])
    changed = modified.timestamp() if isinstance(modified, datetime) else 0
    return Found(location, info["size"], stamp, changed)


def heads(shards: Sequence[Found]) -> list[str]:
    """Return the hash of each file's first `HEAD_BYTES`."""
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(lambda shard: hashlib.sha256(read_head(shard)).hexdigest(), shards))


def read_head(file: Found) -> bytes:
    """Return the file's first `HEAD_BYTES`."""
    return request(file.name, partial(_head, file))


def _head(shard: Found, files: AbstractFileSystem) -> bytes:
    size = min(HEAD_BYTES, shard.bytes)
    if is_http(shard.name) and size:
        # As a stream, which can be left early if the server ignores the range.
        headers = {**files.kwargs.get("headers", {}), "Range": f"bytes=0-{size - 1}"}
        data = b""
        with files.open(shard.name, block_size=0, size=shard.bytes, headers=headers) as file:
            while len(data) < size:
                part = file.read(size - len(data))
                if not part:
                    break
                data += part
    else:
        data = files.cat_file(shard.name, start=0, end=size) if size else b""
    if len(data) < size:
        raise CutShort
    return data


def files_under(folder: str, depth: int) -> list[str]:
    """Return the files down to `depth` levels below `folder`. Raise `Absent` if there is no such folder."""
    if is_remote(folder):
        return _walk(folder, depth)
    describe([folder])
    return request(folder, lambda files: files.find(folder, maxdepth=depth))


def _walk(folder: str, depth: float) -> list[str]:
    names = []
    for entry in request(folder, lambda files: files.ls(folder, detail=True)):
        name = _full_url(folder, entry["name"]).rstrip("/")
        if entry["type"] != "directory":
            names.append(name)
        elif depth > 1 and name != _full_url(folder, folder):
            with suppress(Absent):  # A dead link in a server's listing.
                names += _walk(name, depth - 1)
    return names


def _full_url(location: str, name: str) -> str:
    """Return `name` as a URL, in the one spelling that the file system of `location` has for it."""
    files = filesystem(location)
    return files.unstrip_protocol(files._strip_protocol(name))


def glob(pattern: str) -> list[str]:
    """Return the files that match a pattern with `*`."""
    if not is_remote(pattern):
        return request(pattern, lambda files: files.glob(pattern))
    folder = re.split(r"[*?[]", pattern)[0].rpartition("/")[0]
    depth = math.inf if "**" in pattern else pattern[len(folder) :].count("/")
    matches = re.compile(glob_translate(_full_url(pattern, pattern))).match
    return [name for name in _walk(folder, depth) if matches(name)]
