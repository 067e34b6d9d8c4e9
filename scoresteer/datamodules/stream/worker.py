"""One loader process, which outlasts a job's signals but not its parent."""

import gc
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler

import numpy as np
import torch
from torch._utils import ExceptionWrapper

from scoresteer.errors import Outage, UserError, is_outage
from scoresteer.watchdog import beat, watch

_CAN_GUARD = hasattr(signal, "sigtimedwait")  # Linux, and so every SLURM cluster.
_PIPED_BYTES = 2**19  # Below this, shared memory costs more to set up than a copy through the pipe.
_ENDING_SECONDS = 1.5


class Worker:
    """A process that answers each task with `function` of it, or with the error that it raised.

    It has a connection of its own. Torch's DataLoader shares one queue among its workers, which a death can
    leave locked, and reports the death by raising in the middle of whatever its parent is doing.
    """

    def __init__(self, function: Callable[[int], object]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        kind = multiprocessing.get_context("fork").Process if _CAN_GUARD else multiprocessing.Process
        self.process = kind(target=_serve, args=(function, theirs, os.getpid()), daemon=True)
        with theirs, _signals_blocked() if _CAN_GUARD else nullcontext():
            self.process.start()
        assert self.process.pid
        watch.adopt(self.process.pid)

    def ask(self, task: int) -> None:
        with suppress(ConnectionError):  # A death is noticed when the answer is due.
            self.connection.send(task)

    def cause_of_death(self) -> str | None:
        """Return how the process ended, or None if it lives. Call it once reading from it has failed."""
        self.process.join(_ENDING_SECONDS)
        status = self.process.exitcode
        if status is None:
            return None
        return (
            f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        )

    def dismiss(self) -> None:
        """Have the process end after its present task. Closing would not do: later forks hold copies."""
        with socket.socket(fileno=os.dup(self.connection.fileno())) as copy, suppress(OSError):
            copy.shutdown(socket.SHUT_RDWR)

    def reap(self) -> None:
        self.process.join(_ENDING_SECONDS)
        self.process.kill()
        self.process.join()
        beat()


def _serve(function: Callable[[int], object], connection: Connection, parent: int) -> None:
    gc.freeze()  # The parent's garbage may hold a GPU's resources, and freeing those aborts a fork.
    if _CAN_GUARD:
        threading.Thread(target=_end_with_parent, args=(parent,), daemon=True).start()
    torch.set_num_threads(1)
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            connection.send_bytes(_answer(function, connection.recv()))
            beat()


def _answer(function: Callable[[int], object], task: int) -> memoryview:
    try:
        result = function(task)
        return ForkingPickler.dumps(_PipedDict(result) if isinstance(result, dict) else result)
    except UserError as error:  # Without the traceback that a wrapper adds to the message.
        kind = Outage if is_outage(error) else UserError  # Pickling drops the causes.
        return ForkingPickler.dumps(kind(str(error)))
    except Exception:
        return ForkingPickler.dumps(ExceptionWrapper(where="in a loader worker"))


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


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block a job's signals meanwhile. Workers that are forked inherit this, and keep it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _end_with_parent(parent: int) -> None:
    """End this worker when its parent dies or sends SIGTERM, and swallow anyone else's signals."""
    while os.getppid() == parent:
        sent = signal.sigtimedwait({signal.SIGTERM, signal.SIGUSR1}, 1)
        if sent and sent.si_signo == signal.SIGTERM and sent.si_pid == parent:
            break
    os._exit(0)
