"""`doctor` as a user runs it: alone and as real ranks, with checks that hang or crash."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

import scoresteer as ss
from scoresteer.jobs.checks.wandb import check_wandb
from scoresteer.launch.doctor import examination, supervision
from scoresteer.launch.doctor.plan import CHECKS, finding
from scoresteer.records.diagnosis import Diagnosis, fault, note, ok
from tests.support import COMMAND, spawn, torchrun, wait_for
from tests.wandb_server import WandbServer

TOGETHER = ["--accelerator=cpu", "--only=gloo", "--only=sharing", "--only=nccl"]
# A worker whose check of locks freezes, with a helper process, and whose check of links crashes.
BROKEN_WORKER = """
import os, signal, subprocess, sys
from pathlib import Path
from scoresteer.launch.doctor.plan import Event, Request
from scoresteer.records.diagnosis import ok

request = Request.model_validate_json(sys.argv[1])
request.scratch().mkdir(exist_ok=True)
with open(sys.argv[2], "a", buffering=1) as log:
    for check in request.checks:
        print(Event(check=check, rank=0).model_dump_json(), file=log)
        if check == "locks":
            Path(os.environ["HELPER"]).write_text(str(subprocess.Popen(["sleep", "600"]).pid))
            os.kill(os.getpid(), signal.SIGSTOP)
        if check == "links":
            os.kill(os.getpid(), signal.SIGKILL)
        print(Event(check=check, rank=0, outcomes=[ok("")]).model_dump_json(), file=log)
