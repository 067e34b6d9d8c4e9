"""Runs whose files are damaged, unreadable or away."""

import errno
import hashlib
import io
import json
import os
import random
import shutil
import signal
import zipfile
from pathlib import Path

import pytest
import torch

import scoresteer as ss
from scoresteer import signals
from scoresteer.networks import checkpoints
from scoresteer.networks.checkpoints import single_file
from scoresteer.records.run import Run
from tests.support import as_single_file, assert_identical, cli, curve, during_step, files_of, shard_of, train

NO_MEMORY = "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes."


def crash():
    raise RuntimeError("a lost node")


def old_run(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "formats/version-2", tmp_path / "old")
    return Run(folder / "transformer")


@pytest.mark.parametrize("away", ["deleted", "empty", "dangling"])
def test_a_run_whose_checkpoints_are_away_does_not_start_over(tiny_shards, run_copy, tmp_path, away):
    folder = run_copy.path / "checkpoints"
    folder.rename(tmp_path / "scratch")
    if away == "empty":
        folder.mkdir()
    if away == "dangling":
        folder.symlink_to(tmp_path / "unmounted")
    before = files_of(run_copy.path)
    with pytest.raises(ss.UserError, match=r"checkpoints.*Mount"):
        train(tiny_shards, run_copy.path, "optimizer.lr=1e-4")
    assert files_of(run_copy.path) == before
    with pytest.raises(ss.UserError, match="Mount"):
        ss.load(run_copy.path)


def test_the_one_checkpoint_of_a_stop_signal_is_missed_too(tiny_shards, tmp_path):
    with during_step(3, lambda: os.kill(os.getpid(), signal.SIGTERM)), pytest.raises(signals.Stopped):
        train(tiny_shards, tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / "status.json").unlink()
    with pytest.raises(ss.UserError, match="Mount"):
        train(tiny_shards, tmp_path)


def test_an_old_run_whose_checkpoints_are_away_does_not_start_over(tmp_path, monkeypatch):
    run = old_run(tmp_path)
    monkeypatch.chdir(run.path.parent)
    shutil.rmtree(run.path / "checkpoints")
    with pytest.raises(ss.UserError, match="Mount"):
        cli("train", run.config, "--out", run.path)


@pytest.mark.parametrize("lost", [None, "run.json"])
def test_a_run_that_died_before_its_first_checkpoint_restarts(tiny_shards, tiny_run, tmp_path, lost):
    with during_step(4, crash), pytest.raises(RuntimeError, match="a lost node"):
        train(tiny_shards, tmp_path)
    if lost:
        (tmp_path / lost).unlink()
    run = train(tiny_shards, tmp_path)
    assert_identical(run, tiny_run)
    assert curve(run, "train/loss") == curve(tiny_run, "train/loss")


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError(NO_MEMORY),
        RuntimeError("PytorchStreamReader failed reading zip archive: allocation failed"),
        RuntimeError("can't start new thread"),
        MemoryError(),
        PermissionError(errno.EACCES, "Permission denied"),
    ],
)
@pytest.mark.parametrize("older", [False, True])
def test_a_failure_to_load_sets_no_sound_checkpoint_aside(tiny_shards, run_copy, monkeypatch, error, older):
    reader = (torch, "load") if older else (hashlib, "file_digest")
    if older:
        as_single_file(run_copy.checkpoint(12))

    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(*reader, fail)
    before = files_of(run_copy.path)
    with pytest.raises((type(error), ss.UserError), match=str(error)[-12:] or None):
        train(tiny_shards, run_copy.path)
    assert files_of(run_copy.path) == before


def test_a_read_that_the_disk_fails_is_no_damage(run_copy, monkeypatch):
    """zipfile reports an I/O error at the end of a file as "File is not a zip file"."""

    class FailingDisk(io.FileIO):
        def readinto(self, buffer):
            raise OSError(errno.EIO, "Input/output error")

    class Watched(single_file._WatchedFile, FailingDisk):
        pass

    as_single_file(run_copy.checkpoint(12))
    monkeypatch.setattr(single_file, "_WatchedFile", Watched)
    with pytest.raises(ss.UserError, match=r"Could not read .*Input/output") as caught:
        checkpoints.newest_sound(run_copy)
    assert not isinstance(caught.value, checkpoints.Damaged)


def test_setting_aside_destroys_nothing(tiny_shards, run_copy):
    for junk in (b"first", b"second"):
        shard_of(run_copy.checkpoint(12), "weights").write_bytes(junk)
        before = files_of(run_copy.path)
        train(tiny_shards, run_copy.path, "trainer.max_steps=12")
        after = files_of(run_copy.path).values()
        kept = [
            content for name, content in before.items() if name.startswith(("checkpoints", "evaluations"))
        ]
        assert all(content in after for content in kept)
        assert set(before["metrics.jsonl"].splitlines()) <= set(b"\n".join(after).splitlines())
    assert len(list(run_copy.evaluations.glob("*.stale*"))) == 4


