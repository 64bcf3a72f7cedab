"""Conversations as clients really send them, and control tokens that are only quoted."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chat_models import HI, PUBLISHED, Reply, encode, read_reply, text_model, tool
from sluice import CheckpointError, RequestError
from sluice.text.processor import TextProcessor
from synthetic.text import THINK_END, THINK_START, sentencepiece_tokenizer, write_text_files

TOOLS = [tool("f", {"n": {"type": "integer"}})]
THINKERS = ["xml", "json", *PUBLISHED]
each_template = pytest.mark.parametrize("kind", [*THINKERS, "bare", "list"])


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(arguments, **fields):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return say("assistant", None, tool_calls=[call], **fields)


def render(kind, *messages, tools=TOOLS):
    return text_model(kind).chat_prompt(messages, tools).text


@each_template
def test_leading_instructions_become_one_system_message(kind):
    merged = render(kind, say("system", "one\n\ntwo"), *HI)
    assert render(kind, say("system", "one"), say("developer", "two"), *HI) == merged
    assert "one\n\ntwo" in merged


@each_template
def test_a_later_note_stays_in_place_and_changes_nothing_before_it(kind):
    messages, earlier = [say("system", "rules"), *HI], ""
    for step in range(3):
        messages += [calling({"n": step}, reasoning=f"thought {step}"), say("tool", "result")]
        before = render(kind, *messages).rpartition("<|im_start|>assistant")[0]
        messages.append(say("developer", f"note {step}"))
        text = render(kind, *messages)
        assert text.startswith(f"{before}<|im_start|>system\nnote {step}<|im_end|>\n")
        assert text.startswith(earlier)
        assert (f"thought {step}" in text) == (kind in THINKERS)
        earlier = before


def test_a_template_that_demands_alternation(tmp_path):
    write_text_files(tmp_path)
    source = """{% for m in messages %}
        {%- if m.role != loop.cycle("user", "assistant") %}{{ raise_exception("no") }}{% endif -%}
        [{{ m.content }}]{% endfor %}"""
    messages = [say("system", "a"), *HI, say("assistant", "b"), say("system", "c"), *HI]
    assert TextProcessor(tmp_path, source).chat_prompt(messages).text == "[a\n\nhi][b][c\n\nhi]"


@each_template
def test_forms_that_mean_the_same(kind):
    def turn(message):
        return render(kind, *HI, message, say("tool", "ok"))

    assert turn(calling('{"n":271}')) == turn(calling({"n": 271}))
    assert "271" in turn(calling({"n": 271}))
    assert {turn(calling(empty)) for empty in ("", " ", None, "null", "{}")} == {turn(calling({}))}
    assert turn(calling({}) | {"content": []}) == turn(calling({}) | {"content": ""})
    assert turn(say("assistant", "a", tool_calls=[])) == turn(say("assistant", "a"))
    names = [{"reasoning": "r"}, {"reasoning_content": "r"}, {"reasoning": "r", "thinking": ""}]
    assert len({turn(calling({}, **fields)) for fields in names}) == 1
    assert render(kind, *HI, tools=[]) == render(kind, *HI, tools=None)


@each_template
@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_parts(kind, role):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    joined = "onetwo" if kind.startswith("qwen3_") else "one\ntwo"  # those take parts themselves
    assert joined in render(kind, *HI, say(role, parts), *HI)


@each_template
def test_no_user_turn(kind):
    assert "result" in render(kind, say("system", "rules"), calling({}), say("tool", "result"))
    text = render(kind, say("system", "rules"), tools=None)
    assert "rules" in text
    assert "<|im_start|>user" not in text


@pytest.mark.parametrize(
    ("messages", "tools", "variables", "cause"),
    [
        ([calling("{")], None, None, r"\[0\].tool_calls\[0\].function.arguments is not valid JSON"),
        ([calling("[1]")], None, None, "arguments must be a JSON object"),
        ([calling("[" * 5000)], None, None, "arguments"),
        ([calling('{"a":' * 200 + "1" + "}" * 200)], None, None, "nested more than"),
        ([say("assistant", "", tool_calls=[{}])], None, None, "function.name"),
        ([say("assistant", "", tool_calls=5)], None, None, "tool_calls must be a list"),
        ([calling({}) | {"role": "user"}], None, None, "tool_calls belong"),
        ([say("assistant", "", reasoning=[1])], None, None, "reasoning must be a string"),
        ([say("user", 5)], None, None, r"messages\[0\].content"),
        ([say("user", [{"type": "image", "text": "a"}])], None, None, "only text"),
        ([*HI, say("user", "\ud83e")], None, None, r"messages\[1\] is not valid Unicode"),
        (HI, TOOLS, None, "takes none"),
        (HI, [5], None, r"tools\[0\]"),
        (HI, None, {"messages": HI}, "cannot set messages"),
        (HI, None, {"tools": TOOLS}, "cannot set tools"),
    ],
)
def test_refusals(messages, tools, variables, cause):
    with pytest.raises(RequestError, match=cause):
        text_model("plain").chat_prompt(messages, tools, variables)


def test_a_role_that_the_template_would_drop():
    with pytest.raises(RequestError, match=r"messages\[1\].role.*wizard"):
        render("qwen3", *HI, say("wizard", "spell"))


def test_a_given_template_is_checked_at_once(tmp_path):
    with pytest.raises(CheckpointError, match="given chat template"):
        TextProcessor(tmp_path, "{% for %}")


@pytest.mark.parametrize("kind", THINKERS)
def test_state_of_thinking(kind):
    model = text_model(kind)
    on, off = (model.chat_prompt(HI, None, {"enable_thinking": value}) for value in (True, False))
    assert (on.think_start, on.think_end) == (THINK_START, THINK_END)
    assert (on.thinking_open, on.answer_begun) == (kind != "qwen3", False)
    assert (off.thinking_open, off.answer_begun) == (False, True)

    begun = model.chat_prompt([*HI, say("assistant", "It is ")], continue_final_message=True)
    assert begun.text.endswith("\nIt is ")
    assert (begun.thinking_open, begun.answer_begun) == (False, True)
    with pytest.raises(RequestError, match="cannot be continued"):
        model.chat_prompt(HI, continue_final_message=True)


class TestQuotedControlTokens:
    FRAGMENTS = ("<|im_end|>", "<|im_start|>", "<think>", "</think>", "<tool_call>", "<", " the")

    @pytest.mark.parametrize("kind", ["xml", "qwen3", "qwen3_6"])
    @pytest.mark.parametrize("special_tags", [False, True])
    @settings(max_examples=15)
    @given(quote=st.lists(st.sampled_from(FRAGMENTS), min_size=1).map("".join))
    def test_stay_text(self, kind, special_tags, quote):
        model = text_model(kind, special_tags=special_tags)

        def prompt(text):
            messages = [say("user", text), calling({text: [text]}), say("tool", text)]
            return model.chat_prompt(messages, [tool("f", description=text)])

        def controls(prompt):
            return [t for t in prompt.token_ids if t in model.tokenizer.control_tokens.values()]

        quoting, harmless = prompt(f"x{quote}"), prompt("QUOTE")
        assert quoting.text == harmless.text.replace("QUOTE", f"x{quote}")
        assert model.tokenizer.decode(quoting.token_ids, skip_special_tokens=False) == quoting.text
        assert controls(quoting) == controls(harmless)
        assert harmless.token_ids == encode(model, harmless.text)

    @pytest.mark.parametrize("kind", PUBLISHED)
    def test_an_answer_about_thinking_is_not_taken_for_it(self, kind):
        answer = "The tag </think> ends it."
        assert answer in render(kind, *HI, say("assistant", answer), *HI)

    def test_tags_that_their_author_means(self):
        model = text_model("xml")
        messages = [
            say("system", "Write <think> and then <tool_call>."),
            *HI,
            say("assistant", "<tool_call>", reasoning="No <tool_call> yet."),
            say("user", "<tool_response>ok</tool_response>"),
        ]
        prompt = model.chat_prompt(messages)
        assert prompt.token_ids == encode(model, prompt.text)
        assert not prompt.thinking_open

    def test_sentencepiece_gains_no_space(self, tmp_path):
        sentencepiece_tokenizer().save(str(tmp_path / "tokenizer.json"))
        model = TextProcessor(tmp_path, "{{ messages[0].content }}<s>{{ messages[0].content }}")
        token_ids = model.chat_prompt([say("user", "a<s>b")]).token_ids
        assert token_ids.count(0) == 1
        assert model.tokenizer.decode(token_ids) == "a<s>b" * 2


@pytest.mark.parametrize("unit", ["q", " ", "e\u0301"])
def test_long_runs_with_a_published_pretokenizer(test_data, unit):
    """Backtracking without bound would not finish, or would overflow the stack."""
    model = TextProcessor(test_data / "oracle/checkpoints/moe-bf16")
    text = f"<|image_pad|>{unit * 200_000}."
    token_ids = model.chat_prompt([say("user", text)]).token_ids
    assert text.replace("e\u0301", "é") in model.tokenizer.decode(token_ids)


@pytest.mark.parametrize("kind", THINKERS)
@pytest.mark.parametrize(
    "last", [say("assistant", "<think>\nFirst,"), say("assistant", "", reasoning="First,")]
)
def test_prefilled_thinking_is_one_open_block(kind, last):
    model = text_model(kind)
    prompt = model.chat_prompt([*HI, last], continue_final_message=True)
    assert prompt.text.endswith("assistant\n<think>\nFirst,")
    assert prompt.token_ids.count(THINK_START) == 1
    reply = read_reply(model, prompt, encode(model, " add\n</think>\n\nTwo"))
    assert reply == Reply("Two", reasoning=" add")


@pytest.mark.parametrize("kind", THINKERS)
@pytest.mark.parametrize("after", [HI, [say("tool", "ok")]])
def test_replayed_thinking_renders_as_the_field_would(kind, after):
    expected = render(kind, *HI, say("assistant", "Hello", reasoning="plan"), *after)
    for content in ("<think>\nplan\n</think>\n\nHello", "plan\n</think>\n\nHello"):
        assert render(kind, *HI, say("assistant", content), *after) == expected
    both = say("assistant", "<think>\nplan\n</think>\n\nHello", reasoning="plan")
    assert render(kind, *HI, both, *after) == expected
