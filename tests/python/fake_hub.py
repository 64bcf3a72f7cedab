"""A server on loopback that speaks enough of the hub's protocol for its official client."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "owner/tiny"
COMMIT = "c0ffee" + "0" * 34


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {}  # the content of REPO, by name
        self.claimed_sizes = {}  # what the listing says, where it differs from the content
        self.card = {}
        self.refusal = None  # a status and the hub's error code, for every request
        self.downloads = []

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"

    def publish(self, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        name = path.split("/", 5)[-1]
        if hub.refusal:
            self._refuse(*hub.refusal)
        elif path == f"/api/models/{REPO}":
            self._send(json.dumps({"id": REPO, "sha": COMMIT, "cardData": hub.card}).encode())
        elif path.startswith(f"/api/models/{REPO}/tree/"):
            sizes = {name: len(content) for name, content in hub.files.items()} | hub.claimed_sizes
            tree = [{"type": "file", "path": n, "size": s, "oid": n} for n, s in sizes.items()]
            self._send(json.dumps(tree).encode())
        elif not path.startswith(f"/{REPO}/resolve/"):
            self._refuse(404, "RepoNotFound")
        elif name not in hub.files:
            self._refuse(404, "EntryNotFound")
        else:
            if self.command == "GET":
                hub.downloads.append(name)
            etag = hashlib.sha256(hub.files[name]).hexdigest()
            self._send(hub.files[name], headers={"ETag": f'"{etag}"', "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET  # noqa: N815

    def _refuse(self, status, code):
        self._send(b"", status, {"X-Error-Code": code})

    def _send(self, body, status=200, headers=None):
        self.send_response(status)
        for header in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_arguments):
        pass
