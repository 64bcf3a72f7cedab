"""/v1/chat/completions, through the openai package."""

import json

import jsonschema
import numpy as np
import pytest

from server.harness import MODEL
from server.samples import (
    AGENT_ARGUMENTS,
    AGENT_TURN,
    CHAT,
    FLAG_SCHEMA,
    HELLO,
    READ_SCHEMA,
    call,
    request,
)
from server.scripted import Finish, serve_scripted
from sluice import SamplingParams
from sluice.output_processor import Delta
from sluice.server.protocols.base import ResponseInfo, Usage
from sluice.server.protocols.chat import ChatCompletionRequest
from sluice.text.events import Text
from synthetic.text import CALL_START, END_OF_TURN, THINK_END

THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
READ = {"type": "function", "function": {"name": "read", "parameters": READ_SCHEMA}}
FLAGS = [{"type": "function", "function": {"name": n, "parameters": FLAG_SCHEMA}} for n in "ab"]


@pytest.fixture(params=["whole", "streamed"])
def chat(request):
    """Asks a server. A stream is put together by the client's own accumulator."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    def ask(server, messages=HELLO, extra=None, **fields):
        fields |= {"model": MODEL, "messages": messages, "extra_body": extra}
        if request.param == "whole":
            return server.openai.chat.completions.create(**fields)
        state = ChatCompletionStreamState()
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in server.openai.chat.completions.create(**fields):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return ask


def arguments(message):
    return [json.loads(each.function.arguments) for each in message.tool_calls]


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {
            "temperature": 1.5,
            "seed": 7,
            "top_p": 0.9,
            "presence_penalty": 1,
            "frequency_penalty": 1,
        },
        {"temperature": 2, "seed": 8, "top_k": 9, "min_p": 0.01, "repetition_penalty": 1.5},
    ],
)
def test_gives_the_tokens_of_the_library(server, llm, chat, sampling):
    [expected] = llm.chat(HELLO, SamplingParams(max_tokens=24, ignore_eos=True, **sampling))
    reply = chat(
        server, max_tokens=24, extra=sampling | {"ignore_eos": True, "return_token_ids": True}
    )
    [choice] = reply.choices
    assert choice.message.content == expected.outputs[0].text
    assert choice.prompt_token_ids == expected.prompt_token_ids
    assert choice.finish_reason == "length"
    prompt = len(expected.prompt_token_ids)
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, 24)
    assert usage.total_tokens == prompt + 24


def test_choices_differ_and_repeat(server, chat):
    def texts(n):
        reply = chat(server, n=n, seed=-5, temperature=2, max_tokens=12, extra={"ignore_eos": True})
        assert reply.usage.completion_tokens == 12 * n
        assert reply.usage.prompt_tokens_details.cached_tokens < reply.usage.prompt_tokens
        return [choice.message.content for choice in reply.choices], reply.usage.prompt_tokens

    three, prompt_tokens = texts(3)
    assert len(set(three)) == 3
    assert texts(1) == (three[:1], prompt_tokens)
    assert texts(3)[0] == three


def test_logprobs_cover_every_token(server, llm, chat):
    reply = chat(server, max_tokens=9, temperature=0, logprobs=True, top_logprobs=3, extra=THINKING)
    entries = reply.choices[0].logprobs.content
    assert len(entries) == reply.usage.completion_tokens
    params = SamplingParams(max_tokens=9, temperature=0, logprobs=3)
    [expected] = llm.chat(HELLO, params, **THINKING)
    tokens = expected.prompt_token_ids + expected.outputs[0].token_ids
    logits = llm.logits(tokens)[-len(entries) - 1 : -1].astype("float64")
    for entry, row in zip(entries, logits, strict=True):
        best = sorted(row - np.logaddexp.reduce(row), reverse=True)[:3]
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(best, abs=1e-5)
        assert (entry.bytes, entry.logprob) == (
            entry.top_logprobs[0].bytes,
            pytest.approx(best[0], abs=1e-5),
        )


def test_logit_bias_and_stop_tokens(server, chat):
    [token] = server.post("/tokenize", {"prompt": "hello"}).json["tokens"]
    bias = {str(token): 100}
    assert chat(server, max_tokens=3, logit_bias=bias).choices[0].message.content == "hello" * 3
    [choice] = chat(server, logit_bias=bias, extra={"stop_token_ids": [token]}).choices
    assert (choice.finish_reason, choice.message.content or "") == ("stop", "")


@pytest.mark.parametrize("chunk", [1, 3, 1000])
def test_thinking_text_and_calls(scripted, chat, chunk):
    scripted.say(AGENT_TURN, chunk=chunk, cached_tokens=5)
    reply = chat(scripted, tools=[READ], extra=THINKING)
    [choice] = reply.choices
    message = choice.message
    assert message.reasoning == message.reasoning_content == "need 中文"
    assert (message.content, choice.finish_reason) == ("Looking 🦀.", "tool_calls")
    assert arguments(message) == AGENT_ARGUMENTS
    assert len({each.id for each in message.tool_calls}) == 2
    thought = scripted.text.tokenizer.encode("need 中文\n", add_special_tokens=False)
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(thought)
    assert reply.usage.prompt_tokens_details.cached_tokens == 5


def test_a_reply_can_be_replayed(scripted):
    scripted.say(AGENT_TURN)
    create = scripted.openai.chat.completions.create
    fields = {"model": MODEL, "tools": [READ], "extra_body": THINKING}
    message = create(messages=HELLO, **fields).choices[0].message
    before = scripted.prompt
    results = [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in message.tool_calls]
    create(messages=[*HELLO, message, *results], **fields)
    assert scripted.prompt.startswith(before + AGENT_TURN)


def test_a_long_argument_flows(scripted):
    scripted.say(call("read", path="x" * 20_000), chunk=100)
    events = scripted.post(CHAT, request(CHAT, tools=[READ], stream=True)).events
    calls = [c for event in events for c in event["choices"][0]["delta"].get("tool_calls", [])]
    pieces = [each["function"]["arguments"] for each in calls]
    assert max(map(len, pieces)) < 200
    assert json.loads("".join(pieces)) == {"path": "x" * 20_000}


def test_a_cut_call_is_not_reported_as_one(scripted, chat):
    scripted.say(call("read", path="abcdef")[:-40], Finish.LENGTH)
    assert chat(scripted, tools=[READ]).choices[0].finish_reason == "length"


def test_a_cut_call_in_the_history_is_read_as_far_as_it_goes(server):
    def tokenize(arguments):
        calls = [{"id": "1", "function": {"name": "read", "arguments": arguments}}]
        messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": calls}]
        return server.post("/tokenize", {"messages": messages})

    assert tokenize('{"path": "ab').json["tokens"] == tokenize('{"path": "ab"}').json["tokens"]
    assert tokenize('{"path": ab}').status == tokenize('{"path": "a"} b').status == 200


def test_without_parallel_calls_the_first_ends_the_reply(scripted, chat):
    scripted.say(AGENT_TURN + "never read", Finish.NONE)
    [choice] = chat(scripted, tools=[READ], parallel_tool_calls=False, extra=THINKING).choices
    assert (arguments(choice.message), choice.finish_reason) == (AGENT_ARGUMENTS[:1], "tool_calls")
    assert scripted.stream().cancelled


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_cuts_only_the_answer(scripted, chat, include):
    scripted.say("the END?\n</think>\n\nyes END no", Finish.NONE)
    extra = THINKING | {"include_stop_str_in_output": include}
    [choice] = chat(scripted, stop="END", extra=extra).choices
    assert choice.message.reasoning == "the END?"
    assert (choice.message.content, choice.finish_reason) == ("yes " + "END" * include, "stop")


@pytest.mark.parametrize(
    ("fields", "budget", "ending"),
    [
        ({}, None, "assistant\n"),
        ({"reasoning_effort": "low"}, 1024, "<think>\n"),
        ({"reasoning_effort": "none"}, 0, "</think>\n\n"),
        ({"reasoning_effort": "high", "thinking_token_budget": 5}, 5, "<think>\n"),
        ({"enable_thinking": False}, None, "</think>\n\n"),
    ],
)
def test_thinking_switches(scripted, fields, budget, ending):
    scripted.say("hi")
    assert scripted.post(CHAT, request(CHAT, **fields)).status == 200
    assert scripted.thinking.budget == budget
    assert scripted.prompt.endswith(ending)


def test_the_budget_ends_an_endless_thinker(server, chat):
    [token] = server.post("/tokenize", {"prompt": "hello"}).json["tokens"]
    extra = THINKING | {"thinking_token_budget": 8}
    reply = chat(server, max_tokens=12, logit_bias={str(token): 100}, extra=extra)
    message = reply.choices[0].message
    assert (message.reasoning, message.content) == ("hello" * 8, "hello" * 2)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 8


def test_nothing_is_injected_once_thinking_has_ended(server):
    answer = {"type": "json_object", "schema": FLAG_SCHEMA}
    fields = {"response_format": answer, "logit_bias": {THINK_END: 100}, "return_token_ids": True}
    body = request(CHAT, max_tokens=99, thinking_token_budget=3, seed=1, **fields | THINKING)
    [choice] = server.post(CHAT, body).json["choices"]
    assert (choice["token_ids"][0], choice["token_ids"].count(THINK_END)) == (THINK_END, 1)
    jsonschema.validate(json.loads(choice["message"]["content"]), FLAG_SCHEMA)


def test_choices_that_start_out_of_order_reach_the_client_as_their_own():
    from openai.lib.streaming.chat import ChatCompletionStreamState
    from openai.types.chat import ChatCompletionChunk

    body = ChatCompletionRequest(messages=HELLO, n=4, stream=True)
    writer = body.writer(ResponseInfo("id", MODEL, 0, [[]] * 4, [], Usage(), None))
    deltas = [Delta(index, [Text(str(index))]) for index in (2, 3, 0, 1, 2)]
    stream = "".join(piece for delta in deltas for piece in writer.write(delta))
    state = ChatCompletionStreamState()
    for event in stream.split("data: ")[1:]:
        state.handle_chunk(ChatCompletionChunk.model_validate_json(event))
    messages = [choice.message for choice in state.current_completion_snapshot.choices]
    assert [message.content for message in messages] == ["0", "1", "22", "3"]
    assert {message.role for message in messages} == {"assistant"}


@pytest.mark.parametrize("thinking", [False, True])
def test_a_schema_holds_only_the_answer(server, chat, thinking):
    answer = {"type": "json_schema", "json_schema": {"name": "flag", "schema": FLAG_SCHEMA}}
    extra = {"enable_thinking": thinking, "thinking_token_budget": 6}
    reply = chat(server, response_format=answer, n=2, seed=1, extra=extra)
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.message.content), FLAG_SCHEMA)
        assert choice.finish_reason == "stop"
    assert bool(reply.usage.completion_tokens_details.reasoning_tokens) == thinking


@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [
        ("required", {"a", "b"}),
        ({"type": "function", "function": {"name": "b"}}, {"b"}),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": FLAGS[:1]}},
            {"a"},
        ),
    ],
)
def test_a_call_can_be_demanded(server, chat, tool_choice, names):
    fields = {"tools": FLAGS, "tool_choice": tool_choice, "parallel_tool_calls": False}
    [choice] = chat(server, seed=3, reasoning_effort="none", **fields).choices
    assert choice.finish_reason == "tool_calls"
    assert choice.message.tool_calls[0].function.name in names
    [value] = arguments(choice.message)
    jsonschema.validate(value, FLAG_SCHEMA)


def test_a_call_can_be_forbidden(server):
    fields = {"tools": FLAGS[:1], "logit_bias": {CALL_START: 100, END_OF_TURN: 50}}
    for tool_choice, first in [("auto", CALL_START), ("none", END_OF_TURN)]:
        body = request(CHAT, tool_choice=tool_choice, return_token_ids=True, **fields)
        assert server.post(CHAT, body).json["choices"][0]["token_ids"][0] == first


def test_histories_that_clients_send(scripted):
    scripted.say("ok")
    roles = ["system", "developer", "user", "system", "user"]
    messages = [{"role": role, "content": f"text {i}"} for i, role in enumerate(roles)]
    messages[2]["content"] = [{"type": "text", "text": "text 2", "cache_control": {"type": "x"}}]
    assert scripted.post(CHAT, request(CHAT, messages=messages)).status == 200
    assert all(f"text {i}" in scripted.prompt for i in range(len(roles)))

    begun = [*HELLO, {"role": "assistant", "content": "It is"}]
    scripted.post(CHAT, request(CHAT, messages=begun, continue_final_message=True))
    assert scripted.prompt.endswith("assistant\nIt is")


def test_server_defaults_yield_to_the_request(model):
    defaults = {"template_variables": {"enable_thinking": True}, "thinking_budget": 7}
    with serve_scripted(model, sampling={"stop": ["b"]}, **defaults) as server:
        server.say("\n</think>\n\nxbycz")

        def ask(**fields):
            [choice] = server.post(CHAT, request(CHAT, **fields)).json["choices"]
            return choice["message"]["content"], server.thinking.budget

        assert ask() == ("x", 7)
        assert ask(stop=["c"], thinking_token_budget=9) == ("xby", 9)
        ask(enable_thinking=False)
        assert server.prompt.endswith("</think>\n\n")
