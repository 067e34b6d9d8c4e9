"""Starting a rank's guard, and telling it what it needs to know. With no guard, nothing is told."""

import faulthandler
import json
import mmap
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FrameType

from scoresteer.watchdog import pulse
from scoresteer.watchdog.channel import Channel, Message

DUMP = signal.SIGURG  # has the rank write its stack. Nothing else uses it, and by default it is ignored.
INTERRUPT = signal.SIGUSR2  # raises `Hung`
# What a terminal or SLURM sends to every process of a job, and the guard must outlast.
OUTLASTED = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
HOME = Path(__file__).parents[2]  # the folder from which this package was imported

_control: Channel | None = None
_lifeline = -1  # a copy of its socket, which unlike an object stays open while Python exits
_lasts_until_exit = False
_lasting = ExitStack()


class Hung(RuntimeError):
    """Training made no progress. It is raised at the place where the user's own process was stuck."""


@dataclass(frozen=True)
class Orders:
    """What a guard is started with."""

    pid: int
    rank: int
    limit: float  # execution.hang_seconds
    interrupts: bool  # whether to try raising `Hung` first
    kills: bool
    control: int  # this and the next two are open files: a socket to the rank,
    counters: int  # the memory of `pulse`,
    stacks: int  # and the pipe to which the rank writes its stack


def last_until_exit() -> None:
    """Keep the guard after its block, since Python's own exit can hang too."""
    global _lasts_until_exit
    _lasts_until_exit = True


@contextmanager
def watching(limit: float, rank: int, is_users_process: bool = False) -> Iterator[None]:
    """Have a guard end this rank if the job shows no life for `limit` seconds. A limit of 0 starts none.

    A user's own lone process gets `Hung` raised in it instead. If that fails a script is killed, but never a
    notebook or a prompt, whose variables would be lost.
    """
    if not limit:
        yield
        return
    with ExitStack() as stack:
        if is_users_process:
            stack.callback(signal.signal, INTERRUPT, signal.signal(INTERRUPT, _raise_hung))
        is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
        kills = not (is_users_process and is_interactive)
        _start_guard(_lasting if _lasts_until_exit else stack, limit, rank, is_users_process, kills)
        yield


def _start_guard(stack: ExitStack, limit: float, rank: int, interrupts: bool, kills: bool) -> None:
    """Start the guard, and put on the `stack` what ends it."""
    global _control, _lifeline
    stacks, stacks_writer = os.pipe()
    stack.callback(os.close, stacks)
    stack.callback(os.close, stacks_writer)
    faulthandler.register(DUMP, stacks_writer)
    stack.callback(faulthandler.unregister, DUMP)
    ours, theirs = socket.socketpair()
    with tempfile.TemporaryFile(buffering=0) as memory, theirs:
        memory.write(bytes(pulse.BYTES))
        pulse.use(mmap.mmap(memory.fileno(), pulse.BYTES))
        stack.callback(pulse.use, bytearray(pulse.BYTES))
        files = (theirs.fileno(), memory.fileno(), stacks)
        orders = Orders(os.getpid(), rank, limit, interrupts, kills, *files)
        command = [sys.executable, "-P", "-m", "scoresteer.watchdog.guard", json.dumps(asdict(orders))]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*filter(None, sys.path), HOME]))}
        before = signal.pthread_sigmask(signal.SIG_BLOCK, OUTLASTED)  # the guard inherits this, and keeps it
        try:
            guard = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, pass_fds=files
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
    stack.callback(guard.wait)
    stack.callback(guard.kill)
    _control = Channel(ours)
    _lifeline = os.dup(ours.fileno())
    stack.callback(_hang_up)


def _hang_up() -> None:
    global _control
    if _control:
        _control.close()
        os.close(_lifeline)
    _control = None


os.register_at_fork(after_in_child=_hang_up)  # the guard ends when the last copy of its socket closes


def _raise_hung(number: int, frame: FrameType | None) -> None:
    for message in _control.receive() if _control else ():
        raise Hung(message["hung"])


def _tell(message: Message, descriptor: int | None = None) -> None:
    if _control:
        _control.send(message, descriptor)


def is_watched() -> bool:
    return _control is not None


def report_to(status: Path) -> None:
    """Have a hang written to this status.json."""
    _tell({"status": str(status)})


def adopt(pid: int, rank: int | None = None) -> None:
    """Have the guard notice if this child freezes: another rank, or with no rank a loader worker."""
    _tell({"child": pid, "rank": rank})


def expect(world: int) -> None:
    """Say that the job has so many ranks."""
    _tell({"world": world})


def link(connection: socket.socket, key: str, world: int) -> None:
    """Hand the guard its way to the others: rank 0's listening socket, or one connected to that."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)
    _tell({"key": key, "world": world, "files": files}, connection.fileno())
