import json
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from scoresteer.datamodules.shard_datamodule import ShardDataModule
from scoresteer.datamodules.stream.order import LANES, samples_at
from scoresteer.errors import UserError
from tests.data.helpers import batches, numbered, numbers, placed


@settings(max_examples=60, derandomize=True, deadline=None)
@given(count=st.integers(1, 5000), seed=st.integers(0, 2**40), epoch=st.integers(0, 10**9))
def test_each_epoch_is_a_permutation(count, seed, epoch):
    assert (np.sort(samples_at(epoch * count + np.arange(count), count, seed)) == np.arange(count)).all()


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    count=st.integers(1, 90),
    per_shard=st.integers(1, 100),
    ranks=st.integers(1, 4),
    accumulation=st.integers(1, 2),
    size=st.integers(2, 7),
    workers=st.sampled_from([0, 0, 1, 2, 3]),
)
@example(count=31, per_shard=100, ranks=4, accumulation=1, size=2, workers=2)
@example(count=30, per_shard=10, ranks=2, accumulation=2, size=3, workers=3)
def test_ranks_and_workers_share_out_every_sample_once_an_epoch(
    count, per_shard, ranks, accumulation, size, workers
):
    total = size * ranks * accumulation
    steps = -(-2 * count // total)
    with tempfile.TemporaryDirectory() as folder:
        shards = numbered(Path(folder), count, shard_mb=per_shard * 2048e-6)
        data = ShardDataModule(shards, batch_size=total, workers=workers)
        seen = [batches(placed(data, r, ranks, 0, accumulation), steps * accumulation) for r in range(ranks)]
        alone = batches(ShardDataModule(shards, batch_size=total), steps)
    stream = [n for micro in zip(*seen, strict=True) for x, _ in micro for n in numbers(x)]
    assert sorted(stream[:count]) == sorted(stream[count : 2 * count]) == list(range(count))
    assert stream == [n for x, _ in alone for n in numbers(x)]


def test_epochs_and_seeds_reshuffle_the_batches():
    count = 50_000
    orders = [
        samples_at(epoch * count + np.arange(count), count, seed) for seed, epoch in [(0, 0), (0, 1), (1, 0)]
    ]
    first, *others = (order.argsort() for order in orders)
    for other in others:
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.05
        batch = orders[0][:250]
        assert np.bincount(other[batch] // 250).max() < 10  # Its members have parted.


def test_storage_is_read_sequentially_yet_sorted_classes_are_mixed():
    count = 1_000_000
    order = samples_at(np.arange(200 * LANES), count, 0)
    assert (order[LANES:] == order[:-LANES] + 1).mean() > 0.99
    for batch in order.reshape(-1, 256)[::50]:
        assert np.bincount(batch * 10 // count, minlength=10).min() > 10


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("stream"), 111, validation=11, shard_mb=0.08)


@pytest.fixture
def copy(shards, tmp_path):
    return shutil.copytree(shards, tmp_path / "copy")


def test_a_jump_gives_the_same_samples_flips_and_labels(shards):
    data = ShardDataModule(shards, batch_size=12, flip=True, seed=3)
    x, condition = batches(data, 21)[20]
    halves = [batches(placed(data, rank, 2, step=20), 1)[0] for rank in range(2)]
    assert torch.cat([half[0] for half in halves]).equal(x)
    assert torch.cat([half[1]["label"] for half in halves]).equal(condition["label"])
    assert len(batches(placed(data, step=10**12), 1)[0][0]) == 12


def test_half_are_flipped_and_pixels_are_exact(shards):
    [(plain, condition)], [(mixed, _)] = (
        batches(ShardDataModule(shards, batch_size=1000, flip=flip), 1) for flip in (False, True)
    )
    source = torch.from_numpy(np.load(shards.parent / "source.npz")["images"])
    assert plain[:, 0].equal(source[numbers(plain)] / 127.5 - 1)
    assert condition["label"].tolist() == [n % 7 for n in numbers(plain)]
    kept = (mixed == plain).flatten(1).all(1)
    assert mixed[~kept].equal(plain[~kept].flip(-1))
    assert 440 < kept.sum() < 560


@pytest.mark.parametrize("ranks", [1, 3, 12])
def test_validation_gives_each_sample_once(shards, ranks):
    data = ShardDataModule(shards, batch_size=12, flip=True)
    seen = [
        data.on_after_batch_transfer(b) for r in range(ranks) for b in placed(data, r, ranks).val_dataloader()
    ]
    assert torch.cat([index for *_, index in seen]).tolist() == list(range(11))
    assert [n % 7 for x, *_ in seen for n in numbers(x)] == [y for _, c, _ in seen for y in c["label"]]


def test_a_used_module_can_be_sent_to_spawned_ranks(shards):
    data = ShardDataModule(shards)
    [(x, _)] = batches(data, 1)
    assert batches(pickle.loads(pickle.dumps(data)), 1)[0][0].equal(x)


def test_the_loader_leaves_the_global_generator_alone(shards):
    state = torch.get_rng_state()
    batches(ShardDataModule(shards, flip=True), 2)
    assert torch.get_rng_state().equal(state)


def test_the_fingerprint_follows_content_and_size_but_not_place(shards, copy, tmp_path):
    fingerprint = ShardDataModule(shards).info.fingerprint
    assert ShardDataModule(copy, conditions=[]).info.fingerprint == fingerprint
    assert ShardDataModule(shards, size=2).info.fingerprint != fingerprint
    assert ShardDataModule(numbered(tmp_path, 111, validation=11, seed=1)).info.fingerprint != fingerprint


def spoil(folder, split, samples):
    index = np.load(folder / f"{split}.index.npy")
    for row in index[samples]:
        with (folder / f"{split}-{row['shard']:06d}.tar").open("r+b") as file:
            file.seek(row["image"]["at"])
            file.write(b"junk")


@pytest.mark.parametrize("workers", [0, 2])
def test_bad_samples_are_replaced_named_and_budgeted(copy, caplog, workers):
    spoil(copy, "train", [5, 6, 99])
    data = ShardDataModule(copy, batch_size=50, workers=workers)
    whole = torch.cat([x for x, _ in batches(data, 4)])
    assert len(whole) == 200
    assert len(set(numbers(whole))) == 97
    assert whole[125:150].equal(batches(placed(data, 1, 2, step=2), 1)[0][0])
    assert len(data.budget.causes) == caplog.text.count("Skipped") == 3
    assert ".ppm (sample 99) in " + str(copy / "train-000002.tar") in caplog.text
    with pytest.raises(UserError, match=r"^More than 2 samples.*data\.max_bad\.$"):
        batches(ShardDataModule(copy, max_bad=2, workers=workers), 1)


def test_a_bad_validation_sample_is_left_out(copy):
    spoil(copy, "validation", [4])
    [batch] = ShardDataModule(copy).val_dataloader()
    assert batch["index"].tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 9, 10]


def test_a_truncated_shard_is_one_message_at_the_start_or_later(copy):
    data = ShardDataModule(copy, workers=1)
    (copy / "train-000001.tar").write_bytes((copy / "train-000001.tar").read_bytes()[:4096])
    for attempt in (lambda: batches(data, 1), lambda: ShardDataModule(copy)):
        with pytest.raises(UserError, match=r"^The shard \S+train-000001\.tar is truncated[^\n]*$"):
            attempt()


def test_a_missing_shard_or_a_newer_format_is_refused(copy):
    (copy / "train-000001.tar").unlink()
    with pytest.raises(UserError, match=r"train-000001\.tar: it does not exist"):
        ShardDataModule(copy)
    manifest = json.loads((copy / "manifest.json").read_text())
    (copy / "manifest.json").write_text(json.dumps(manifest | {"version": 2}))
    with pytest.raises(UserError, match="version 2"):
        ShardDataModule(copy)


def test_mistakes_name_the_key(shards):
    for path, options, message in [
        (shards / "nowhere", {}, "nowhere does not exist"),
        (shards.parent, {}, f"Set data.path={shards}"),
        ("pipe:cat a.tar", {}, "is a command"),
        (shards, {"conditions": ["vector"]}, "no vectors"),
        (shards, {"text_encoder": "any"}, "no captions"),
        (shards, {"batch_size": 0}, "batch_size=0"),
    ]:
        with pytest.raises(UserError, match=message):
            ShardDataModule(path, **options)
    with pytest.raises(UserError, match=r"batch_size=3 leaves some of 2 rank\(s\) and 2"):
        placed(ShardDataModule(shards, batch_size=3), 0, 2, accumulation=2).train_dataloader()
