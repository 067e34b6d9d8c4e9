"""Hung jobs end and name the rank at fault, and slow ones are left alone."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
from torch.distributed import TCPStore

import scoresteer as ss
from scoresteer.records.run import Run
from scoresteer.watchdog import pulse
from scoresteer.watchdog.links import Follower, Leader
from scoresteer.watchdog.vitals import Report, Vitals
from scoresteer.watchdog.watch import Hung
from tests.support import COMMAND, TINY, during_step, train_arguments, wait_for

LIMIT = 2
OWN_JOB = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
PROGRAM = """
import ctypes, os, signal, subprocess, sys, time
from scoresteer.watchdog import beat, locked, patient, pulse, watch

def for_twice_the_limit():
    end = time.monotonic() + 2 * {limit}
    while time.monotonic() < end:
        yield

def the_work():
{work}

with watch.watching({limit}, rank=0):
    the_work()
"""
HUNG = {
    "asleep": "time.sleep(600)",
    "looping": "pulse.set_steady(True)\nwhile True: os.sched_yield()",
    "in C with Python's lock": "while True: ctypes.PyDLL(None).sleep(600)",
    "frozen": "with patient(): os.kill(os.getpid(), signal.SIGSTOP); time.sleep(600)",
    "exiting": "import atexit; atexit.register(lambda: the_exit())\ndef the_exit(): time.sleep(600)",
}
HONEST = {
    "beating": "for _ in for_twice_the_limit(): time.sleep(0.1); beat()",
    "computing": "for _ in for_twice_the_limit(): os.sched_yield()",
    "patient": "with patient(): time.sleep(4)",
    "downloading": "for _ in for_twice_the_limit(): time.sleep(0.1); os.write(1, bytes(2**18))",
    "behind a lock": "with locked(sys.argv[1]): pass",
    "suspended": "time.sleep(1); beat(); os.killpg(0, signal.SIGSTOP); time.sleep(0.6)",
}


def start(name, work, *arguments):
    program = PROGRAM.format(limit=LIMIT, work=textwrap.indent(work, "    "))
    if name == "exiting":
        program = program.replace("with watch.watching", "watch.last_until_exit()\nwith watch.watching")
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(command, **OWN_JOB)


def ending(process):
    """Return the status and the messages, once every process of the job has closed its standard error."""
    try:
        messages = process.communicate(timeout=300)[1]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    return process.returncode, messages


def test_a_hung_process_is_ended_with_its_stack():
    processes = {name: start(name, work) for name, work in HUNG.items()}
    for name, (status, messages) in {name: ending(process) for name, process in processes.items()}.items():
        assert status == -signal.SIGKILL, name
        assert ("in the_exit" if name == "exiting" else "in the_work") in messages, name
        assert messages.splitlines()[-1].startswith(f"Error: The job hung: rank 0 on {socket.gethostname()}")
        assert ("frozen" in messages) == (name == "frozen")


def test_honest_work_is_left_alone(tmp_path):
    with ss.watchdog.locked(tmp_path / "lock"):
        processes = {name: start(name, work, tmp_path / "lock") for name, work in HONEST.items()}
        suspended = psutil.Process(processes["suspended"].pid)
        wait_for(lambda: suspended.status() == psutil.STATUS_STOPPED)
        time.sleep(2 * LIMIT)
        os.killpg(suspended.pid, signal.SIGCONT)
    assert {name: ending(process) for name, process in processes.items()} == dict.fromkeys(HONEST, (0, ""))


SERVING = """
from torch.distributed import TCPStore
store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
print(store.port, flush=True)
input()
"""


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts a process's bytes")
def test_answering_the_polls_of_nccl_is_no_sign_of_life():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVING], **pipes) as first_rank:
        store = TCPStore("127.0.0.1", int(first_rank.stdout.readline()))
        counters = memoryview(bytearray(pulse.BYTES)).cast("q")
        vitals = Vitals(psutil.Process(first_rank.pid), counters, Report(0, "n0"), limit=600)
        vitals.observe(5)
        for _ in range(64 * 600):  # each of 64 ranks asks once a second
            store.check(["exception_dump"])
        vitals.observe(595)
        first_rank.kill()
    assert vitals.report.stalled == 595


class Job:
    """The guards of several ranks over real sockets, on a clock that the test turns."""

    def __init__(self, world):
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=world)
        self.guards = [Leader(self.listener, "key", world, 10)]
        for _ in range(1, world):
            self.guards.append(Follower(self.connect(), "key", world, 10))
        self.reports = [Report(rank, f"n{rank // 8}", position=9, waiting=True) for rank in range(world)]

    def connect(self):
        return socket.create_connection(self.listener.getsockname())

    def __del__(self):
        for channel in [*self.guards[0].channels, *(guard.channel for guard in self.guards[1:])]:
            channel.close()
        self.listener.close()

    def verdict(self, working=(), lost=()):
        """Return the first verdict of any guard, in a minute during which only the `working` ranks work."""
        for _ in range(60):
            for report, guard in zip(self.reports, self.guards, strict=True):
                report.quiet = 0 if report.rank in working else report.quiet + 1
                verdict = None if report.rank in lost else guard.decide(report, 1)
                if verdict:
                    return verdict
        return None


def test_ranks_wait_for_one_that_works_and_name_the_one_that_is_behind():
    job = Job(64)
    with job.connect() as stranger:
        stranger.sendall(b'junk\n{"rank": 5, "host": "x", "frozen": 99, "token": "guess"}\n')
        assert job.verdict(working=[0]) is None
    assert job.verdict(working=[41]) is None
    job.reports[41].position = 8
    verdict = job.verdict()
    assert verdict.culprits == [41] and "rank 41 on n5 made no progress" in verdict.message


@pytest.mark.parametrize("node", [0, 1])
def test_a_lost_node_is_named(node):
    job = Job(16)
    assert job.verdict(working=[0]) is None
    verdict = job.verdict(lost=range(8 * node, 8 * node + 8))
    assert f"rank {8 * node} on n{node}" in verdict.message and "stopped answering" in verdict.message


def test_a_rank_whose_guard_has_died_may_still_be_working():
    job = Job(3)
    job.guards[2].channel.close()
    assert job.verdict(lost=[2]) is None


def two_ranks(shards, run, *overrides):
    job = ["trainer.devices=2", "trainer.max_steps=100000", "execution.hang_seconds=4", "evaluation.every=0"]
    command = [*COMMAND, *train_arguments(shards, run.path, *job, *overrides)]
    return subprocess.Popen(command, **OWN_JOB)


def assert_failed(run, messages, cause):
    status = json.loads(run.status.read_text())
    assert status["state"] == "failed" and cause in status["error"]
    assert messages.splitlines()[-1] == f"Error: {status['error']}" and messages.count("Error:") == 1
    wait_for(lambda: not run.is_training())


def test_a_frozen_first_rank_ends_the_job_and_frees_the_run(tiny_shards, tmp_path):
    run = Run(tmp_path)
    process = two_ranks(tiny_shards, run, "data.workers=1")
    wait_for(lambda: run.checkpoints() or process.poll())
    process.send_signal(signal.SIGSTOP)
    status, messages = ending(process)
    assert status and "The stack of rank 0" in messages and "The stack of rank 1" not in messages
    assert_failed(run, messages, f"rank 0 on {socket.gethostname()} stayed frozen")


STUCK = """
import os
import scoresteer as ss

class Stuck(ss.ConditionalDSM):
    def losses(self, *arguments):
        while self.global_rank == 1 and self.global_step == 5:
            os.sched_yield()
        return super().losses(*arguments)
"""


def test_a_rank_that_loops_is_named_and_not_the_one_that_waits_for_it(tiny_shards, tmp_path):
    run = Run(tmp_path / "run")
    (tmp_path / "stuck.py").write_text(STUCK)
    status, messages = ending(two_ranks(tiny_shards, run, f"task={tmp_path}/stuck.py:Stuck"))
    assert status and "The stack of rank 1" in messages and "in losses" in messages
    assert_failed(run, messages, f"The job hung: rank 1 on {socket.gethostname()} made no progress")


def test_in_a_users_own_process_a_hang_raises(tiny_shards, tmp_path):
    keys = [*TINY, f"data.path={tiny_shards}", f"execution.hang_seconds={LIMIT}"]
    children = psutil.Process().children()
    with during_step(2, lambda: time.sleep(600)), pytest.raises(Hung, match="made no progress"):
        ss.train("demo", tmp_path, keys)
    assert Run(tmp_path).read_status()["state"] == "failed" and not Run(tmp_path).is_training()
    assert psutil.Process().children() == children
