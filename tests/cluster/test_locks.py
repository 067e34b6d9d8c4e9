"""Locks on a file system without `flock`."""

import errno
import fcntl
import signal
import subprocess
import sys

import pytest

import scoresteer as ss
from scoresteer import locks
from scoresteer.records import run as runs
from tests.support import train, wait_for

LEASE = 1.5
OTHER_NODE = f"""
import errno, fcntl, socket, sys
def refuse(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = refuse
socket.gethostname = lambda: "other-node"
from scoresteer import locks
from scoresteer.records.run import Run
locks.LEASE = {LEASE}
with Run(sys.argv[1]).locked("train"):
    print(flush=True)
    input()
"""


@pytest.fixture
def holder(run_copy, monkeypatch):
    """Takes `flock` away, and gives a process that holds the run's lock as if on another node."""

    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(locks, "LEASE", LEASE)
    monkeypatch.setattr(runs, "LOCK_PATIENCE", 0.5)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", OTHER_NODE, run_copy.path], text=True, **pipes) as process:
        process.stdout.readline()
        assert "other-node" in (run_copy.path / ".train.lock.lease").read_text()
        yield process
        process.kill()


def test_a_live_job_is_protected_and_a_dead_one_blocks_no_other(holder, run_copy, tiny_shards):
    assert run_copy.is_training()
    with pytest.raises(ss.UserError, match="Another `train` job"), run_copy.locked("train"):
        pass
    holder.kill()
    train(tiny_shards, run_copy.path, "trainer.max_steps=13")
    assert max(run_copy.checkpoints()) == 13 and not run_copy.is_training()


def test_a_suspended_job_that_lost_its_lock_stops(holder, run_copy):
    holder.send_signal(signal.SIGSTOP)
    wait_for(lambda: not run_copy.is_training())
    with run_copy.locked("train"):
        holder.send_signal(signal.SIGCONT)
        assert holder.wait(60) == 1 and "has lost" in holder.stderr.read()
        assert run_copy.is_training()


def test_a_dead_jobs_lease_on_a_cache_is_taken_over(holder, run_copy):
    holder.kill()
    lease = run_copy.path / ".train.lock.lease"
    with ss.watchdog.locked(run_copy.path / ".train.lock"):
        assert "other-node" not in lease.read_text()


def test_a_lease_follows_a_renamed_run(holder, run_copy):
    renamed = runs.Run(run_copy.path.rename(run_copy.path.with_name("new")))
    with pytest.raises(ss.UserError, match="Another `train` job"), renamed.locked("train"):
        pass
    assert holder.poll() is None