def test_a_flipped_bit_in_a_single_file_is_harmless_or_counts_as_damage(tmp_path):
    path = tmp_path / "step.pt"
    weights = {"a": torch.arange(5.0) + 1, "b": torch.full((3,), 7.0)}
    expected = {"format_version": 2, "step": 3, "weights": weights}
    torch.save(expected, path)
    sound = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        directory = archive.start_dir
    flips = [(position, random.Random(position).randrange(8)) for position in range(directory)]
    flips += [(position, bit) for position in range(directory, len(sound)) for bit in range(8)]
    for position, bit in flips:
        flipped = bytearray(sound)
        flipped[position] ^= 1 << bit
        path.write_bytes(flipped)
        try:
            found = checkpoints.read(path)
        except checkpoints.Damaged:
            continue
        torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=f"byte {position}, bit {bit}")


def use(run, shards, tmp_path):
    """Run each command that reads the folder."""
    status = json.loads(cli("status", run.path, "--json"))
    assert (status["state"], status["step"], status["best"]["step"]) == ("finished", 12, 12)
    cli("sample", run.path, "--out", tmp_path / "samples", "--n", 2, "--steps", 1)
    cli("evaluate", run.path, "--scales", "1,3")
    assert max(train(shards, run.path, "trainer.max_steps=14", "evaluation.every=0").checkpoints()) == 14


def test_junk_in_the_metrics_costs_only_its_own_lines(tiny_shards, tiny_run, run_copy, tmp_path):
    first, *rest = run_copy.metrics.read_bytes().splitlines(keepends=True)
    junk = [
        b"\xff\xfe\n",
        b"[1]\n",
        b"{}\n",
        b'{"step": "x"}\n',
        b'{"step": 1, "train/loss": "x"}\n',
        b"\0" * 99,
    ]
    run_copy.metrics.write_bytes(b"".join([first, *junk, *rest, b'{"step": 12, "tr\0\0']))
    use(run_copy, tiny_shards, tmp_path)
    assert run_copy.history()[: len(tiny_run.history())] == tiny_run.history()


@pytest.mark.parametrize("junk", [b"", b"[]", b'{"state": "running", "step": "x"}'])
def test_a_damaged_status_is_derived(tiny_shards, run_copy, tmp_path, junk):
    run_copy.status.write_bytes(junk)
    use(run_copy, tiny_shards, tmp_path)
    assert json.loads(run_copy.status.read_bytes())["step"] == 14


def test_stray_files_are_passed_over(tiny_shards, run_copy, tmp_path):
    for folder in [run_copy.path, *run_copy.path.glob("**/")]:
        (folder / ".nfs000000000001").write_bytes(b"\0")
    (run_copy.path / "checkpoints/step-99.pt").touch()
    use(run_copy, tiny_shards, tmp_path)


@pytest.mark.parametrize("junk", [None, b"\0" * 50, b'{"format_version": 2}'], ids=["gone", "NUL", "cut"])
def test_run_json_is_made_again(tiny_shards, tmp_path, junk):
    run = train(tiny_shards, tmp_path / "run")
    before = run.describe()
    path = run.identity
    path.unlink()
    if junk:
        path.write_bytes(junk)
    cli("sample", run.path, "--out", tmp_path / "first", "--n", 1, "--steps", 1)
    after = json.loads(path.read_bytes())
    assert all(after[key] == before[key] for key in ("id", "data", "config", "signature"))
    assert not junk or (run.path / "run.json.damaged").read_bytes() == junk
    use(run, tiny_shards, tmp_path)


def test_an_edited_config_does_not_pass_for_the_runs_when_run_json_is_lost(run_copy):
    run_copy.config.write_text(run_copy.config.read_text().replace("\nseed: 0", "\nseed: 5"))
    run_copy.identity.unlink()
    with pytest.raises(ss.UserError, match=r"seed \(0 -> 5\)"):
        cli("train", run_copy.config, "--out", run_copy.path)


def test_an_old_runs_run_json_is_made_again(tmp_path, monkeypatch):
    run = old_run(tmp_path)
    monkeypatch.chdir(run.path.parent)
    before = run.describe()
    (run.path / f"wandb/offline-run-20260101_120000-{before['id']}").mkdir(parents=True)
    run.identity.write_bytes(b"")
    after = run.describe()
    assert (after["id"], after["data"]) == (before["id"], before["data"])
    del before["config"]["slurm"]["setup"]
    assert after["config"] == before["config"]
    cli("train", run.config, "--out", run.path, "trainer.max_steps=9", "evaluation.every=0")
    assert max(run.checkpoints()) == 9


def test_a_lower_rate_after_a_stop_at_a_high_loss_resumes_from_good_weights(tiny_shards, run_copy, caplog):
    job = ["evaluation.every=0", "trainer.max_steps=40"]
    with during_step(30, lambda: os.kill(os.getpid(), signal.SIGTERM)), pytest.raises(signals.Stopped):
        train(tiny_shards, run_copy.path, *job, "optimizer.lr=3")
    train(tiny_shards, run_copy.path, *job)
    assert "at step 12" in caplog.text and max(curve(run_copy, "train/loss").values()) < 2
