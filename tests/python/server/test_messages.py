"""/v1/messages, through the anthropic package."""

import json

import jsonschema
import pytest

from server.harness import MODEL
from server.samples import (
    AGENT_ARGUMENTS,
    AGENT_TURN,
    CHAT,
    FLAG_SCHEMA,
    HELLO,
    MESSAGES,
    READ_SCHEMA,
    call,
    request,
)
from server.scripted import Finish
from sluice import SamplingParams

READ = {"name": "read", "input_schema": READ_SCHEMA}
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(params=["whole", "streamed"])
def create(request):
    def ask(server, messages=HELLO, max_tokens=200, **fields):
        fields |= {"model": MODEL, "messages": messages, "max_tokens": max_tokens}
        if request.param == "whole":
            return server.anthropic.messages.create(**fields)
        with server.anthropic.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens


def test_gives_the_text_of_the_library(server, llm, create):
    sampling = {"temperature": 0, "ignore_eos": True}
    [expected] = llm.chat(
        [{"role": "system", "content": "Be brief."}, *HELLO],
        SamplingParams(max_tokens=20, **sampling),
        chat_template_kwargs={"enable_thinking": False},
    )
    message = create(server, max_tokens=20, system="Be brief.", extra_body=sampling)
    assert [block.text for block in message.content] == [expected.outputs[0].text]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 20)
    count = server.anthropic.messages.count_tokens(model=MODEL, messages=HELLO, system="Be brief.")
    assert count.input_tokens == prompt_tokens(message.usage) == len(expected.prompt_token_ids)


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_text_and_calls_can_be_replayed(scripted, create, display):
    scripted.say(AGENT_TURN, cached_tokens=5)
    fields = {"tools": [READ], "thinking": THINKING | {"display": display}}
    message = create(scripted, **fields)
    thinking, text, *uses = message.content
    assert thinking.thinking == ("" if display == "omitted" else "need 中文")
    assert thinking.signature
    assert (text.text, message.stop_reason) == ("Looking 🦀.", "tool_use")
    assert [use.input for use in uses] == AGENT_ARGUMENTS
    assert message.usage.cache_read_input_tokens == 5
    assert prompt_tokens(message.usage) == len(scripted.text.latest.token_ids)
    assert scripted.thinking.budget == 1024

    before = scripted.prompt
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "done"} for use in uses]
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    create(scripted, [*HELLO, *turns], **fields)
    assert scripted.prompt.startswith(before + AGENT_TURN)
    assert scripted.prompt.count("<tool_response>\ndone") == 2


def test_the_order_of_events(scripted):
    scripted.say(AGENT_TURN, chunk=1000)
    body = request(MESSAGES, tools=[READ], thinking=THINKING, stream=True)
    answer = scripted.post(MESSAGES, body)
    steps = [(e.get("delta", {}).get("type", e["type"]), e.get("index")) for e in answer.events]
    deltas = [["thinking_delta", "signature_delta"], ["text_delta"], *[["input_json_delta"]] * 2]
    assert steps == [
        ("message_start", None),
        *(
            (kind, index)
            for index, kinds in enumerate(deltas)
            for kind in ["content_block_start", *kinds, "content_block_stop"]
        ),
        ("message_delta", None),
        ("message_stop", None),
    ]
    names = [line[7:] for line in answer.text.splitlines() if line.startswith("event: ")]
    assert names == [event["type"] for event in answer.events]


def test_stop_reasons(scripted, create):
    scripted.say("one, two")
    assert create(scripted).stop_reason == "end_turn"
    message = create(scripted, stop_sequences=["x", ", "])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ", ")
    assert message.content[0].text == "one"

    scripted.say(call("read", lines=3, path="/a/b/c").partition("/b")[0], Finish.LENGTH)
    message = create(scripted, tools=[READ])
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"lines": 3})


