"""Hit a two-rank run with signals at seeded random moments, and compare it with a run that was left alone.

Each life of the run gets one fault: SIGKILL, SIGTERM or SIGUSR1; to rank 0, rank 1 or both; while it starts,
trains, saves or evaluates. It fails on a hang, on a lost checkpoint, and on any differing bit at the end.
"""

import contextlib
import itertools
import os
import random
import signal
import sys
import time

import psutil

from scoresteer.networks.checkpoints import read
from scoresteer.records.run import Run
from tests.support import assert_identical

SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1)
TARGETS = ("rank 0", "rank 1", "all")
MOMENTS = ("save", "evaluation", "training", "start")
PERIOD = 10  # steps between grids
PATIENCE = 240  # seconds without an end that count as a hang


def launch(data, run, steps):
    job = [
        f"data.path={data}",
        "data.batch_size=8",
        "model.transformer={width: 32, depth: 2, heads: 2, dropout: 0.1}",
        f"trainer={{devices: 2, accelerator: cpu, max_steps: {steps}, log_every_n_steps: 1}}",
        f"evaluation={{n: 32, steps: 3, batch_size: 2, reference_size: 64, scales: [1, 2], every: {PERIOD}}}",
        "checkpoint.every=4",
        "wandb.mode=disabled",
    ]
    with (run.path.parent / f"{run.path.name}.log").open("a") as log:
        command = [sys.executable, "-m", "scoresteer", "train", "demo", "--out", run.path, *job]
        return psutil.Popen(command, stdout=log, stderr=log, start_new_session=True)


def other_ranks(process):
    """Return the ranks that rank 0 has started. Its watchdog and its loader workers are its children too."""
    with contextlib.suppress(psutil.Error):
        return [child for child in process.children() if "SCORESTEER_PARENT" in child.environ()]


def wait(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None, "the run ended before its fault; see its log"
        assert time.monotonic() < deadline, "the run hangs"
        time.sleep(0.0005)


def reach(moment, run, process, rng):
    """Return when this life of the run is at such a moment, as seen from its folder."""
    born = time.time_ns()

    def fresh(pattern):
        try:
            return [path for path in run.path.glob(pattern) if path.stat().st_mtime_ns > born]
        except FileNotFoundError:  # renamed under our eyes
            return []

    wait(lambda: other_ranks(process), process)
    if moment == "start":
        time.sleep(rng.uniform(0, 4))
    elif moment == "save":
        wait(lambda: fresh("checkpoints/.*.partial"), process)
    elif moment == "evaluation":  # after the first of two cells
        wait(lambda: fresh("evaluations/*/scale-1.0.png"), process)
    else:
        wait(lambda: fresh("status.json"), process)
        logged = len(run.history()) + rng.randrange(1, PERIOD)
        wait(lambda: len(run.history()) >= logged, process)
        time.sleep(rng.uniform(0, 0.02))


def strike(data, run, steps, fault, rng):
    """Start the run, send it one signal, and return the step of its newest checkpoint."""
    number, target, moment = fault
    before = max(run.checkpoints(), default=0)
    process = launch(data, run, steps)
    try:
        reach(moment, run, process, rng)
        ranks = [process, *other_ranks(process)]
        for victim in ranks if target == "all" else [ranks[int(target[-1])]]:
            victim.send_signal(number)
        process.wait(PATIENCE)
        deadline = time.monotonic() + PATIENCE
        while ranks[1].is_running() and ranks[1].status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline, "rank 1 hangs"
            time.sleep(0.05)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    after = max(run.checkpoints(), default=0)
    assert after >= before and (not after or read(run.checkpoint(after))["step"] == after), (
        "a checkpoint was lost"
    )
    if number != signal.SIGKILL:
        trained = max((row["step"] for row in run.history()), default=0)
        assert process.returncode == 128 + number and after == trained, "a polite stop lost work"
    return after


def soak(data, folder, count, seed):
    """Train the runs `faulty` and `whole` in the folder, assert that they agree, and return the faults."""
    rng = random.Random(seed)
    whole = Run(folder / "whole")
    faulty = Run(folder / "faulty")
    # The 36 kinds of fault, in an order in which any few cover every signal, target and moment.
    kinds = [(SIGNALS[i % 3], TARGETS[(i + i // 12) % 3], MOMENTS[i % 4]) for i in range(36)]
    faults = list(itertools.islice(itertools.cycle(kinds), count))
    rng.shuffle(faults)
    steps = (count // 2 + 3) * PERIOD
    for fault in faults:
        step = strike(data, faulty, steps, fault, rng)
        print(f"{fault[0].name} to {fault[1]} during {fault[2]}: safe up to step {step}", flush=True)
    for run in (faulty, whole):
        assert launch(data, run, steps).wait(10 * PATIENCE) == 0
    assert_identical(faulty, whole)
    scores = [
        [(r.step, cell.scale, cell.distance) for r in run.results() for cell in r.cells]
        for run in (faulty, whole)
    ]
    assert scores[0] and scores[0] == scores[1], "the evaluations differ"
    return faults
