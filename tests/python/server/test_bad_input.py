"""Every bad request gets a 4xx in its API's format, and harms nothing."""

import json
import random
import re

import pytest

from server.harness import read_answer, serve
from server.samples import (
    CHAT,
    COMPLETIONS,
    FLAG_SCHEMA,
    HELLO,
    MESSAGES,
    RESPONSES,
    ROUTES,
    request,
)
from server.scripted import serve_scripted
from server.test_messages import claude_code_request
from server.test_responses import codex_request
from sluice.server import limits
from sluice.text import tokenizer
from synthetic.configs import CONTEXT, VOCAB_SIZE, tiny_config

TOOL = {"type": "function", "function": {"name": "f", "parameters": FLAG_SCHEMA}}
BAD_SCHEMA = {"type": "object", "properties": {"a": {"type": "sting"}}}
IMAGES = {
    CHAT: ("messages[0].content[0]", {"type": "image_url", "image_url": {"url": "data:,"}}),
    MESSAGES: ("messages[0].content[0]", {"type": "image", "source": {"type": "base64"}}),
    RESPONSES: ("input[0].content[0]", {"type": "input_image", "image_url": "data:,"}),
}


def message_of(answer, route, status=400):
    """Checks the format of an error."""
    assert answer.status == status, answer.text
    error = answer.json["error"]
    if route.startswith(MESSAGES):
        assert (answer.json["type"], set(error)) == ("error", {"type", "message"})
    else:
        assert set(error) == {"message", "type", "param", "code"}
    return error["message"]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def with_image(route):
    return request(route) | {"input" if route == RESPONSES else "messages": user(IMAGES[route][1])}