def test_a_last_message_of_the_assistant_is_continued(scripted, create):
    scripted.say('"a": 1}')
    message = create(scripted, [*HELLO, {"role": "assistant", "content": "{"}])
    assert scripted.prompt.endswith("</think>\n\n{")
    assert message.content[0].text == '"a": 1}'


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "flag"}])
def test_a_call_can_be_demanded(server, create, choice):
    message = create(
        server,
        tools=[{"name": "flag", "input_schema": FLAG_SCHEMA}],
        tool_choice=choice | {"disable_parallel_tool_use": True},
        thinking={"type": "enabled", "budget_tokens": 4},
        extra_body={"seed": 1},
    )
    assert message.stop_reason == "tool_use"
    assert 0 < message.usage.output_tokens_details.thinking_tokens <= 4
    jsonschema.validate(message.content[-1].input, FLAG_SCHEMA)


def test_an_answer_can_be_held_to_a_schema(server, create):
    config = {"format": {"type": "json_schema", "schema": FLAG_SCHEMA}}
    [block] = create(server, output_config=config, extra_body={"seed": 1}).content
    jsonschema.validate(json.loads(block.text), FLAG_SCHEMA)


def claude_code_request(checksum):
    cached = {"cache_control": {"type": "ephemeral"}}
    billing = f"x-anthropic-billing-header: cc_version=2.1.150; cc_entrypoint=cli; cch={checksum};"
    use = {"type": "tool_use", "id": "toolu_1", "name": "read", "input": {"path": "p"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "is_error": True, **cached}
    return {
        "model": MODEL,
        "max_tokens": 64_000,
        "stream": True,
        "system": [{"type": "text", "text": billing}, {"type": "text", "text": "RULES", **cached}],
        "messages": [
            *HELLO,
            {"role": "system", "content": [{"type": "text", "text": "NOTE"}]},
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "HMM", "signature": "EqQBCk"}, use],
            },
            {"role": "user", "content": [result | {"content": [{"type": "text", "text": "GONE"}]}]},
        ],
        "tools": [READ | {"defer_loading": True}, {"type": "web_search_20250305", "name": "web"}],
        "metadata": {"user_id": "u"},
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "low"},
        "temperature": 1,
    }


def test_what_claude_code_sends(scripted):
    scripted.say("\n</think>\n\nok")
    prompts = []
    for checksum in ("1fdf3", "6d579"):
        answer = scripted.post(f"{MESSAGES}?beta=true", claude_code_request(checksum))
        assert (answer.status, answer.events[-1]["type"]) == (200, "message_stop")
        assert answer.ignored == ["tools[1]:web_search_20250305"]
        prompts.append(scripted.prompt)
    assert prompts[0] == prompts[1]
    assert all(word in prompts[0] for word in ("RULES", "NOTE", "HMM", "[error]", "GONE"))
    assert scripted.thinking.budget == 1024


def test_the_billing_line_does_not_hide_the_cache(server):
    def cached(checksum):
        system = f"x-anthropic-billing-header: cch={checksum};\n" + "rules " * 20
        usage = server.post(MESSAGES, request(MESSAGES, system=system)).json["usage"]
        return usage["cache_read_input_tokens"]

    assert cached(1) < 10
    assert cached(2) > 120


def test_text_documents_are_read(scripted):
    scripted.say("ok")
    blocks = [
        {"type": "document", "title": "TITLE", "source": {"type": "text", "data": "BODY"}},
        {"type": "search_result", "source": "URL", "title": "HIT", "content": "FOUND"},
    ]
    assert scripted.post(MESSAGES, request(MESSAGES, blocks)).status == 200
    assert all(word in scripted.prompt for word in ("TITLE", "BODY", "URL", "HIT", "FOUND"))


def test_the_prompt_is_that_of_a_chat(scripted):
    scripted.say("ok")
    scripted.post(MESSAGES, request(MESSAGES, tools=[READ], thinking=THINKING))
    prompt = scripted.prompt
    tool = {"type": "function", "function": {"name": "read", "parameters": READ_SCHEMA}}
    scripted.post(CHAT, request(CHAT, tools=[tool], enable_thinking=True))
    assert scripted.prompt == prompt
