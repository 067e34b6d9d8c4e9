"""The process beside each rank. It ends when its rank does, or ends the rank when the job hangs.

It shares the rank's process group, so Ctrl-Z and SLURM's suspension stop it too, and it counts only the time
for which it has run.
"""

import json
import mmap
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from scoresteer.files import write_json
from scoresteer.watchdog import pulse
from scoresteer.watchdog.channel import Channel, Message
from scoresteer.watchdog.links import Alone, Follower, Leader
from scoresteer.watchdog.verdict import Verdict, judge
from scoresteer.watchdog.vitals import Child, Report, Vitals, family
from scoresteer.watchdog.watch import DUMP, INTERRUPT, Orders

LONGEST_TICK = 5.0  # seconds
REPORTING_SECONDS = 10.0  # for each of the last deeds, since the disk or the terminal may be what hangs


class Guard:
    def __init__(self, orders: Orders) -> None:
        self.orders = orders
        self.tick = min(orders.limit / 10, LONGEST_TICK)
        self.process = psutil.Process(orders.pid)
        self.control = Channel(socket.socket(fileno=orders.control))
        counters = memoryview(mmap.mmap(orders.counters, pulse.BYTES)).cast("q")
        self.report = Report(orders.rank, socket.gethostname())
        self.vitals = Vitals(self.process, counters, self.report, orders.limit)
        self.link = Alone(1, orders.limit)
        self.status: Path | None = None  # the run's status.json, once this job holds the run

    def run(self) -> None:
        """Watch the rank until it ends, or has to be ended."""
        while True:
            start = time.monotonic()
            if not self._listen(self.tick):
                return
            seconds = min(time.monotonic() - start, 2 * self.tick)  # any more was a suspension
            self.vitals.observe(seconds)
            self._end_frozen_workers()
            verdict = self.link.decide(self.report, seconds) or self._judge_started_ranks()
            if verdict:
                self._end(verdict)
                return

    def _listen(self, seconds: float) -> bool:
        """Take the rank's messages for so long, and return whether it still wants to be watched."""
        deadline = time.monotonic() + seconds
        while self.control.is_open and time.monotonic() < deadline:
            _is_readable(self.orders.control, max(0, deadline - time.monotonic()))
            for message in self.control.receive():
                self._obey(message)
        return self.control.is_open

    def _obey(self, message: Message) -> None:
        if "status" in message:
            self.status = Path(message["status"])
        elif "child" in message:
            with suppress(psutil.Error):
                self.vitals.children.append(Child(psutil.Process(message["child"]), message["rank"]))
        elif "key" in message:
            connection = socket.socket(fileno=self.control.descriptors.pop())
            # The leader has a socket for each rank.
            resource.setrlimit(resource.RLIMIT_NOFILE, message["files"])
            role = Follower if self.orders.rank else Leader
            self.link = role(connection, message["key"], message["world"], self.orders.limit)
        else:
            self.link = Alone(message["world"], self.orders.limit)

    def _end_frozen_workers(self) -> None:
        """Kill a frozen loader worker, which its rank then replaces, before the job would count as hung."""
        for child in self.vitals.children:
            if child.rank is None and child.frozen >= self.orders.limit / 2:
                _kill(child.process)
                notice = f"A loader worker of rank {self.orders.rank} was frozen, and has been ended."
                _attempt(_say, notice)

    def _judge_started_ranks(self) -> Verdict | None:
        """Return the verdict on ranks that this one started, and that froze before they had a guard."""
        limit = self.orders.limit
        reports = [
            Report(child.rank, self.report.host, frozen=child.frozen)
            for child in self.vitals.children
            if child.rank is not None and child.frozen >= 2 * limit  # later than their own guards
        ]
        return judge(reports, len(reports), limit) if reports else None

    def _end(self, verdict: Verdict) -> None:
        """Report, and only then kill: a launcher ends all the processes of a job once one rank has died."""
        processes = family(self.process) - {psutil.Process()}
        is_led = self.link.is_led()
        has_followers = self.link.announce(verdict)
        if self.orders.rank in verdict.culprits:
            heading = f"The stack of rank {self.orders.rank}, with its main thread last:"
            _attempt(_say, f"{heading}\n{self._stack()}")
        if has_followers:
            time.sleep(2 * self.tick + 1)  # for the culprits' guards to print
        if is_led:
            self._wait_for_leader()
        else:
            _attempt(self._write_status, verdict.message)
            if self.orders.interrupts and self._interrupt(verdict):
                return
            _attempt(_say, f"Error: {verdict.message}")
        if self.orders.kills:
            # The rank goes last, as its death may be this guard's too. Its workers share its lock and GPU.
            for process in sorted(processes, key=lambda process: process == self.process):
                _kill(process)

    def _stack(self) -> str:
        """Return the stacks of the rank's threads. A handler in C writes them, without Python's lock."""
        text = b""
        with suppress(psutil.Error):
            self.process.send_signal(DUMP)
            if self.report.frozen:
                self.process.resume()
            seconds = self.tick + 1
            while _is_readable(self.orders.stacks, seconds):
                more = os.read(self.orders.stacks, 2**16)
                if not more:
                    break
                text += more
                seconds = 0.1
            if self.report.frozen:
                self.process.suspend()
        return text.decode(errors="replace").rstrip() or "It gave none, so it may be stuck in the kernel."

    def _wait_for_leader(self) -> None:
        deadline = time.monotonic() + 2 * self.tick + 3 * REPORTING_SECONDS
        while self.link.is_led() and time.monotonic() < deadline:
            time.sleep(0.1)

    def _write_status(self, message: str) -> None:
        if self.status is None or self.orders.rank:
            return
        status = json.loads(self.status.read_bytes())
        if status["state"] == "running":  # a job that hangs on its way out has already said how it ended
            write_json(self.status, status | {"state": "failed", "error": message})

    def _interrupt(self, verdict: Verdict) -> bool:
        """Raise `Hung` in the user's own program, and return whether that got it out."""
        self.control.send({"hung": verdict.message})
        with suppress(psutil.Error):
            self.process.send_signal(INTERRUPT)
        return not self._listen(max(self.orders.limit / 2, REPORTING_SECONDS))


def _is_readable(descriptor: int, seconds: float) -> bool:
    """Wait at most so long for something to read. `select` would refuse a descriptor above 1,023."""
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(1000 * seconds))


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _attempt(deed: Callable[[str], None], text: str) -> None:
    """Do a deed, but neither wait long for it nor fail with it."""

    def do() -> None:
        with suppress(OSError, ValueError, KeyError):
            deed(text)

    thread = threading.Thread(target=do, daemon=True)
    thread.start()
    thread.join(REPORTING_SECONDS)


def _kill(process: psutil.Process) -> None:
    with suppress(psutil.Error):
        process.send_signal(signal.SIGKILL)


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):  # the rank has already ended
        Guard(Orders(**json.loads(sys.argv[1]))).run()
    os._exit(0)  # a thread may still be stuck in a write
