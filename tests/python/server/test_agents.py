"""What agents send beside plain turns, and how it reaches the model."""

import json

import jsonschema
import pytest

from server.harness import serve
from server.samples import (
    AGENT_ARGUMENTS,
    AGENT_TURN,
    CHAT,
    COMPLETIONS,
    FLAG_SCHEMA,
    HELLO,
    MESSAGES,
    READ_SCHEMA,
    RESPONSES,
    call,
    request,
)
from server.scripted import serve_scripted
from sluice import LLM, SamplingParams, ToolCall
from sluice.generation import request_states
from synthetic.configs import EOS
from synthetic.storage import edit_json, write_json
from synthetic.text import CALL_START, CHAT_TEMPLATE, END_OF_TURN, THINK_END, write_text_files

FLAG = {"type": "function", "function": {"name": "f", "parameters": FLAG_SCHEMA, "strict": True}}
EFFORT_TEMPLATE = """\
{% if reasoning_effort | default("xhigh") not in ("xhigh", "medium", "low") %}
    {{ raise_exception("unknown effort") }}
{% endif %}
Reasoning effort is set to {{ reasoning_effort | default("xhigh") }}.
"""


def with_effort(route, effort):
    fields = {
        CHAT: {"reasoning_effort": effort},
        RESPONSES: {"reasoning": {"effort": effort}},
        MESSAGES: {"output_config": {"effort": effort}},
    }
    return request(route, **fields[route])


@pytest.fixture(scope="module", params=["own", "qwen3_8"])
def with_efforts(request, tmp_path_factory):
    template, folder = EFFORT_TEMPLATE + CHAT_TEMPLATE, tmp_path_factory.mktemp("text")
    if request.param != "own":
        published = request.getfixturevalue("test_data") / "published/chat_templates"
        template = (published / f"{request.param}.jinja").read_text()
    write_text_files(folder, template)
    with serve_scripted(folder) as server:
        server.say("\n</think>\n\nok")
        yield server


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_an_effort_reaches_the_template_as_its_nearest(with_efforts, route):
    for effort, shown in {"minimal": "low", "low": "low", "high": "xhigh", "max": "xhigh"}.items():
        assert with_efforts.post(route, with_effort(route, effort)).status == 200
        assert f"effort is set to {shown}." in with_efforts.prompt
        thinking = with_efforts.thinking
        assert (thinking.open, thinking.budget) == (True, None)
    assert with_efforts.post(route, with_effort(route, "none")).status == 200
    assert with_efforts.prompt.endswith("</think>\n\n")


def test_a_history_can_change_the_effort(with_efforts):
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    note = {"role": "system", "content": [], "output_config": {"effort": "low"}}
    for route, fields in {
        RESPONSES: {"input": [update, *HELLO]},
        MESSAGES: {"messages": [*HELLO, note]},
    }.items():
        assert with_efforts.post(route, with_effort(route, "max") | fields).status == 200
        assert "effort is set to low." in with_efforts.prompt


def test_a_reply_ends_where_the_template_ends_a_turn(make_model):
    folder = make_model()
    edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    write_json(folder / "generation_config.json", {"eos_token_id": EOS})
    edit_json(folder / "config.json", eos_token_id=EOS)
    (folder / "chat_template.jinja").write_text(
        CHAT_TEMPLATE.replace("{{ eos_token }}", "<|im_end|>")
    )
    with LLM(folder) as llm:
        [result] = llm.chat(HELLO, SamplingParams(max_tokens=9, logit_bias={END_OF_TURN: 100}))
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([END_OF_TURN], "stop")


def test_a_spent_budget_closes_thinking_as_the_template_does(server):
    fields = {"enable_thinking": True, "thinking_token_budget": 2, "return_token_ids": True}
    [choice] = server.post(CHAT, request(CHAT, logit_bias={5: 100}, **fields)).json["choices"]
    [newline] = server.post("/tokenize", {"prompt": "\n"}).json["tokens"]
    assert choice["token_ids"] == [5, 5, newline, THINK_END]


def test_the_seed_of_a_server_repeats_the_run_and_not_the_reply(model):
    def run():
        with serve(model, "--threads", 1, "--seed", 1024) as server:
            body = request(CHAT, max_tokens=16, temperature=2, ignore_eos=True)
            bodies = [body] * 3 + [body | {"seed": 1024}] * 2
            return [server.post(CHAT, b).json["choices"][0]["message"]["content"] for b in bodies]

    replies = run()
    assert (len(set(replies[:4])), replies[3]) == (4, replies[4])
    assert run() == replies


def test_a_strict_call_keeps_to_its_schema_and_the_library_agrees(server, llm):
    """With these biases and no grammar, the model would write only the opening tag."""
    [bracket, newline] = server.post("/tokenize", {"prompt": "<\n"}).json["tokens"]
    biases = {CALL_START: 100, bracket: 60, newline: 50}
    sampling = {"max_tokens": 80, "seed": 1, "logit_bias": biases}
    thinking = {"chat_template_kwargs": {"enable_thinking": False}}
    body = request(CHAT, tools=[FLAG], **sampling, **thinking)
    message = server.post(CHAT, body).json["choices"][0]["message"]
    arguments = json.loads(message["tool_calls"][0]["function"]["arguments"])
    jsonschema.validate(arguments, FLAG_SCHEMA)
    [result] = llm.chat(HELLO, SamplingParams(**sampling), tools=[FLAG], **thinking)
    assert result.outputs[0].tool_calls[0] == ToolCall("f", arguments)


