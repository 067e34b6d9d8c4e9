"""A rank's signs of life: a few counters in memory that its guard shares. They work with no guard too."""

import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

BEATS = 0  # changes whenever work gets done
POSITION = 1  # the milestones passed; all ranks pass the same ones, so the rank with the fewest is behind
WAITING = 2  # above 0 while the main thread waits for other ranks
PATIENT = 3  # above 0 during work that may be both slow and silent
STEADY = 4  # 1 during a training batch that is known to be quick
BYTES = 8 * 5

_counters = memoryview(bytearray(BYTES)).cast("q")
_beats = _counters  # the same, except in a forked process
_patience = threading.Lock()


def use(memory: mmap.mmap | bytearray) -> None:
    """From now on, keep the counters in these `BYTES` zeros."""
    global _counters, _beats
    _counters = memoryview(memory).cast("q")
    _beats = _counters


def _share_only_beats() -> None:
    """Count a loader worker's work as its rank's. It could die inside a block, which would never end."""
    global _counters, _patience
    _counters = memoryview(bytearray(BYTES)).cast("q")
    _patience = threading.Lock()


os.register_at_fork(after_in_child=_share_only_beats)


def beat() -> None:
    """Tell the watchdog that work is getting done. Call it in a long loop, from any thread."""
    _beats[BEATS] += 1


def milestone() -> None:
    """Beat at a point that the main thread of every rank passes, in the same order."""
    _counters[POSITION] += 1
    beat()


def set_steady(steady: bool) -> None:
    """Say whether only beats count as life. A busy core may be an endless loop, or a wait for a GPU."""
    _counters[STEADY] = steady


@contextmanager
def patient() -> Iterator[None]:
    """Allow the block twelve times `execution.hang_seconds` without a sign of life."""
    counters = _counters
    with _patience:
        counters[PATIENT] += 1
    try:
        yield
    finally:
        beat()
        with _patience:
            counters[PATIENT] -= 1


@contextmanager
def waiting() -> Iterator[None]:
    """Mark a wait for the other ranks, which may last for as long as one of them works."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    milestone()
    _counters[WAITING] += 1
    try:
        yield
    finally:
        beat()
        _counters[WAITING] -= 1


@contextmanager
def locked(path: str | Path) -> Iterator[None]:
    """Hold a lock file, however long another job works under it first."""
    import filelock  # it brings asyncio, which would slow every command's start

    from scoresteer.locks import file_lock

    lock = file_lock(Path(path))
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.5)
        except filelock.Timeout:
            beat()
    try:
        yield
    finally:
        lock.release()
