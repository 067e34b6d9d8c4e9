"""`srun scoresteer doctor` and `submit --doctor`, on the real SLURM."""

import json
import os
import shlex
import time
from pathlib import Path

import pytest

import scoresteer as ss
from tests.support import COMMAND, cli, files_of, spawn, wait_for

pytestmark = pytest.mark.xdist_group("slurm")


def test_submit_checks_both_nodes_with_the_setup_lines_and_changes_no_run(
    slurm, run_copy, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    names = set(tmp_path.rglob("*"))
    contents = files_of(run_copy.path)
    options = [
        "--nodes=2",
        "--cpus=1",
        "--setup=echo set up",
        "execution.compile=false",
        "--doctor",
        "--json",
    ]
    submitted = json.loads(cli("submit", run_copy.config, "--out", run_copy.path, *options))
    wait_for(lambda: time.sleep(0.5) or not slurm("squeue", "--noheader"))
    report = Path(submitted["report"])
    text = report.read_text()
    assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", submitted["job"]), text
    assert text.startswith("set up")
    assert "2 rank(s) on 2 node(s) met" in text
    assert "Every rank sees rank 0's files and its lock" in text
    assert text.count("Fit to train") == 1
    assert set(tmp_path.rglob("*")) == names | {report}
    assert files_of(run_copy.path) == contents


def test_srun_names_the_node_that_never_comes(slurm, tmp_path):
    doctor = shlex.join([*COMMAND, "doctor", "--only=gloo", "--timeout=3"])
    command = f'[ "$SLURMD_NODENAME" = node2 ] || exec {doctor}'
    done = spawn(command, launcher=["srun", "--nodes=2", "bash", "-c"], status=1, cwd=tmp_path)
    assert "On node2 (rank 1): It never reached rank 0." in done.stdout


def test_the_doctors_script_asks_for_what_training_does(tiny_shards, tmp_path):
    out = tmp_path / "it's $(here)"
    keys = {"data.path": os.fspath(tiny_shards), "slurm": {"nodes": 4, "gpus": 8, "partition": "gpu"}}
    training = ss.submit("cifar10", out, keys, dry_run=True).script.splitlines()
    doctor = ss.submit("cifar10", out, keys, dry_run=True, doctor=True).script.splitlines()
    own = [line for line in doctor if line.startswith("#SBATCH") and line not in training]
    assert own == ["#SBATCH --job-name=doctor", "#SBATCH --time=20", "#SBATCH --no-requeue"]
    assert {"#SBATCH --gpus-per-node=8", "#SBATCH --nodes=4"} <= set(doctor)
    assert shlex.split(doctor[-1])[4:] == [
        str(out),
        "--accelerator=auto",
        "--devices=auto",
        "--features=inception",
    ]
    assert not list(tmp_path.iterdir())
