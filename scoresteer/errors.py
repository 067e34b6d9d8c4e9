"""Mistakes that a user can mend."""

import difflib
import errno
import importlib
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Literal

MOST_CHOICES = 20  # names in one message
NO_ROOM = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk quota is full",
    errno.EFBIG: "the disk is full, or limits the size of a file",
}
OUTAGES = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ENETUNREACH, errno.EHOSTUNREACH)
# Torch reports most failed allocations as a RuntimeError, and the loader of libraries as an ImportError.
NO_GPU_MEMORY = ("CUDA out of memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
NO_HOST_MEMORY = (
    "can't allocate memory",
    "Cannot allocate memory",
    "not enough memory",
    "allocation failed",
    "std::bad_alloc",
    "failed to map segment",
)


class UserError(ValueError):
    """Its message names the file or key and the remedy. The command line prints it with no traceback."""


class Damaged(UserError):
    """A file is cut short or altered."""


class DiskFull(UserError, OSError):
    """A write found no room."""


class Outage(UserError):
    """A network or a file system failed, and may work again later."""


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error and those that it was raised over: libraries put their own on top of the system's."""
    while error is not None:
        yield error
        error = error.__context__


def disk_full(error: BaseException, path: str | None = None) -> DiskFull | None:
    """Return the error to show if lack of room caused `error`. `path` is what was being written."""
    for cause in _chain(error):
        if isinstance(cause, OSError) and cause.errno in NO_ROOM:
            return DiskFull(
                f"Could not write {path or cause.filename or 'a file'}: {NO_ROOM[cause.errno]} "
                f"({cause.strerror}). What was saved before is intact: free some space, then run the same "
                "command again."
            )
    return None


def exhausted_memory(error: BaseException) -> Literal["GPU", "host"] | None:
    """Return which memory ran out, if that caused `error`."""
    for cause in _chain(error):
        text = str(cause) if isinstance(cause, RuntimeError | OSError | ImportError) else ""
        if type(cause).__name__ == "OutOfMemoryError" or any(sign in text for sign in NO_GPU_MEMORY):
            return "GPU"
        if isinstance(cause, MemoryError) or any(sign in text for sign in NO_HOST_MEMORY):
            return "host"
    return None


def would_repeat(error: BaseException) -> bool:
    """Return whether the same job would end in this error again, on any node."""
    memory = exhausted_memory(error)
    if memory:
        return memory == "GPU"  # the host's may have gone to a leak, or to another job
    if disk_full(error):
        return True
    return isinstance(error, UserError) and not is_outage(error)


def is_outage(error: BaseException) -> bool:
    """Return whether the failure of a network or a file system caused `error`."""
    for cause in _chain(error):
        if isinstance(cause, Outage | ConnectionError | TimeoutError):
            return True
        if isinstance(cause, OSError) and cause.errno in OUTAGES:
            return True
    return False


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return the remedy for an unknown name: the nearest choice, or else the first few."""
    names = list(choices)
    nearest = difflib.get_close_matches(word, names, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    more = ", ..." if len(names) > MOST_CHOICES else ""
    return f"Choose from: {', '.join(names[:MOST_CHOICES])}{more}."


def require(module: str, extra: str) -> ModuleType:
    """Import an optional package, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs the package {error.name!r}. Install scoresteer's {extra!r} extra: "
            f"pip install 'scoresteer[{extra}]'."
        ) from error
