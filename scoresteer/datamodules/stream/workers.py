"""Loader processes that outlast a job's signals, but not their parent."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from scoresteer.errors import UserError

T = TypeVar("T")
MAX_WORKERS = 16  # Unless the user asks for more.
_CAN_GUARD = hasattr(signal, "sigtimedwait")  # Linux, and so every SLURM cluster.
_PIPED_BYTES = 2**19  # Below this, shared memory costs more to set up than a copy through the pipe.


class _PipedDict(dict[str, object]):
    """A worker's result whose small tensors go through the pipe. It arrives as a plain dict."""

    def __reduce__(self) -> tuple[object, ...]:
        small = {
            key: value.numpy()
            for key, value in self.items()
            if isinstance(value, torch.Tensor) and value.nbytes < _PIPED_BYTES
        }
        rest = {key: value for key, value in self.items() if key not in small}
        return _rebuild_dict, (small, rest)


def _rebuild_dict(small: dict[str, np.ndarray], rest: dict[str, object]) -> dict[str, object]:
    return rest | {key: torch.from_numpy(array) for key, array in small.items()}


class _Calls(Dataset[object]):
    """A dataset whose item is the result of a function."""

    def __init__(self, function: Callable[[int], object]) -> None:
        self.function = function

    def __getitem__(self, task: int) -> object:
        try:
            result = self.function(task)
        except UserError as error:  # As a value: torch would add the worker's traceback to the message.
            return UserError(str(error))
        return _PipedDict(result) if isinstance(result, dict) and get_worker_info() else result


def _unchanged(result: T) -> T:
    return result


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block a job's signals meanwhile. Workers that are forked inherit this, and keep it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _end_with_parent(parent: int, _worker: int) -> None:
    """End this worker when its parent dies or sends SIGTERM, and swallow anyone else's signals."""

    def watch() -> None:
        while os.getppid() == parent:
            sent = signal.sigtimedwait({signal.SIGTERM, signal.SIGUSR1}, 1)
            if sent and sent.si_signo == signal.SIGTERM and sent.si_pid == parent:
                break
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def prefetch(
    function: Callable[[int], T], tasks: range, workers: int, pin_memory: bool = False
) -> Iterator[T]:
    """Yield `function` of each task, in order, computed ahead by `workers` processes (0: by this one)."""
    guarded = _CAN_GUARD and workers > 0
    loader = DataLoader(
        _Calls(function),
        batch_size=None,
        sampler=tasks,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=pin_memory,
        worker_init_fn=partial(_end_with_parent, os.getpid()) if guarded else None,
        multiprocessing_context="fork" if guarded else None,
        generator=torch.Generator(),  # Else starting a loader would draw from the global generator.
    )
    with _signals_blocked() if guarded else nullcontext():
        results = iter(loader)
    try:
        for result in results:
            if isinstance(result, UserError):
                raise result
            yield result
    finally:
        del results  # Ends the workers now, though a traceback may keep this frame.
