"""Who gets in: web pages, names, TLS, and connections that are idle or too many."""

import http.client
import shutil
import socket
import ssl
import subprocess
from contextlib import ExitStack, closing, suppress

import pytest
from starlette.datastructures import Headers

from server.harness import MODEL, PATIENCE_S, eventually, read_answer, serve
from server.samples import CHAT, COMPLETIONS, ROUTES, request
from server.scripted import serve_scripted
from sluice import PlanError
from sluice.server import limits, listener
from sluice.server.access import SitePolicy
from sluice.server.errors import ApiError
from sluice.server.main import _without_path
from sluice.server.settings import Settings
from sluice.server.tls import tls_context

PAGE = "http://localhost:3000"
EVERY_ROUTE = [
    *((route, request(route)) for route in ROUTES),
    *((path, None) for path in ("/v1/models", "/health", "/metrics", "/tokenizer_info", "/absent")),
]


def settings(**own):
    return Settings(**{"model_names": [MODEL], "stall_seconds": 1, "shutdown_seconds": 1} | own)


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), PATIENCE_S)


def ask(server, method, path, headers, body=None):
    """With only these headers."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE_S)
    connection.request(method, path, body, headers)
    return read_answer(connection)


def is_closed(peer):
    """Waits for it; a timeout fails the test."""
    with suppress(ConnectionResetError):
        while peer.recv(4096):
            pass
    return True


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "other.example"},
        {"host": "localhost.other.example:8000"},
        {"host": "127.0.0.1.other.example"},
        {"host": "other.example", "origin": "http://other.example"},
        {"origin": "https://other.example"},
        {"origin": PAGE},
        {"origin": "null"},
    ],
    ids=str,
)
def test_a_web_page_is_refused_on_every_route(scripted, headers):
    for path, body in EVERY_ROUTE:
        answer = scripted.post(path, body, headers)
        assert (answer.status, "--allowed-" in answer.text) == (403, True)
    assert ask(scripted, "POST", COMPLETIONS, headers, b'{"prompt": "a"}').status == 403
    assert not scripted.engine.requests


def test_local_names_work(scripted):
    names = ["localhost:1", "LOCALHOST.", "app.localhost", "[::1]:80", "192.0.2.7:8000"]
    for host in [*names, "host.docker.internal:8000", socket.gethostname()]:
        assert scripted.get("/v1/models", {"host": host}).status == 200
    assert scripted.get("/v1/models", {"origin": scripted.url}).status == 200


@pytest.mark.parametrize(
    ("on_loopback", "own", "headers", "gets_in"),
    [
        (True, {"allowed_hosts": ["LLM.example"]}, {}, True),
        (True, {"allowed_hosts": ["*.example"]}, {"origin": "https://llm.example"}, True),
        (True, {"api_keys": ["k"]}, {"x-api-key": "k"}, True),
        (True, {"api_keys": ["k"]}, {"x-api-key": "wrong"}, False),
        (True, {"allowed_origins": ["*"]}, {}, False),
        (False, {}, {}, True),
        (False, {}, {"origin": "http://llm.example"}, False),
        (False, {"allowed_hosts": ["else.example"]}, {}, False),
        (False, {"allowed_origins": ["*"]}, {"origin": PAGE}, True),
    ],
)
def test_the_name_of_a_proxy(on_loopback, own, headers, gets_in):
    policy = SitePolicy(settings(**own), on_loopback=on_loopback)
    with ExitStack() as stack:
        if not gets_in:
            stack.enter_context(pytest.raises(ApiError))
        policy.check(Headers({"host": "llm.example"} | headers))


def test_an_open_server_does_not_list_a_local_path():
    path = "/home/someone/models/qwen/"
    shown = _without_path(settings(model_names=[path]), path)
    assert shown.model_names == ["qwen"]
    shown.check_model(path)
    assert _without_path(settings(model_names=["a/b"]), "a/b").model_names == ["a/b"]


def test_an_allowed_page(model):
    with serve_scripted(model, allowed_origins=[PAGE], api_keys=["k"], root_path="/llm") as server:
        preflight = {
            "origin": PAGE,
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization,x-stainless-os",
            "access-control-request-private-network": "true",
        }
        answer = ask(server, "OPTIONS", CHAT, preflight)
        assert (answer.status, answer.headers["access-control-allow-origin"]) == (200, PAGE)
        assert ask(server, "OPTIONS", CHAT, preflight | {"origin": PAGE + "1"}).status == 403

        server.say("hello")
        for path, key, status in [(CHAT, "k", 200), ("/llm" + CHAT, "k", 200), (CHAT, "", 401)]:
            body = request(CHAT, stream=True)
            answer = server.post(path, body, {"origin": PAGE, "x-api-key": key})
            assert (answer.status, answer.headers["access-control-allow-origin"]) == (status, PAGE)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
    command += "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem", folder / "key.pem"


def test_tls(model, certificate, monkeypatch):
    cert, key = certificate
    with pytest.raises(PlanError, match="cannot use --ssl-certfile"):
        tls_context(cert, cert)

    def health(client):
        connection = http.client.HTTPSConnection(
            "127.0.0.1", server.port, timeout=PATIENCE_S, context=client
        )
        with closing(connection):
            connection.request("GET", "/health")
            return connection.getresponse().status

    with serve_scripted(model, tls=tls_context(cert, key, cert, ssl.CERT_REQUIRED)) as server:
        client = ssl.create_default_context(cafile=cert)
        with pytest.raises((ssl.SSLError, ConnectionError)):
            health(client)
        client.load_cert_chain(cert, key)
        assert health(client) == 200

        monkeypatch.setattr(limits, "HEADER_SECONDS", 0.01)
        with connect(server) as peer:
            peer.sendall(b"\x16\x03\x01\x02\x00\x01")  # the beginning of a ClientHello
            assert is_closed(peer)


def test_connections_without_a_request_are_closed(scripted, monkeypatch):
    with ExitStack() as stack:
        running = stack.enter_context(closing(scripted.send(CHAT, request(CHAT))))
        stream = scripted.stream()
        reused, refused, kept = (stack.enter_context(connect(scripted)) for _ in range(3))
        health = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
        refused.sendall(b"POST /absent HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n")
        reused.sendall(health)
        kept.sendall(health)
        assert all(peer.recv(4096) for peer in (reused, refused, kept))

        monkeypatch.setattr(limits, "HEADER_SECONDS", 0.01)
        silent, half = (stack.enter_context(connect(scripted)) for _ in range(2))
        for peer in (half, reused, refused):
            peer.sendall(b"GET /he")
        assert all(map(is_closed, (silent, half, reused, refused)))

        kept.sendall(health)
        assert b" 200 " in kept.recv(4096)
        stream.feed(scripted.outputs("hello"))
        assert read_answer(running).status == 200


def test_connections_beyond_the_limit_get_429(model, monkeypatch):
    monkeypatch.setattr(listener, "connection_limit", lambda: 8)
    with serve_scripted(model) as server, ExitStack() as stack:
        running = [server.send(CHAT, request(CHAT)) for _ in range(4)]
        eventually(lambda: len(server.engine.streams) == 4)
        for answer in map(read_answer, [server.send(CHAT, request(CHAT)) for _ in range(20)]):
            assert (answer.status, "retry-after" in answer.headers) == (429, True)

        for _ in range(6):  # idle ones make way
            stack.enter_context(connect(server))
        assert server.get("/health").status == 200
        for stream in server.engine.streams:
            stream.feed(server.outputs("hello"))
        assert [read_answer(connection).status for connection in running] == [200] * 4


def test_the_limit_on_descriptors_is_raised(model):
    lower = ["sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh"]
    with serve(model, "--threads", 1, launcher=lower) as server:
        body = request(COMPLETIONS, max_tokens=2, stream=True)
        streams = [server.send(COMPLETIONS, body) for _ in range(100)]
        assert [read_answer(stream).status for stream in streams] == [200] * 100
