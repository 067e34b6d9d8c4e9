"""Locks between jobs, which a dead job never keeps.

The system frees a `flock` when its holder dies. Where the file system has none, as on some Lustre mounts, the
holder keeps renewing a lease, and another job takes that over once it has seen no renewal for a while.
"""

import errno
import logging
import os
import time
from pathlib import Path
from typing import Literal

import filelock

log = logging.getLogger(__name__)

LEASE = 60.0  # seconds; every job that shares a file must use the same
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def file_lock(path: Path, patience: float | None = None, is_vital: bool = False) -> filelock.BaseFileLock:
    """Return the lock of this name, not yet acquired.

    Args:
        patience: Seconds to wait for a live holder before `filelock.Timeout`. By default there is no limit.
        is_vital: End this process if another job takes the lease over, as it can while this one is suspended.
    """
    if _flock_state(path) is not None:
        return filelock.FileLock(path, timeout=-1 if patience is None else patience)
    return filelock.SoftFileLease(
        _lease_path(path),
        lease_duration=LEASE,
        heartbeat_interval=LEASE / 10,
        on_compromise=_end_process if is_vital else None,
        timeout=-1 if patience is None else patience + 1.25 * LEASE,
    )


def is_held(path: Path) -> bool:
    """Return at once whether a job holds the lock. A lease is judged by this machine's clock."""
    state = _flock_state(path)
    if state is not None:
        return state == "held"
    try:
        return time.time() - _lease_path(path).stat().st_mtime < LEASE
    except FileNotFoundError:
        return False


def _lease_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.lease")


def _flock_state(path: Path) -> Literal["free", "held"] | None:
    """Return the state of the file's `flock`, or None if the file system has none."""
    try:
        with filelock.FileLock(path, timeout=0, fallback_to_soft=False):
            return "free"
    except filelock.Timeout:
        return "held"
    except OSError as error:
        if error.errno in NO_FLOCK:
            return None
        raise


def _end_process(loss: filelock.LeaseCompromise) -> None:
    # No exception can reach the main thread from here, and unwinding would save into the other job's files.
    log.error("Error: this job has lost %s, so another may be writing there. It stops now.", loss.lock_file)
    os._exit(1)