BAD_FIELDS = [
    *((route, {"temperature": "hot"}, "temperature") for route in ROUTES),
    *((route, {"stream": 1}, "stream") for route in ROUTES),
    (CHAT, {"temperature": -0.1}, "temperature"),
    (CHAT, {"top_p": 1.5}, "top_p"),
    (CHAT, {"top_k": 1 << 40}, "top_k"),
    (CHAT, {"seed": 1 << 64}, "seed"),
    (CHAT, {"n": 0}, "n"),
    (CHAT, {"n": limits.CHOICES + 1}, "n"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"max_tokens": True}, "max_tokens"),
    (CHAT, {"stop": ["a", 5]}, "stop[1]"),
    (CHAT, {"stop": ["a"] * (limits.STOPS + 1)}, "stop"),
    (CHAT, {"stop": "a" * (limits.STOP_CHARACTERS + 1)}, "stop"),
    (CHAT, {"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids"),
    (CHAT, {"logit_bias": {"five": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"5": 101}}, "logit_bias"),
    (CHAT, {"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [*HELLO, 5]}, "messages[1]"),
    (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
    (CHAT, {"messages": user({"type": "input_audio"})}, "messages[0].content[0]"),
    (CHAT, {"messages": [{"role": "user", "content": "\ud83e"}]}, "messages[0].content"),
    (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
    (CHAT, {"response_format": {"type": "json_object", "schema": BAD_SCHEMA}}, "response_format"),
    (
        CHAT,
        {"chat_template_kwargs": {"enable_thinking": "no"}},
        "chat_template_kwargs.enable_thinking",
    ),
    (CHAT, {"reasoning_effort": "great"}, "reasoning_effort"),
    (CHAT, {"guided_regex": "a+"}, "guided_regex"),
    (CHAT, {"min_tokens": -3}, "min_tokens"),
    (CHAT, {"structured_outputs": {"regex": "("}}, "structured_outputs"),
    (CHAT, {"structured_outputs": {"regex": "a", "choice": ["b"]}}, "structured_outputs"),
    (CHAT, {"modalities": ["audio"]}, "modalities"),
    (CHAT, {"presence_penalty": float("nan")}, "presence_penalty"),
    (CHAT, {"metadata": {"a": [float("inf")]}}, "metadata.a[0]"),
    (COMPLETIONS, {"prompt": ""}, "prompt"),
    (COMPLETIONS, {"prompt": []}, "prompt"),
    (COMPLETIONS, {"prompt": [5, -1]}, "prompt"),
    (COMPLETIONS, {"prompt": [[5], [VOCAB_SIZE]]}, "prompt"),
    (COMPLETIONS, {"prompt": [[5]] * 9, "n": 128}, "prompt"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
    (COMPLETIONS, {"suffix": "end"}, "suffix"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
    (RESPONSES, {"input": user({"type": "input_text"})}, "input[0].content[0].text"),
    (RESPONSES, {"tools": [{"type": "function"}]}, "tools[0].name"),
    (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
    (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": BAD_SCHEMA}}}, "text.format"),
    (MESSAGES, {"max_tokens": None}, "max_tokens"),
    (MESSAGES, {"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
    (MESSAGES, {"messages": user({"type": "text", "text": 5})}, "messages[0].content[0].text"),
    (MESSAGES, {"messages": user({"type": "tool_result"})}, "messages[0].content[0].tool_use_id"),
    (MESSAGES, {"tools": [{"name": "f"}]}, "tools[0].input_schema"),
    (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
    (MESSAGES, {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
]


@pytest.mark.parametrize(("route", "fields", "name"), BAD_FIELDS, ids=lambda v: str(v)[-30:])
def test_the_error_names_the_field(server, route, fields, name):
    answer = server.post(route, request(route, stream=True) | fields)
    assert message_of(answer, route).startswith(name)
    if route != MESSAGES:
        assert answer.json["error"]["param"].startswith(name)


@pytest.mark.parametrize("route", [CHAT, MESSAGES, "/tokenize"])
def test_malformed_bodies(server, route):
    def refusal(body, headers=None, status=400):
        return message_of(server.post(route, body, headers), route, status)

    assert "not valid JSON" in refusal(b'{"model": ')
    assert "not valid JSON" in refusal(b"")
    assert "JSON object" in refusal(b"[]")
    assert "UTF-8" in refusal('{"a": 1}'.encode("utf-16"))
    assert "too many digits" in refusal(b'{"n": ' + b"9" * 5000 + b"}")
    assert "finite" in refusal(b'{"a": 1e999}')
    assert "surrogate" in refusal(b'{"\\udc00": 1}')
    for depth in (limits.JSON_DEPTH, 100_000):
        assert "nested" in refusal(b'{"a":' + b"[" * depth + b"1" + b"]" * depth + b"}")
    assert "commas" in refusal(b'{"a":[' + b"0," * limits.JSON_VALUES + b"0]}", status=413)
    assert "Content-Type" in refusal(b"{}", {"content-type": "text/plain"}, 415)
    assert "Content-Encoding" in refusal(b"{}", {"content-encoding": "gzip"}, 415)
    assert "larger" in refusal(b"", {"content-length": str(limits.BODY_BYTES + 1)}, 413)


def test_the_size_of_a_chunked_body_is_limited(server):
    chunks = (b" " * limits.MIB for _ in range(limits.BODY_BYTES // limits.MIB + 1))
    assert "larger" in message_of(read_answer(server.send(CHAT, chunks)), CHAT, 413)


def test_a_body_as_windows_saves_it(server):
    body = json.dumps(request(CHAT), indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    headers = {"content-type": "Application/JSON; charset=utf-8"}
    assert server.post(CHAT, body, headers).status == 200


def test_limits_on_a_whole_batch(scripted, monkeypatch):
    def refusal(**fields):
        body = request(COMPLETIONS, [[5] * 1000] * 8, **fields)
        return message_of(scripted.post(COMPLETIONS, body), COMPLETIONS)

    assert refusal(n=13, echo=True, logprobs=20).startswith("logprobs")
    monkeypatch.setattr(limits, "BATCH_TOKENS", 8000)
    assert refusal(n=2).startswith("n: ")


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_a_lone_empty_message(scripted, route, role):
    scripted.say("ok")
    turns = {"input" if route == RESPONSES else "messages": [{"role": role, "content": []}]}
    assert scripted.post(route, request(route) | turns).status == 200


def test_unknown_routes_and_models(server):
    assert "/v1/embeddings" in message_of(server.post("/v1/embeddings", {}), CHAT, 404)
    message_of(server.get(MESSAGES), MESSAGES, 405)
    for route in ROUTES:
        answer = server.post(route, request(route, model="other"))
        assert "'tiny'" in message_of(answer, route, 404)
        assert server.post(route, request(route, model=None)).status == 200


def test_unread_fields_are_reported(server):
    fields = {"temprature": 0, "a\r\nb: é": 1, "user": "u", "min_tokens": 0, "best_of": None}
    answer = server.post(CHAT, request(CHAT, stream_options={"novel": 1}, **fields))
    assert answer.ignored == ["temprature", "a%0D%0Ab:%20%C3%A9", "stream_options.novel"]
    assert server.log_line(answer.json["id"])["ignored"] == ",".join(answer.ignored)


@pytest.mark.parametrize(
    "length", [CONTEXT, limits.PROMPT_CHARACTERS], ids=["long", "far too long"]
)
def test_an_overflow_is_worded_for_each_api(server, length):
    import anthropic
    import openai

    text = "q" * length
    calls = {
        CHAT: server.openai.chat.completions,
        COMPLETIONS: server.openai.completions,
        RESPONSES: server.openai.responses,
    }
    for route, resource in calls.items():
        with pytest.raises(openai.BadRequestError, match="maximum context length is") as caught:
            resource.create(**request(route, text, stream=True))
        assert caught.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ \w+ > \d+ max"):
        server.anthropic.messages.create(**request(MESSAGES, text))


def test_a_prompt_far_too_long_is_refused_before_it_is_encoded(scripted, monkeypatch):
    lengths, encode = [], tokenizer._encode

    def recording(inner, text, *arguments):
        lengths.append(len(text))
        return encode(inner, text, *arguments)

    monkeypatch.setattr(tokenizer, "_encode", recording)
    for route in ROUTES:
        answer = scripted.post(route, request(route, "a b " * 1_000_000))
        assert re.search("too long|maximum context", message_of(answer, route))
    assert sum(lengths) < 4 * 40_000


def test_the_last_token_of_the_context(server):
    def status(length, max_tokens):
        return server.post(COMPLETIONS, request(COMPLETIONS, [5] * length, max_tokens)).status

    assert (status(CONTEXT - 1, 9), status(CONTEXT, 1)) == (200, 400)
    assert (status(CONTEXT, 0), status(CONTEXT + 1, 0)) == (200, 400)


@pytest.mark.parametrize("route", IMAGES)
def test_an_image_is_refused(server, route):
    message = message_of(server.post(route, with_image(route)), route)
    assert message.startswith(IMAGES[route][0])
    assert "--images placeholder" in message


def test_an_image_can_become_a_note(model):
    with serve_scripted(model, image_placeholders=True) as server:
        server.say("ok")
        for route, (place, _) in IMAGES.items():
            assert server.post(route, with_image(route)).ignored == [place]
            assert "[image omitted" in server.prompt
        screenshot = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGES[MESSAGES][1]]}
        assert server.post(MESSAGES, request(MESSAGES, [screenshot])).status == 200
        assert "<tool_response>\n[image omitted" in server.prompt


ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 2, 1 << 31, 1 << 64, -(10**400), 0.5, 1e308, 1e-320),
    *("", " ", "\0", "\udfff", "text", "function", "assistant", "<think>", "{", '{"a": NaN}'),
    *([], [[]], [None], [0], [""], [{}], {}, {"type": None}, {"type": []}, {"": {}}),
    *({"type": "text"}, {"$ref": "#"}, {"name": "f"}, TOOL, HELLO, FLAG_SCHEMA),
]


def rich_requests():
    sampling = {"temperature": 1, "top_p": 0.5, "top_k": 3, "min_p": 0.1, "seed": 1, "stop": ["a"]}
    choices = sampling | {"n": 2, "logit_bias": {"5": 1}, "stop_token_ids": [7], "stream": False}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    history = [
        {"role": "system", "content": [{"type": "text", "text": "s"}]},
        *HELLO,
        {"role": "assistant", "content": None, "reasoning": "r", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "t"},
    ]
    chat = {
        "messages": history,
        "tools": [TOOL],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "chat_template_kwargs": {"enable_thinking": True, "eos_token": "."},
        "continue_final_message": False,
    }
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": FLAG_SCHEMA}}
    answer = {"response_format": schema, "thinking_token_budget": 1, "logprobs": True}
    return [
        (CHAT, request(CHAT, **choices | chat)),
        (CHAT, request(CHAT, tools=[TOOL], top_logprobs=1, stream=True, **answer)),
        (COMPLETIONS, request(COMPLETIONS, [[5, 6], [7]], echo=True, logprobs=1, **choices)),
        (MESSAGES, claude_code_request("1") | {"tool_choice": {"type": "any"}}),
        (f"{MESSAGES}/count_tokens", claude_code_request("1")),
        (RESPONSES, codex_request("a") | {"text": {"format": {"type": "json_object"}}}),
        ("/tokenize", chat),
        ("/detokenize", {"tokens": [5, 6]}),
    ]


def places(value):
    """Every (container, key) inside a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutated(body, rng):
    body = json.loads(json.dumps(body))
    container, key = rng.choice(list(places(body)))
    if rng.random() < 0.2:
        del container[key]
    else:
        container[key] = rng.choice(ODD_VALUES)
    return body


def test_no_mutation_of_a_request_is_a_server_error(make_model):
    # The defaults keep replies short, whatever becomes of a request's own limit.
    flags = ["--threads", 1, "--max-tokens", 2]
    rng, statuses = random.Random(0), []
    with serve(make_model(tiny_config(max_position_embeddings=4096)), *flags) as server:
        for route, original in rich_requests():
            original = {k: v for k, v in original.items() if k != "max_tokens"}
            limit = {"max_tokens": 2} if route == MESSAGES else {}
            assert server.post(route, original | limit).status == 200
            for _ in range(60):
                body = mutated(original, rng) | limit
                answer = server.post(route, body)
                assert answer.status in (200, 400, 404), (body, answer.text)
                if answer.status != 200:
                    message_of(answer, route, answer.status)
                statuses.append(answer.status)
        assert server.get("/health").status == 200
    assert min(statuses.count(200), statuses.count(400)) > len(statuses) / 10
