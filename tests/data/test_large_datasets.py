"""What a job and `submit` do with shards, which must not depend on there being few."""

import signal

import pytest

from scoresteer import files, signals
from scoresteer.datamodules.shard_datamodule import ShardDataModule
from scoresteer.datamodules.shards import preview, scanning
from scoresteer.errors import UserError
from scoresteer.models.data import open_data, previewing
from scoresteer.settings.data import Data
from tests.data.helpers import contents, numbered, picture, saved, write_tar

pytestmark = pytest.mark.usefixtures("own_cache")


def foreign(folder, shards, samples=20):
    """Shards whose class is their own number."""
    for shard in range(shards):
        members = {}
        for n in range(samples):
            members |= {f"{n}.png": saved(picture(shard + n, 4, 6)), f"{n}.cls": str(shard)}
        write_tar(folder / f"{shard:03d}.tar", members)
    return folder


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(preview, "READ_BYTES", 2**14)
    monkeypatch.setattr(preview, "MOST_CHECKED", 6)
    monkeypatch.setattr(preview, "MOST_READ", 2)


def previewed(path, **settings):
    with previewing():
        return open_data(Data(path=str(path), **settings)).info


@pytest.mark.usefixtures("as_if_large")
def test_a_preview_asks_as_much_of_many_shards_as_of_few(tmp_path, server):
    foreign(tmp_path, 30)
    requests = []
    for pattern in ("{001..010}.tar", "{000..029}.tar"):
        server.requests.clear()
        info = previewed(f"{server.url}/{pattern}")
        requests.append(len(server.requests))
        assert (info.shape, info.conditions, info.fingerprint) == ((3, 4, 6), ("label",), "")
        assert info.count == 10  # The first five of two shards.
    assert requests[0] == requests[1]
    assert ShardDataModule(f"{server.url}/{pattern}").info.count == 600


@pytest.mark.usefixtures("as_if_large")
def test_a_preview_refuses_mistakes_but_not_a_class_that_it_has_not_seen(tmp_path):
    foreign(tmp_path, 10)
    with pytest.raises(UserError, match=r"010\.tar: it does not exist"):
        previewed(tmp_path / "{000..010}.tar")
    with pytest.raises(UserError, match="no captions"):
        previewed(tmp_path, conditions=["text"])
    assert previewed(tmp_path, validation=str(tmp_path / "004.tar")).validation_count


def test_a_preview_is_exact_for_small_or_indexed_shards(tmp_path, request):
    small = previewed(foreign(tmp_path, 4))
    assert small == ShardDataModule(tmp_path).info
    request.getfixturevalue("as_if_large")
    assert previewed(tmp_path) == small


@pytest.mark.usefixtures("as_if_large")
def test_a_preview_of_packed_shards_is_exact_and_reads_none(tmp_path, server):
    shards = numbered(tmp_path, 60, shard_mb=0.02, validation=5)
    info = previewed(f"{server.url}/shards")
    assert all(request.command == "HEAD" for request in server.requests if request.path.endswith(".tar"))
    assert info == ShardDataModule(shards).info
    for name in ("train.index.npy", "train-000001.tar"):
        whole = (shards / name).read_bytes()
        (shards / name).write_bytes(whole[:-1])
        with pytest.raises(UserError, match=name):
            previewed(shards)
        (shards / name).write_bytes(whole)


def test_a_job_that_is_stopped_after_every_shard_still_indexes_them_all(tmp_path, monkeypatch):
    foreign(tmp_path, 3)
    scanned = []
    scan = scanning.scan
    monkeypatch.setattr(scanning, "scan", lambda shard, *rest: scanned.append(shard) or scan(shard, *rest))
    monkeypatch.setattr(signals, "received", signal.SIGUSR1)
    for done in (1, 2, 3):
        with pytest.raises(signals.Stopped):
            open_data(Data(path=str(tmp_path)))
        assert len(set(scanned)) == len(scanned) == done
    assert open_data(Data(path=str(tmp_path))).info.class_counts == (20, 20, 20)
    assert len(contents(tmp_path)) == 60
    assert len(scanned) == 3


@pytest.fixture
def node_scratch(tmp_path, monkeypatch):
    """The temporary folder of a SLURM job, on the only disk that its node has."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_TMPDIR", str(scratch))
    monkeypatch.setattr(files, "_is_on_own_disk", lambda path: path == scratch)
    return scratch


def test_under_slurm_only_pages_go_to_the_node(tmp_path, server, own_cache, node_scratch):
    foreign(tmp_path, 2)
    contents(server.url + "/{000..001}.tar", cache_gb=0.01)
    assert list(node_scratch.glob("*/pages/*.page"))
    assert [path.name for path in node_scratch.glob("*/*")] == ["pages"]
    assert {path.name for path in own_cache.iterdir()} == {"index", "scans"}


def test_a_node_disk_is_used_only_if_it_is_roomy_and_private(tmp_path, own_cache, node_scratch, monkeypatch):
    assert files.local_cache_dir("pages", room=10**18) == own_cache / "pages"
    ours = files.local_cache_dir("pages").parent
    assert ours.parent == node_scratch
    ours.chmod(0o777)
    assert files.local_cache_dir("pages") == own_cache / "pages"
    monkeypatch.setenv("SCORESTEER_LOCAL_CACHE", str(tmp_path / "chosen"))
    assert files.local_cache_dir("pages", room=10**18) == tmp_path / "chosen" / "pages"
