"""A pack that is shared among ranks, stopped or killed writes the bytes of one that is not."""

import itertools
import os
import signal
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from scoresteer import signals
from scoresteer.datamodules.pack import converting, output
from scoresteer.datamodules.pack.packing import pack
from scoresteer.datamodules.shard_datamodule import ShardDataModule
from scoresteer.datamodules.shards.manifest import UNFINISHED
from scoresteer.errors import UserError
from tests.data.helpers import picture, saved, write
from tests.data.test_encoders import BERT
from tests.support import cli, files_of, spawn, tiny_vae

COUNT = 4 * converting.CHUNK + 9
OPTIONS = {"shard_mb": 0.1, "validation": 20}


@pytest.fixture
def source(tmp_path):
    """Labelled and captioned images, of which every 50th is unreadable."""
    files = {f"{n % 3}/{n}.png": saved(picture(n, 4, 4)) if n % 50 else b"junk" for n in range(COUNT)}
    captions = {f"{n % 3}/{n}.txt": "a coat" + " in red" * (n // 90) for n in range(COUNT) if n % 7}
    return write(tmp_path / "source", files | captions)


@pytest.fixture
def starts(monkeypatch):
    """The start of each chunk that this process converts."""
    seen = []
    convert = converting.Converter.__call__
    monkeypatch.setattr(
        converting.Converter, "__call__", lambda self, start: seen.append(start) or convert(self, start)
    )
    return seen


def stopped_pack(source, out):
    """Pack one more chunk, as a job does that has had a signal."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(signals.Stopped):
        patch.setattr(signals, "received", signal.SIGTERM)
        pack(source, out, **OPTIONS, workers=0, together=True)


def assert_as_if_uninterrupted(source, out):
    pack(source, out.with_name("whole"), **OPTIONS, workers=0)
    assert files_of(out) == files_of(out.with_name("whole"))
    assert not (out / UNFINISHED).exists()


def test_a_pack_that_is_stopped_after_every_chunk_converts_each_once(source, tmp_path, starts):
    for _ in range(4):
        stopped_pack(source, tmp_path / "out")
    with pytest.raises(UserError, match="unfinished"):
        ShardDataModule(tmp_path / "out")
    with pytest.raises(UserError, match="other options"):
        pack(source, tmp_path / "out", **OPTIONS, size=2)
    pack(source, tmp_path / "out", **OPTIONS, workers=0)
    assert starts == list(range(0, COUNT, converting.CHUNK))
    assert_as_if_uninterrupted(source, tmp_path / "out")


def flip_a_pixel(path):
    data = path.read_bytes()
    at = data.index(b"IDAT") + 8
    path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


DAMAGES = {
    "changed source": lambda source, staged: (source / "1" / "1.png").write_bytes(saved(picture(0, 4, 4))),
    "missing shard": lambda source, staged: (staged / "train-000000.tar").unlink(),
    "altered shard": lambda source, staged: flip_a_pixel(staged / "train-000000.tar"),
    "cut open shard": lambda source, staged: os.truncate(staged / "validation-000000.tar", 5000),
    "cut index": lambda source, staged: os.truncate(staged / ".train.rows", 50),
    "cut record": lambda source, staged: os.truncate(staged / ".progress", 50),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_work_that_is_stale_or_damaged_is_done_again(source, tmp_path, starts, damage):
    stopped_pack(source, tmp_path / "out")
    DAMAGES[damage](source, tmp_path / "out" / UNFINISHED)
    pack(source, tmp_path / "out", **OPTIONS, workers=0)
    assert starts[:2] == [0, 0]
    assert_as_if_uninterrupted(source, tmp_path / "out")


def test_a_changed_archive_under_the_home_folder_is_packed_again(source, tmp_path, starts, monkeypatch):
    def archive():
        with tarfile.open(tmp_path / "source.tar.gz", "w:gz") as tar:
            tar.add(source, "source")

    monkeypatch.setenv("HOME", str(tmp_path))
    archive()
    stopped_pack("~/source.tar.gz", tmp_path / "out")
    (source / "1" / "1.txt").write_text("a boot")  # It is as long as "a coat", so no member moves.
    archive()
    pack("~/source.tar.gz", tmp_path / "out", **OPTIONS, workers=0)
    assert starts[:2] == [0, 0]


def test_workers_that_keep_dying_are_not_taken_for_a_fault_of_the_disk(source, tmp_path, monkeypatch):
    monkeypatch.setattr(converting.Converter, "__call__", lambda self, start: os._exit(1))
    with pytest.raises(ChildProcessError, match="memory"):
        pack(source, tmp_path / "out", workers=1)


def test_a_failure_keeps_the_saved_work(source, tmp_path, starts, monkeypatch):
    monkeypatch.setattr(output, "SAVE_SECONDS", 0)
    with pytest.raises(UserError, match="--max-bad"):
        pack(source, tmp_path / "out", **OPTIONS, workers=0, max_bad=5)
    replace = Path.replace
    moves = itertools.count()

    def interrupted(path, target):
        if target.parent == tmp_path / "out" and next(moves) == 3:
            raise KeyboardInterrupt
        return replace(path, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        pack(source, tmp_path / "out", **OPTIONS, workers=0)
    pack(source, tmp_path / "out", **OPTIONS, workers=0)
    assert starts.count(0) == 1
    assert_as_if_uninterrupted(source, tmp_path / "out")


def test_two_ranks_finish_what_one_began(source, tmp_path):
    stopped_pack(source, tmp_path / "out")
    options = ["--shard-mb", 0.1, "--validation", 20, "--devices", 2, "--workers", 1]
    done = spawn("pack", source, "--out", tmp_path / "out", *options)
    assert done.stdout.count("Packed") == done.stderr.count("Resuming after 64") == 1
    assert_as_if_uninterrupted(source, tmp_path / "out")


KILLED_IN_THE_SECOND_ROUND = """
import os, signal
from scoresteer.datamodules.pack import output, writer
from scoresteer.launch.cli import main

output.SAVE_SECONDS = 0
write = writer.SplitWriter.write
kill = lambda: os.kill(os.getpid(), signal.SIGKILL)
writer.SplitWriter.write = lambda self, *sample: kill() if self.count == 200 else write(self, *sample)
main()
"""


def test_latents_and_embeddings_outlast_a_kill_of_two_ranks(tmp_path, starts):
    images = np.random.default_rng(0).integers(256, size=(COUNT, 4, 4, 3), dtype=np.uint8)
    captions = ["a coat" + " in red" * (n // 90) for n in range(COUNT)]
    np.savez(tmp_path / "source.npz", images=images, captions=captions)
    tiny_vae().save_pretrained(tmp_path / "vae")
    command = ["pack", tmp_path / "source.npz", "--shard-mb", 0.3, "--validation", 20]
    command += ["--autoencoder", tmp_path / "vae", "--flip", "--text-encoder", BERT, "--out"]
    launcher = [sys.executable, "-c", KILLED_IN_THE_SECOND_ROUND]
    spawn(*command, tmp_path / "out", "--devices", 2, launcher=launcher, status=-signal.SIGKILL)
    cli(*command, tmp_path / "out", "--devices", 1)
    assert starts == [128, 192, 256]
    cli(*command, tmp_path / "whole", "--devices", 1)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "whole")
