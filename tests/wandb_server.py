"""A stand-in for W&B's server on this machine, with enough of its protocol for the real client."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    """Keeps each run's history by line number, as W&B does. While `down`, it drops every connection."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.histories = {}
        self.alerts = []
        self.down = False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self, home):
        """Return the variables of a user who is logged in to this server."""
        return {
            "WANDB_MODE": "online",
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": "0" * 40,
            "WANDB_CONFIG_DIR": str(home),
            "NETRC": str(home / "netrc"),
        }

    def rows(self, run):
        return [json.loads(line) for _, line in sorted(self.histories[run].items())]

    def stream(self, run, request):
        chunk = request.get("files", {}).get("wandb-history.jsonl", {"content": [], "offset": 0})
        self.histories[run].update(enumerate(chunk["content"], chunk["offset"]))
        return {}

    def answer(self, operation, variables):
        if operation == "UpsertBucket":
            self.histories.setdefault(variables["name"], {})
            project = {"id": "p", "name": "scoresteer", "entity": {"id": "e", "name": "team"}}
            bucket = {"id": "b", "name": variables["name"], "displayName": "run", "project": project}
            return {"upsertBucket": {"bucket": bucket}}
        if operation == "RunResumeStatus":
            return {"model": {"id": "p", "name": "scoresteer", "bucket": self.bucket(variables["name"])}}
        if operation == "NotifyScriptableRunAlert":
            self.alerts.append(variables["title"])
            return {"notifyScriptableRunAlert": {"success": True}}
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}
        if operation in ("Viewer", "GetDefaultEntity"):
            return {"viewer": {"id": "u", "entity": "team", "username": "me", "teams": {"edges": []}}}
        return {}

    def bucket(self, run):
        if run not in self.histories:
            return None
        lines = [json.dumps(row) for row in self.rows(run)]
        counts = {"historyLineCount": len(lines), "eventsLineCount": 0, "logLineCount": 0}
        tails = {"historyTail": json.dumps(lines[-1:]), "eventsTail": "[]", "summaryMetrics": "{}"}
        return {"id": "b", "name": run, "config": "{}", "wandbConfig": '{"t": 1}'} | counts | tails


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.down:
            return
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.path.endswith("/file_stream"):
            answer = self.server.stream(self.path.split("/")[-2], request)
        else:
            operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
            answer = {"data": self.server.answer(operation, request.get("variables"))}
        self.reply(answer)

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.reply({})

    def reply(self, answer):
        content = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass
