"""What a guard sees of its rank: the rank's own counters, and what the system says of its processes."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from scoresteer.watchdog import pulse

PATIENCE = 12  # times the limit, for a rank that is busy or patient but gets nothing done
BUSY_SHARE = 0.1  # of one core. A progress bar and W&B take less.
WORKING_BYTES = 2**20  # read or written within the limit. Logs take less.
STORE_THREAD = b"pt_tcpstore"  # how torch's names for it begin


@dataclass
class Report:
    """The state of one rank. Times are in seconds during which its guard ran."""

    rank: int
    host: str
    quiet: float = 0.0  # since its last sign of life
    stalled: float = 0.0  # since it last got work done
    frozen: float = 0.0  # since a signal stopped it
    unheard: float = 0.0  # since this report was made
    position: int = 0
    waiting: bool = False


@dataclass
class Child:
    """A process that the rank has started: another rank, or with no rank a loader worker."""

    process: psutil.Process
    rank: int | None
    frozen: float = 0.0


def status_of(process: psutil.Process) -> str:
    try:
        return str(process.status()) if process.is_running() else psutil.STATUS_DEAD
    except psutil.Error:
        return psutil.STATUS_DEAD


class Vitals:
    """Keeps the `report` of one rank up to date. `limit` is `execution.hang_seconds`."""

    def __init__(self, process: psutil.Process, counters: memoryview, report: Report, limit: float) -> None:
        self.process = process
        self.counters = counters
        self.report = report
        self.limit = limit
        self.children: list[Child] = []
        self._beats = 0
        self._bytes = 0
        self._bytes_age = 0.0
        self._cpu_seconds: dict[int, float] = {}  # by process id

    def observe(self, seconds: float) -> None:
        """Account for the `seconds` since the last call."""
        report = self.report
        status = status_of(self.process)
        report.frozen = report.frozen + seconds if status == psutil.STATUS_STOPPED else 0.0
        report.position = self.counters[pulse.POSITION]
        report.waiting = self.counters[pulse.WAITING] > 0
        self._observe_children(seconds)
        has_worked = self._has_worked(seconds)
        if has_worked or status == psutil.STATUS_TRACING_STOP:  # the latter is a debugger's doing
            report.stalled = 0.0
            report.quiet = 0.0
            return
        report.stalled += seconds
        report.quiet = 0.0 if self._is_excused(status, seconds) else report.quiet + seconds

    def _observe_children(self, seconds: float) -> None:
        living = []
        for child in self.children:
            status = status_of(child.process)
            child.frozen = child.frozen + seconds if status == psutil.STATUS_STOPPED else 0.0
            if status != psutil.STATUS_DEAD:
                living.append(child)
        self.children = living

    def _has_worked(self, seconds: float) -> bool:
        """Return whether the rank has beaten, or has moved data, as a download or a hash does."""
        beats = self.counters[pulse.BEATS]
        total = self._total_bytes()
        has_worked = beats != self._beats or total - self._bytes >= WORKING_BYTES
        self._beats = beats
        self._bytes_age += seconds
        if has_worked or self._bytes_age > self.limit:
            self._bytes = total
            self._bytes_age = 0.0
        return has_worked

    def _total_bytes(self) -> int:
        if not psutil.LINUX:  # macOS counts no process's bytes, and a download must not pass for a hang
            return int(psutil.net_io_counters().bytes_recv)
        total = 0
        for process in [self.process, *(child.process for child in self.children if child.rank is None)]:
            with suppress(psutil.Error, AttributeError):  # some kernels do not count them
                counts = process.io_counters()
                total += counts.read_chars + counts.write_chars
        return total - _store_bytes(self.process.pid)

    def _is_excused(self, status: str, seconds: float) -> bool:
        """Return whether a rank that has got nothing done may yet be working."""
        if self.report.frozen or self.report.stalled > (PATIENCE - 1) * self.limit:
            return False
        if self.report.waiting:
            return False
        if self.counters[pulse.PATIENT]:
            return True
        if self.counters[pulse.STEADY]:
            return False
        if status in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
            return True
        return self._cpu_seconds_gained() > BUSY_SHARE * seconds

    def _cpu_seconds_gained(self) -> float:
        """Return the time that the rank and its helpers, such as compilers, computed since the last call."""
        before = self._cpu_seconds
        self._cpu_seconds = {}
        for process in self._own_processes():
            with suppress(psutil.Error):
                times = process.cpu_times()
                self._cpu_seconds[process.pid] = times.user + times.system
        return sum(now - before.get(pid, 0.0) for pid, now in self._cpu_seconds.items())

    def _own_processes(self) -> set[psutil.Process]:
        """Return the rank and all that it has started, less this guard and the other ranks."""
        own = family(self.process) - {psutil.Process()}
        for child in self.children:
            if child.rank is not None:
                own -= family(child.process)
        return own


def _store_bytes(pid: int) -> int:
    """Return the bytes that a process has moved to serve the store at which the ranks met.

    Under NCCL every rank polls it each second, hung or not. From about 50 ranks that would pass for work.
    """
    total = 0
    with suppress(OSError):  # the process has ended
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):  # the thread has ended, or the kernel does not count
                if (thread / "comm").read_bytes().startswith(STORE_THREAD):
                    counts = dict(line.split(":") for line in (thread / "io").read_text().splitlines())
                    total += int(counts["rchar"]) + int(counts["wchar"])
    return total


def family(process: psutil.Process) -> set[psutil.Process]:
    """Return a process and its descendants, or nothing if it has ended."""
    try:
        return {process, *process.children(recursive=True)}
    except psutil.Error:
        return set()
