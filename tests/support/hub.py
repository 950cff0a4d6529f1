"""A Hub on loopback, with one model whose branch and faults a test controls."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "owner/model"


class Hub(ThreadingHTTPServer):
    """`fault(method, path)` may give a status to answer with, "cut" or "garbled"."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main, self.requests = {}, None, []
        self.fault = lambda method, path: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, folder, changes=None):
        """A new commit on `main`. A change to None leaves that file out."""
        files = {
            str(path.relative_to(folder)): path.read_bytes()
            for path in folder.rglob("*")
            if path.is_file()
        } | (changes or {})
        self.main = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[self.main] = {name: data for name, data in files.items() if data is not None}
        return self.main

    def downloads(self):
        return [
            path.split("/", 5)[5]
            for method, path in self.requests
            if method == "GET" and "/resolve/" in path
        ]


def _entry(name, data):
    oid = hashlib.sha1(f"blob {len(data)}\0".encode() + data).hexdigest()
    entry = {"type": "file", "path": name, "size": len(data), "oid": oid}
    if name.endswith((".safetensors", ".bin")):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": 1, "pointerSize": 1}
    return entry


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        self._fault = hub.fault(self.command, path)
        if isinstance(self._fault, int):
            return self._send(self._fault)
        parts = path.removeprefix("/api/models").strip("/").split("/", 4)
        owner, model, verb, revision, name = [*parts, "", "", "", ""][:5]
        commit = hub.main if revision in ("main", "") else revision
        if f"{owner}/{model}" != REPO:
            return self._send(401, headers={"X-Error-Code": "RepoNotFound"})
        if commit not in hub.commits:
            return self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if verb == "tree":
            return self._send(200, json.dumps([_entry(*each) for each in files.items()]).encode())
        if verb != "resolve":
            return self._send(200, json.dumps({"id": REPO, "sha": commit}).encode())
        if name not in files:
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        entry = _entry(name, files[name])
        headers = {"X-Repo-Commit": commit, "ETag": entry.get("lfs", entry)["oid"]}
        return self._send(200, files[name], headers)

    do_HEAD = do_GET

    def _send(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            spoilt = {"cut": b"", "garbled": body[::-1]}
            self.wfile.write(spoilt.get(self._fault, body))
