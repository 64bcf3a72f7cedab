"""Replies that are written in pieces, and the memory of those that wait."""

import json
import tracemalloc
from contextlib import closing
from http.client import IncompleteRead
from itertools import cycle, islice

import pytest

from server.harness import eventually, read_answer
from server.samples import CHAT, COMPLETIONS, RESPONSES, request
from server.scripted import Finish, Output
from sluice import SamplingParams, _core
from sluice.options import core_params
from sluice.output_processor import Delta
from sluice.server import limits
from sluice.server.output_collector import OutputCollector
from sluice.server.protocols.encoding import json_pieces, mapped
from sluice.text.events import Text

SCORED = {"logprobs": True, "top_logprobs": 20, "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def scores(llm):
    """The engine's own logprobs for 200 tokens, with 20 alternatives each."""
    params = core_params(SamplingParams(max_tokens=1, prompt_logprobs=20))
    stream = llm._engine.submit([_core.Request(list(range(201)), params)])
    return eventually(lambda: stream.next(0.1))[0].prompt_logprobs


def script(server, scores, tokens, n=1):
    [token] = server.text.tokenizer.encode("a", add_special_tokens=False)
    logprobs = list(islice(cycle(scores), tokens))
    server.engine.script = [
        Output([token] * tokens, Finish.LENGTH, index=index, logprobs=logprobs)
        for index in range(n)
    ]


def test_pieces_are_the_json_of_the_whole():
    def value(make):
        rows = make(lambda row: {"é": make(str, range(row)), "none": None}, range(12))
        return {"a": [1, {"rows": rows}], "again": rows}

    whole = value(lambda *arguments: list(map(*arguments)))
    assert "".join(json_pieces(value(mapped))) == json.dumps(whole, separators=(",", ":"))
    with pytest.raises(TypeError, match="set"):
        json_pieces({"a": {1}})


@pytest.mark.parametrize("whole", [False, True])
def test_unsent_deltas_are_small_and_lose_nothing(scores, whole):
    deltas = [Delta(i % 7, [Text(str(i))], [i], [scores[i % 200]]) for i in range(2000)]
    deltas[3].prompt_logprobs = scores[:5]
    collector = OutputCollector()
    collector.add(deltas)
    assert 160 * len(deltas) < collector.size < 300 * len(deltas)

    def contents(deltas):
        return [
            (d.choice, d.parts, d.tokens, d.logprobs[0].top, len(d.prompt_logprobs)) for d in deltas
        ]

    def by_choice(deltas):
        return sorted(deltas, key=lambda delta: delta.choice)

    if whole:
        taken = collector.by_choice()
    else:
        taken = by_choice(delta for some in iter(collector.take, []) for delta in some)
        assert collector.size == 0
    assert contents(taken) == contents(by_choice(deltas))


def test_many_choices_are_the_same_whole_and_streamed(server):
    body = request(CHAT, max_tokens=40, n=8, **SCORED)
    whole = server.post(CHAT, body)
    assert whole.headers["transfer-encoding"] == "chunked"
    streamed = [[] for _ in range(8)]
    for event in server.post(CHAT, body | {"stream": True}).events:
        [choice] = event["choices"]
        streamed[choice["index"]] += choice["logprobs"]["content"]
    assert [choice["logprobs"]["content"] for choice in whole.json["choices"]] == streamed
    assert list(map(len, streamed)) == [40] * 8


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"logprobs": True, "top_logprobs": 20}),
        (COMPLETIONS, {"logprobs": 20, "stream": True}),
        (RESPONSES, {"top_logprobs": 20, "reasoning": {"effort": "none"}}),
        (RESPONSES, {"top_logprobs": 20, "reasoning": {"effort": "none"}, "stream": True}),
    ],
)
def test_a_reply_is_never_in_memory_as_a_whole(scripted, scores, route, fields):
    script(scripted, scores, tokens=10)
    body = request(route, max_tokens=None, **fields)
    scripted.post(route, body)  # whatever is set up once
    script(scripted, scores, tokens=600)
    tracemalloc.start()
    try:
        with closing(scripted.send(route, body)) as connection:
            response = connection.getresponse()
            size = sum(map(len, iter(lambda: response.read(1 << 14), b"")))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size > 600 * 20 * 20
    assert peak < 3 * limits.MIB  # as objects, the logprobs alone take 4 MiB


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_outgrows_the_limit_fails(scripted, scores, monkeypatch, stream):
    monkeypatch.setattr(limits, "UNSENT_BYTES", 100_000)
    script(scripted, scores, tokens=1000)
    answer = scripted.post(CHAT, request(CHAT, stream=stream, **SCORED))
    assert (answer.events[-1] if stream else answer.json)["error"]["code"] == "reply_too_large"
    assert answer.status == (200 if stream else 422)


def test_the_largest_unread_reply_makes_way_and_is_not_passed_off_as_whole(
    scripted, scores, monkeypatch
):
    script(scripted, scores, tokens=600, n=32)  # more than the sockets hold
    with closing(scripted.send(CHAT, request(CHAT, n=32, **SCORED))) as unread:
        response = unread.getresponse()
        assert scripted.get("/health").status == 200
        monkeypatch.setattr(limits, "UNSENT_BYTES", limits.MIB)
        script(scripted, scores, tokens=200)
        assert read_answer(scripted.send(CHAT, request(CHAT, **SCORED))).status == 200
        with pytest.raises(IncompleteRead):
            response.read()
