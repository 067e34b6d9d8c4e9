"""Each of the doctor's checks passes on a sound machine, and fails on a fault that is set up for it."""

import errno
import json
import os
import shutil
from contextlib import ExitStack, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from scoresteer.jobs.checks import arithmetic, collectives, driver, folder
from scoresteer.launch.doctor.plan import Request
from scoresteer.launch.doctor.worker import Worker
from scoresteer.records.diagnosis import Outcome
from scoresteer.records.run import Run

CPU = torch.device("cpu")
OTHER = torch.device("cpu", 0)  # it stands for the GPU
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no usable GPU")


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Gives a function that runs checks in this process as a worker does, and returns the last outcome."""
    monkeypatch.setattr(driver, "PCI_DEVICES", tmp_path / "pci")

    def check(*names, accelerator="cpu", runs=tmp_path, **judging):
        request = Request(
            checks=names,
            folder=runs,
            scratch_name="s",
            accelerator=accelerator,
            devices="auto",
            judging=judging,
        )
        Worker(request, tmp_path / "log", ExitStack()).run()
        [outcome] = json.loads((tmp_path / "log").read_text().splitlines()[-1])["outcomes"]
        return Outcome(**outcome)

    return check


def assert_found(outcome, verdict, *words):
    assert outcome.verdict == verdict, outcome
    for word in words:
        assert word in f"{outcome.message} {outcome.remedy}"


def plug_in(folder, vendor, kind):
    device = folder / "pci" / f"{vendor}-{kind}"
    device.mkdir(parents=True)
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text(f"{kind}\n")


@without_a_gpu
def test_no_gpu_is_a_note_until_there_is_a_card(check, tmp_path, monkeypatch):
    plug_in(tmp_path, "0x8086", "0x030000")  # another maker's graphics
    plug_in(tmp_path, "0x10de", "0x068000")  # a bridge
    assert_found(check("driver", accelerator="auto"), "note", "no GPU")
    plug_in(tmp_path, "0x10de", "0x030200")
    assert_found(check("driver", accelerator="cpu"), "ok")
    assert_found(check("driver", "arithmetic", accelerator="auto"), "skipped", "fault in driver")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_found(check("driver", accelerator="auto"), "fault", "NVIDIA card", "CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.version, "cuda", None)
    assert_found(check("driver", accelerator="auto"), "fault", "built without CUDA")


@without_a_gpu
def test_gpus_that_were_asked_for_must_work(check, monkeypatch):
    assert_found(check("driver", accelerator="cuda"), "fault", "GPUs were asked for")
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "2", "SLURM_JOB_GPUS": "0,1"}.items():
        monkeypatch.setenv(name, value)
    assert_found(check("driver", accelerator="auto"), "fault", "GPUs were asked for")


def test_a_gpu_that_is_busy_old_or_unknown_to_torch(check, monkeypatch):
    monkeypatch.setattr(Worker, "devices", [torch.device("meta")])  # no kernel of it gives a number
    assert_found(check("driver"), "fault", "meta: RuntimeError", "nvidia-smi")

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "V100")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1e9, 32e9))
    assert_found(driver.check_gpu(OTHER), "note", "Other processes")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (31e9, 32e9))
    monkeypatch.setenv("SCORESTEER_BF16", "0")
    assert_found(driver.check_gpu(OTHER), "note", "V100 has no bfloat16")


class Faulty(TorchDispatchMode):
    """A chip that multiplies what some kernels return."""

    def __init__(self, kernels, factor):
        super().__init__()
        self.kernels = kernels
        self.factor = factor

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_wrong = function.overloadpacket.__name__ in self.kernels and result.is_floating_point()
        return result.mul_(self.factor) if is_wrong else result


def on_a_faulty_chip(compute, kernels, factor):
    def faulty(device, dtype):
        with Faulty(kernels, factor) if device == OTHER else nullcontext():
            return compute(device, dtype)

    return faulty


@pytest.mark.parametrize("bfloat16", ["0", "1"])
def test_rounding_is_well_within_the_limits(bfloat16, monkeypatch):
    monkeypatch.setenv("SCORESTEER_BF16", bfloat16)
    outcome = arithmetic.check_arithmetic(OTHER)
    assert_found(outcome, "ok")
    assert (max(outcome.figures.values()) > 0) == (bfloat16 == "1")
    assert max(outcome.figures.values()) < arithmetic.BFLOAT16 / 2


@pytest.mark.parametrize("factor", [1.02, torch.nan])
def test_each_comparison_notices_a_wrong_kernel(factor, monkeypatch):
    monkeypatch.setenv("SCORESTEER_BF16", "0")
    kernels = {"mul", "mul_", "baddbmm", "addmm", "convolution"}
    comparisons = [
        one._replace(compute=on_a_faulty_chip(one.compute, kernels, factor)) for one in arithmetic.COMPARISONS
    ]
    monkeypatch.setattr(arithmetic, "COMPARISONS", comparisons)
    assert_found(arithmetic.check_arithmetic(OTHER), "fault", *(f"{one.name} by" for one in comparisons))


@pytest.mark.parametrize(("slip", "verdict"), [(0, "ok"), (0.3, "fault")])
def test_a_compiler_is_judged_by_its_result(check, slip, verdict, monkeypatch):
    """Inductor takes too long, so this backend runs the traced graph. tests/cuda runs Inductor."""

    def backend(graph, inputs):
        return lambda *inputs: [output + slip * output.flip(-1) for output in graph(*inputs)]

    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda *args, **options: compile_(*args, **options, backend=backend)
    )
    torch.compiler.reset()
    assert_found(check("compiler"), verdict, "block")
    torch.compiler.reset()


def test_a_compiler_that_is_turned_off_does_not_pass(check, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert_found(check("compiler"), "note", "turned off")


@pytest.mark.parametrize("name", ["locks", "links"])
def test_a_folder_that_cannot_be_made_is_one_fault(check, name, tmp_path):
    assert_found(check("folder", name, runs=tmp_path / "not" / "yet"), "ok")
    assert not (tmp_path / "not").exists()
    (tmp_path / "unmounted").symlink_to(tmp_path / "nowhere")
    runs = tmp_path / "unmounted" / "runs"
    assert_found(check("folder", runs=runs), "fault", "unmounted", "is mounted")
    assert_found(check("folder", name, runs=runs), "skipped")


@pytest.mark.parametrize(("free", "verdict"), [(10**7, "fault"), (10**10, "note"), (10**12, "ok")])
def test_free_space(check, free, verdict, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    assert_found(check("folder"), verdict, f"{free / 1e9:,.1f} GB free")


def refusing(number):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    return refuse


def test_locks_that_keep_nobody_out(check, tmp_path, monkeypatch):
    monkeypatch.setattr(Run, "locked", lambda run, job: nullcontext())
    assert_found(check("locks"), "fault", "does not keep a second job out", "localflock")
    assert_found(folder.check_sharing(tmp_path / "s"), "fault", "does not keep this rank out")


def test_no_hard_links(check, monkeypatch):
    monkeypatch.setattr(os, "link", refusing(errno.EPERM))
    assert_found(check("links"), "fault", "not permitted", "hard links")


def test_slow_writes_and_a_full_quota(check, tmp_path, monkeypatch):
    clock = iter(range(100))  # a second for each block
    monkeypatch.setattr(folder, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    assert_found(check("speed"), "note", "3 MB/s", "slurm.warning")
    monkeypatch.setattr(os, "fsync", refusing(errno.EDQUOT))
    assert_found(check("speed"), "fault", "quota is full")
    assert not list((tmp_path / "s").iterdir())


def test_absent_and_damaged_weights(check, tmp_path, monkeypatch):
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *_, **__: pytest.fail("it downloads"))
    assert_found(check("features"), "note", "not been downloaded")
    assert_found(check("features", features="inception"), "fault", "not been downloaded")
    assert_found(check("features", weights=str(tmp_path / "none.pt")), "fault", "none.pt")
    assert_found(check("features", features="classifier"), "ok")
    download = tmp_path / "hub" / "checkpoints" / Path(URL_INCEPTION_V3).name
    download.parent.mkdir(parents=True)
    download.write_bytes(b"<html>Log in to the proxy</html>")
    assert_found(check("features"), "fault", str(download), "damaged")


@pytest.mark.parametrize(("gain", "verdict"), [(1, "ok"), (torch.nan, "fault")])
def test_weights_are_run(check, gain, verdict, tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    model = Dinov2Model(Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1))
    model.layernorm.weight.data *= gain
    model.save_pretrained(tmp_path / "dino")
    assert_found(check("features", features="dinov2", weights=str(tmp_path / "dino")), verdict, "dinov2")


def test_a_collective_that_corrupts_one_value_or_crawls(monkeypatch):
    monkeypatch.setattr(collectives, "DEVICE_VALUES", 8)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda values: values[3].zero_())
    assert_found(collectives.check_nccl(CPU), "fault", "came back wrong")

    two_ranks = SimpleNamespace(count=lambda: 2, rank=lambda: 0, most=lambda seconds: 2.0)
    monkeypatch.setattr(collectives, "ranks", two_ranks)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda values: values.add_(2))
    outcome = collectives.check_nccl(CPU)
    assert_found(outcome, "note", "slow", "NCCL_DEBUG")
    assert outcome.figures == {"gb_per_second": pytest.approx(16e-9)}
