import fsspec
import pytest

from scoresteer.datamodules.shard_datamodule import ShardDataModule
from scoresteer.errors import UserError
from tests.data.helpers import contents, numbered, picture, saved, write, write_tar

SECRET = "s3cr3t"


@pytest.fixture(autouse=True)
def theirs(tmp_path):
    for n, name in enumerate(["a/0.tar", "a/1.tar", "b/2.tar"]):
        files = {f"{n}.png": saved(picture(n, 64, 64), compress_level=0), f"{n}.cls": str(n % 2)}
        write_tar(tmp_path / "theirs" / name, files)
    return write(tmp_path / "theirs", {"a/classes.txt": "cat\ndog\n"})


def failing_at_first(fault):
    """Every distinct request fails twice in a row, which outlasts the clients' own second tries."""
    counts = {}

    def decide(request):
        key = (request.command, request.path, request.headers["Range"])
        counts[key] = counts.get(key, 0) + 1
        return fault if counts[key] <= 2 else None

    return decide


@pytest.mark.parametrize("fault", [503, 429, "drop", "cut"])
@pytest.mark.parametrize("path", ["shards", "theirs", "theirs/*/*.tar", "theirs/a/{0..1}.tar"])
def test_every_request_is_retried(tmp_path, server, fault, path):
    numbered(tmp_path, 20)
    server.fault = failing_at_first(fault)
    assert contents(f"{server.url}/{path}") == contents(tmp_path / path)


@pytest.mark.parametrize("fault", [503, 403, "drop"])
@pytest.mark.parametrize("part", ["classes.txt", "b", "1.tar", "manifest.json"])
def test_a_lasting_failure_is_not_taken_for_absence(server, fault, part):
    server.fault = lambda request: fault if request.path.rstrip("/").endswith(f"/{part}") else None
    with pytest.raises(UserError, match=rf"^Cannot read \S+/{part}: (HTTP {fault}|ServerDisconnected)"):
        ShardDataModule(f"{server.url}/theirs")


@pytest.mark.parametrize("status", [404, 403])
def test_shards_need_no_class_list_on_a_server_that_has_only_them(server, status):
    server.fault = lambda request: None if request.path.endswith(".tar") else status
    assert ShardDataModule(server.url + "/theirs/a/{0..1}.tar").info.classes == ["0", "1"]


def scanned(request):
    return request.command == "GET" and request.path.endswith(".tar") and not request.headers["Range"]


def test_indexing_resumes_after_the_last_finished_shard(server, theirs):
    server.fault = lambda request: 503 if scanned(request) and request.path.endswith("2.tar") else None
    with pytest.raises(UserError, match=r"2\.tar"):
        ShardDataModule(f"{server.url}/theirs")
    server.fault = lambda _: None
    server.requests.clear()
    assert contents(f"{server.url}/theirs") == contents(theirs)
    assert [request.path for request in server.requests if scanned(request)] == ["/theirs/b/2.tar"]


HEADERS = {"headers": {"Authorization": f"Bearer {SECRET}"}}


@pytest.mark.parametrize("options", [HEADERS, {"client_kwargs": HEADERS}])
def test_the_users_headers_are_sent(server, theirs, monkeypatch, options):
    monkeypatch.setitem(fsspec.config.conf, "http", options)
    server.fault = lambda request: None if request.headers["Authorization"] == f"Bearer {SECRET}" else 401
    assert contents(f"{server.url}/theirs") == contents(theirs)


def test_the_users_proxy_is_used(server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"client_kwargs": {"proxy": server.url}})
    with pytest.raises(UserError, match="does not exist"):
        ShardDataModule(f"{server.url}/nowhere")
    assert {request.path.startswith(server.url) for request in server.requests} == {True}


@pytest.mark.parametrize("fault", [503, 401, 404, "drop", "cut"])
@pytest.mark.parametrize("place", ["header", "password", "query"])
def test_no_message_shows_a_credential(server, monkeypatch, caplog, fault, place):
    url = f"{server.url}/theirs/a/0.tar"
    if place == "header":
        monkeypatch.setitem(fsspec.config.conf, "http", HEADERS)
    elif place == "password":
        url = url.replace("://", f"://me:{SECRET}@")
    else:
        url += f"?token={SECRET}"
    server.fault = lambda request: fault if request.headers["Range"] else None
    with pytest.raises(UserError, match=r"0\.tar") as error:
        ShardDataModule(url)
    assert SECRET not in str(error.value) + caplog.text
    assert "Authorization" not in str(error.value) + caplog.text
    assert ("Trying again" in caplog.text) == (fault not in (401, 404))


def test_a_refused_command_is_not_quoted():
    with pytest.raises(UserError, match="is a command") as error:
        ShardDataModule(f"pipe:echo {SECRET}")
    assert SECRET not in str(error.value)
