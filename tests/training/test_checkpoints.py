"""Checkpoints in shards: written behind training, whole or absent, and read only as far as is needed."""

import hashlib
import shutil
import threading
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import scoresteer as ss
from scoresteer.errors import Damaged
from scoresteer.files import remove
from scoresteer.networks import checkpoints
from scoresteer.networks.checkpoints import shards
from scoresteer.networks.checkpoints.snapshot import MOST_WRITERS, SMALL, Key, Snapshot, assign
from scoresteer.records.run import Run
from tests.support import (
    assert_identical,
    cli,
    during_step,
    read_checkpoint,
    run_as_two_ranks,
    shard_of,
    train,
    write_checkpoint,
)


def test_training_goes_on_during_a_save_and_does_not_change_it(tiny_shards, tiny_run, tmp_path, monkeypatch):
    may_write = threading.Event()
    write = shards.write
    seen = []

    def held_back(*arguments):
        assert may_write.wait(120)
        return write(*arguments)

    def release():
        seen.append(Run(tmp_path).checkpoints())
        may_write.set()

    monkeypatch.setattr(shards, "write", held_back)
    with during_step(6, release):
        run = train(tiny_shards, tmp_path, "checkpoint.keep=9")
    assert seen == [{}]
    for step in (12, 8, 6):
        remove(run.checkpoint(step))
    assert list(run.checkpoints()) == [4]
    assert_identical(train(tiny_shards, tmp_path), tiny_run)


def test_no_save_waits_for_its_buffers_to_be_made(tiny_shards, tmp_path, monkeypatch):
    makers = []
    allocate = Snapshot.allocate

    def watched(snapshot):
        before = len(snapshot._buffers)
        allocate(snapshot)
        if len(snapshot._buffers) > before:
            makers.append(threading.current_thread())

    monkeypatch.setattr(Snapshot, "allocate", watched)
    assert len(train(tiny_shards, tmp_path, "evaluation.every=0").checkpoints()) > 1
    assert len(makers) == 1 and makers[0] is not threading.main_thread()


