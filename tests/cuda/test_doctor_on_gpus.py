import pytest

import scoresteer as ss
from scoresteer.jobs.checks.arithmetic import check_arithmetic
from scoresteer.jobs.checks.driver import check_gpu

pytestmark = pytest.mark.xdist_group("cuda")
TIMEOUT = 600  # other tests share the machine


def verdicts(diagnosis, check):
    return {found.verdict for found in diagnosis.findings if found.check == check}


def test_the_gpu_computes_what_the_cpu_does(gpu):
    assert check_gpu(gpu).verdict != "fault"
    outcome = check_arithmetic(gpu)
    assert outcome.verdict == "ok", outcome


def test_the_machine_is_fit_and_compiles(tmp_path):
    diagnosis = ss.doctor(tmp_path, accelerator="cuda", devices=1, timeout=TIMEOUT)
    assert diagnosis.fit, diagnosis
    assert verdicts(diagnosis, "arithmetic") == verdicts(diagnosis, "compiler") == {"ok"}
    assert not list(tmp_path.iterdir())


def test_no_compiler_is_a_fault_on_a_gpu(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")  # Triton builds its launchers with it
    assert verdicts(ss.doctor(only="compiler", timeout=TIMEOUT), "compiler") == {"fault"}


def test_a_hidden_gpu_is_a_fault(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    [fault] = ss.doctor(accelerator="cuda", only="driver", timeout=TIMEOUT).faults
    assert "CUDA_VISIBLE_DEVICES" in fault.message


def test_nccl_sums_and_fails_without_an_interface(two_gpus, monkeypatch):
    diagnosis = ss.doctor(devices=2, only=["gloo", "nccl"], timeout=TIMEOUT)
    assert diagnosis.fit, diagnosis
    assert diagnosis.findings[-1].figures["gb_per_second"] > 0
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=nosuch0")
    assert "fault" in verdicts(ss.doctor(devices=2, only="nccl"), "nccl")
