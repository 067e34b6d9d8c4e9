"""Shards behind a URL, fetched by range into a bounded cache that a node's processes share."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from filelock import FileLock

from scoresteer.datamodules.manifest import Shard, key_of
from scoresteer.datamodules.order import LANES
from scoresteer.datamodules.storage import LocalStorage, truncated
from scoresteer.errors import UserError, require
from scoresteer.files import atomic, cache_dir

THREADS = 16
RETRY_SECONDS = (0.2, 1, 4, 15, 40)
log = logging.getLogger(__name__)


def is_remote(location: str) -> bool:
    return "://" in location


def filesystem(location: str) -> Any:
    protocol = location.partition("://")[0] if is_remote(location) else "file"
    options: dict[str, Any] = {"use_listings_cache": False}
    if protocol == "s3":
        require("s3fs", "remote")
    elif protocol in ("http", "https"):  # aiohttp's own limit is five minutes for a whole shard.
        timeout = require("aiohttp", "remote").ClientTimeout(sock_connect=30, sock_read=120)
        options["client_kwargs"] = {"timeout": timeout}
    try:
        return fsspec.filesystem(protocol, **options)
    except (ValueError, ImportError) as error:
        raise UserError(f"Cannot open {location}: {error}.") from None


@contextmanager
def reading(location: str) -> Iterator[None]:
    """Name the location in a failure. Each fsspec backend has exceptions of its own."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        missing = isinstance(error, FileNotFoundError)
        cause = error.__cause__ or ("it does not exist" if missing else error)
        raise UserError(f"Cannot read {location}: {str(cause) or type(cause).__name__}.") from None


def describe(locations: Sequence[str]) -> list[Shard]:
    """The size and time stamp of each file."""

    def one(location: str) -> Shard:
        with reading(location):
            if not is_remote(location):
                status = Path(location).stat()
                return Shard(name=location, bytes=status.st_size, stamp=str(status.st_mtime_ns))
            info = filesystem(location).info(location)
            stamp = [info.get(key) for key in ("ETag", "Last-Modified", "LastModified", "updated", "mtime")]
            return Shard(name=location, bytes=info["size"], stamp=str(stamp))

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(one, locations))


class RemoteStorage:
    """Pages are small enough that the one under every lane fits in the cache. The oldest are evicted."""

    def __init__(self, shards: Sequence[Shard], bound: int) -> None:
        self.shards, self.bound = shards, bound
        self.page = min(max(bound // (4 * LANES), 2**16), 2**22)
        self.folder = cache_dir("pages")
        self._keys = [key_of(shard, self.page) for shard in shards]

    def read(self, spans: Sequence[tuple[int, int, int]]) -> list[bytes]:
        """The bytes of each (shard, offset, size). Each page that is not cached gets a thread."""
        members = {span: self._span(span, fetch=False) for span in spans}
        missing = {(s[0], s[1] // self.page): s for s, member in members.items() if member is None}.values()
        with ThreadPoolExecutor(THREADS) as pool:
            members.update(zip(missing, pool.map(self._span, missing), strict=True))
        return [members[span] or self._span(span) or b"" for span in spans]

    def _span(self, span: tuple[int, int, int], fetch: bool = True) -> bytes | None:
        (shard, at, size), parts = span, []
        while size:
            page, start = divmod(at, self.page)
            length = min(size, self.page - start)
            if (part := self._cached(shard, page, start, length)) is None:
                if not fetch:
                    return None
                with FileLock(self.folder / f"{(shard * 31 + page) % 256}.lock"):
                    part = self._cached(shard, page, start, length)
                    part = part or self._fetch(shard, page)[start : start + length]
            parts.append(part)
            at, size = at + length, size - length
        return b"".join(parts)

    def _path(self, shard: int, page: int) -> Path:
        return self.folder / f"{self._keys[shard]}-{page}.page"

    def _cached(self, shard: int, page: int, start: int, length: int) -> bytes | None:
        with suppress(FileNotFoundError), self._path(shard, page).open("rb", 0) as file:
            return os.pread(file.fileno(), length, start)
        return None

    def _fetch(self, shard: int, page: int) -> bytes:
        name, total = self.shards[shard].name, self.shards[shard].bytes
        start, end = page * self.page, min((page + 1) * self.page, total)
        data = _download(name, start, end)
        if len(data) == end - start:
            self._store(shard, page, data)
            return data
        if len(data) != total:
            raise truncated(name)
        # The server ignores ranges. Each shard then comes whole, which is bearable only if it comes once.
        if (needed := sum(shard.bytes for shard in self.shards)) > 0.8 * self.bound:
            raise UserError(
                f"The server of {name} ignores range requests, so the cache must hold every shard. "
                f"Use another server, or set data.cache_gb to at least {needed / 0.79e9:.3g}."
            )
        self._store(shard, 0, data)
        return data[start:end]

    def _store(self, shard: int, first: int, data: bytes) -> None:
        with FileLock(self.folder / "used.lock"):
            ledger = self.folder / "used"
            ledger.touch()
            used = int(ledger.read_text() or self.bound) + len(data)
            if used > self.bound:
                used = self._evict(0.8 * self.bound - len(data)) + len(data)
            ledger.write_text(str(used))
        for page, at in enumerate(range(0, len(data), self.page), first):
            with atomic(self._path(shard, page)) as file:
                file.write(data[at : at + self.page])

    def _evict(self, target: float) -> int:
        """Remove the oldest pages until `target` bytes are left, and return the bytes left."""
        pages = sorted((s.st_mtime_ns, s.st_size, p) for p in self.folder.glob("*.page") for s in [p.stat()])
        used = sum(size for _, size, _ in pages)
        for _, size, path in pages:
            if used <= target:
                break
            path.unlink()
            used -= size
        return used


def _download(location: str, start: int, end: int) -> bytes:
    """A long run outlasts a short outage."""
    for seconds in RETRY_SECONDS:
        try:
            return filesystem(location).cat_file(location, start=start, end=end)
        except (FileNotFoundError, PermissionError):
            break
        except Exception as error:
            log.warning("Cannot read %s (%r). Trying again in %g s.", location, error, seconds)
            time.sleep(seconds)
    with reading(location):
        return filesystem(location).cat_file(location, start=start, end=end)


def open_storage(shards: Sequence[Shard], cache_gb: float) -> LocalStorage | RemoteStorage:
    return RemoteStorage(shards, int(cache_gb * 1e9)) if is_remote(shards[0].name) else LocalStorage(shards)
