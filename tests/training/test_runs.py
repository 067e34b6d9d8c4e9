import os
import resource
import signal
import time

import pytest
import torch

import scoresteer as ss
from scoresteer import signals
from scoresteer.callbacks.retention import to_keep
from scoresteer.evaluation.grid import Grid
from scoresteer.files import copy_tree
from scoresteer.networks import checkpoints
from scoresteer.records import checkpoint_index
from scoresteer.records.run import Run
from scoresteer.settings.job import Checkpoint
from tests.support import (
    as_single_file,
    assert_equal_to_rounding,
    assert_identical,
    cli,
    curve,
    final_state,
    latest_result,
    shard_of,
    train,
)


@pytest.fixture(autouse=True)
def no_signal_yet(monkeypatch):
    monkeypatch.setattr(signals, "received", 0)


def before(monkeypatch, owner, method, action):
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: (action(*arguments), original(*arguments))[1])


def interrupted(shards, out, step, number=signal.SIGTERM, overrides=()):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(signals.Stopped):
        patch.setattr(signals, "received", 0)
        send = lambda module, *_: module.global_step == step - 1 and os.kill(os.getpid(), number)  # noqa: E731
        before(patch, ss.ConditionalDSM, "training_step", send)
        train(shards, out, *overrides)
    return Run(out)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_interrupted_equals_uninterrupted(tiny_shards, tiny_run, tmp_path, number):
    run = interrupted(tiny_shards, tmp_path, 5, number)
    assert max(run.checkpoints()) == 5 and run.read_status()["state"] == "stopped"
    identity = run.describe()["id"]
    assert_identical(train(tiny_shards, tmp_path), tiny_run)
    assert run.describe()["id"] == identity
    assert curve(run, "val/loss") == curve(tiny_run, "val/loss") and list(curve(run, "val/loss")) == [
        4,
        8,
        12,
    ]
    assert list(curve(run, "train/loss")) == [2, 4, 6, 8, 10, 12]


def test_resume_is_exact_with_a_unet_dropout_layers_flips_and_accumulation(tiny_shards, tmp_path):
    job = ["model.backbone=unet", "model.unet={widths: [16, 32], blocks: 1, dropout: 0.2}", "data.flip=true"]
    job += ["trainer.accumulate_grad_batches=2", "trainer.max_steps=6", "evaluation.every=0"]
    interrupted(tiny_shards, tmp_path / "a", 3, overrides=job)
    assert_identical(train(tiny_shards, tmp_path / "a", *job), train(tiny_shards, tmp_path / "b", *job))


@pytest.mark.parametrize(
    "option", ["trainer.accumulate_grad_batches=4", "execution.checkpoint_activations=true"]
)
def test_saving_memory_changes_nothing(tiny_shards, tiny_run, tmp_path, option):
    run = train(tiny_shards, tmp_path, option, "evaluation.every=0")
    assert_equal_to_rounding(run, tiny_run)
    for key in ("train/loss", "train/lr", "train/gradient_norm", "val/loss"):
        assert curve(run, key) == pytest.approx(curve(tiny_run, key), rel=1e-4)


def test_a_stopped_grid_keeps_its_cells_and_is_finished(tiny_shards, tiny_run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(signals.Stopped):
        patch.setattr(signals, "received", 0)
        before(patch, Grid, "_add_cell", lambda *a: a[3].scale == 3 and os.kill(os.getpid(), signal.SIGTERM))
        train(tiny_shards, tmp_path)
    (partial,) = Run(tmp_path).results()
    assert (partial.step, partial.missing, max(Run(tmp_path).checkpoints())) == (6, [3], 6)
    results = train(tiny_shards, tmp_path).results()
    assert results[0].cells[0].seconds == partial.cells[0].seconds  # so it was not drawn again
    assert [c.distance for r in results for c in r.cells] == [
        c.distance for r in tiny_run.results() for c in r.cells
    ]


def test_nan_stops_the_run_and_spares_the_last_good_checkpoint(tiny_shards, tiny_run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ss.UserError, match="NaN"):
        before(
            patch, ss.ConditionalDSM, "losses", lambda m, _, x, *__: m.global_step >= 5 and x.fill_(torch.nan)
        )
        train(tiny_shards, tmp_path, "trainer.log_every_n_steps=100")
    assert list(Run(tmp_path).checkpoints()) == [4] and Run(tmp_path).read_status()["state"] == "failed"
    assert_identical(train(tiny_shards, tmp_path), tiny_run)


def test_a_time_budget_ends_the_run_and_sets_the_rate(tiny_shards, tmp_path, monkeypatch):
    clock = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: clock.__setitem__(0, clock[0] + 1e-6) or clock[0])
    before(monkeypatch, ss.ConditionalDSM, "losses", lambda module, *_: clock.__setitem__(0, clock[0] + 10))
    job = [
        "trainer.max_steps=null",
        "trainer.max_time=00:01:40",
        "trainer.log_every_n_steps=1",
        "optimizer.lr=0.01",
    ]
    job += ["evaluation.every=0", "trainer.val_check_interval=100", "optimizer.decay=0.5"]
    interrupted(tiny_shards, tmp_path, 4, overrides=job)
    rates = curve(train(tiny_shards, tmp_path, *job), "train/lr")
    assert list(rates) == list(range(1, 11))
    assert [rates[step] for step in (5, 7, 10)] == pytest.approx([0.01, 0.008, 0.002], abs=1e-5)
    assert max(train(tiny_shards, tmp_path, *job).checkpoints()) == 10


