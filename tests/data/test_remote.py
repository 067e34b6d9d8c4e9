import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
import torch
from moto.server import ThreadedMotoServer

from scoresteer.datamodules.shard_datamodule import ShardDataModule
from scoresteer.errors import UserError
from tests.data.helpers import batches, contents, numbered


class Handler(SimpleHTTPRequestHandler):
    """Python's file server, with range requests and a number of failures to come."""

    def do_GET(self):
        server, span = self.server, self.headers["Range"]
        server.fetched.append(self.path)
        if span and server.failures:
            server.failures -= 1
            return self.send_error(503)
        if not (span and server.ranges):
            return super().do_GET()
        start, last = map(int, span.removeprefix("bytes=").split("-"))
        data = Path(self.translate_path(self.path)).read_bytes()[start : last + 1]
        self.send_response(206)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        return self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("remote"), 200, side=64, shard_mb=0.4)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SCORESTEER_CACHE", str(tmp_path))
    return tmp_path


@pytest.fixture
def http(shards):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=shards.parent)) as server:
        server.socket.listen(128)
        server.ranges, server.failures, server.fetched = True, 0, []
        server.url = f"http://127.0.0.1:{server.server_port}/shards"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def stream(path, count=4, **settings):
    return torch.cat([x for x, _ in batches(ShardDataModule(path, batch_size=50, **settings), count)])


@pytest.mark.parametrize("ranges", [True, False])
def test_http_streams_like_the_folder_and_fetches_once(shards, http, ranges):
    http.ranges, http.failures = ranges, 1
    assert stream(http.url + "/", workers=2).equal(stream(shards))
    assert ShardDataModule(http.url).info == ShardDataModule(shards).info
    http.fetched.clear()
    stream(http.url)
    assert http.fetched == ["/shards/manifest.json"]


def test_foreign_shards_over_http(shards, http):
    assert contents(http.url + "/train-{000000..000003}.tar") == contents(shards)
    with pytest.raises(UserError, match=r"train-000004\.tar"):
        ShardDataModule(http.url + "/train-{000000..000004}.tar")
    with pytest.raises(UserError, match="does not exist"):
        ShardDataModule(http.url + "/nowhere")


def test_the_cache_stays_within_its_bound(shards, http, cache):
    bound = sum(shard.stat().st_size for shard in shards.glob("*.tar")) / 3
    data, local = ShardDataModule(http.url, cache_gb=bound / 1e9), ShardDataModule(shards)
    for index in torch.arange(0, 400, 5)[:, None] % 200:
        assert data.images(index)[0].equal(local.images(index)[0])
        assert 0 < sum(page.stat().st_size for page in cache.rglob("*.page")) <= bound


def test_a_server_without_ranges_needs_room_for_every_shard(http):
    http.ranges = False
    with pytest.raises(UserError, match=r"ignores range requests.*data\.cache_gb"):
        stream(http.url, cache_gb=0.001)


@pytest.fixture
def bucket(shards, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": "test", "secret": "test"})
    s3 = fsspec.filesystem("s3")
    s3.mkdir("bucket")
    for file in shards.iterdir():
        s3.put_file(str(file), f"bucket/ours/{file.name}")
        if file.suffix == ".tar":
            s3.put_file(str(file), f"bucket/theirs/{file.name}")
    yield "s3://bucket"
    server.stop()


def test_s3(shards, bucket):
    assert stream(f"{bucket}/ours", workers=1).equal(stream(shards))
    assert contents(f"{bucket}/theirs") == contents(f"{bucket}/theirs/*.tar") == contents(shards)
    with pytest.raises(UserError, match="does not exist"):
        ShardDataModule(f"{bucket}/nowhere")
