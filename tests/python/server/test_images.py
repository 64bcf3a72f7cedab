"""Images through the three protocols, and what the server may read for them."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from server.harness import MODEL, serve
from sluice import RequestError
from sluice.multimodal.loader import ImageLoader
from sluice.multimodal.sources import MediaAccess
from synthetic.vision import picture, saved

IMAGE_TOKENS = 15 * 10


def screenshot(seed):
    return base64.b64encode(saved(picture(120, 80, seed))).decode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("media")
    (root / "open").mkdir()
    for path in (root / "open" / "a.png", root / "secret.png"):
        path.write_bytes(saved(picture(120, 80)))
    (root / "open" / "link.png").symlink_to(root / "secret.png")
    return root / "open"


@pytest.fixture(scope="module")
def site():
    """It serves a picture, and sends /to/HOST on to that host's picture."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.hosts.append(self.headers["host"].partition(":")[0])
            self.send_response(302 if self.path.startswith("/to/") else 200)
            self.send_header("location", f"http://{self.path[4:]}:{server.server_port}/a.png")
            self.end_headers()
            self.wfile.write(saved(picture(120, 80)))

        def log_message(self, *_arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hosts = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def server(vision_model, folder):
    flags = ["--allowed-local-media-path", folder, "--allowed-media-domains", "127.0.0.1"]
    flags += ["--limit-mm-per-prompt.image", 4, "--threads", 1]
    with serve(vision_model, *flags, env={"no_proxy": "*"}) as server:
        yield server


def ask(server, *urls):
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 3, "temperature": 0}
    return server.post("/v1/chat/completions", body | {"logprobs": True})


def test_openai_sends_a_screenshot_in_a_tool_result(server):
    call = {"id": "a", "type": "function", "function": {"name": "shot", "arguments": "{}"}}
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{screenshot(1)}"}}
    messages = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [image]},
    ]
    create = server.openai.chat.completions.create
    first = create(model=MODEL, messages=messages, max_tokens=2)
    messages += [{"role": "assistant", "content": "A cat."}, {"role": "user", "content": "Sure?"}]
    second = create(model=MODEL, messages=messages, max_tokens=2)
    assert first.usage.prompt_tokens > IMAGE_TOKENS
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 20


def test_anthropic_sends_a_screenshot_in_a_tool_result(server):
    source = {"type": "base64", "media_type": "image/png", "data": screenshot(2)}
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "image", "source": source}],
    }
    messages = [
        {"role": "user", "content": "Behold."},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "shot", "input": {}}],
        },
        {"role": "user", "content": [result]},
    ]
    client = server.anthropic.messages
    count = client.count_tokens(model=MODEL, messages=messages).input_tokens
    first = client.create(model=MODEL, messages=messages, max_tokens=2)
    assert first.usage.input_tokens + first.usage.cache_read_input_tokens == count > IMAGE_TOKENS
    messages += [messages[1], {"role": "user", "content": [result | {"content": "Done."}]}]
    second = client.create(model=MODEL, messages=messages, max_tokens=2)
    assert second.usage.cache_read_input_tokens >= count - 20


def test_responses_takes_images_and_screenshots(server):
    url = f"data:image/png;base64,{screenshot(3)}"
    items = [
        {"role": "user", "content": [{"type": "input_image", "image_url": url, "detail": "auto"}]},
        {"type": "computer_call", "call_id": "a", "action": {}},
        {
            "type": "computer_call_output",
            "call_id": "a",
            "output": {"type": "computer_screenshot", "image_url": url},
        },
    ]
    answer = server.post("/v1/responses", {"input": items, "max_output_tokens": 2})
    assert answer.json["usage"]["input_tokens"] > 2 * IMAGE_TOKENS


def test_allowed_files_and_hosts_give_the_same_reply(server, folder, site):
    base = f"http://127.0.0.1:{site.server_port}"
    expected = ask(server, f"data:image/png;base64,{screenshot(0)}").json["choices"]
    for url in ((folder / "a.png").as_uri(), f"{base}/a.png", f"{base}/to/127.0.0.1"):
        assert ask(server, url).json["choices"] == expected


def test_nothing_else_is_read(server, folder, site):
    port = site.server_port
    refused = {
        f"file://{folder}/../secret.png": "--allowed-local-media-path",
        f"file://{folder}/link.png": "--allowed-local-media-path",
        f"{folder.parent}/missing.png": "--allowed-local-media-path",
        f"file://{folder}/missing.png": "is not a file",
        f"http://localhost:{port}/a.png": "--allowed-media-domains",
        f"http://127.0.0.1:{port}/to/localhost": "--allowed-media-domains",
        f"http://127.0.0.1@localhost:{port}/a.png": "without a user name",
        "data:image/png;base64,AAAA": "not a PNG",
    }
    for url, cause in refused.items():
        answer = ask(server, url)
        assert answer.status == 400, url
        assert answer.json["error"]["param"] == "messages[0].content[0]"
        assert cause in answer.json["error"]["message"]
    assert "localhost" not in site.hosts


def test_by_default_no_file_and_no_host_is_allowed(folder, site):
    seen = len(site.hosts)
    for source in (str(folder / "a.png"), f"http://127.0.0.1:{site.server_port}/a.png"):
        with pytest.raises(RequestError, match="send the image as a data URL"):
            ImageLoader({}, MediaAccess()).open(source, "image")
    assert len(site.hosts) == seen


def test_too_many_images_are_refused_before_they_are_decoded(server):
    cut = "data:image/png;base64," + screenshot(0)[:200]
    assert ask(server, *[cut] * 4).json["error"]["code"] == "context_length_exceeded"
    assert "--limit-mm-per-prompt" in ask(server, *[cut] * 5).json["error"]["message"]
    assert "cannot be read" in ask(server, cut).json["error"]["message"]
