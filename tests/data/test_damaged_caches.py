import errno
import hashlib
import os
from pathlib import Path

import pytest

from scoresteer.datamodules.image_set import ImageSet
from scoresteer.datamodules.shard_datamodule import ShardDataModule
from scoresteer.models.data import open_data
from scoresteer.networks.hub import file_digest
from scoresteer.settings.data import Data
from tests.data.helpers import contents, numbered

DAMAGES = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "hole": lambda data: bytes(len(data) // 10) + data[len(data) // 10 :],
    "flipped": lambda data: data[: len(data) // 2] + bytes(byte ^ 1 for byte in data[len(data) // 2 :]),
}


def files_of(cache):
    return [path for path in sorted(cache.rglob("*")) if path.is_file() and path.stat().st_size]


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("pattern", ["", "/*.tar"], ids=["packed", "foreign"])
def test_each_cache_file_of_remote_shards_is_made_again(tmp_path, server, own_cache, damage, pattern):
    shards = numbered(tmp_path, 20)
    url = f"{server.url}/shards{pattern}"
    info = ShardDataModule(url).info
    assert contents(url) == contents(shards)
    files = files_of(own_cache)
    assert {"index", "pages"} <= {path.relative_to(own_cache).parts[0] for path in files}
    for chosen in [*([path] for path in files), files]:
        for path in chosen:
            path.write_bytes(DAMAGES[damage](path.read_bytes()))
            path.with_name(".nfs0000000001").touch()
        assert contents(url) == contents(shards)
        assert ShardDataModule(url).info == info


@pytest.mark.parametrize("damage", DAMAGES)
def test_the_hash_of_an_image_set_is_made_again(tmp_path, own_cache, damage):
    numbered(tmp_path, 5)
    expected = ImageSet(tmp_path / "source.npz").info.fingerprint
    [path] = files_of(own_cache)
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert ImageSet(tmp_path / "source.npz").info.fingerprint == expected


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("manifest.json", "empty"),
        ("train.index.npy", "flipped"),
        ("train-000000.tar", "cut"),
        ("train-000000.tar", "hole"),
    ],
)
def test_the_bundled_shards_are_packed_again(own_cache, name, damage):
    expected = ShardDataModule("bundled:fashion-mnist").info
    path = own_cache / "shards" / "fashion-mnist" / name
    whole = path.read_bytes()
    path.write_bytes(DAMAGES[damage](whole))
    assert open_data(Data(path="bundled:fashion-mnist")).info == expected
    assert path.read_bytes() == whole


def test_a_pack_finishes_where_its_open_lock_lingers_as_on_nfs(tmp_path, monkeypatch):
    unlink = os.unlink

    def as_on_nfs(path, *, dir_fd=None):
        if Path(path).name.startswith(".nfs"):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        if Path(path).name == ".lock":
            os.rename(path, Path(path).with_name(".nfs0001"), src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
        else:
            unlink(path, dir_fd=dir_fd)

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", as_on_nfs)
        shards = numbered(tmp_path, 9)
    assert list(shards.rglob(".nfs*"))
    assert ShardDataModule(shards).info.count == 9


@pytest.mark.parametrize("damage", DAMAGES)
def test_the_digest_of_a_file_is_made_again(tmp_path, own_cache, damage):
    weights = tmp_path / "weights"
    weights.write_bytes(b"abc")
    expected = hashlib.sha256(b"abc").hexdigest()
    assert file_digest(weights) == expected
    [path] = files_of(own_cache)
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert file_digest(weights) == expected