"""


def verdicts(diagnosis):
    return {(found.check, found.rank): found.verdict for found in diagnosis.findings}


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def wandb_server():
    with WandbServer() as server:
        yield server
        server.shutdown()


def test_a_cpu_without_a_compiler_is_fit_and_nothing_is_left(tmp_path, wandb_server):
    folders = dict.fromkeys(["HOME", "TMPDIR", "TORCH_HOME", "SCORESTEER_CACHE"], str(tmp_path))
    environment = os.environ | folders | wandb_server.environment(tmp_path) | {"CXX": "no-such-compiler"}
    done = spawn("doctor", "runs/new", "--accelerator=cpu", "--json", cwd=tmp_path, env=environment)
    assert json.loads(done.stdout)["fit"] is True
    found = {one.check: one for one in Diagnosis.model_validate_json(done.stdout).findings}
    assert list(found) == list(CHECKS)
    assert found["compiler"].verdict == "note"
    assert "no-such-compiler" in found["compiler"].message
    assert "execution.compile=false" in found["compiler"].remedy
    assert {found[check].verdict for check in ("driver", "locks", "links")} == {"ok"}
    assert "accepts your login" in found["wandb"].message
    assert not wandb_server.histories
    assert not list(tmp_path.iterdir())


def test_wandb_offline_or_refused_is_a_note(tmp_path, wandb_server, monkeypatch):
    assert "offline" in check_wandb().message
    wandb_server.answer = lambda operation, variables: {"viewer": None}
    for name, value in wandb_server.environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    diagnosis = ss.doctor(tmp_path, only="wandb")
    assert diagnosis.fit
    assert "refuses your login" in diagnosis.findings[0].message


def test_a_hang_and_a_crash_are_findings_and_the_other_checks_still_run(tmp_path, monkeypatch):
    monkeypatch.setattr(supervision, "WORKER", [sys.executable, "-c", BROKEN_WORKER])
    monkeypatch.setenv("HELPER", str(tmp_path / "helper"))
    diagnosis = ss.doctor(tmp_path, only=["folder", "locks", "links", "speed"], timeout=4)
    assert [found.verdict for found in diagnosis.findings] == ["ok", "fault", "fault", "ok"]
    hang, crash = diagnosis.faults
    assert "hung" in hang.message
    assert "crashed (Killed)" in crash.message
    assert not diagnosis.fit
    wait_for(lambda: has_ended(int((tmp_path / "helper").read_text())), 10)
    assert list(tmp_path.iterdir()) == [tmp_path / "helper"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_its_worker_ends_with_it(number, tmp_path):
    weights = tmp_path / "weights.pt"
    os.mkfifo(weights)  # reading it never ends
    arguments = ["doctor", "--only=links", "--only=features", f"--weights={weights}", "--accelerator=cpu"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([*COMMAND, *arguments], cwd=tmp_path, env=environment) as doctor:
        wait_for(lambda: list(tmp_path.glob(".scoresteer-doctor-*/link")))
        [worker] = psutil.Process(doctor.pid).children()
        doctor.send_signal(number)
    wait_for(lambda: has_ended(worker.pid), 30)
    if number == signal.SIGTERM:
        assert list(tmp_path.iterdir()) == [weights]


def test_it_starts_ranks_as_train_does(tmp_path):
    diagnosis = ss.doctor(tmp_path, accelerator="cpu", devices=2, only=["gloo", "sharing"])
    assert diagnosis.fit, diagnosis
    assert list(verdicts(diagnosis)) == [("gloo", 0), ("gloo", 1), ("sharing", 0), ("sharing", 1)]
    assert diagnosis.findings[0].figures["gb_per_second"] > 0
    assert diagnosis.findings[-1].verdict == "ok"
    assert not list(tmp_path.iterdir())


def test_under_torchrun_all_get_the_result_and_can_then_meet(tmp_path):
    (tmp_path / "script.py").write_text(
        "import scoresteer as ss\n"
        "from scoresteer import ranks\n"
        "diagnosis = ss.doctor(accelerator='cpu', only='gloo')\n"
        "assert diagnosis.fit and len(diagnosis.findings) == 3, diagnosis\n"
        "with ss.distributed():\n"
        "    assert ranks.most(ranks.rank()) == 1\n"
    )
    spawn("script.py", launcher=torchrun(2), cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


@pytest.fixture
def node(tmp_path):
    """Gives a function that starts the command as the one rank of a node, of two."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ExitStack() as stack:

        def node(rank, *arguments, cwd=tmp_path, **variables):
            layout = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
            variables = layout | meeting | {"SLURMD_NODENAME": f"n{rank}"} | variables
            environment = os.environ | {name: str(value) for name, value in variables.items()}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = subprocess.Popen([*COMMAND, "doctor", *arguments], cwd=cwd, env=environment, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield node


def report(process, status):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == status, output + errors
    return " ".join(output.split())


def test_the_node_with_another_folder_is_named(node, tmp_path):
    (tmp_path / "local").mkdir()
    first = node(0, *TOGETHER)
    second = node(1, *TOGETHER, cwd=tmp_path / "local")
    text = report(first, 1)
    assert f"FAULT sharing On n1 (rank 1): {tmp_path / 'local'} is not the folder that rank 0" in text
    assert text.endswith("Not fit to train. Faults in: sharing.")
    assert report(second, 0) == ""
    assert list(tmp_path.rglob("*")) == [tmp_path / "local"]


def test_the_node_that_cannot_join_gloo_is_named(node):
    first = node(0, *TOGETHER)
    node(1, *TOGETHER, GLOO_SOCKET_IFNAME="nosuch0")
    text = report(first, 1)
    assert "nosuch0" in text.partition("FAULT gloo On n1 (rank 1):")[2]
    assert "n0" not in text
    assert "Set GLOO_SOCKET_IFNAME" in text


def test_ranks_that_cannot_meet_say_so_on_both_sides(node, monkeypatch):
    text = report(node(0, *TOGETHER, "--timeout=2"), 1)
    assert "FAULT ranks On node number 1 (rank 1): It never reached rank 0." in text
    assert "gloo Not run, after the fault in ranks." in text

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": closed.getsockname()[1]}
        layout = {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "SLURMD_NODENAME": "n1"}
        for name, value in (meeting | layout).items():
            monkeypatch.setenv(name, str(value))
        with pytest.raises(
            ss.UserError, match=r"n1 \(rank 1\) cannot meet .* Connection refused.*MASTER_ADDR"
        ):
            ss.doctor(timeout=1)


def test_a_node_without_the_gpus_of_the_others_is_at_fault():
    findings = [finding("driver", 0, ok("", gpus=8), "a"), finding("driver", 1, note("", "", gpus=0), "b")]
    assert [(found.node, found.verdict) for found in examination._without_gpus(findings)] == [("b", "fault")]
    assert not examination._without_gpus(findings[1:])


def test_one_bad_node_of_64_stands_out_and_its_text_stays_text():
    findings = []
    for rank in range(512):
        outcome = fault("No \x1b[2Jlink.", "Mend it.") if rank // 8 == 37 else fault("It hung.", "Mend it.")
        findings.append(finding("nccl", rank, outcome, f"gpu{rank // 8}"))
    lines = str(Diagnosis(findings=findings)).splitlines()
    assert lines[0].endswith(r"On gpu37 (ranks 296, 297, 298, 299 and 4 more): No \x1b[2Jlink.")
    assert len(lines) < 10


def test_notes_that_differ_in_their_figures_share_a_row():
    findings = [finding("speed", rank, note(f"{rank} MB/s.", "Move."), f"n{rank}") for rank in range(2)]
    row, remedy, _, conclusion = str(Diagnosis(findings=findings)).splitlines()
    assert row.endswith("On n0 (rank 0): 0 MB/s. It is much the same on n1 (rank 1).")
    assert (remedy.strip(), conclusion) == ("Remedy: Move.", "Fit to train, with notes.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": ["lock"]}, "Did you mean 'locks'"),
        ({"only": ["locks"], "skip": ["locks"]}, "No check is left"),
        ({"timeout": float("nan")}, "timeout=nan"),
        ({"features": "vgg"}, "features"),
        ({"accelerator": "tpu"}, "accelerator"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ss.UserError, match=message):
        ss.doctor(**options)
