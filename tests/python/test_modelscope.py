"""Hub ids from ModelScope, through its own client and a server on loopback."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from fake_hub import REPO
from synthetic.gguf_models import write_gguf
from test_hub import RUN, refusal


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        status, body = 200, b""
        if hub.refusal or not url.path.startswith(f"/api/v1/models/{REPO}/"):
            status = hub.refusal or 404
        elif url.path.endswith("/files"):
            files = [
                {"Path": name, "Size": len(content), "Sha256": hashlib.sha256(content).hexdigest()}
                for name, content in hub.files.items()
            ]
            body = json.dumps({"Data": {"Files": files}}).encode()
        else:
            [name] = parse_qs(url.query)["FilePath"]
            body = hub.files[name]
            if self.command == "GET" and self.headers["Range"] != "bytes=0-99999999":
                hub.downloads.append(name)
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_arguments):
        pass


@pytest.fixture
def hub(model):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.files = {path.name: path.read_bytes() for path in model.iterdir()}
        hub.refusal, hub.downloads = None, []
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()


@pytest.fixture
def sluice(cli, hub, tmp_path):
    env = {
        "MODELSCOPE_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "MODELSCOPE_HOME": str(tmp_path),
        "MODELSCOPE_CACHE": str(tmp_path / "cache"),
        "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
        "HF_HUB_OFFLINE": "1",
        "VLLM_USE_MODELSCOPE": "True",
        "no_proxy": "127.0.0.1",
    }
    return lambda *arguments, **more_env: cli(*arguments, env=env | more_env)


def test_downloads_once_follows_changes_and_works_offline(hub, sluice, cli, model):
    needed = set(hub.files)
    hub.files["pytorch_model.bin"] = b"unused"
    expected = cli("run", model, *RUN).stdout

    assert json.loads(sluice("plan", REPO, "--json").stdout)["estimate"]
    assert not any(name.endswith(".safetensors") for name in hub.downloads)
    assert sluice("run", REPO, *RUN).stdout == expected
    hub.files["config.json"] += b"\n"
    flag = ["--hub", "modelscope"]
    assert sluice("run", REPO, *RUN, *flag, VLLM_USE_MODELSCOPE="0").stdout == expected
    assert sorted(hub.downloads) == sorted([*needed, "config.json"])

    hub.refusal = 403
    assert sluice("run", REPO, *RUN).stdout == expected


def test_a_gguf_is_planned_from_its_header(hub, sluice, tmp_path):
    write_gguf(tmp_path / "tiny.gguf")
    hub.files = {"tiny-Q8_0.gguf": (tmp_path / "tiny.gguf").read_bytes()}
    assert json.loads(sluice("plan", f"{REPO}:Q8_0", "--json").stdout)["estimate"]
    assert hub.downloads == []


def test_errors_name_their_cause(sluice):
    assert "ModelScope has no such model" in refusal(sluice("plan", "owner/other"))
    assert "use huggingface or modelscope" in refusal(sluice("plan", REPO, "--hub", "other"))
