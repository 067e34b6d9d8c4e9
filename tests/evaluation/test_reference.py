"""Choosing the real images, and a pass over them that is stopped or shared."""

import signal
from types import SimpleNamespace

import pytest
import torch

from scoresteer.diffusion.randomness import Randomness
from scoresteer.evaluation import data as real
from scoresteer.evaluation import totals
from scoresteer.evaluation.features import OwnFeatures
from scoresteer.evaluation.progress import carry_on
from scoresteer.evaluation.reference import reference
from scoresteer.signals import Stopped
from tests.data.test_large_datasets import foreign
from tests.support import run_as_two_ranks

COUNT = 5 * totals.CHUNK + 7


class Noise:
    """Images of three classes, with a note of those that were read."""

    def __init__(self, count=COUNT):
        self.info = SimpleNamespace(count=count, classes=["a", "b", "c"], fingerprint="noise")
        self.read = []

    def labels_at(self, indices):
        return indices % 3

    def images(self, indices):
        self.read += indices.tolist()
        return (Randomness.of(1, indices).uniform((1, 2, 3)) * 256).byte(), self.labels_at(indices)


def statistics(data, poll=carry_on):
    return reference(data, OwnFeatures(lambda images: images.flatten(1).float().sqrt()), None, poll)


def failing_after(rounds, error):
    polls = iter(range(rounds))

    def poll():
        if next(polls, None) is None:
            raise error

    return poll


@pytest.fixture
def uninterrupted(tmp_path, monkeypatch):
    """The statistics of one pass. The test then has an empty cache."""
    monkeypatch.setenv("SCORESTEER_CACHE", str(tmp_path / "other"))
    expected = vars(statistics(Noise()))
    monkeypatch.setenv("SCORESTEER_CACHE", str(tmp_path))
    return expected


@pytest.mark.parametrize("n", [0, 1, 70, 999, 1000, 2500])
def test_the_choice_is_the_start_of_the_whole_shuffle(n, monkeypatch):
    monkeypatch.setattr(real, "HASHED_AT_ONCE", 64)
    shuffled = Randomness.of(0, torch.arange(1000)).keys.argsort()
    assert real.choose(1000, n).equal(shuffled.repeat(3)[:n])
    if n:
        assert real.reference_indices(Noise(1000), n, ["c", "a"]).equal(shuffled[shuffled % 3 != 1][:n])


def test_the_default_reference_is_all_of_imagenet_but_not_of_any_dataset():
    assert len(real.reference_indices(Noise(1_281_167), None)) == 1_281_167
    assert len(real.reference_indices(Noise(2_000_001), None)) == 2_000_000


@pytest.mark.parametrize(("error", "save_seconds"), [(Stopped(signal.SIGUSR1), 1e9), (MemoryError(), 0)])
def test_a_pass_that_is_always_cut_short_reads_each_image_once(
    uninterrupted, tmp_path, monkeypatch, error, save_seconds
):
    monkeypatch.setattr(totals, "SAVE_SECONDS", save_seconds)
    data = Noise()
    for _ in range(2):
        with pytest.raises(type(error)):
            statistics(data, failing_after(2, error))
    found = statistics(data, failing_after(2, error))
    assert data.read == list(range(COUNT))
    torch.testing.assert_close(vars(found), uninterrupted, rtol=0, atol=0)
    assert len(list(tmp_path.glob("references/*"))) == 1


TWO_RANKS = """
import signal, sys, pytest, torch.distributed as dist
from pathlib import Path
from scoresteer.datamodules.shards import scanning
from scoresteer.models.data import open_data
from scoresteer.settings.data import Data
from tests.evaluation.test_reference import *

rank = int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
data = Noise()
with pytest.raises(Stopped):
    statistics(data, failing_after(1, Stopped(signal.SIGTERM)))
assert data.read == list(range((1 + rank) * totals.CHUNK, (2 + rank) * totals.CHUNK))

scanned = []
scan = scanning.scan
scanning.scan = lambda shard, *rest: scanned.append(Path(shard.name).stem) or scan(shard, *rest)
shards = open_data(Data(path=str(Path(sys.argv[1]).parent / "shards")))
assert scanned == [["000", "002"], ["001"]][rank]
assert shards.images(torch.tensor([0, 20, 59]))[1].tolist() == [0, 1, 2]
dist.destroy_process_group()
"""


def test_two_ranks_share_the_pass_and_the_indexing(uninterrupted, tmp_path):
    foreign(tmp_path / "shards", 3)
    with pytest.raises(Stopped):
        statistics(Noise(), failing_after(1, Stopped(signal.SIGTERM)))
    run_as_two_ranks(TWO_RANKS, tmp_path / "store")
    data = Noise()
    torch.testing.assert_close(vars(statistics(data)), uninterrupted, rtol=0, atol=0)
    assert data.read == list(range(3 * totals.CHUNK, COUNT))
