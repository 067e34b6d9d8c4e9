import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from scoresteer.datamodules.pack.packing import pack
from scoresteer.datamodules.shard_datamodule import ShardDataModule
from scoresteer.errors import UserError
from tests.data.helpers import batches, contents, picture, saved, write_tar

pytestmark = pytest.mark.usefixtures("own_cache")
SHARD = "train-000001.tar"
LABELS = np.arange(120) % 3


def packed(folder, labels=LABELS, pixels=0, old=False, **settings):
    """Three shards of equal size. An `old` manifest has only what release 0.2.0 wrote."""
    images = np.random.default_rng(pixels).integers(256, size=(120, 4, 4), dtype=np.uint8)
    np.savez(folder.with_suffix(".npz"), images=images, **({} if labels is None else {"labels": labels}))
    pack(folder.with_suffix(".npz"), folder, shard_mb=0.04 if labels is None else 0.08, **settings)
    if old:
        manifest = json.loads((folder / "manifest.json").read_text())
        train = manifest["splits"]["train"]
        train.pop("index_hash", None)
        for shard in train["shards"]:
            shard.pop("head", None)
        (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def overwrite(path, data):
    """Keep the file's size and its time of modification."""
    before = path.stat()
    assert len(data) == before.st_size
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def as_if_large(monkeypatch):
    """No shard is cheap enough to be read in full."""
    for module in ("integrity", "indexing"):
        monkeypatch.setattr(f"scoresteer.datamodules.shards.{module}.CHEAP_BYTES", 0)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [({}, {"labels": (LABELS + 1) % 3}), ({}, {"pixels": 1}), ({"labels": None}, {"pixels": 1})],
    ids=["labels", "pixels", "unlabelled"],
)
def test_a_swapped_shard_is_refused_and_the_right_one_is_taken_back(
    tmp_path, server, old, remote, ours, theirs
):
    folder = packed(tmp_path / "ours", old=old, **ours)
    other = packed(tmp_path / "theirs", **ours | theirs)
    path = f"{server.url}/ours" if remote else folder
    before = contents(path)
    right = (folder / SHARD).read_bytes()
    overwrite(folder / SHARD, (other / SHARD).read_bytes())
    if remote:  # A server tells only the time of modification, to the second.
        os.utime(folder / SHARD, (1e9, 1e9))
    with pytest.raises(UserError, match=r"train-000001\.tar has been changed"):
        ShardDataModule(path)
    overwrite(folder / SHARD, right)
    assert contents(path) == before


@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_a_changed_label_in_released_shards_is_refused(tmp_path, version):
    folder = shutil.copytree(Path(__file__).parents[1] / "formats" / version / "shards", tmp_path / "copy")
    data = bytearray((folder / "train-000000.tar").read_bytes())
    data[512] = ord("1") if data[512] == ord("0") else ord("0")
    overwrite(folder / "train-000000.tar", data)
    with pytest.raises(UserError, match="has been changed"):
        ShardDataModule(folder)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("damage", ["swapped", "cut", "zeroed"])
def test_another_index_is_refused(tmp_path, server, old, remote, damage):
    index = packed(tmp_path / "ours", old=old) / "train.index.npy"
    right = index.read_bytes()
    wrong = {
        "swapped": (packed(tmp_path / "theirs", seed=1) / index.name).read_bytes(),
        "cut": right[:-20],
        "zeroed": right[:-20] + bytes(20),
    }
    path = f"{server.url}/ours" if remote else index.parent
    index.write_bytes(wrong[damage])
    with pytest.raises(UserError, match=r"index.*Copy or pack"):
        ShardDataModule(path)
    index.write_bytes(right)
    assert np.bincount(ShardDataModule(path).labels).tolist() == [40, 40, 40]


@pytest.mark.parametrize("remote", [False, True])
def test_a_swap_during_a_run_stops_it_and_leaves_nothing_in_the_cache(tmp_path, server, remote):
    folder = packed(tmp_path / "ours")
    expected = contents(folder)
    path = f"{server.url}/ours" if remote else folder
    data = ShardDataModule(path, batch_size=120)
    right = (folder / SHARD).read_bytes()
    overwrite(folder / SHARD, (packed(tmp_path / "theirs", (LABELS + 1) % 3, pixels=1) / SHARD).read_bytes())
    with pytest.raises(UserError, match=r"train-000001\.tar has other labels than its index"):
        batches(data, 1)
    overwrite(folder / SHARD, right)
    assert contents(path) == expected


@pytest.mark.usefixtures("as_if_large")
def test_a_large_dataset_is_checked_by_its_heads_and_as_it_is_read(tmp_path, server):
    other = packed(tmp_path / "theirs", (LABELS + 1) % 3)
    for old in (False, True):
        folder = packed(tmp_path / str(old), old=old)
        server.requests.clear()
        ShardDataModule(f"{server.url}/{old}")
        shards = [r for r in server.requests if r.command == "GET" and r.path.endswith(".tar")]
        assert [request.headers["Range"] for request in shards] == ["bytes=0-16383"] * 3
        shutil.copy(other / SHARD, folder)
        with pytest.raises(UserError, match="other labels" if old else "has been changed"):
            contents(folder)
        with pytest.raises(UserError, match=SHARD):
            pack(folder, tmp_path / "again")


def test_a_copy_with_new_times_is_the_same_data_even_without_a_cache(tmp_path, monkeypatch):
    folder = packed(tmp_path / "ours")
    expected = ShardDataModule(folder).info
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    assert ShardDataModule(copy).info == expected
    monkeypatch.setenv("SCORESTEER_CACHE", str(folder / "manifest.json" / "unwritable"))
    assert ShardDataModule(copy).info == expected


def foreign(path, labels):
    files = {}
    for n, label in enumerate(labels):
        files |= {f"{n}.png": saved(picture(n, 4, 4)), f"{n}.cls": str(label)}
    return write_tar(path, files)


@pytest.mark.parametrize("remote", [False, True])
def test_a_swapped_foreign_shard_is_indexed_again(tmp_path, server, remote):
    shard = foreign(tmp_path / "a.tar", LABELS)
    other = foreign(tmp_path / "b.tar", (LABELS + 1) % 3)
    path = f"{server.url}/a.tar" if remote else shard
    contents(path)
    overwrite(shard, other.read_bytes())
    assert contents(path) == contents(other)
    assert ShardDataModule(path).info == ShardDataModule(other).info


@pytest.mark.usefixtures("as_if_large")
def test_one_label_changed_deep_in_a_large_foreign_shard_is_never_trained_on(tmp_path):
    shard = foreign(tmp_path / "a.tar", LABELS)
    other = foreign(tmp_path / "b.tar", [*LABELS[:-1], 0])
    contents(shard)
    overwrite(shard, other.read_bytes())
    with pytest.raises(UserError, match=r"a\.tar has other labels.*start again"):
        contents(shard)
    assert contents(shard) == contents(other)