def test_the_library_parses_a_reply_as_the_server_does(scripted):
    scripted.say(AGENT_TURN)
    tools = [{"type": "function", "function": {"name": "read", "parameters": READ_SCHEMA}}]
    body = request(CHAT, tools=tools, enable_thinking=True)
    message = scripted.post(CHAT, body).json["choices"][0]["message"]
    text = scripted.text
    [state], pieces = request_states(text, text.latest, SamplingParams(), [END_OF_TURN]), []
    for output in scripted.engine.script:
        state.update(output)
        pieces += state.take_output().outputs
    for part in ("reasoning", "content"):
        assert "".join(getattr(piece, part) for piece in pieces) == message[part]
    assert [each.arguments for piece in pieces for each in piece.tool_calls] == AGENT_ARGUMENTS
    assert "".join(piece.text for piece in pieces) == AGENT_TURN


def test_a_chat_of_the_library_has_the_parts_of_the_servers(server, llm):
    sampling = {"max_tokens": 60, "seed": 3, "temperature": 1, "logit_bias": {THINK_END: 4}}
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    [output] = llm.chat(HELLO, SamplingParams(**sampling), **thinking)[0].outputs
    message = server.post(CHAT, request(CHAT, **sampling, **thinking)).json["choices"][0]["message"]
    assert output.reasoning
    assert output.content
    assert (output.reasoning, output.content) == (message["reasoning"], message["content"])


def test_an_awkward_schema_blocks_only_a_strict_tool(server):
    schema = FLAG_SCHEMA | {"propertyNames": {"maxLength": 9}}

    def post(strict):
        tool = {
            "type": "function",
            "function": {"name": "f", "parameters": schema, "strict": strict},
        }
        return server.post(CHAT, request(CHAT, tools=[tool], tool_choice="required"))

    assert (post(False).status, post(False).ignored) == (200, ["f:propertyNames"])
    assert (post(True).status, "propertyNames" in post(True).text) == (400, True)


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_other_spellings_of_a_value(server, route):
    def choices(**fields):
        answer = server.post(route, request(route, seed=1, ignore_eos=True) | fields)
        assert answer.status == 200, answer.text
        return answer.json["choices"]

    assert choices(max_tokens=-1, stop="", top_k=20.0) == choices(max_tokens=10**6, top_k=20)
    assert choices(top_p=0) == choices(temperature=0)
    unseeded = {"seed": -1, "temperature": 2, "max_tokens": 20}
    assert choices(**unseeded) != choices(**unseeded)


def test_a_json_schema_without_a_schema_is_any_json(server):
    [seven] = server.post("/tokenize", {"prompt": "7"}).json["tokens"]
    answer = {"type": "json_schema", "json_schema": {"name": "any"}}
    body = request(CHAT, response_format=answer, logit_bias={seven: 90, END_OF_TURN: 100})
    assert server.post(CHAT, body).json["choices"][0]["message"]["content"] == "7"


def test_no_tokens_only_fill_the_cache(server):
    body = request(MESSAGES, "warm " * 30, max_tokens=0)
    first = server.post(MESSAGES, body).json
    assert (first["content"], first["usage"]["output_tokens"]) == ([], 0)
    assert (
        server.post(MESSAGES, body | {"max_tokens": 1}).json["usage"]["cache_read_input_tokens"]
        > 120
    )


def test_a_full_context_has_its_own_stop_reason(server):
    body = request(MESSAGES, max_tokens=10**6, ignore_eos=True)
    assert server.post(MESSAGES, body).json["stop_reason"] == "model_context_window_exceeded"


def function(name):
    return {"type": "function", "name": name, "parameters": FLAG_SCHEMA}


def test_tools_that_a_history_adds_can_be_called(scripted):
    scripted.say(call("third", ok="true"))
    items = [
        *({"type": "additional_tools", "tools": [function(name)]} for name in ("first", "second")),
        {"type": "current_time_reminder", "current_time": "NOON"},
        {"type": "agent_message", "author": "ONE", "recipient": "TWO", "content": "TASK"},
        {"type": "web_search_call", "id": "w", "action": {"type": "search", "query": "QUERY"}},
        {"type": "tool_search_call", "call_id": "s", "arguments": {"query": "WANTED"}},
        {"type": "tool_search_output", "call_id": "s", "tools": [function("third")]},
    ]
    [item] = scripted.post(RESPONSES, request(RESPONSES, input=items)).json["output"]
    assert (item["name"], json.loads(item["arguments"])) == ("third", {"ok": True})
    words = ["first", "second", "third", "NOON", "ONE", "TASK", "QUERY", "WANTED"]
    assert sorted(words, key=scripted.prompt.index) == words

    definition = {"name": "third", "input_schema": FLAG_SCHEMA}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "first"}},
    ]
    history = [*HELLO, {"role": "system", "content": changes}]
    body = request(MESSAGES, messages=history, tools=[definition | {"name": "first"}])
    assert scripted.post(MESSAGES, body).json["content"][0]["input"] == {"ok": True}
    assert "first" not in scripted.prompt


def test_a_system_message_alone_and_a_refusal(scripted):
    scripted.say("ok")
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "WORDS"}]}
    for messages in ([{"role": "system", "content": "WORDS"}], [*HELLO, refusal, *HELLO]):
        assert scripted.post(CHAT, request(CHAT, messages=messages)).status == 200
        assert "WORDS" in scripted.prompt
