"""Loader processes that outlast a job's signals, but not their parent."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from scoresteer.errors import UserError

T = TypeVar("T")
_GUARDED = hasattr(signal, "sigtimedwait")  # Linux, and so every SLURM cluster.


class _Parcel(dict):
    """Arrives as a plain dict. Its small tensors go through the pipe: shared memory costs more to set up."""

    def __reduce__(self) -> tuple:
        small = {k: v.numpy() for k, v in self.items() if isinstance(v, torch.Tensor) and v.nbytes < 2**19}
        return _unpack, (small, {key: value for key, value in self.items() if key not in small})


def _unpack(small: dict, rest: dict) -> dict:
    return rest | {key: torch.from_numpy(array) for key, array in small.items()}


class _Calls(Dataset):
    def __init__(self, function: Callable[[int], Any]) -> None:
        self.function = function

    def __getitem__(self, task: int) -> Any:
        try:
            result = self.function(task)
            return _Parcel(result) if isinstance(result, dict) and get_worker_info() else result
        except UserError as error:  # As a value: torch would add the worker's traceback to the message.
            return UserError(str(error))


def _unchanged(result: T) -> T:
    return result


def _guard(parent: int, _worker: int) -> None:
    """Swallow the signals that the worker was forked with blocked, bar the parent's own order to end."""

    def watch() -> None:
        while os.getppid() == parent:
            sent = signal.sigtimedwait({signal.SIGTERM, signal.SIGUSR1}, 1)
            if sent and sent.si_signo == signal.SIGTERM and sent.si_pid == parent:
                break
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def prefetch(function: Callable[[int], T], tasks: range, workers: int, pin: bool = False) -> Iterator[T]:
    """`function` of each task, in order, computed ahead by `workers` processes (0: by this one)."""
    guarded = _GUARDED and workers > 0
    loader = DataLoader(
        _Calls(function),
        batch_size=None,
        sampler=tasks,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=pin,
        worker_init_fn=partial(_guard, os.getpid()) if guarded else None,
        multiprocessing_context="fork" if guarded else None,
        generator=torch.Generator(),  # Else starting a loader would draw from the global generator.
    )
    if guarded:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT})
    try:
        results = iter(loader)
    finally:
        if guarded:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
    try:
        for result in results:
            if isinstance(result, UserError):
                raise result
            yield result
    finally:
        del results  # Ends the workers now, though a traceback may keep this frame.
