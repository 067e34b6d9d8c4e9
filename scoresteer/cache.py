"""Files in the cache. Each ends in a checksum, so that a cut or damaged one counts as absent."""

import hashlib
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

from scoresteer.files import atomic, cache_dir

SEAL_BYTES = 4
_START = 1  # From zlib's own 0, a file of four NULs would be sound.


def key_of(*parts: object) -> str:
    """A short hash of primitives."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _seal(checksum: int) -> bytes:
    return checksum.to_bytes(SEAL_BYTES, "little")


def sealed(data: bytes) -> bytes:
    """Return `data` followed by its checksum."""
    return data + _seal(zlib.crc32(data, _START))


def unsealed(stored: bytes) -> bytes | None:
    """Return the data that `sealed` was given, or None if it is damaged."""
    data = stored[:-SEAL_BYTES]
    return data if stored[-SEAL_BYTES:] == _seal(zlib.crc32(data, _START)) else None


def write(path: Path, data: bytes) -> None:
    with atomic(path) as file:
        file.write(sealed(data))


def read(path: Path) -> bytes | None:
    """Return what `write` stored, or None if it is absent or damaged."""
    try:
        return unsealed(path.read_bytes())
    except FileNotFoundError:
        return None


def is_sound(path: Path) -> bool:
    """Return whether `read` would succeed, without holding the file in memory."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size - SEAL_BYTES
            checksum = _START
            for at in range(0, size, 2**20):
                checksum = zlib.crc32(file.read(min(2**20, size - at)), checksum)
            return file.read() == _seal(checksum)
    except FileNotFoundError:
        return False


def once(key: str, check: Callable[[], None]) -> None:
    """Run `check`, unless it has passed under this `key`. One process runs it while the others wait."""
    with ExitStack() as stack:
        try:
            passed = cache_dir("checks") / key
            stack.enter_context(FileLock(f"{passed}.lock"))
        except OSError:  # Local shards need no cache, and compute nodes may have a read-only home.
            check()
            return
        if not passed.exists():
            check()
            with suppress(OSError):
                passed.touch()
