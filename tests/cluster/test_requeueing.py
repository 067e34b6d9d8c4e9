"""Which ends of an allocation bring a job back, on real SLURM."""

import errno
import json
import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

import scoresteer as ss
from scoresteer.errors import would_repeat
from scoresteer.launch.slurm.commands import host_names
from scoresteer.launch.slurm.requeueing import requeue_if_due
from scoresteer.records.run import Run
from scoresteer.signals import Stopped
from tests.cluster.test_slurm import logs, queue, submit
from tests.support import assert_identical, cli, spawn, train_arguments, wait_for

pytestmark = pytest.mark.xdist_group("slurm")
JOB = ["trainer.max_steps=12", "checkpoint.every=2", "evaluation.every=0"]
FAULTY = shlex.join([sys.executable, str(Path(__file__).with_name("faults.py"))])


@pytest.fixture
def start(slurm, tiny_shards, tmp_path, monkeypatch):
    """Gives a function that submits a run whose Python is these shell lines, and returns it and its job."""
    monkeypatch.setenv("SLURM_PATH", os.environ["PATH"])

    def submit_as(name, lines, *arguments):
        run = Run(tmp_path / name)
        python = tmp_path / f"{name}.sh"
        python.write_text(f"#!/bin/bash\ncd {run.path}\n{lines}\n")
        python.chmod(0o700)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", str(python))
            return run, json.loads(submit(tiny_shards, run.path, *JOB, *arguments, "--json"))["job"]

    return submit_as


def restarts(slurm, job):
    return int(slurm("squeue", "--noheader", "--states=all", f"--jobs={job}", "--Format=RestartCnt"))


def events(run):
    rows = [line.split("\t") for line in run.restarts.read_text().splitlines()[1:]]
    return [row[3] for row in rows if row[3] != "started"]


def test_a_preemption_a_crash_and_a_frozen_rank_change_nothing(slurm, start, tiny_shards, tmp_path):
    container = f"PATH=/nowhere FAULTS='preempt@3 crash@7 freeze@10' exec {FAULTY} \"$@\""
    run, job = start("run", container, "--nodes", 2, "execution.hang_seconds=10")
    spawn(*train_arguments(tiny_shards, tmp_path / "whole", *JOB, "trainer.devices=2"))
    wait_for(lambda: not queue(slurm), 600)
    assert events(run) == ["requeued", "failed", "failed", "finished"], logs(run)
    assert restarts(slurm, job) == 3 and "SIGTERM, and saved" in logs(run) and "stayed frozen" in logs(run)
    assert_identical(run, Run(tmp_path / "whole"))
    assert "3 time(s)" in cli("status", run.path)


