"""What is a call and what only looks like one, and that neither loses or gains a byte."""

import json
import random
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chat_models import HI, Reply, encode, read_reply, text_model, tool
from replies import STRING, TOOLS, json_call, read, xml_call

A, AB = {"a": "1"}, {"a": "1", "b": "2"}
CALLS = {
    "xml": xml_call(a=1),
    "json": json_call(json.dumps(A)),
    "list": '<|tool_call|>[{"name": "f", "arguments": {"a": "1"}}]',
}


def calls_of(reply):
    return [arguments for _, arguments in reply.parsed_calls()]


QUOTES = {
    "fence": lambda call: f"Like so:\n```\n{call}\n```\nThat deletes nothing.",
    "language": lambda call: f"```xml\n{call}\n{call}\n```",
    "tildes": lambda call: f"~~~\n{call}\n~~~",
    "longer fence": lambda call: f"````\n```\n{call}\n```\n{call}\n````",
    "fence in markdown": lambda call: f"```markdown\n```xml\n{call}\n```\n{call}\n```",
    "fence in a list": lambda call: f"1. Send:\n   ```\n   {call}\n   ```",
    "fence after text": lambda call: f"Send ```xml\n{call}\n```",
    "carriage returns": lambda call: f"```\r\n{call}\r\n```\r",
    "inline code": lambda call: f"Write `{call}` for that.",
    "double backticks": lambda call: f"Write `` ` {call}`` for that.",
    "block quote": lambda call: "It said:\n\n" + re.sub("(?m)^", "> ", call),
    "indent": lambda call: "Like so:\n\n" + re.sub("(?m)^", "    ", call),
    "quotation marks": lambda call: f'It wrote "{call}" there.',
}


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.parametrize("quote", QUOTES)
def test_a_quoted_call_is_text_and_real_ones_around_it_are_calls(kind, quote):
    call = CALLS[kind]
    text = QUOTES[quote](call)
    assert read(text, kind) == Reply(text)
    reply = read(f"{call}\n{text}\n\n{call}", kind)
    assert (reply.text.strip(), calls_of(reply)) == (text.strip(), [A, A])


@pytest.mark.parametrize(
    "before", ["Run `ls`.", "A stray ` mark.\n", "```py\nx = '```'\n```", "> quoted\n", 'Say "hi"']
)
def test_code_that_has_ended_hides_no_call(before):
    assert calls_of(read(f"{before}\n{CALLS['xml']}")) == [A]


def test_a_fence_that_the_prompt_opened_still_quotes():
    model = text_model("xml")
    messages = [*HI, {"role": "assistant", "content": "Like so:\n```\n"}]
    prompt = model.chat_prompt(messages, TOOLS, continue_final_message=True)
    assert read_reply(model, prompt, encode(model, CALLS["xml"])) == Reply(CALLS["xml"])


@pytest.mark.parametrize(
    "body",
    [
        "<parameter=a>\n1\n</a>\n<parameter=b>\n2\n</parameter>",
        "<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</b>",
        "<parameter=a>\n1\n</param>\n<parameter=b>\n2\n</parameter=b>",
        "<parameter=a>\n1\n</parameter\n<parameter=b>\n2\n</parameters>",
        "<parameter=a>1</a><parameter=b>2</b>",
        "<a>\n1\n</a>\n<b>\n2\n</b>",
        '<parameter name="a">\n1\n</parameter>\n<parameter="b">\n2\n</parameter>',
        "<parameter=a>\n1\n</parameter>\n</a>\n<parameter=b>\n2\n</parameter>",
        '{"a": "1", "b": "2"}',
    ],
)
def test_misspelt_markup_stays_out_of_the_values(body):
    reply = read(f"<tool_call>\n<function=f>\n{body}\n</function>\n</tool_call>")
    assert (reply.text, calls_of(reply)) == ("", [AB])


@pytest.mark.parametrize("after", ["<parameter=b>\n2\n</parameter>\n", ""])
def test_stray_text_after_a_value_stays_out_of_it(after):
    reply = read(xml_call(a=1).replace("</function>", f"and now\n{after}</function>"))
    assert (reply.text, calls_of(reply)) == ("and now", [AB if after else A])