def test_a_finished_run_stays_as_it_is_and_can_be_extended(tiny_shards, tiny_run, run_copy):
    assert_identical(train(tiny_shards, run_copy.path), tiny_run)
    assert run_copy.results() == tiny_run.results()
    assert final_state(train(tiny_shards, run_copy.path, "trainer.max_steps=14"))["step"] == 14


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["seed=1", "data.batch_size=4"], r"data.batch_size \(8 -> 4\), seed \(0 -> 1\)"),
        (["model.transformer.depth=3"], "model.transformer.depth"),
        (["trainer.max_steps=8"], "past trainer.max_steps=8"),
        (["data.path=bundled:fashion-mnist", "evaluation.every=0"], "other images"),
    ],
)
def test_a_corrupting_change_is_refused(tiny_shards, tiny_run, run_copy, overrides, message):
    with pytest.raises(ss.UserError, match=message):
        train(tiny_shards, run_copy.path, *overrides)
    assert run_copy.config.read_text() == tiny_run.config.read_text()


def test_a_folder_of_the_users_own_files_is_not_overwritten(tiny_shards, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(ss.UserError, match="is no run"):
        train(tiny_shards, tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_two_jobs_cannot_write_one_run(tiny_shards, run_copy, monkeypatch):
    monkeypatch.setattr("scoresteer.records.run.LOCK_PATIENCE", 0.1)
    with run_copy.locked("train"), pytest.raises(ss.UserError, match="Another `train` job"):
        train(tiny_shards, run_copy.path)


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:90_000] + b"xx" + b[90_002:]]
)
@pytest.mark.parametrize("single_file", [False, True])
def test_a_damaged_checkpoint_is_reported_and_passed_over(
    tiny_shards, tiny_run, run_copy, caplog, damage, single_file
):
    newest = run_copy.checkpoint(12)
    if single_file:
        as_single_file(newest)
    file = newest if single_file else shard_of(newest, "optimizer")
    file.write_bytes(damage(file.read_bytes()))
    assert_identical(train(tiny_shards, run_copy.path), tiny_run)
    assert f"{newest} is damaged" in caplog.text and newest.with_suffix(".damaged").exists()
    assert curve(run_copy, "train/loss") == curve(tiny_run, "train/loss")


def test_with_every_checkpoint_damaged_the_run_does_not_start_over(tiny_shards, run_copy):
    for path in run_copy.checkpoints().values():
        (path / "checkpoint.json").write_bytes(b"")
    with pytest.raises(ss.UserError, match="Every checkpoint"):
        train(tiny_shards, run_copy.path)


def test_a_write_that_the_disk_refuses_fails_loudly_and_keeps_what_was_there(tiny_shards, tiny_run, run_copy):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (shard_of(run_copy.checkpoint(12), "ema").stat().st_size // 2, limits[1])
    )
    try:
        with pytest.raises(ss.UserError, match=r"Could not write .*step-00000014.pt.*File too large"):
            train(tiny_shards, run_copy.path, "trainer.max_steps=14", "checkpoint.keep=1")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(run_copy.path.glob("checkpoints/*")) == list(run_copy.checkpoints().values())
    assert_identical(run_copy, tiny_run)


def test_checkpoints_run_no_code_and_carry_their_version(tiny_run, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"format_version": 1, "step": Trap()}, tmp_path / "trap.pt")
    with pytest.raises(checkpoints.Damaged):
        ss.load(tmp_path / "trap.pt")
    assert not (tmp_path / "sprung").exists()
    copy_tree(tiny_run.checkpoint(12), tmp_path / "later.pt")
    index = checkpoint_index.read(tmp_path / "later.pt")
    index.values["format_version"] += 1
    checkpoint_index.write(tmp_path / "later.pt", index)
    with pytest.raises(ss.UserError, match="Upgrade scoresteer"):
        ss.load(tmp_path / "later.pt")


def test_retention(tiny_run):
    result = tiny_run.results()[0]
    cell = lambda distance: [result.cells[0].model_copy(update={"distance": distance})]  # noqa: E731
    results = [
        result.model_copy(update={"step": s, "cells": cell(d), "scales": [1]})
        for s, d in [(1, 5), (3, 2), (7, 4)]
    ]
    assert to_keep(range(1, 12), results, Checkpoint(keep=2, milestones=4)) == {3, 4, 8, 10, 11}


def test_an_export_is_the_averaged_model_and_hides_the_owners_paths(tiny_shards, tiny_run, tmp_path):
    cli("export", tiny_run.path, "--out", tmp_path)
    torch.testing.assert_close(ss.load(tmp_path).state_dict(), final_state(tiny_run)["ema"], atol=0, rtol=0)
    assert str(tiny_shards) not in (tmp_path / "scoresteer.json").read_text()
    assert f"{latest_result(tiny_run).best.distance:.2f}" in (tmp_path / "README.md").read_text()