def test_your_own_script_is_requeued_too(slurm, tiny_shards, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_PATH", os.environ["PATH"])
    monkeypatch.setenv("FAULTS", "warn@2 preempt@4")
    command = f"srun {FAULTY} -m scoresteer {shlex.join(train_arguments(tiny_shards, tmp_path, *JOB))}"
    job = slurm("sbatch", "--parsable", "--requeue", f"--output={tmp_path}/log", f"--wrap={command}")
    wait_for(lambda: not queue(slurm), 600)
    assert restarts(slurm, job) == 2 and Run(tmp_path).read_status()["state"] == "finished"


SIGNALLED = """
import os, signal
os.kill(os.getpid(), signal.SIGTERM)
print("RUNNING N/A None")
"""


def test_the_sigterm_of_a_requeue_does_not_cut_its_commands_short(tmp_path, monkeypatch, caplog):
    for name in ("squeue", "scontrol"):
        (tmp_path / name).write_text(f"#!{sys.executable}{SIGNALLED}")
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with caplog.at_level("INFO", "scoresteer"):
        requeue_if_due(Run(tmp_path), Stopped(signal.SIGUSR1))
    assert caplog.messages == ["Requeueing job 7."]


def test_failures_are_bounded_unless_there_is_progress(slurm, start):
    slow_save = "[ $SLURM_RESTART_COUNT ] && exit\ntrap '' USR1\ntouch up\nexec sleep 600"
    late, late_job = start("late", slow_save)
    wait_for((late.path / "up").exists)
    slurm("scontrol", "update", f"JobId={late_job}", "EndTime=now+1")
    stuck, stuck_job = start("stuck", "exit 9", "slurm.retries=1")
    progress = "n=${SLURM_RESTART_COUNT:-0}\nmkdir -p checkpoints/step-0000000$n.pt\n[ $n = 2 ]"
    moving, _ = start("moving", progress, "slurm.retries=1")
    no_gpu, no_gpu_job = start(
        "no-gpu",
        f'SLURM_GPUS_ON_NODE=1 CUDA_VISIBLE_DEVICES= exec {sys.executable} "$@"',
        "trainer.accelerator=auto",
    )
    wait_for(lambda: not queue(slurm))

    assert events(late) == ["failed", "finished"] and "Raise slurm.warning" in logs(late)
    assert events(moving) == ["failed", "failed", "finished"]
    assert events(stuck) == ["failed", "gave-up"] and restarts(slurm, stuck_job) == 1
    gave_up = json.loads(cli("status", stuck.path, "--json"))["gave_up"]
    for text in (logs(stuck), cli("status", stuck.path)):
        assert "failed 2 times with no new checkpoint" in text and gave_up["time"][:10] in text
    assert restarts(slurm, no_gpu_job) == 0 and "asked for GPUs, but sees none" in cli("status", no_gpu.path)


def test_time_warnings_with_no_new_checkpoint_are_bounded(slurm, start):
    earlier = "printf 'then\\t%s\\tnone\\trequeued\\tNear.\\n' $SLURM_JOB_ID >>slurm/restarts.tsv"
    lines = [
        f'[ "$SLURM_RESTART_COUNT" ] || for _ in $(seq 9); do {earlier}; done',
        '[ "$SLURM_RESTART_COUNT" = 2 ] && exit',
        'echo warned Near. >"$SCORESTEER_VERDICT"',
        "exit 138",
    ]
    run, job = start("run", "\n".join(lines))
    wait_for(lambda: not queue(slurm))
    assert events(run) == [*["requeued"] * 10, "gave-up"] and restarts(slurm, job) == 1
    assert "Raise slurm.time" in cli("status", run.path)


def test_lost_nodes_are_bounded_too(slurm, start):
    lines = "touch up-${SLURM_RESTART_COUNT:-0}\nexec sleep 600"
    run, job = start("run", lines, "--nodes", 2, "slurm.retries=1")
    for allocation in range(2):
        wait_for((run.path / f"up-{allocation}").exists)
        slurm("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=test")
        slurm("scontrol", "update", "NodeName=node2", "State=RESUME")
    wait_for(lambda: not queue(slurm))
    assert events(run) == ["failed", "gave-up"] and restarts(slurm, job) == 2
    assert "lost a node" in cli("status", run.path)


def test_a_job_that_is_cancelled_while_it_saves_stays_cancelled(slurm, start):
    saving = 'echo warned >"$SCORESTEER_VERDICT"\nscancel $SLURM_JOB_ID\nexit 138'
    run, job = start("run", saving)
    wait_for(lambda: not queue(slurm))
    assert restarts(slurm, job) == 0 and "requeued" not in events(run)


@pytest.mark.parametrize("hosts", ["a", "a,b", "gpu[07-09,12],big1", "r[2,4]n[01-03]", "b-1.x,c[1-2]"])
def test_host_names_are_scontrols(slurm, hosts):
    assert host_names(hosts) == slurm("scontrol", "show", "hostnames", hosts).split()


def test_only_errors_of_the_job_itself_would_repeat():
    outage = ss.UserError("Could not read a shard.")
    outage.__context__ = OSError(errno.ESTALE, "Stale file handle")
    lasting = [ss.UserError("Diverged."), RuntimeError("CUDA out of memory"), OSError(errno.ENOSPC, "")]
    assert all(map(would_repeat, lasting))
    assert not any(map(would_repeat, [outage, MemoryError(), RuntimeError("NCCL error")]))


def test_a_night_that_asked_for_gpus_needs_them(tiny_run, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    with pytest.raises(ss.UserError, match="asked for GPUs, but sees none"):
        cli("nightly", tiny_run.path, "--now")
