"""What `submit` and `nightly --at` ask SLURM for, and what they make sure of first."""

import json
import re
import shutil

import pytest

import scoresteer as ss
from scoresteer.datamodules.shards import preview, scanning
from scoresteer.launch.slurm.commands import run_command
from scoresteer.networks import hub
from scoresteer.records.run import Run
from tests.cluster.test_job_files import HELD, QUICK, cluster  # noqa: F401
from tests.cluster.test_slurm import submit
from tests.support import cli, tiny_vae

pytestmark = pytest.mark.xdist_group("slurm")


def asked(script):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=(.*)$", script, re.MULTILINE))


def dry_run(*arguments):
    return cli(
        "submit", "imagenet256", "--out", "run", "data.path=shards", "--gpus", 8, *arguments, "--dry-run"
    )


def gigabytes(*arguments):
    return int(asked(dry_run(*arguments))["mem"].removesuffix("G"))


def test_memory_follows_the_model_the_ranks_and_the_workers():
    state = 13.5  # GB in a checkpoint
    assert gigabytes() - gigabytes("--nodes", 4) > 2 * state * 3 / 4
    assert gigabytes("model.transformer.depth=14") < gigabytes() < 256
    assert gigabytes("data.workers=15") - gigabytes("data.workers=7") == 8 * 8
    assert (
        asked(dry_run())["cpus-per-task"] == "8"
        and asked(dry_run("data.workers=14"))["cpus-per-task"] == "16"
    )


def test_what_the_user_asks_for_stands_alone():
    options = asked(dry_run("--directive=--mem-per-gpu=9G", "--directive=--cpus-per-gpu=3"))
    assert not {"mem", "cpus-per-task"} & options.keys()
    assert asked(dry_run("--cpus", 5))["cpus-per-task"] == "5"


def test_a_job_inherits_nothing_of_the_one_that_submits_it(monkeypatch):
    interactive = {
        "SLURM_CPU_BIND": "quiet,mask_cpu:0x3",
        "SLURM_CPU_BIND_LIST": "0x3",
        "SLURM_TRES_PER_TASK": "cpu=2",
        "SLURM_STEP_NUM_TASKS": "4",
        "SLURM_ARRAY_JOB_ID": "7",
        "SLURM_JOB_GPUS": "0",
        "SLURM_MEM_PER_CPU": "100",
    }
    for name, value in (interactive | {"SLURM_CLUSTERS": "big"}).items():
        monkeypatch.setenv(name, value)
    passed = {line.partition("=")[0] for line in run_command("env").splitlines()}
    assert "SLURM_CLUSTERS" in passed and not passed & interactive.keys()


@pytest.mark.usefixtures("cluster")
def test_small_nodes_with_no_memory_configured_still_take_jobs(tiny_shards, tmp_path, caplog):
    run = Run(tmp_path)
    submit(tiny_shards, run.path, *QUICK, HELD, "data.workers=7")
    options = asked(run.script.read_text())
    assert (options["cpus-per-task"], options["mem"]) == ("2", "0G")
    assert "will not give 8 cores" in caplog.text and "all of a node's" in caplog.text
    cli("nightly", run.path)
    assert asked(run.nightly_script.read_text())["mem"] == "0G"
    with pytest.raises(ss.UserError, match="cannot start the job"):
        submit(tiny_shards, tmp_path / "other", *QUICK, "--cpus", 8)


@pytest.mark.usefixtures("cluster")
def test_submit_makes_no_weights_and_reads_few_shards_yet_finds_mistakes(tiny_shards, tmp_path, monkeypatch):
    (foreign := tmp_path / "foreign").mkdir()
    shard = max(tiny_shards.glob("*.tar"), key=lambda path: path.stat().st_size)
    for number in range(20):
        shutil.copy(shard, foreign / f"{number}.tar")
    read = []
    scan = scanning.scan
    monkeypatch.setattr(scanning, "scan", lambda *arguments: read.append(arguments) or scan(*arguments))
    monkeypatch.setattr(preview, "READ_BYTES", 8 * shard.stat().st_size)
    huge = "model.transformer={width: 8192, depth: 16, heads: 64}"  # 100 GB of weights
    submit(foreign, tmp_path / "run", *QUICK, HELD, huge)
    assert len(read) == preview.MOST_READ
    with pytest.raises(ss.UserError, match="text"):
        submit(foreign, tmp_path / "other", *QUICK, huge, "data.conditions=[text]")


@pytest.mark.usefixtures("cluster")
def test_an_objective_that_reads_its_weights_can_be_submitted(tiny_shards, tmp_path):
    (tmp_path / "own.py").write_text(
        "import scoresteer as ss\n"
        "class Own(ss.ConditionalDSM):\n"
        "    def __init__(self, model, **options):\n"
        "        super().__init__(model, **options)\n"
        "        self.start = next(model.parameters()).norm().item()\n"
    )
    submit(tiny_shards, tmp_path / "run", *QUICK, HELD, f"task={tmp_path}/own.py:Own")


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize(("task", "keys"), [("classifier", []), ("ddpo", ["reward=jpeg"]), ("lora", [])])
def test_a_task_with_a_base_can_be_submitted(tiny_run, tmp_path, task, keys):
    cli(
        "submit",
        task,
        "--out",
        tmp_path,
        f"base={tiny_run.path}",
        "evaluation.features=classifier",
        *keys,
        HELD,
    )
    assert Run(tmp_path).read_status()["state"] == "submitted"


def test_shards_on_the_hub_keep_its_client_online():
    assert "HF_HUB_OFFLINE=1" in dry_run()
    assert "HF_HUB_OFFLINE" not in dry_run("data.path=hf://datasets/someone/shards")
    with pytest.raises(ss.UserError, match="hf:// shards"):
        dry_run("data.path=hf://datasets/someone/shards", "--setup", "export HF_HUB_OFFLINE=1")


@pytest.fixture
def hub_vae(tmp_path, monkeypatch):
    """Gives the folder of someone/vae in an offline cache, which has it at one commit."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub, "_revisions", {})
    repository = tmp_path / "hub" / "models--someone--vae"
    tiny_vae().save_pretrained(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    return repository


@pytest.mark.usefixtures("cluster")
def test_a_job_and_its_night_load_the_revision_that_was_fetched(hub_vae, tiny_shards, tmp_path):
    keys = [*QUICK, "data.autoencoder=someone/vae", "model.transformer.patch=2"]
    run = Run(tmp_path / "run")
    submit(tiny_shards, run.path, *keys, HELD)
    (hub_vae / "refs" / "main").write_text("b" * 40)  # of which nothing is here
    cli("train", run.frozen, "--out", run.path)
    hub._revisions.clear()
    assert len(json.loads(cli("nightly", run.path, "--now", "--json"))) == 1

    with pytest.raises(ss.UserError, match="Cannot load the autoencoder"):
        submit(tiny_shards, tmp_path / "other", *keys, f"pins.autoencoder_revision=someone/vae@{'c' * 40}")
