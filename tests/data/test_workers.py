"""Loader workers that die or freeze are replaced, and nothing is lost."""

import errno
import gc
import os
import signal
import sys
import weakref

import psutil
import pytest
import torch

from scoresteer.datamodules.shards import requests
from scoresteer.datamodules.stream.workers import MOST_RESTARTS, prefetch
from scoresteer.errors import UserError, would_repeat
from scoresteer.jobs.failures import explain
from tests.support import assert_identical, during_step, spawn, train


def workers():
    return [child for child in psutil.Process().children() if child.cmdline() == psutil.Process().cmdline()]


@pytest.mark.parametrize("size", [1, 100_000, 200_000], ids=["small", "mid-message", "shared memory"])
def test_every_result_comes_once_and_in_order_though_workers_are_killed(size, caplog):
    seen = []
    for result in prefetch(lambda task: {"x": torch.full((size,), float(task))}, range(3, 120, 2), workers=2):
        seen.append(result["x"].mean().item())
        if len(seen) in (1, 20, 40):
            workers()[-1].kill()
    assert seen == list(range(3, 120, 2))
    assert caplog.text.count("A loader worker was killed by SIGKILL") == 3
    assert not workers()


def test_a_task_that_kills_every_worker_ends_in_one_line(caplog):
    with pytest.raises(ChildProcessError) as caught:
        list(prefetch(lambda task: os.kill(os.getpid(), signal.SIGKILL), range(4), workers=1))
    assert "SIGKILL" in explain(caught.value) and "memory" in explain(caught.value)
    assert caplog.text.count("Starting the workers again") == MOST_RESTARTS


def test_a_workers_error_keeps_its_type_and_its_traceback():
    with pytest.raises(ZeroDivisionError, match="in <lambda>"):
        list(prefetch(lambda task: 1 / task, range(-2, 2), workers=2))
    assert not workers()


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize(
    ("location", "failure", "repeats"),
    [
        ("/shard.tar", OSError(errno.ESTALE, "Stale file handle"), False),
        ("memory://shard.tar", ConnectionResetError(), False),
        ("memory://shard.tar", PermissionError(), True),
        ("/shard.tar", IsADirectoryError(errno.EISDIR, "Is a directory"), True),
    ],
)
def test_a_job_that_meets_an_outage_may_be_requeued(location, failure, repeats, count, monkeypatch):
    def read(files):
        raise failure

    monkeypatch.setattr(requests, "RETRY_SECONDS", ())
    with pytest.raises(UserError, match="Cannot read") as caught:
        list(prefetch(lambda task: requests.request(location, read), range(1), workers=count))
    assert would_repeat(caught.value) == repeats


def test_training_is_unchanged_by_a_killed_and_a_frozen_worker(tiny_shards, tiny_run, tmp_path, caplog):
    with during_step(1, lambda: workers()[0].kill()), during_step(7, lambda: workers()[0].suspend()):
        run = train(tiny_shards, tmp_path, "data.workers=1", "execution.hang_seconds=3")
    assert caplog.text.count("Starting the workers again") == 2
    assert_identical(run, tiny_run)


def test_a_worker_leaves_its_parents_garbage_alone():
    """Freeing a parent's CUDA event or pinned tensor would abort the worker."""

    class Garbage:
        def __init__(self):
            self.cycle = self

    def outlasts_a_collection(task):
        gc.collect()
        return garbage() is not None

    gc.disable()
    try:
        garbage = weakref.ref(Garbage())
        assert list(prefetch(outlasts_a_collection, range(1), workers=1)) == [True]
    finally:
        gc.enable()


UNFINISHED_STREAM = """
import sys
import torch
import scoresteer as ss

batches = iter(ss.ShardDataModule(sys.argv[1], batch_size=4, workers=2).train_dataloader())
next(batches)
torch.kept = globals()  # Any library that holds a function or class of the script does the same.
"""


def test_a_script_that_takes_one_batch_ends_in_silence(tiny_shards):
    done = spawn(tiny_shards, launcher=[sys.executable, "-c", UNFINISHED_STREAM])
    assert not done.stderr
