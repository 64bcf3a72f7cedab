"""Silence, failures, and clients that are slow or costly."""

import threading
from contextlib import closing

import numpy as np
import pytest

from server.harness import PATIENCE_S, eventually, read_answer, serve
from server.samples import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES, request
from server.scripted import Finish, Output, serve_scripted
from sluice import RequestError
from sluice.server import limits
from sluice.text.grammar.matcher import GrammarMatcher

KEEP_ALIVES = {
    CHAT: b": keep-alive\n",
    COMPLETIONS: b": keep-alive\n",
    RESPONSES: b"event: response.in_progress\n",
    MESSAGES: b"event: ping\n",
}


def resource(server, route):
    if route == MESSAGES:
        return server.anthropic.messages
    return server.openai.responses if route == RESPONSES else server.openai.chat.completions


def test_a_long_silence_has_keep_alives(model):
    with serve_scripted(model, keep_alive_seconds=0.01) as server:
        for index, (route, keep_alive) in enumerate(KEEP_ALIVES.items()):
            with closing(server.send(route, request(route, stream=True))) as connection:
                response = connection.getresponse()
                for _ in range(3):
                    assert keep_alive in iter(response.readline, b"")
                server.stream(index).feed(server.outputs("hello"))
                assert b'"hello"' in response.read()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_before_the_first_token_has_its_status(scripted, route, stream):
    scripted.say("", Finish.ERROR)
    answer = scripted.post(route, request(route, stream=stream))
    assert (answer.status, answer.json["error"]["message"]) == (422, "the logits are not finite")
    scripted.engine.failure = "rank 1 has died"
    answer = scripted.post(route, request(route, stream=stream))
    assert (answer.status, int(answer.headers["retry-after"]) > 0) == (503, True)


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_a_later_failure_is_raised_by_the_client(scripted, route):
    import anthropic
    import openai

    scripted.say("hello", Finish.ERROR)
    seen = []
    with pytest.raises((openai.APIError, anthropic.APIError), match="the logits are not finite"):
        seen.extend(map(str, resource(scripted, route).create(**request(route, stream=True))))
    assert "hello" in "".join(seen)


def test_a_nan_fails_only_its_own_request(make_model):
    def poison(tensors):
        tensors[next(name for name in tensors if "embed_tokens" in name)][9] = np.nan

    with serve(make_model(damage=poison), "--threads", 1) as server:
        healthy = request(COMPLETIONS, [5, 6], 40, temperature=0, logit_bias={9: -100})
        expected = server.post(COMPLETIONS, healthy).json["choices"]
        for _ in ("computed", "not cached"):
            others = [server.send(COMPLETIONS, healthy) for _ in range(2)]
            poisoned = server.post(COMPLETIONS, request(COMPLETIONS, [5, 6, 9, 7]))
            assert (poisoned.status, poisoned.json["error"]["code"]) == (422, "generation_failed")
            assert [read_answer(other).json["choices"] for other in others] == [expected] * 2
        assert server.get("/health").status == 200


def test_a_slow_reader_holds_up_neither_its_request_nor_others(model):
    # Every chunk has the model's name, so these overflow all the buffers on the way.
    name, count = "n" * 100_000, 300
    with serve_scripted(model, model_names=[name]) as server:
        body = request(COMPLETIONS, stream=True, model=None)
        slow = server.send(COMPLETIONS, body)
        stream = server.stream()
        stream.feed(server.outputs("x" * count, Finish.NONE))
        server.say("hello")
        assert server.post(COMPLETIONS, body).events[0]["choices"][0]["text"] == "hello"
        stream.feed(server.outputs("y"))
        tracked = server.state.tracker.requests
        eventually(lambda: all(r.ended.is_set() for r in [*tracked.values()]))
        eventually(lambda: server.state.open_requests == 1)  # it is still being written
        texts = [event["choices"][0]["text"] for event in read_answer(slow).events]
        assert "".join(texts) == "x" * count + "y"


@pytest.fixture
def gate():
    """Threads wait at it until the test has ended."""
    gate = threading.Event()
    yield gate
    gate.set()


def test_huge_prompts_hold_up_no_other(scripted, monkeypatch, gate):
    tokenizer, waiting = scripted.text.tokenizer, []
    encode = tokenizer.encode

    def slow_encode(text, **options):
        if len(text) > limits.MIB:
            waiting.append(text)
            gate.wait(PATIENCE_S)
        return encode(text[:10], **options)

    monkeypatch.setattr(tokenizer, "encode", slow_encode)
    scripted.say("ok")
    body = request(COMPLETIONS, "q" * (limits.MIB + 1))
    huge = [scripted.send(COMPLETIONS, body) for _ in range(20)]
    eventually(lambda: waiting and scripted.state.body_bytes > 20 * limits.MIB)
    assert scripted.post(COMPLETIONS, request(COMPLETIONS)).status == 200

    for name in ("PREPARING_REQUESTS", "PREPARING_BYTES"):
        with monkeypatch.context() as patch:
            patch.setattr(limits, name, 1)
            refused = scripted.post(COMPLETIONS, request(COMPLETIONS))
            assert (refused.status, "retry-after" in refused.headers) == (429, True)

    for connection in huge:
        connection.close()
    eventually(lambda: scripted.state.open_requests == scripted.state.body_bytes == 0)
    assert len(scripted.engine.requests) == 1


def test_a_costly_mask_holds_up_no_other(scripted, monkeypatch, gate):
    waiting = []

    def slow_advance(_matcher, _tokens):
        waiting.append(True)
        gate.wait(PATIENCE_S)
        raise RequestError("the grammar failed")

    monkeypatch.setattr(GrammarMatcher, "advance", slow_advance)
    scripted.engine.script = [Output([], wants_mask=True)]
    guided = scripted.send(CHAT, request(CHAT, response_format={"type": "json_object"}))
    eventually(lambda: waiting)
    scripted.say("ok")
    assert scripted.post(CHAT, request(CHAT, stream=True)).status == 200
    gate.set()
    assert read_answer(guided).json["error"]["message"] == "the grammar failed"
    assert scripted.stream(0).cancelled


def test_a_body_that_never_arrives(scripted, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.01)
    assert scripted.post(CHAT, b"{", {"content-length": "100"}).status == 408


def test_a_stall_fails_the_health_check(scripted):
    scripted.engine.step_seconds = 99
    assert scripted.get("/health").status == 200
    scripted.engine.step_seconds = 101
    answer = scripted.get("/health")
    assert (answer.status, "one step has run for 101" in answer.text) == (503, True)
