import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SCORESTEER_CACHE", str(folder))
    return folder


class Faulty(SimpleHTTPRequestHandler):
    """A file server with ranges. `server.fault(request)` gives a status, "drop", "cut", or None to answer."""

    def answer(self, plainly):
        self.server.requests.append(self)
        fault = self.server.fault(self)
        path = Path(self.translate_path(self.path))
        if fault == "drop":
            return
        if isinstance(fault, int):
            self.send_error(fault)
        elif self.command == "GET" and path.is_file():
            self.send_file(path.read_bytes(), cut=fault == "cut")
        else:
            plainly()

    def send_file(self, data, cut):
        span = self.headers["Range"]
        if span:
            start, last = map(int, span.removeprefix("bytes=").split("-"))
            data = data[start : last + 1]
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if cut else data)

    def do_GET(self):
        self.answer(super().do_GET)

    def do_HEAD(self):
        self.answer(super().do_HEAD)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, own_cache, monkeypatch):
    """Serves `tmp_path` on this machine. Retries do not wait."""
    monkeypatch.setattr("time.sleep", lambda _: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Faulty, directory=tmp_path)) as http:
        http.socket.listen(128)
        http.fault = lambda _: None
        http.requests = []
        http.url = f"http://127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield http
        http.shutdown()
