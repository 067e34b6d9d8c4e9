"""An objective of the user's own, through a real SLURM queue."""

import json
import shutil

import pytest

from scoresteer.records.run import Run
from tests.cluster.test_slurm import logs, queue, submit
from tests.support import assert_equal_to_rounding, train, wait_for
from tests.training.test_own_objective import EXAMPLE, JOB

pytestmark = pytest.mark.xdist_group("slurm")


def test_a_job_runs_the_code_as_it_was_submitted(slurm, tiny_shards, tmp_path):
    file = tmp_path / "mine.py"
    shutil.copy(EXAMPLE, file)
    run = Run(tmp_path / "run")
    slurm("scontrol", "update", "PartitionName=main", "State=DOWN")  # the job waits while its file changes
    arguments = [*JOB, f"task={file}:Thumbnail", "--nodes", 2, "--cpus", 1, "--json"]
    job = json.loads(submit(tiny_shards, run.path, *arguments))["job"]
    file.write_text("raise SystemExit")
    assert queue(slurm) == "PENDING"
    slurm("scontrol", "update", "PartitionName=main", "State=UP")
    wait_for(lambda: not queue(slurm))

    assert run.read_status()["state"] == "finished", logs(run)
    assert "NumNodes=2" in slurm("scontrol", "show", "job", job)
    assert (run.path / "objective.py").read_bytes() == EXAMPLE.read_bytes()
    here = train(tiny_shards, tmp_path / "here", *JOB)
    assert_equal_to_rounding(run, here)
