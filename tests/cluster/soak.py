"""Hit a two-rank run with faults at seeded random moments, and compare it with a run that was left alone.

A fault is SIGKILL, SIGTERM, SIGUSR1 or SIGSTOP to rank 0, rank 1 or both, or a full disk, while the run
starts, trains, saves or evaluates; or a loader worker that is killed or frozen. The soak fails on a hang, on
a process left behind, on a lost checkpoint, on a step lost to a fault that need cost none, and on any
differing bit at the end.
"""

import contextlib
import itertools
import os
import random
import shutil
import signal
import sys
import time
from typing import NamedTuple

import psutil

from scoresteer.networks.checkpoints import read
from scoresteer.records.run import Run
from tests.support import assert_identical, fill

MOMENTS = ("save", "evaluation", "training", "start")
POLITE = ("SIGTERM", "SIGUSR1")
FULL_DISK = "a full disk"
PERIOD = 10  # steps between grids
RESERVE = 6 * PERIOD  # a run with fewer steps left gets no further fault
PATIENCE = 240  # seconds without an end that count as a hang


class Fault(NamedTuple):
    kind: str  # a signal's name, or FULL_DISK
    target: str
    moment: str


def all_faults(can_fill_disk):
    """Return every kind of fault, in an order in which the first few cover each signal, target and moment."""
    signals = ("SIGKILL", *POLITE, "SIGSTOP")
    targets = ("rank 0", "rank 1", "both ranks")
    faults = [Fault(signals[i % 4], targets[i % 3], MOMENTS[(i + i // 12) % 4]) for i in range(48)]
    for rank, kind in itertools.product((0, 1), ("SIGKILL", "SIGKILL", "SIGSTOP")):
        faults.append(Fault(kind, f"a worker of rank {rank}", "training"))
    faults += [Fault("SIGKILL", target, "save") for target in targets]
    if can_fill_disk:
        faults += [Fault(FULL_DISK, "the run", moment) for moment in MOMENTS * 2]
    return faults


def wait(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"a hang, while waiting for {what}"
        time.sleep(0.002)
    return value


class Job:
    """One life of a run."""

    def __init__(self, command, run, log):
        self.run = run
        self.born = time.time_ns()
        with log.open("a") as file:
            self.process = psutil.Popen(
                [*command, "--out", run.path], stdout=file, stderr=file, start_new_session=True
            )

    def wait(self, condition, what):
        def holds():
            assert self.process.poll() is None, f"the job ended before {what}; see its log"
            return condition()

        return wait(holds, what)

    def ranks(self):
        def second():
            with contextlib.suppress(psutil.Error):
                return [child for child in self.process.children() if "SCORESTEER_PARENT" in child.environ()]

        return [self.process, self.wait(second, "rank 1")[0]]

    def victims(self, target):
        ranks = self.ranks()
        if target == "both ranks":
            return ranks
        rank = ranks[int(target[-1])]
        if "worker" not in target:
            return [rank]
        return [
            child for child in rank.children() if child not in ranks and child.cmdline() == rank.cmdline()
        ]

    def has_written(self, pattern):
        with contextlib.suppress(FileNotFoundError):  # renamed under our eyes
            return any(path.stat().st_mtime_ns > self.born for path in self.run.path.glob(pattern))

    def train_on(self, steps):
        def logged():
            return self.run.metrics.read_bytes().count(b'"train/loss"')

        self.wait(lambda: self.has_written("status.json") and self.has_written("metrics.jsonl"), "training")
        goal = logged() + steps
        self.wait(lambda: logged() >= goal, "more steps")

    def reach(self, moment, rng):
        """Return when the job is at such a moment, as seen from its folder."""
        self.ranks()
        if moment == "start":
            time.sleep(rng.uniform(0, 4))
        elif moment == "save":  # a shard is being written in the background
            self.wait(lambda: self.has_written("checkpoints/.*.partial/*/*"), "a save")
        elif moment == "evaluation":  # after the first of two cells
            self.born = time.time_ns()
            self.wait(lambda: self.has_written("evaluations/*/scale-1.0.png"), "a grid")
        else:
            self.train_on(rng.randrange(1, PERIOD))
            time.sleep(rng.uniform(0, 0.02))

    def survivors(self):
        found = []
        for process in psutil.process_iter(["status"]):
            with contextlib.suppress(OSError):
                if os.getsid(process.pid) == self.process.pid and process.info["status"] != "zombie":
                    found.append(process)
        return found

    def end(self):
        """Wait for the job to end by itself, with all of its processes, and return its status."""
        status = self.process.wait(PATIENCE)
        wait(lambda: not self.survivors(), "the job's other processes to end")
        return status

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


def strike(job, fault, rng):
    """Inflict the fault, check what the job made of it, and return whether the job goes on."""
    run = job.run
    job.reach(fault.moment, rng)
    before = max(run.checkpoints(), default=0)
    if fault.kind == FULL_DISK:
        filler = fill(run.path.parent)
        # Pruning may free some room again.
        wait(lambda: fill(run.path.parent) and job.process.poll() is not None, "the end")
        assert job.end() == 1
        filler.unlink()
    else:
        victims = job.victims(fault.target)
        assert victims, f"there is no such thing as {fault.target}"
        for victim in victims:
            victim.send_signal(signal.Signals[fault.kind])
        if "worker" in fault.target:
            job.train_on(5)  # more than were loaded ahead
            return True
        assert job.end() != 0
    after = max(run.checkpoints(), default=0)
    assert after >= before and (not after or read(run.checkpoint(after))["step"] == after), (
        "a lost checkpoint"
    )
    if fault.kind in POLITE:
        trained = max((row["step"] for row in run.history()), default=0)
        is_clean = job.process.returncode == 128 + signal.Signals[fault.kind]
        assert is_clean and (after == trained or fault.moment == "start"), "a polite stop lost work"
    return False


def command_for(data, steps, hang_seconds):
    return [
        *(sys.executable, "-m", "scoresteer", "train", "demo"),
        f"data={{path: '{data}', batch_size: 8, workers: 1}}",
        "model.transformer={width: 32, depth: 2, heads: 2, dropout: 0.1}",
        f"trainer={{devices: 2, accelerator: cpu, max_steps: {steps}, log_every_n_steps: 1}}",
        f"evaluation={{n: 32, steps: 3, batch_size: 2, reference_size: 64, scales: [1, 2], every: {PERIOD}}}",
        f"execution.hang_seconds={hang_seconds}",
        "checkpoint.every=4",
        "wandb.mode=disabled",
    ]


def scores(run):
    return [(result.step, cell.scale, cell.distance) for result in run.results() for cell in result.cells]


def soak(data, folder, faults, steps, seed=0, disk=None, hang_seconds=20):
    """Train the run `whole` in peace, and as many runs of so many steps as the faults need beside it.

    The faulty runs lie on `disk`, a small file system, if there is one, and the logs in `folder`.
    """
    rng = random.Random(seed)
    command = command_for(data, steps, hang_seconds)
    whole = Run(folder / "whole")
    assert Job(command, whole, folder / "whole.log").process.wait(10 * PATIENCE) == 0
    assert scores(whole)
    waiting = list(faults)
    while waiting:
        faulty = Run((disk or folder) / "faulty")
        shutil.rmtree(faulty.path, ignore_errors=True)
        job = Job(command, faulty, folder / "faulty.log")
        try:
            while waiting and max(faulty.checkpoints(), default=0) < steps - RESERVE:
                fault = waiting.pop(0)
                if not strike(job, fault, rng):
                    job = Job(command, faulty, folder / "faulty.log")
                safe = max(faulty.checkpoints(), default=0)
                print(
                    f"{fault.kind}, {fault.target}, during {fault.moment}: safe up to step {safe}", flush=True
                )
            assert job.end() == 0
        finally:
            job.kill()
        assert_identical(faulty, whole)
        assert scores(faulty) == scores(whole), "the evaluations differ"
        print("The run has ended, and is identical.", flush=True)