def test_a_failed_save_stops_the_run_before_the_next_one_is_due(tiny_shards, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError("no entry")

    monkeypatch.setattr(shards, "write", refuse)
    job = "checkpoint.every=40", "trainer.max_steps=80", "evaluation.every=0"
    with pytest.raises(ss.UserError, match=r"Could not write .*step-00000040.pt: no entry"):
        train(tiny_shards, tmp_path, *job)
    assert Run(tmp_path).read_status()["step"] < 80 and not list(tmp_path.glob("checkpoints/*"))


def test_sampling_reads_one_ema_alone(run_copy, tmp_path, monkeypatch):
    read = set()
    digest = hashlib.file_digest
    safe_open = safetensors.safe_open
    monkeypatch.setattr(hashlib, "file_digest", lambda file, *a: read.add(str(file.name)) or digest(file, *a))
    monkeypatch.setattr(safetensors, "safe_open", lambda path, *a: read.add(str(path)) or safe_open(path, *a))
    ss.load(run_copy.path)
    assert read == {str(shard_of(run_copy.checkpoint(12), "ema"))}


def test_an_ema_that_is_read_later_is_verified_then(run_copy):
    file = shard_of(run_copy.checkpoint(12), "averages/0.15")
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    ss.load(run_copy.path)
    with pytest.raises(Damaged, match=r"averages/0\.15"):
        ss.load(run_copy.path, ema=0.15)


def test_a_grid_over_emas_outlasts_its_checkpoint(run_copy, monkeypatch):
    from scoresteer.evaluation.grid import Grid

    make = Grid.__init__
    monkeypatch.setattr(Grid, "__init__", lambda *a, **k: (remove(run_copy.checkpoint(12)), make(*a, **k))[1])
    result = ss.evaluate(run_copy.path, scales=[1], ema="all")
    assert result.step == 12 and len({cell.distance for cell in result.cells}) == 3


def test_a_checkpoint_that_is_pruned_once_it_is_verified_says_so(run_copy):
    ema = checkpoints.read(run_copy.checkpoint(12), checkpoints.to_sample)["ema"]
    remove(run_copy.checkpoint(12))
    with pytest.raises(ss.UserError, match="was pruned or moved"):
        dict(ema)


def test_a_file_system_that_refuses_chmod_takes_checkpoints(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError("Operation not permitted")

    monkeypatch.setattr(Path, "chmod", refuse)
    write_checkpoint(tmp_path / "step.pt", {"step": 3, "weights": {"a": torch.ones(())}})
    assert read_checkpoint(tmp_path / "step.pt")["weights"] == {"a": 1}


def test_a_checkpoint_that_cannot_be_deleted_hinders_no_later_job(run_copy, monkeypatch):
    monkeypatch.setattr(shutil, "rmtree", lambda *arguments, ignore_errors: None)
    remove(run_copy.checkpoint(12))
    for _ in range(20):
        [left] = run_copy.path.glob("checkpoints/.*.partial")
        remove(left)


def test_every_flipped_bit_is_harmless_or_counts_as_damage(tmp_path):
    path = tmp_path / "step.pt"
    write_checkpoint(path, {"step": 3, "weights": {"a": torch.arange(5.0), "b": torch.tensor(7)}})
    expected = read_checkpoint(path)
    for file in (path / "checkpoint.json", shard_of(path, "weights")):
        sound = file.read_bytes()
        for position in range(len(sound)):
            flipped = bytearray(sound)
            flipped[position] ^= 1 << position % 8
            file.write_bytes(flipped)
            try:
                found = read_checkpoint(path)
            except Damaged:
                continue
            assert file.suffix == ".json"  # its white space
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
        file.write_bytes(sound)


def test_a_copy_with_stray_files_and_another_name_opens_and_resumes(
    tiny_shards, tiny_run, run_copy, tmp_path
):
    remove(run_copy.checkpoint(12))
    for folder in list(run_copy.checkpoint(8).glob("**/")):
        (folder / "._00000.safetensors").write_bytes(b"\0\5\x16\7")
    cli("export", shutil.copytree(run_copy.checkpoint(8), tmp_path / "best"), "--out", tmp_path / "export")
    assert_identical(train(tiny_shards, run_copy.path), tiny_run)


def test_a_checkpoint_holds_no_pickle_and_is_as_readable_as_its_run(tiny_run):
    files = [path for path in tiny_run.checkpoint(12).rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    assert {path.stat().st_mode for path in files} == {tiny_run.config.stat().st_mode}


def test_the_bytes_are_shared_evenly_by_a_few_writers():
    everyone = {Key("ema", str(k), (0,)): SMALL * (1 + k % 4) for k in range(700)} | {
        Key("ema", "bias", (0,)): 8
    }
    sizes = [everyone | {Key("optimizer", str(rank), (0,)): 4 * SMALL} for rank in range(128)]
    writers = assign(sizes)
    loads = [sum(size for key, size in own.items() if writers[key] == rank) for rank, own in enumerate(sizes)]
    assert writers[Key("ema", "bias", (0,))] == 0
    assert max(loads[:MOST_WRITERS]) < 1.1 * min(loads[:MOST_WRITERS])
    assert set(loads[MOST_WRITERS:]) == {4 * SMALL}


TWO_RANKS = """
import sys, pathlib, pytest, torch, torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from scoresteer.networks import checkpoints
from scoresteer.networks.checkpoints import shards
from scoresteer.networks.checkpoints.restoring import restore
from scoresteer.networks.checkpoints.writer import Writer

store, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
path = pathlib.Path(store).with_name("step.pt")

def state(scale):
    rows = {name: scale * torch.arange(3.0 * n).view(n, 3) for name, n in [("uneven", 5), ("one row", 1)]}
    return {
        "weights": {name: distribute_tensor(value, mesh, [Shard(0)]) for name, value in rows.items()},
        "ema": {str(k): torch.full((2**18,), scale * k + 0.0) for k in range(4)},
        "optimizer": {f"of {rank}": torch.tensor(scale * (rank + 1.0))},
    }

writer = Writer()
writer.start(path, state(1))
writer.finish()
blank = state(0)
for part, tensors in blank.items():
    restore(tensors, checkpoints.read(path)[part], is_whole=part != "optimizer")
    assert all(torch.equal(tensors[name], value) for name, value in state(1)[part].items())

if rank == 1:
    shards.write = lambda *arguments: open("/dev/full", "wb", buffering=0).write(b"x")
writer.start(path.with_name("failed.pt"), state(2))
with pytest.raises(OSError, match="failed.pt: the disk is full"):
    writer.finish()
dist.destroy_process_group()
"""


def test_two_ranks_write_shares_that_one_reads_and_fail_together(tmp_path):
    run_as_two_ranks(TWO_RANKS, tmp_path / "store")
    path = tmp_path / "step.pt"
    assert not list(tmp_path.glob("*failed*"))
    assert [len(safetensors.torch.load_file(file)) for file in path.glob("ema/*")] == [2, 2]
    saved = checkpoints.read(path)
    assert dict(saved["optimizer"]) == {"of 0": 1, "of 1": 2}
    expected = {"uneven": torch.arange(15.0).view(5, 3), "one row": torch.arange(3.0).view(1, 3)}
    torch.testing.assert_close(dict(saved["weights"]), expected)

    by_torch = {name: torch.zeros_like(value) for name, value in expected.items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(by_torch, storage_reader=dcp.HuggingFaceStorageReader(str(path / "weights")))
    torch.testing.assert_close(by_torch, expected)
