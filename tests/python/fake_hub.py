"""A server on loopback that speaks enough of the hub's protocol for its official client."""

import hashlib
import json
import re
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "owner/tiny"


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {}  # the content of REPO's main branch, by name
        self.commit = _commit_id(0)
        self.older = {}  # the files of each earlier commit
        self.tags = {}
        self.damaged = {}  # what a download gets, where it differs from the content
        self.claimed_sizes = {}  # what the listing says, where it differs from the content
        self.refusal = None  # a status and the hub's error code, for every request
        self.downloads = []

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"

    def publish(self, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}

    def push(self, files):
        """Makes a new commit on the main branch."""
        self.older[self.commit] = self.files
        self.files, self.commit = self.files | files, _commit_id(len(self.older))


def _commit_id(number):
    return f"c0ffee{number:034x}"


def _sha256(content):
    return hashlib.sha256(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        route = re.fullmatch(
            rf"(?:/api/models)?/{REPO}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path
        )
        if hub.refusal or not route:
            self._refuse(*hub.refusal or (404, "RepoNotFound"))
            return
        action, revision, name = route.groups()
        commit = hub.commit if revision in (None, "main") else hub.tags.get(revision, revision)
        files = hub.files if commit == hub.commit else hub.older.get(commit)
        if files is None:
            self._refuse(404, "RevisionNotFound")
        elif action == "tree":
            self._send(json.dumps(self._listing(files)).encode())
        elif action != "resolve":
            self._send(json.dumps({"id": REPO, "sha": commit}).encode())
        elif name not in files:
            self._refuse(404, "EntryNotFound")
        else:
            if self.command == "GET" and "Range" not in self.headers:
                hub.downloads.append(name)
            headers = {"ETag": f'"{_sha256(files[name])}"', "X-Repo-Commit": commit}
            self._send(hub.damaged.get(name, files[name]), headers=headers)

    do_HEAD = do_GET  # noqa: N815

    def _listing(self, files):
        sizes = {name: len(content) for name, content in files.items()} | self.server.claimed_sizes
        entries = [{"type": "file", "path": n, "size": s, "oid": n} for n, s in sizes.items()]
        for entry in entries:
            if entry["path"].endswith((".safetensors", ".gguf")) and entry["path"] in files:
                oid = _sha256(files[entry["path"]])
                entry["lfs"] = {"oid": oid, "size": entry["size"], "pointerSize": 130}
        return entries

    def _refuse(self, status, code):
        self._send(b"", status, {"X-Error-Code": code})

    def _send(self, body, status=200, headers=None):
        self.send_response(status)
        for header in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a client that wants a header hangs up after it
                self.wfile.write(body)

    def log_message(self, *_arguments):
        pass
