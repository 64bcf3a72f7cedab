"""/v1/responses, through the openai package."""

import json

import jsonschema
import pytest

from server.harness import MODEL
from server.samples import (
    AGENT_ARGUMENTS,
    AGENT_TURN,
    FLAG_SCHEMA,
    HELLO,
    READ_SCHEMA,
    RESPONSES,
    call,
    request,
)
from server.scripted import CONTEXT, Finish
from sluice import SamplingParams

READ = {"type": "function", "name": "read", "parameters": READ_SCHEMA, "strict": False}
THINKING = {"effort": "low", "summary": "auto"}
PATCH = '*** Begin Patch\n+print("é\\n")\n*** End Patch'


@pytest.fixture(params=["whole", "streamed"])
def create(request):
    def ask(server, input="hello", **fields):
        fields |= {"model": MODEL, "input": input}
        if request.param == "whole":
            return server.openai.responses.create(**fields)
        events = list(server.openai.responses.create(stream=True, **fields))
        check_stream(events)
        return events[-1].response

    return ask


def check_stream(events):
    """The deltas, the finished items and the last event must all tell the same."""
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    for index, item in enumerate(response.output):
        added, *middle, done = (e for e in events if getattr(e, "output_index", None) == index)
        assert (added.type, added.item.id) == ("response.output_item.added", item.id)
        assert (done.type, done.item) == ("response.output_item.done", item)
        assert {event.item_id for event in middle} == {item.id}
        fields = item.to_dict()
        text = (
            item.content[0].text
            if "content" in fields
            else fields.get("arguments", fields.get("input"))
        )
        assert "".join(event.delta for event in middle if event.type.endswith(".delta")) == text


def test_gives_the_text_of_the_library(server, llm, create):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    [expected] = llm.chat(messages, SamplingParams(max_tokens=20, temperature=0, ignore_eos=True))
    fields = {"max_output_tokens": 20, "temperature": 0, "extra_body": {"ignore_eos": True}}
    response = create(server, instructions="Be brief.", **fields)
    assert response.output_text == expected.outputs[0].text
    assert response.status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    count = server.openai.responses.input_tokens.count(model=MODEL, input=messages)
    assert count.input_tokens == response.usage.input_tokens == len(expected.prompt_token_ids)


@pytest.mark.parametrize("carrier", ["content", "encrypted_content"])
def test_thinking_text_and_calls_can_be_replayed(scripted, create, carrier):
    scripted.say(AGENT_TURN, cached_tokens=5)
    fields = {"tools": [READ], "reasoning": THINKING, "include": ["reasoning.encrypted_content"]}
    response = create(scripted, **fields)
    reasoning, message, *calls = response.output
    assert (reasoning.content[0].text, response.output_text) == ("need 中文", "Looking 🦀.")
    assert [json.loads(each.arguments) for each in calls] == AGENT_ARGUMENTS
    assert (response.status, response.usage.input_tokens_details.cached_tokens) == ("completed", 5)

    before = scripted.prompt
    thought = {"type": "reasoning", "summary": [], carrier: reasoning.to_dict()[carrier]}
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "ok"} for c in calls
    ]
    create(scripted, [*HELLO, thought, message, *calls, *results], **fields)
    assert scripted.prompt.startswith(before + AGENT_TURN)
    assert scripted.prompt.count("<tool_response>\nok") == 2


def test_the_clients_stream_helper(scripted):
    scripted.say(AGENT_TURN)
    fields = {"model": MODEL, "input": "hello", "tools": [READ], "reasoning": THINKING}
    with scripted.openai.responses.stream(**fields) as stream:
        assert stream.get_final_response().output_text == "Looking 🦀."


CODEX_TOOLS = [
    READ,
    {
        "type": "custom",
        "name": "apply_patch",
        "description": "Edits files.",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: GRAMMAR"},
    },
    {"type": "namespace", "name": "mcp__docs__", "description": "DOCS", "tools": [READ]},
    {"type": "web_search", "external_web_access": False},
]


def test_custom_and_namespaced_tools(scripted, create):
    turn = call("apply_patch", input=PATCH) + "\n" + call("mcp__docs__read", lines=2)
    scripted.say(turn)
    patch, lookup = create(scripted, tools=CODEX_TOOLS).output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert (lookup.namespace, lookup.name) == ("mcp__docs__", "read")
    assert json.loads(lookup.arguments) == {"lines": 2}
    assert all(word in scripted.prompt for word in ("GRAMMAR", "DOCS"))

    before = scripted.prompt
    result = {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "ok"}
    create(scripted, [*HELLO, patch, lookup, result], tools=CODEX_TOOLS)
    assert scripted.prompt.startswith(before + turn)


def codex_request(text):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    cut = {"type": "function_call", "call_id": "c", "name": "read", "arguments": '{"path": "CUT'}
    return {
        "model": MODEL,
        "instructions": "RULES",
        "input": [
            message("developer", "SANDBOX"),
            message("user", text),
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAAB"},
            cut,
            {"type": "function_call_output", "call_id": "c", "output": "FAILED"},
            message("developer", "LATER"),
        ],
        "tools": CODEX_TOOLS,
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": None,
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"x-codex-installation-id": "1"},
    }


def test_what_codex_sends(scripted):
    scripted.say("ok")
    answer = scripted.post(RESPONSES, codex_request("TASK"))
    assert (answer.status, answer.events[-1]["type"]) == (200, "response.completed")
    assert answer.ignored == ["tools[1].format", "tools[3]:web_search"]
    words = ["RULES", "SANDBOX", "TASK", "CUT", "FAILED", "LATER"]
    assert sorted(words, key=scripted.prompt.index) == words


def test_codex_hears_of_an_overflow_in_the_stream(scripted):
    body = codex_request("x" * CONTEXT)
    assert scripted.post(RESPONSES, body).status == 400
    last = scripted.post(RESPONSES, body, {"originator": "codex_cli_rs"}).events[-1]
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_a_cut_call_is_incomplete(scripted, create):
    scripted.say(call("read", path="/a/b/c").partition("/b")[0], Finish.LENGTH)
    response = create(scripted, tools=[READ])
    assert response.status == response.output[0].status == "incomplete"


def test_a_schema_or_a_call_can_be_demanded(server, create):
    fields = {"reasoning": {"effort": "none"}, "extra_body": {"seed": 2}}
    answer = {"type": "json_schema", "name": "flag", "schema": FLAG_SCHEMA}
    response = create(server, text={"format": answer}, **fields)
    jsonschema.validate(json.loads(response.output_text), FLAG_SCHEMA)

    tools = [READ | {"parameters": FLAG_SCHEMA}]
    choice = {"type": "function", "name": "read"}
    [item] = create(server, tools=tools, tool_choice=choice, **fields).output
    jsonschema.validate(json.loads(item.arguments), FLAG_SCHEMA)


def test_logprobs_are_those_of_the_answer(server):
    answer = {"type": "json_schema", "name": "flag", "schema": FLAG_SCHEMA}
    fields = {"text": {"format": answer}, "top_logprobs": 2, "reasoning": THINKING, "seed": 1}
    body = request(RESPONSES, max_tokens=200, thinking_token_budget=5) | fields
    [part] = server.post(RESPONSES, body).json["output"][-1]["content"]
    assert "".join(entry["token"] for entry in part["logprobs"]) == part["text"]
    assert {len(entry["top_logprobs"]) for entry in part["logprobs"]} == {2}
