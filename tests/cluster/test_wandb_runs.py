"""Which W&B run a job writes to, what reaches it, and a server that goes away."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from scoresteer.callbacks import wandb as mirror
from scoresteer.records.run import Run
from scoresteer.settings.job import Wandb
from tests.support import cli, files_of, spawn, train, train_arguments, wait_for, wandb_records
from tests.wandb_server import WandbServer

pytestmark = pytest.mark.xdist_group("wandb")
QUICK = ("wandb.mode=offline", "evaluation.every=0")


@pytest.fixture
def server():
    with WandbServer() as server:
        yield server
        server.shutdown()


@pytest.fixture
def online(server, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_IDENTITY_TOKEN_FILE", raising=False)
    for name, value in server.environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    mirror.wandb.teardown()  # it has read the environment


def wandb_ids(run):
    records = [record for folder in run.path.glob("wandb/offline-run-*") for record in wandb_records(folder)]
    return {record["run"]["run_id"] for record in records if "run" in record}


def test_syncing_a_resumed_run_keeps_every_jobs_curves(tiny_shards, tmp_path, server):
    for steps in (4, 8):
        run = train(tiny_shards, tmp_path / "run", *QUICK, f"trainer.max_steps={steps}")
    for folder in sorted(run.path.glob("wandb/offline-run-*")):
        spawn(
            "sync",
            folder,
            launcher=[sys.executable, "-m", "wandb"],
            env=os.environ | server.environment(tmp_path),
            cwd=tmp_path,
        )
    rows = server.rows(run.describe()["id"])
    assert [row["_step"] for row in rows] == list(range(len(rows)))
    assert [row["trainer/global_step"] for row in rows if "train/loss" in row] == [2, 4, 6, 8]


def test_a_copy_gets_its_own_wandb_run(tiny_shards, tmp_path):
    original = train(tiny_shards, tmp_path / "a", *QUICK, "trainer.max_steps=2")
    trained = Run(shutil.copytree(original.path, tmp_path / "b", symlinks=True))
    scored = Run(shutil.copytree(original.path, tmp_path / "c", symlinks=True))
    train(tiny_shards, trained.path, *QUICK, "trainer.max_steps=3")
    cli("nightly", scored.path, "--now")
    assert len({run.describe()["id"] for run in (original, trained, scored)}) == 3
    assert wandb_ids(trained) - wandb_ids(original) == {trained.describe()["id"]}
    assert wandb_ids(scored) - wandb_ids(original) == {scored.describe()["id"] + "-nightly"}


def resumed_id(shards, folder):
    return train(shards, folder, "evaluation.every=0", "trainer.max_steps=1").describe()["id"]


def test_only_a_copy_changes_its_id(tiny_shards, tmp_path):
    first = resumed_id(tiny_shards, tmp_path / "a")
    (tmp_path / "a").rename(tmp_path / "renamed")
    shutil.copytree(tmp_path / "renamed", tmp_path / "a")
    copied = resumed_id(tiny_shards, tmp_path / "a")
    assert first != copied == resumed_id(tiny_shards, tmp_path / "a")
    assert resumed_id(tiny_shards, tmp_path / "renamed") == first
    (tmp_path / "link").symlink_to(tmp_path / "renamed")
    assert resumed_id(tiny_shards, tmp_path / "link") == first
    shutil.copytree(tmp_path / "renamed", tmp_path / "disk/moved")
    shutil.rmtree(tmp_path / "renamed")
    assert resumed_id(tiny_shards, tmp_path / "disk/moved") == first


def test_another_mount_of_a_run_is_no_copy(tiny_shards, tmp_path):
    first = resumed_id(tiny_shards, tmp_path / "disk/run")
    mount = tmp_path / "mount"
    mount.mkdir()
    if subprocess.run(["mount", "--bind", tmp_path / "disk", mount], check=False).returncode:
        pytest.skip("only root may mount")
    try:
        assert resumed_id(tiny_shards, mount / "run") == first
    finally:
        subprocess.run(["umount", "--lazy", mount], check=True)


def holding(secret, run):
    """Return the files that hold the secret, apart from the job's own in slurm/."""
    files = files_of(run.path).items()
    return [name for name, content in files if secret.encode() in content and not name.startswith("slurm/")]


def test_no_token_reaches_wandb_or_a_checkpoint(tiny_shards, tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@b"]
    remote = "https://s3cret:x-oauth-basic@example.invalid/a.git"
    for command in (["init"], ["commit", "--allow-empty", "-m", "a"], ["remote", "add", "origin", remote]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    job = train_arguments(tiny_shards, tmp_path / "run", *QUICK, "slurm.setup=[export TOKEN=s3cret]")
    spawn(*job, cwd=tmp_path, env=os.environ | {"SLURM_JWT": "s3cret", "SLURM_EXPORT_ENV": "TOKEN=s3cret"})
    run = Run(tmp_path / "run")
    assert wandb_ids(run) and holding("s3cret", run) == []


@pytest.mark.parametrize("command", ["nightly", "train"])
def test_the_setup_lines_of_an_old_run_go_no_further(tiny_shards, run_copy, command):
    identity = run_copy.describe()
    identity["config"]["slurm"]["setup"] = ["export TOKEN=s3cret"]
    identity["config"]["wandb"]["mode"] = "offline"
    run_copy.identity.write_text(json.dumps(identity))
    run_copy.config.write_text(json.dumps(identity["config"]))
    if command == "nightly":
        cli("nightly", run_copy.path, "--now")
        assert not any(name.startswith("wandb") for name in holding("s3cret", run_copy))
    else:
        cli("train", run_copy.config, "--out", run_copy.path, "trainer.max_steps=13")
        assert holding("s3cret", run_copy) == []
    assert wandb_ids(run_copy)


def test_an_offline_alert_is_not_delivered(run_copy):
    with mirror.mirrored(run_copy, Wandb(mode="offline"), "nightly") as [logger]:
        assert logger.alert("Regression", "text") is False


@pytest.mark.usefixtures("online")
def test_an_alert_is_delivered_only_to_a_server_that_answers(run_copy, server, monkeypatch):
    monkeypatch.setattr(mirror, "PATIENCE", 3.0)
    with mirror.mirrored(run_copy, Wandb(), "nightly") as [logger]:
        assert logger.alert("Heard", "text")
        wait_for(lambda: server.alerts)
        server.down = True
        assert not logger.alert("Unheard", "text")
        server.down = False
    assert server.alerts == ["Heard"]


@pytest.mark.usefixtures("online")
def test_a_lost_connection_is_reported(run_copy, server, monkeypatch, caplog):
    monkeypatch.setattr(mirror, "HEARTBEAT", 0.1, raising=False)
    monkeypatch.setattr(mirror, "PATIENCE", 3.0)
    with mirror.mirrored(run_copy, Wandb(), "train") as [logger]:
        server.down = True
        logger.log_metrics({"train/loss": 1.0}, 1)
        wait_for(lambda: "connection to W&B is lost" in caplog.text, seconds=60)
    assert f"wandb sync {run_copy.path}/wandb/run-" in caplog.text
