"""Replies are split into reasoning, text and calls, however their tokens fall."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chat_models import HI, PUBLISHED, Reply, collect, encode, read_reply, text_model, tool
from replies import LS, STRING, TOOLS, json_call, read, scan, xml_call
from sluice.text.parser import ChatParser
from sluice.text.tool_calls.parser import ToolParser
from synthetic.text import END_OF_TURN, THINK_END


class TestThinking:
    def test_open_closed_or_begun_by_the_model(self):
        expected = Reply("yes\n", reasoning="hm\n\nso")
        assert read("hm\n\nso\n</think>\n\nyes\n", thinking=True) == expected
        assert read("<think>\nhm\n\nso\n</think>\n\nyes\n", thinking=None) == expected
        assert read("\na<think>b</think>", thinking=None) == Reply("\na<think>b</think>")
        assert read("a</think>b</think>", thinking=True) == Reply("b</think>", reasoning="a")

    def test_only_the_token_ends_it(self):
        model = text_model("xml")
        prompt = model.chat_prompt(HI, None, {"enable_thinking": True})
        tokens = model.tokenizer.encode_plain("a</think>🦀")[:-1]
        parser = ChatParser(model.tokenizer, prompt)
        events = [e for t in [*tokens, THINK_END, *encode(model, "b")] for e in parser.push(t)]
        assert collect(events) == Reply("b", reasoning="a</think>\ufffd")
        assert parser.reasoning_tokens == len(tokens)

    def test_a_call_in_it_counts_only_if_the_turn_ends_there(self):
        text = "need it<tool_call><function=ls></function></tool_call>"
        assert read(text, thinking=True) == Reply("", [("ls", "{}")], "need it")
        assert read(f"{text} no\n</think>\n\nok", thinking=True) == Reply("ok", [], f"{text} no")
        assert read(text, thinking=True, cut=True) == Reply(reasoning=text)

    def test_a_mention_is_no_call_and_holds_nothing_back(self):
        text = "I could use <tool_call> here"
        assert read(f"{text}</think>{text}", thinking=True) == Reply(text, reasoning=text)
        model = text_model("xml")
        prompt = model.chat_prompt(HI, TOOLS, {"enable_thinking": True})
        parser = ChatParser(model.tokenizer, prompt)
        assert collect(e for t in encode(model, text) for e in parser.push(t)).reasoning == text


def test_stops_cut_only_the_answer():
    text = f"END\n</think>\n\nEN\n\n{xml_call(a='END')}D and END more{LS}"
    expected = Reply("END and ", [("f", '{"a": "END"}')], "END")
    assert read(text, thinking=True, stops=["END", "\n"]) == expected
    assert read("a\nb", stops=["\n"]) == read("a\n", stops=["\n"]) == Reply("a")


def test_special_tokens_are_kept():
    text = "use <|im_start|> here"
    expected = Reply(text, [("f", json.dumps({"a": text}))], text)
    assert read(f"{text}</think>{text}\n\n{xml_call(a=text)}", thinking=True) == expected
    assert read(json_call(json.dumps({"a": text})), "json").calls == expected.calls


def test_calls_are_text_unless_asked_for():
    assert read(LS, tools=None) == read(LS, parse_calls=False) == Reply(LS)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "\tx = 1\n", "\tx = 1\n"),
        (STRING, "", ""),
        (STRING, "007", "007"),
        (STRING, "null", "null"),
        (STRING, 'a<b && c>d "\\', 'a<b && c>d "\\'),
        (STRING, "<parameter=x>y</parameter>", "<parameter=x>y</parameter>"),
        (
            STRING,
            "\n</parameter> and </tool_call></think>",
            "\n</parameter> and </tool_call></think>",
        ),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "-007", -7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "None of 7", "None of 7"),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"anyOf": [{"type": "object"}, STRING]}, '{"a":1}', {"a": 1}),
        ({"anyOf": [{"type": "object"}, STRING]}, "{ code; }", "{ code; }"),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}]}, '{"a":1}', {"a": 1}),
        ({"$ref": "#/$defs/text"}, '{"a":1}', '{"a":1}'),
        ({"$ref": "#/properties/x"}, "[1]", [1]),
        ({"type": "array"}, "['it\\'s', True, None,]", ["it's", True, None]),
        ({"type": "array"}, "[1, 2 3]", "[1, 2 3]"),
        ({"type": "array"}, "[1] or so", "[1] or so"),
        ({}, "1e3", 1000.0),
        ({"type": 5, "anyOf": 1, "enum": 2}, "1.2.3", "1.2.3"),
    ],
)
def test_xml_values(schema, text, value):
    tools = [tool("f", {"x": schema}, **{"$defs": {"a/b": {"type": "object"}, "text": STRING}})]
    assert repr(read(xml_call(x=text), tools=tools).parsed_calls()) == repr([("f", {"x": value})])


A, AB = {"a": "1"}, {"a": "1", "b": "2"}
BARE = '{"name": "f", "parameters": {"a": "1"}}'


@pytest.mark.parametrize(
    ("kind", "written", "text", "arguments"),
    [
        ("xml", f"so\n\n{xml_call(b=2, a=1)}\n{xml_call()}\n", "so", [AB, {}]),
        ("xml", f"{xml_call(a=1)}\nDone.", "\nDone.", [A]),
        ("xml", xml_call(a=1).removeprefix("<tool_call>\n"), "", [A]),
        ("xml", xml_call(a=1).removesuffix("\n</function>\n</tool_call>"), "", [A]),
        ("xml", xml_call(a=1, b=2).replace("</parameter>\n", ""), "", [AB]),
        ("xml", xml_call(a=1).replace("</function>", "</parameter>\n</function>"), "", [A]),
        ("xml", xml_call(a=1).replace("f>\n", "f>\nlook <b>\n"), "look <b>", [A]),
        ("xml", "a</tool_call></function>", "a</tool_call></function>", []),
        ("xml", "Write <function=f> first", "Write <function=f> first", []),
        ("json", f"so\n\n{json_call(json.dumps(A))}\n{json_call('{}')}", "so\n", [A, {}]),
        ("json", json_call('{"a": "</tool_call>"}'), "", [{"a": "</tool_call>"}]),
        ("json", json_call('{"a": "x\n\\d "y" z",}'), "", [{"a": 'x\n\\d "y" z'}]),
        ("json", json_call(json.dumps(json.dumps(A))), "", [A]),
        ("json", '<tool_call>{"arguments": {"a": "1"}, "name": "f"}</tool_call>', "", [A]),
        ("json", '<tool_call>{"name": "f"}', "", [{}]),
        ("json", '<tool_call>{"name": "f", "arguments": {"a": "1"\n</tool_call>', "", [A]),
        ("json", '<tool_call>{"name":"f","arguments":{"a": oops', "oops", [{"a": None}]),
        ("json", "<tool_call>{oops}</tool_call>", "<tool_call>{oops}</tool_call>", []),
        ("list", f"so<|tool_call|>[{BARE}, {BARE}]", "so", [A, A]),
        ("list", '<tool_call>[{"arguments": {"a": "1"}, "name": "f"}]', "", [A]),
        ("bare", f" {BARE}", "", [A]),
        ("bare", f"Say {BARE}", f"Say {BARE}", []),
        ("bare", BARE.replace('"f"', '"g"'), BARE.replace('"f"', '"g"'), []),
    ],
)
def test_calls_and_their_faults(kind, written, text, arguments):
    reply = read(written, kind)
    assert (reply.text, reply.parsed_calls()) == (text, [("f", each) for each in arguments])


@pytest.mark.parametrize(
    ("kind", "call"),
    [("xml", xml_call(a="x", n=12, o='{"k": [true]}')), ("json", json_call('{"a": "x", "n": 12}'))],
)
def test_a_cut_call_never_passes_for_a_smaller_one(kind, call):
    prompt = text_model(kind).chat_prompt(HI, TOOLS)
    [(_, whole)] = scan(prompt, [call], cut=False).calls
    for length in range(len(call)):
        for _, arguments in scan(prompt, [call[:length]], cut=True).calls:
            if arguments != whole:
                with pytest.raises(json.JSONDecodeError):
                    json.loads(arguments)


@pytest.mark.parametrize(
    ("kind", "schema", "frame"),
    [
        ("xml", STRING, xml_call(a="%s")),
        ("xml", {"type": ["string", "null"]}, xml_call(a="%s")),
        ("xml", {"type": "array"}, xml_call(a='["%s"]')),
        ("json", STRING, json_call('{"a": "%s"}')),
    ],
)
def test_a_long_argument_flows_as_it_is_written(kind, schema, frame):
    prompt = text_model(kind).chat_prompt(HI, [tool("f", {"a": schema})])
    scanner = ToolParser(prompt.call_format, prompt.tools)
    scanner.push(frame.partition("%s")[0])
    piece = "if a<b: " + "x" * 992
    for _ in range(1000):
        assert "".join(event.text for event in scanner.push(piece)).endswith(piece)


words = st.lists(st.sampled_from(["a", " the", "\n", "\n\n", "<", '"', "é", "🦀", "7"]), max_size=5)
texts = words.map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(0.5) | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)
arguments = st.fixed_dictionaries({}, optional={"a": texts, "v": values})


@pytest.mark.parametrize("kind", ["xml", "json", *PUBLISHED])
@settings(max_examples=25)
@given(reasoning=texts, text=texts, calls=st.lists(arguments, max_size=2), thinks=st.booleans())
def test_a_reply_sent_back_renders_to_the_same_tokens(kind, reasoning, text, calls, thinks):
    """The template itself says what a well-trained model would write."""
    model, variables = text_model(kind), {"enable_thinking": thinks}
    others = {"type": ["null", "boolean", "number", "array", "object"]}
    tools = [tool("f", {"a": STRING, "v": others})]
    calls = [
        {k: [v] if k == "v" and isinstance(v, str) else v for k, v in c.items()} for c in calls
    ]
    thought = f"x{reasoning}y" if thinks else ""
    meant = Reply(text.strip(), [("f", json.dumps(call)) for call in calls], thought)

    def next_prompt(reply):
        messages = [*HI, reply.message(), {"role": "tool", "content": "ok"}]
        return model.chat_prompt(messages, tools, variables).token_ids

    prompt, expected = model.chat_prompt(HI, tools, variables), next_prompt(meant)
    if kind == "qwen3" and not thinks:  # it leaves an empty thought out of the history
        prompt = model.chat_prompt(HI, tools)
    assert expected[: len(prompt.token_ids)] == prompt.token_ids
    rest = expected[len(prompt.token_ids) :]
    reply = read_reply(model, prompt, rest[: rest.index(END_OF_TURN)])
    assert (reply.reasoning, reply.text) == (meant.reasoning, meant.text)
    assert reply.parsed_calls() == meant.parsed_calls()
    assert next_prompt(reply) == expected
