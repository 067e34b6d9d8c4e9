import json
import os
import subprocess
import sys
import time

import pytest

import scoresteer as ss
from scoresteer.launch.config import build_config
from scoresteer.launch.keys import read_keys
from scoresteer.launch.sweeps import expand
from scoresteer.records.run import Run, find_runs
from tests.support import assert_identical, cli, spawn, train_arguments, wait_for

pytestmark = pytest.mark.xdist_group("slurm")
JOB = ["trainer.max_steps=150", "checkpoint.every=10", "evaluation.every=0", "checkpoint.keep=2"]
AWKWARD = 'my run\'s "$(touch oops)" 50%j\nfolder'


def submit(shards, out, *arguments):
    return cli("submit", *train_arguments(shards, out, *arguments)[1:])


def queue(slurm, fields="%T"):
    time.sleep(0.3)
    return slurm("squeue", "--noheader", f"--format={fields}")


def logs(run):
    return "".join(path.read_text() for path in run.path.glob("*/*.log"))


def test_preempted_requeued_bit_identical_and_scored_at_night(slurm, tiny_shards, tmp_path):
    run = Run(tmp_path / "run")
    job = json.loads(submit(tiny_shards, run.path, *JOB, "--nodes", 2, "--cpus", 1, "--json"))["job"]
    with pytest.raises(ss.UserError, match=f"already has job {job}"):
        submit(tiny_shards, run.path, *JOB, "--nodes", 2)
    wait_for(run.checkpoints)
    slurm("scancel", "--signal=USR1", job)
    wait_for(lambda: not queue(slurm))
    assert "Restarts=1" in slurm("scontrol", "show", "job", job) and "NumNodes=2" in slurm(
        "scontrol", "show", "job", job
    )
    assert logs(run).count("Requeueing") == 1 and "Resuming from step" in logs(run), logs(run)
    spawn(*train_arguments(tiny_shards, tmp_path / "whole", *JOB, "trainer.devices=2"))
    assert_identical(run, Run(tmp_path / "whole"))

    cli("nightly", run.path)
    (tonight,) = json.loads(cli("nightly", run.path, "--at", "03:30", "--json")).values()
    assert queue(slurm, "%i %r") == f"{tonight} BeginTime"
    slurm("scontrol", "update", f"JobId={tonight}", "StartTime=now")
    wait_for(lambda: tonight not in queue(slurm, "%i").split())
    assert [result.step for result in run.results()] == [140, 150], logs(run)
    assert queue(slurm, "%r %S").startswith("BeginTime") and queue(slurm, "%S").endswith("T03:30:00")

    script = run.nightly / "job.sh"  # a night that fails still replaces the waiting one
    script.write_text(script.read_text().replace("set -e", "exit 1"))
    waiting = queue(slurm, "%i")
    subprocess.run(["sbatch", "--output=/dev/null", script], check=True)
    wait_for(lambda: "FAILED" in slurm("squeue", "--states=all", "--format=%T"))
    wait_for(lambda: queue(slurm) == "PENDING")
    assert queue(slurm, "%i") != waiting
    cli("nightly", run.path, "--cancel")
    assert not queue(slurm)


def test_scancel_saves_and_does_not_requeue(slurm, tiny_shards, tmp_path):
    run, endless = Run(tmp_path), ["trainer.max_steps=1000000", "checkpoint.every=0", "evaluation.every=0"]
    job = json.loads(submit(tiny_shards, run.path, *endless, "--nodes", 2, "--json"))["job"]
    wait_for(run.history)
    assert json.loads(cli("status", run.path, "--json"))["job_state"] == "RUNNING"
    slurm("scancel", job)
    wait_for(lambda: not queue(slurm))
    assert "Restarts=0" in slurm("scontrol", "show", "job", job)
    assert (
        list(run.checkpoints()) == [run.read_status()["step"]] and run.read_status()["state"] == "stopped"
    ), logs(run)


def test_a_sweep_is_an_array_and_awkward_values_stay_data(slurm, tiny_shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    short = [
        "trainer.max_steps=2",
        "evaluation.every=0",
        f"wandb.name={AWKWARD}",
        "optimizer.lr=[1e-3, 2e-3]",
    ]
    options = ["--setup", "echo set up", """--directive=--comment=it's a "test" #1""", "--json"]
    job = json.loads(submit(os.path.relpath(tiny_shards), AWKWARD, *short, *options))["job"]
    assert """Comment=it's a "test" #1""" in slurm("scontrol", "show", "job", job)
    wait_for(lambda: not queue(slurm))
    configs = [run.describe()["config"] for run in find_runs([tmp_path / AWKWARD])]
    assert [(c["optimizer"]["lr"], c["wandb"]["name"]) for c in configs] == [(1e-3, AWKWARD), (2e-3, AWKWARD)]
    assert [entry["state"] for entry in json.loads(cli("status", AWKWARD, "--json"))] == ["finished"] * 2
    assert logs(Run(AWKWARD)).count("set up") == 2 and [path.name for path in tmp_path.iterdir()] == [AWKWARD]


def test_counts_that_differ_from_sruns_are_refused_before_the_rendezvous(slurm, tiny_shards, tmp_path):
    launcher = ["srun", "--nodes=2", "--kill-on-bad-exit=1", sys.executable, "-m", "scoresteer"]
    command = [*launcher, *train_arguments(tiny_shards, tmp_path, "trainer.num_nodes=3")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode and done.stderr.count("trainer.num_nodes=3, but srun started 2 node(s)") == 1


def test_a_dry_run_prints_the_script_and_writes_nothing(tmp_path):
    options = ["--nodes", 4, "--gpus", 8, "--partition", "gpu", "--account", "lab 7", "--time", "2-00:00:00"]
    script = cli("submit", "imagenet64", "--out", tmp_path / "run", "data.path=shards", *options, "--dry-run")
    wanted = [
        "--nodes=4",
        "--ntasks-per-node=8",
        "--gpus-per-node=8",
        '--account="lab 7"',
        "--signal=USR1@120",
        "--requeue",
    ]
    assert {f"#SBATCH {line}" for line in wanted} <= set(script.splitlines())
    assert subprocess.run(["bash", "-n"], input=script, text=True, check=False).returncode == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--nodes", 9], "Set data.batch_size=9"),
        (["--gpus", 4, "trainer.devices=2"], "Make them agree"),
        (["--directive=--gres=gpu:8"], "set trainer.devices"),
        (["--time", "2"], "no time to train"),
        (["--partition", "a\nrm -r x"], "partition"),
        (["slurm.nodes=[1, 2]"], "cannot be swept"),
        (["optimizer.lr=[1e-3, -1]"], "optimizer.lr=-1"),
    ],
)
def test_bad_submissions(tmp_path, arguments, message):
    with pytest.raises(ss.UserError, match=message):
        submit("shards", tmp_path, *arguments, "--dry-run")


def test_a_key_that_takes_a_list_is_swept_by_a_list_of_lists(tmp_path):
    keys = read_keys(
        "demo", ["seed=[1, 2, 3]", "optimizer.betas=[[0.9, 0.99], [0.8, 0.9]]", "wandb.tags=[a, b]"]
    )
    runs = list(expand(keys, tmp_path).values())
    assert len(runs) == 6 and {run.evaluation for run in runs} == {build_config(read_keys("demo")).evaluation}
    assert {(run.seed, run.optimizer.betas[0]) for run in runs} == {
        (s, b) for s in (1, 2, 3) for b in (0.9, 0.8)
    }
