"""Real processes over gloo."""

import json
import shutil

import pytest
import torch

import scoresteer as ss
from scoresteer.files import cache_dir, remove
from scoresteer.records.run import Run
from tests.cluster.soak import all_faults, soak
from tests.support import (
    assert_equal_to_rounding,
    assert_identical,
    cli,
    curve,
    final_state,
    run_as_two_ranks,
    spawn,
    torchrun,
    train,
    train_arguments,
)


def figures(run):
    cells = [cell for result in run.results() for cell in result.cells]
    assert cells
    return [value for cell in cells for value in (cell.distance, cell.score, cell.agreement)]


def assert_same_job(run, one):
    assert_equal_to_rounding(run, one)
    for key in ("train/loss", "train/gradient_norm", "val/loss"):
        assert curve(run, key) == pytest.approx(curve(one, key), rel=1e-4)
    assert figures(run) == pytest.approx(figures(one), rel=1e-3)


def rewound(run, step):
    for later, path in run.checkpoints().items():
        if later > step:
            remove(path)
    return run


def test_two_ranks_equal_one_and_the_run_moves_to_one_and_to_four(tiny_shards, tiny_run, tmp_path):
    run = Run(tmp_path)
    spawn(*train_arguments(tiny_shards, run.path, "trainer.devices=2", "checkpoint.keep=9"))
    assert_same_job(run, tiny_run)
    train(tiny_shards, rewound(run, 4).path, "checkpoint.keep=9")
    launcher = [*torchrun(4), "-m", "scoresteer"]
    done = spawn(*train_arguments(tiny_shards, rewound(run, 8).path), launcher=launcher)
    assert "Resuming from step 8" in done.stderr and done.stdout.count("← best") == 1
    assert_same_job(run, tiny_run)


def test_fsdp_trains_scores_resumes_and_exports(tiny_shards, tiny_run, tmp_path):
    run = Run(tmp_path / "run")
    job = ["trainer.devices=2", "trainer.strategy=fsdp", "execution.checkpoint_activations=true"]
    spawn(*train_arguments(tiny_shards, run.path, *job))
    assert_same_job(run, tiny_run)
    resumed = rewound(Run(shutil.copytree(run.path, tmp_path / "resumed")), 8)
    spawn(*train_arguments(tiny_shards, resumed.path, *job))
    assert_identical(resumed, run)
    cli("export", run.path, "--out", tmp_path / "export")
    torch.testing.assert_close(ss.load(tmp_path / "export").state_dict(), final_state(run)["ema"])


PATIENT_MESH = """
import sys, torch, torch.distributed as dist
from scoresteer import ranks
from scoresteer.optim.owners import mesh_of
from scoresteer.watchdog.watch import watching

store, rank = sys.argv[1], int(sys.argv[2])
cpu = torch.device("cpu")
dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2, timeout=ranks.PATIENCE)
with watching(600, rank):
    groups = mesh_of(cpu, 2).get_all_groups()
assert [group._get_backend(cpu).options._timeout for group in groups] == [ranks.PATIENCE] * 2
dist.barrier()
dist.destroy_process_group()
"""


def test_the_exchanges_of_muon_and_fsdp_leave_a_slow_rank_to_the_watchdog(tmp_path):
    run_as_two_ranks(PATIENT_MESH, tmp_path / "store")


def test_three_ranks_score_as_one_from_a_cold_cache(tiny_run, tmp_path):
    options = ["--reference-size", 50, "--batch-size", 4, "--json"]  # 13 samples: one rank has a chunk more
    three = json.loads(
        spawn("evaluate", tiny_run.path, "--out", tmp_path / "3", "--devices", 3, *options).stdout
    )
    for path in cache_dir("references").glob("*-50-*"):
        path.unlink()
    one = json.loads(cli("evaluate", tiny_run.path, "--out", tmp_path / "1", *options))
    assert three["protocol"] == one["protocol"]
    assert figures(Run(tmp_path / "3")) == pytest.approx(figures(Run(tmp_path / "1")), rel=1e-4)


def test_a_short_soak(tiny_shards, tmp_path):
    soak(tiny_shards, tmp_path, all_faults(can_fill_disk=False)[:3], steps=100)
    assert "Resuming from step" in (tmp_path / "faulty.log").read_text()
    assert_identical(Run(tmp_path / "faulty"), Run(tmp_path / "whole"))
