"""The DataModule under a user's own Trainer, with real ranks, workers and signals."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from pytorch_lightning import LightningModule

from scoresteer.datamodules.shard_datamodule import ShardDataModule
from tests.data.helpers import batches, numbered, numbers
from tests.support import own_trainer

ROOT = Path(__file__).parents[2]


class Recorder(LightningModule):
    def __init__(self, folder=None):
        super().__init__()
        self.weight, self.folder = torch.nn.Parameter(torch.zeros(())), folder
        self.seen, self.validated = [], []

    def training_step(self, batch, _):
        self.seen.append(numbers(batch[0]))
        return self.weight * batch[0].mean()

    def validation_step(self, batch, _):
        self.validated += batch[2].tolist()

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # It can start the loader before the step is restored.
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_end(self):
        if self.folder:
            Path(self.folder, f"{self.global_rank}.json").write_text(json.dumps([self.seen, self.validated]))


def trainer(**options):
    return own_trainer(num_sanity_val_steps=0, accumulate_grad_batches=2, **options)


@pytest.mark.parametrize(
    ("stop", "end"),
    [
        ({"max_steps": 3}, {"max_steps": 6}),
        ({"max_epochs": 1, "limit_train_batches": 6}, {"max_epochs": 2, "limit_train_batches": 6}),
    ],
)
def test_a_resumed_run_sees_what_an_unbroken_one_does(tmp_path, stop, end):
    shards, first, second = numbered(tmp_path, 20), Recorder(), Recorder()
    (interrupted := trainer(**stop)).fit(first, ShardDataModule(shards, batch_size=8))
    interrupted.save_checkpoint(tmp_path / "last.ckpt")
    trainer(**end).fit(second, ShardDataModule(shards, batch_size=8), ckpt_path=tmp_path / "last.ckpt")
    assert first.seen + second.seen == [
        numbers(x) for x, _ in batches(ShardDataModule(shards, batch_size=4), 12)
    ]


def fit_on_two_ranks(shards):
    data = ShardDataModule(shards, batch_size=8, workers=1)
    trainer(devices=2, strategy="ddp_fork", max_steps=4, val_check_interval=8).fit(Recorder(shards), data)


def start(code, **options):
    return subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, text=True, **options)


def test_one_shard_trains_on_two_ranks(tmp_path):
    shards = numbered(tmp_path, 25, validation=5)
    with start(f"from tests.data.test_training import *; fit_on_two_ranks({str(shards)!r})") as process:
        assert process.wait(200) == 0
    (seen0, held0), (seen1, held1) = (json.loads((shards / f"{rank}.json").read_text()) for rank in range(2))
    alone = [numbers(x) for x, _ in batches(ShardDataModule(shards, batch_size=4), 8)]
    assert [a + b for a, b in zip(seen0, seen1, strict=True)] == alone
    assert held0 + held1 == list(range(5))


# For each line of input, print the process that made the next results. The loader is still alive at exit.
SERVE = """
import os, signal, sys
from scoresteer.datamodules.stream.workers import prefetch

for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
results = prefetch(lambda _: os.getpid(), range(10**9), workers=1)
for _ in sys.stdin:
    print([next(results) for _ in range(10)][-1], flush=True)
"""


def ask(process):
    print(file=process.stdin, flush=True)
    return int(process.stdout.readline())


def running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="workers are guarded on Linux")
@pytest.mark.parametrize("killed", [False, True])
def test_workers_survive_the_jobs_signals_but_not_their_parent(killed):
    with start(SERVE, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        worker = ask(process)
        for number in (signal.SIGUSR1, signal.SIGTERM):
            os.killpg(process.pid, number)
            assert ask(process) == worker != process.pid
        process.kill() if killed else process.stdin.close()
        assert process.wait(60) == (-signal.SIGKILL if killed else 0)
    for _ in range(600):
        if not running(worker):
            return
        time.sleep(0.05)
    pytest.fail("the worker outlived its parent")
