"""Four real ranks as two nodes of two, against one rank. Neither the batch nor the width divides by four."""

import math
import os
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from scoresteer import ranks
from scoresteer.jobs import training
from scoresteer.launch import processes
from scoresteer.launch.config import build_config
from scoresteer.launch.keys import read_keys
from scoresteer.lightning_modules import objective
from scoresteer.models.assembly import assemble
from scoresteer.optim import fsdp
from scoresteer.records.run import Run
from scoresteer.settings.job import Trainer
from tests.cluster.traffic import Traffic
from tests.support import (
    assert_equal_to_rounding,
    assert_identical,
    curve,
    spawn,
    torchrun,
    train,
    train_arguments,
)

SHORT = ["trainer.max_steps=4", "checkpoint.every=2", "evaluation.every=0", "optimizer.weight_decay=0.1"]
ODD = [*SHORT, "model.transformer.width=34", "data.batch_size=10"]
UNET = [*SHORT, "model.backbone=unet", "model.unet={widths: [32], blocks: 1}", "trainer.precision=bf16"]
FSDP = ["trainer.strategy=fsdp", "trainer.accumulate_grad_batches=2"]
ONE_EXCHANGE = 3  # reduce-scatters: two blocks, and the rest


class Job(NamedTuple):
    keys: list[str]
    memory: float = math.inf  # of a device
    whole_share: float = fsdp.WHOLE_SHARE
    reductions: int | None = None  # reduce-scatters in a step


JOBS = {
    "ddp": Job(ODD),
    "hybrid": Job([*ODD, *FSDP], reductions=ONE_EXCHANGE),
    "hybrid, resharding": Job([*ODD, *FSDP], whole_share=-1, reductions=2 * ONE_EXCHANGE),
    "over both nodes": Job([*ODD, *FSDP], memory=1),
    "unet, ddp": Job([*UNET, "trainer.accumulate_grad_batches=2"]),
    "unet, hybrid": Job([*UNET, *FSDP]),
}
RESUMED = {"ddp": "ddp", "hybrid": "hybrid", "ddp as hybrid": "ddp"}  # the run that each starts from


def config_of(shards, keys):
    return build_config(read_keys("demo", train_arguments(shards, "", *keys)[4:]))


def run_jobs(shards, folder, layout):
    for name, job in JOBS.items():
        with (
            mock.patch.object(objective, "device_memory", return_value=job.memory),
            mock.patch.object(fsdp, "WHOLE_SHARE", job.whole_share),
            Traffic() if job.reductions else nullcontext() as traffic,
        ):
            training.train(config_of(shards, job.keys), Run(folder / name), layout)
        if job.reductions:
            assert traffic.calls["scatter"] == 4 * job.reductions
    for name, source in RESUMED.items():
        run = Run(folder / f"{name}, resumed")
        if ranks.rank() == 0:
            shutil.copytree(folder / source, run.path, ignore=shutil.ignore_patterns("step-00000004*"))
        training.train(config_of(shards, JOBS[name.split()[-1]].keys), run, layout)
    model = assemble(config_of(shards, FSDP), Run(folder / "none")).model
    assert {p.is_meta for p in model.parameters()} == {ranks.rank() > 0}


def main(shards, folder):
    rank = int(os.environ["RANK"])
    os.environ.update(LOCAL_WORLD_SIZE="2", LOCAL_RANK=str(rank % 2), GROUP_RANK=str(rank // 2))
    training.write_report = lambda run: None
    with processes.joined(Trainer(accelerator="cpu")) as layout:
        run_jobs(shards, folder, layout)


@pytest.fixture(scope="module")
def folder(tiny_shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    launcher = [*torchrun(4), "-m", "tests.cluster.test_two_nodes"]
    spawn(tiny_shards, folder, launcher=launcher, cwd=Path(__file__).parents[2])
    return folder


@pytest.fixture(scope="module")
def alone(tiny_shards, tmp_path_factory):
    return train(tiny_shards, tmp_path_factory.mktemp("alone") / "run", *ODD)


@pytest.mark.parametrize(
    "name", ["ddp", "hybrid", "hybrid, resharding", "over both nodes", "ddp as hybrid, resumed"]
)
def test_they_train_what_one_rank_does(folder, alone, name):
    run = Run(folder / name)
    assert_equal_to_rounding(run, alone)
    for key in ("train/loss", "train/gradient_norm", "val/loss"):
        assert curve(run, key) == pytest.approx(curve(alone, key), rel=1e-4)


@pytest.mark.parametrize("name", ["ddp", "hybrid"])
def test_a_resume_is_exact(folder, name):
    assert_identical(Run(folder / f"{name}, resumed"), Run(folder / name))


def test_gathering_in_bfloat16_rounds_nothing_that_autocast_would_not(folder):
    sharded = Run(folder / "unet, hybrid")
    whole = Run(folder / "unet, ddp")
    for key in ("train/loss", "train/gradient_norm"):
        assert curve(sharded, key) == pytest.approx(curve(whole, key), rel=1e-3)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
