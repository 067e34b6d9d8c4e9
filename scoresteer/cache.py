"""Files in the cache. Each ends in a checksum, so that a cut or damaged one counts as absent."""

import hashlib
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from scoresteer.files import atomic, cache_dir
from scoresteer.watchdog import beat, locked

SEAL_BYTES = 4
_INITIAL_CHECKSUM = 1  # From zlib's own 0, a file of four NULs would be sound.
_READ_BYTES = 2**20


def repr_hash(value: object) -> str:
    """Return the SHA-256 of the value's `repr`, in hexadecimal. Renaming its class or a field changes it."""
    return hashlib.sha256(repr(value).encode()).hexdigest()


def key_of(*parts: object) -> str:
    """Return 32 digits of the parts' `repr_hash`."""
    return repr_hash(parts)[:32]


def _seal(checksum: int) -> bytes:
    return checksum.to_bytes(SEAL_BYTES, "little")


def sealed(data: bytes) -> bytes:
    """Return `data` followed by its checksum."""
    return data + _seal(zlib.crc32(data, _INITIAL_CHECKSUM))


def unsealed(stored: bytes) -> bytes | None:
    """Return the data that `sealed` was given, or None if it is damaged."""
    data = stored[:-SEAL_BYTES]
    return data if stored[-SEAL_BYTES:] == _seal(zlib.crc32(data, _INITIAL_CHECKSUM)) else None


def write(path: Path, data: bytes) -> None:
    """Store `data` with its checksum."""
    write_parts(path, [data])


def write_parts(path: Path, parts: Iterable[bytes]) -> None:
    """Store what `write` would of the parts joined, holding one at a time."""
    checksum = _INITIAL_CHECKSUM
    with atomic(path) as file:
        for part in parts:
            file.write(part)
            checksum = zlib.crc32(part, checksum)
        file.write(_seal(checksum))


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
            checksum = _INITIAL_CHECKSUM
            for at in range(0, size, _READ_BYTES):
                beat()
                checksum = zlib.crc32(file.read(min(_READ_BYTES, size - at)), checksum)
            return file.read() == _seal(checksum)
    except FileNotFoundError:
        return False


def file_state(path: Path) -> tuple[str, int, int, int]:
    """Return the file's name, size and times, which change whenever its content does."""
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def remembered(kind: str, state: object, compute: Callable[[], bytes]) -> bytes:
    """Return `compute()`, which is kept in the cache folder `kind` for as long as `state` is the same."""
    path = cache_dir(kind) / repr_hash(state)
    data = read(path)
    if data is None:
        data = compute()
        write(path, data)
    return data


def check_once(key: str, check: Callable[[], None]) -> None:
    """Run `check`, unless it has passed under this `key`. One process runs it while the others wait."""
    with ExitStack() as stack:
        try:
            passed = cache_dir("checks") / key
            stack.enter_context(locked(f"{passed}.lock"))
        except OSError:  # Local shards need no cache, and compute nodes may have a read-only home.
            check()
            return
        if not passed.exists():
            check()
            with suppress(OSError):
                passed.touch()
