"""A full disk, and no memory left."""

import resource

import pytest
import safetensors
import torch

from scoresteer.files import atomic
from scoresteer.records.run import Run
from tests.support import (
    assert_identical,
    curve,
    during_step,
    error_line,
    fill,
    small_disk,
    spawn,
    train,
    train_arguments,
)


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk", "8m") as folder:
        yield folder or pytest.skip("only root may mount")


def test_no_room_is_named_wherever_in_a_file_it_ends(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in range(0, 120_000, 1_999):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(Exception) as caught, atomic(tmp_path / "saved.pt") as file:
                torch.save([torch.zeros(size) for size in (10, 20_000, 100, 10_000)], file)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert "saved.pt: the disk is full" in str(caught.value)
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("writing", ["checkpoints", "evaluations"])
def test_a_full_disk_is_named_and_costs_nothing_saved(tiny_shards, tiny_run, tmp_path, disk, writing):
    run = Run(disk / "run")
    if writing == "evaluations":  # the checkpoints have a disk of their own
        run.path.mkdir()
        (tmp_path / "scratch").mkdir()
        (run.path / "checkpoints").symlink_to(tmp_path / "scratch")
    grids = ["evaluation.every=0"] if writing == "checkpoints" else []  # or either might fail first
    with during_step(5, lambda: fill(disk)):
        message = error_line(*train_arguments(tiny_shards, run.path, *grids))
    assert f"{run.path / writing}" in message and "the disk is full" in message
    assert "the disk is full" in error_line(*train_arguments(tiny_shards, run.path))
    (disk / "filler").unlink()
    assert_identical(train(tiny_shards, run.path), tiny_run)
    assert curve(run, "train/loss") == curve(tiny_run, "train/loss")


def test_a_disk_that_is_full_between_checkpoints_costs_nothing(tiny_shards, tiny_run, disk, caplog):
    job = ["checkpoint.every=0", "evaluation.every=0"]
    with during_step(1, lambda: fill(disk)), during_step(9, (disk / "filler").unlink):
        run = train(tiny_shards, disk / "run", *job)
    assert caplog.text.count("is full") == 1
    assert curve(run, "train/loss") == curve(tiny_run, "train/loss")


def allocate_too_much(*arguments, **options):
    torch.empty(2**60, dtype=torch.uint8)


def fail_on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the documentation.")


@pytest.mark.parametrize(
    ("exhaust", "which"),
    [(allocate_too_much, "machine"), (lambda: bytearray(2**60), "machine"), (fail_on_a_gpu, "GPU")],
)
def test_training_out_of_memory_ends_in_one_line(tiny_shards, tmp_path, exhaust, which):
    with during_step(1, exhaust):
        message = error_line(*train_arguments(tiny_shards, tmp_path))
    assert f"{which} ran out of memory" in message and "accumulate_grad_batches" in message
    assert "\n" not in message and Run(tmp_path).read_status()["error"] in message


def test_loading_out_of_memory_ends_in_one_line(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors, "safe_open", allocate_too_much)
    message = error_line("sample", tiny_run.path, "--out", tmp_path)
    assert "ran out of memory" in message and "--mem" in message


def test_a_bug_keeps_its_traceback(tiny_shards, tmp_path):
    with during_step(1, lambda: 1 / 0):
        assert "Traceback" in error_line(*train_arguments(tiny_shards, tmp_path))


NETWORK = """
import os, signal, torch

class Net(torch.nn.Conv2d):
    def __init__(self, *arguments, **options):
        super().__init__(3, 3, 1)

    def forward(self, x, u, condition):
        if os.environ["RANK"] == "1" and torch.is_grad_enabled():
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)
"""


def test_a_rank_killed_for_its_memory_ends_the_job_in_one_line(tiny_shards, tmp_path):
    (tmp_path / "net.py").write_text(NETWORK)
    (tmp_path / "job.yaml").write_text("trainer: {max_steps: 2, devices: 2, accelerator: cpu}")
    job = [f"data.path={tiny_shards}", "data.batch_size=4", f"model.network={tmp_path / 'net.py'}:Net"]
    job += ["evaluation.every=0", "wandb.mode=disabled"]
    done = spawn("train", tmp_path / "job.yaml", "--out", tmp_path / "run", *job, status=1)
    assert "Traceback" not in done.stderr and "running out of memory" in done.stderr