@pytest.mark.parametrize(
    "value",
    ["1\n</a>", "<svg>\n<a>x\n</a>", "</b>\n", "x\n</function>", CALLS["xml"], CALLS["json"]],
)
def test_a_value_that_is_properly_closed_is_verbatim(value):
    assert calls_of(read(xml_call(a=value, b=value))) == [{"a": value, "b": value}]


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.parametrize(
    "written",
    [
        '[{"arguments": {"a": "1"}, "name": "f"}}]',
        '[{"arguments": {"a": "1"}}, "name": "f"}]',
        '[{"arguments": {"a": "1", "name": "f"}]',
        '[{"name": "f", "arguments": {"a": "1"}]',
        '[{"name": "f", "arguments": {"a": "1"}}}]]',
        '[{"name": "f", "arguments": {"a": "1"}},]',
        '{"name": "f" "arguments": {"a": "1"}}',
        "{'name': 'f', 'arguments': {'a': '1'}}",
        '{name: "f", args: {a: "1"}}',
        '{"tool": "f", "input": {"a": "1"}}',
        '{"name": "f", "a": "1"}',
        '{"type": "function", "function": {"name": "f", "arguments": {"a": "1"}}}',
    ],
)
def test_a_json_call_with_a_slip_is_a_call(kind, written):
    reply = read(f"<tool_call>{written}", kind)
    assert (reply.text, reply.parsed_calls()) == ("", [("f", A)])


def test_a_call_with_no_name_is_text_if_two_tools_could_take_it():
    written = '<tool_call>[{"arguments": {"a": "1"}}]'
    assert read(written, "list").parsed_calls() == [("f", A)]
    assert read(written, "list", [*TOOLS, tool("g", {"a": STRING})]) == Reply(written)


MARKUP = [
    *("<tool_call>", "</tool_call>", "<function=f>", "</function>", "</parameter>", "</think>"),
    *("<parameter=a>", "<parameter=o>", "<parameter=n>", "<tool_call>\n<function=f>\n", "</a>"),
    *('<tool_call>{"name": "f", "arguments": {', '"a": ', "\\u12", "true", "1", "<|tool_call|>"),
    *("```", "`", "\n> ", "<|im_start|>", "<b>", '{"arguments": {', ', "name": "f"}'),
    *"{}[],:\"'\\\n\n <",
]
# Letters that no markup has. Each stands for itself, so one that is lost or repeated shows.
LETTERS = "".join(map(chr, range(0x4E00, 0x4E00 + 40)))


@pytest.mark.parametrize("kind", ["xml", "json", "list", "bare"])
def test_any_output_in_any_chunks_loses_and_invents_nothing(kind):
    """`read` checks that the chunks make no difference."""
    rng, with_calls = random.Random(1), 0
    for _ in range(250):
        pieces = [rng.choice(MARKUP) if rng.random() < 0.7 else letter for letter in LETTERS]
        text = '{"name": "f", "arguments": {' * (kind == "bare" and rng.random() < 0.5)
        text += "".join(pieces[: rng.randrange(40)])
        thinking, cut = kind in ("xml", "json") and rng.random() < 0.3, rng.random() < 0.2
        reply = read(text, kind, thinking=thinking, cut=cut)

        # A value that turns out to be no JSON is sent again as a string, which replaces it.
        calls = reply.calls if cut else reply.parsed_calls()
        assert cut or all(isinstance(arguments, dict) for _, arguments in calls)
        sent = Counter(filter(LETTERS.__contains__, repr(reply)))
        assert sent.keys() == set(text) & set(LETTERS), text
        kept = Counter(filter(LETTERS.__contains__, f"{reply.reasoning}{reply.text}{calls}"))
        assert cut or max(kept.values(), default=1) == 1, text
        if not reply.calls:
            thought, _, answer = text.partition("</think>") if thinking else ("", "", text)
            assert reply == Reply(
                answer.lstrip("\n") if thinking else answer, [], thought.strip("\n")
            )
        with_calls += bool(reply.calls)
    assert with_calls > 40


@pytest.mark.parametrize("kind", ["xml", "json"])
@settings(max_examples=60)
@given(text=st.text(st.characters(codec="utf-8")), value=st.text(st.characters(codec="utf-8")))
def test_any_characters_arrive_as_they_were_written(kind, text, value):
    call = xml_call(a=value) if kind == "xml" else json_call(json.dumps({"a": value}))
    reply = read(f"{call}.{text}", kind)
    assert (reply.text, calls_of(reply)) == (f".{text}", [{"a": value}])
