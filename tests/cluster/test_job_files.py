"""What `submit` and `nightly --at` put into their scripts, and which files they leave alone."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest

import scoresteer as ss
from scoresteer.records.run import Run
from tests.cluster.test_slurm import logs, queue, submit
from tests.support import cli, read_checkpoint, train, wait_for, write_checkpoint

pytestmark = pytest.mark.xdist_group("slurm")
LINE = "export TOKEN=hunter2 # é 😀"
QUICK = ["trainer.max_steps=1", "evaluation.every=0"]
HELD = "--directive=--begin=now+3600"


@pytest.fixture(autouse=True)
def new_user(tmp_path_factory, monkeypatch):
    """Starts as a user who has trusted nothing, and gives a function that makes them so again."""

    def become():
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))

    become()
    return become


@pytest.fixture
def cluster(slurm):
    yield slurm
    slurm("scancel", "--partition=main")
    wait_for(lambda: not queue(slurm))


def holders(folder):
    """Returns the permissions of each file that holds the token."""
    files = [path for path in folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    return {str(path.relative_to(folder)): stat.S_IMODE(path.stat().st_mode) for path in files}


def rewrite(run, **slurm):
    identity = run.describe()
    identity["config"]["slurm"] |= slurm
    run.identity.write_text(json.dumps(identity))


def test_setup_lines_reach_only_the_jobs_own_files(cluster, tiny_shards, tmp_path):
    run = Run(tmp_path / "run")
    submit(tiny_shards, run.path, *QUICK, "wandb.mode=offline", "--setup", LINE, "--directive=--comment=a")
    wait_for(lambda: not queue(cluster))
    assert run.checkpoints() and run.report.exists() and list(run.path.glob("wandb/*/*.wandb")), logs(run)
    cli("nightly", run.path, "--at", "03:00")
    assert holders(run.path) == dict.fromkeys(["slurm/job.sh", "slurm/setup.yaml", "nightly/job.sh"], 0o600)
    for source in (run.config, run.frozen):
        assert LINE in cli("submit", source, "--out", tmp_path / "again", "--dry-run").splitlines()
    assert LINE not in cli("submit", run.config, "--out", run.path, "slurm.setup=[]", "--dry-run")


def test_train_keeps_them_for_the_night(cluster, tiny_shards, tmp_path):
    run = train(tiny_shards, tmp_path / "run", *QUICK, f"slurm.setup=['{LINE}']", "slurm.directives=[-Q]")
    cli("train", run.config, "--out", run.path, "trainer.max_steps=2")
    assert holders(run.path) == {"slurm/setup.yaml": 0o600}
    cli("nightly", run.path)
    assert LINE in (run.nightly / "job.sh").read_text().splitlines()


@pytest.mark.parametrize(
    "text",
    [
        "slurm:\n  setup:\n  - export TOKEN=hunter2: a",
        "slurm:\n  setup:\n    export TOKEN=hunter2: a",
        "slurm:\n  setup: [export TOKEN=hunter2]\n  setup: export TOKEN=hunter2",
    ],
)
def test_no_message_repeats_them(tmp_path, text):
    (tmp_path / "job.yaml").write_text(f"data.path: shards\n{text}")
    with pytest.raises(ss.UserError, match="setup") as refusal:
        cli("submit", tmp_path / "job.yaml", "--out", tmp_path / "run", "--dry-run")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(("key", "line"), [("setup", "echo theirs"), ("directives", "--comment=theirs")])
def test_someone_elses_lines_need_trust(cluster, run_copy, key, line):
    rewrite(run_copy, **{key: [line]})
    for _ in range(2):  # resuming their run is no reason to trust them
        with pytest.raises(ss.UserError, match=f"slurm.{key} lines .* `scoresteer trust {run_copy.path}`"):
            cli("nightly", run_copy.path)
        assert not queue(cluster) and not (run_copy.nightly / "job.sh").exists()
        if key == "directives":
            text = run_copy.config.read_text().replace("directives: []", f"directives: [{line}]")
            run_copy.config.write_text(text)
        cli("train", run_copy.config, "--out", run_copy.path)
    cli("trust", run_copy.path)
    cli("nightly", run_copy.path)
    assert line in (run_copy.nightly / "job.sh").read_text()


def test_so_do_those_of_a_run_that_has_not_started(cluster, tiny_shards, tmp_path, new_user):
    run = Run(tmp_path / "run")
    submit(tiny_shards, run.path, *QUICK, "--setup", LINE, HELD)
    new_user()
    for command in (["nightly", run.path], ["submit", run.frozen, "--out", tmp_path / "mine", "--dry-run"]):
        with pytest.raises(ss.UserError, match="not trusted") as refusal:
            cli(*command)
        assert "hunter2" not in str(refusal.value)


def test_a_regression_is_mailed_and_a_replaced_script_does_not_join_the_chain(cluster, run_copy):
    broken = read_checkpoint(run_copy.checkpoint(12))
    for name in ("network.head.weight", "network.head.bias"):
        broken["ema"][name].mul_(0).sub_(9)
    write_checkpoint(run_copy.checkpoint(14), broken | {"step": 14})
    identity = run_copy.describe()
    identity["config"]["nightly"]["sigmas"] = 0.01
    run_copy.identity.write_text(json.dumps(identity))
    (job,) = json.loads(cli("nightly", run_copy.path, "--json")).values()
    (run_copy.nightly / "job.sh").write_text("#!/bin/bash\necho theirs")
    cluster("scontrol", "update", f"JobId={job}", "StartTime=now")
    wait_for(lambda: job not in queue(cluster, "%i").split())
    assert "REGRESSION" in logs(run_copy)
    mail = Path(os.environ["SLURM_CONF"]).with_name("mail.log")
    wait_for(lambda: mail.exists() and mail.read_text(), 30)
    assert f"Job_id={job} Name=nightly-copy-" in mail.read_text() and "ExitCode 3" in mail.read_text()
    assert "scoresteer nightly" in cluster("scontrol", "write", "batch_script", queue(cluster, "%i"), "-")


@pytest.mark.parametrize(
    ("name", "sweep"),
    [
        ("slurm/job.sh", []),
        ("slurm/config.yaml", []),
        ("status.json", []),
        ("slurm/job.sh", ["seed=[0, 1]"]),
        ("001-seed=1/slurm/config.yaml", ["seed=[0, 1]"]),
        ("001-seed=1/status.json", ["seed=[0, 1]"]),
    ],
)
def test_submit_leaves_the_users_files_alone(cluster, tiny_shards, tmp_path, name, sweep):
    (mine := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    mine.write_text('{"mine": 1}')
    with pytest.raises(ss.UserError, match=f"{Path(name).name}.* would (be )?overwrit"):
        submit(tiny_shards, tmp_path, *QUICK, HELD, *sweep)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [mine]
    assert mine.read_text() == '{"mine": 1}' and not queue(cluster)


def test_submit_replaces_its_own_files(cluster, tiny_shards, tmp_path):
    for steps in (1, 2):
        submit(tiny_shards, tmp_path, *QUICK, HELD, f"trainer.max_steps={steps}")
        cluster("scancel", "--partition=main")
        wait_for(lambda: not queue(cluster))
    assert "max_steps: 2" in Run(tmp_path).frozen.read_text()


def test_nightly_leaves_the_users_script_alone(cluster, run_copy):
    run_copy.nightly.mkdir()
    (mine := run_copy.nightly / "job.sh").write_text("mine")
    with pytest.raises(ss.UserError, match="would be overwritten"):
        cli("nightly", run_copy.path)
    cli("nightly", run_copy.path, "--cancel")
    assert mine.read_text() == "mine"


def test_a_refused_run_costs_no_other_its_chain(cluster, tiny_run, tmp_path):
    for name in ("a", "b"):
        shutil.copytree(tiny_run.path, tmp_path / name)
    rewrite(Run(tmp_path / "a"), directives=["--comment=theirs"])
    with pytest.raises(ss.UserError, match=r"a/run\.json"):
        cli("nightly", tmp_path)
    assert queue(cluster, "%j").startswith("nightly-b-")


def test_status_asks_slurm_once(cluster, tiny_shards, tmp_path, monkeypatch):
    submit(tiny_shards, tmp_path / "sweep", *QUICK, HELD, "seed=[0, 1, 2]")
    first = Run(tmp_path / "sweep" / "000-seed=0")
    cluster("scancel", first.read_status()["job"])
    first.update_status(job="99999")  # one that SLURM has forgotten
    (counting := tmp_path / "squeue").write_text(
        f'#!/bin/sh\necho >> {tmp_path}/calls\nexec {shutil.which("squeue")} "$@"\n'
    )
    counting.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    found = json.loads(cli("status", tmp_path / "sweep", "--json"))
    assert [run["state"] for run in found] == ["died", "queued", "queued"]
    assert (tmp_path / "calls").read_text() == "\n"
