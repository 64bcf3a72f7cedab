"""Random walks over the masks, read by the reply parser and judged by jsonschema."""

import json
import random
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from tokenizers import normalizers

from chat_models import HI, Reply, encode, read_reply, strict_json, text_model, tool
from sluice import RequestError
from sluice.text.grammar.constraints import CallsOrAnswer, JsonAnswer, StrictCalls, ToolCalls
from sluice.text.processor import TextProcessor
from synthetic.storage import write_json
from synthetic.text import END_OF_TURN, THINK_END, THINK_START, sentencepiece_tokenizer

SHORT = {"type": "string", "maxLength": 6}
OK = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
NODE = {
    "type": "object",
    "properties": {"name": SHORT, "next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}},
    "required": ["next"],
    "additionalProperties": False,
}
TOOLS = [
    tool("ls"),
    tool(
        "edit",
        {
            "path": {"type": "string", "pattern": "^/[a-z]{1,3}$|^\\d$"},
            "text": {"type": "string", "minLength": 2, "description": "/ \n %json"},
            "line": {"type": "integer", "minimum": 3, "maximum": 99},
            "mode": {"enum": ["null", 'a\n"b\x7f', "e\u0301", 1, None]},
            "dry": {"const": False},
            "never": False,
        },
        required=["line", "text"],
    ),
    tool(
        "mixed",
        {
            "either": {"anyOf": [SHORT, {"type": "integer", "minimum": 500, "maximum": 599}]},
            "maybe": {"type": ["string", "null", "boolean"], "maxLength": 5},
            "tree": {"$ref": "#/$defs/node"},
            "list": {"anyOf": [{"type": "array", "items": OK, "maxItems": 2}, SHORT]},
            "same": {"$ref": "#/properties/maybe"},
        },
        required=["either", "tree"],
        **{"$defs": {"node": NODE}},
    ),
    tool("map", {"n": {"type": "null"}}, additionalProperties={"type": "boolean"}),
    tool("union", anyOf=[OK, {"properties": {"x": SHORT}, "required": ["x"]}]),
]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
CALL_KINDS = ["xml", "json", "list", "bare"]


def allowed(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def walk(model, grammar, rng, opening=()):
    """Chooses at random among the allowed tokens, with a liking for those that end things."""
    closing = encode(model, "\n</parameter>\n")
    liked = set(encode(model, '"}],') + closing)
    matcher, tokens = grammar.start(), list(opening)
    options = allowed(matcher.advance(tokens))
    for _ in range(3000):
        assert max(options) < model.tokenizer.size
        if THINK_START in options:
            options.remove(THINK_START)
        done = next((n for n in range(len(closing) - 1, 0, -1) if tokens[-n:] == closing[:n]), 0)
        if done and closing[done] in options and rng.random() < 0.95:
            token = closing[done]
        else:
            token = rng.choice((rng.random() < 0.5 and [*liked.intersection(options)]) or options)
        if token in model.eos_token_ids:
            return tokens
        tokens.append(token)
        options = allowed(matcher.advance([token]))
    pytest.fail(f"no end: {model.tokenizer.decode(tokens)!r}")


def accepts(model, grammar, text):
    try:
        matcher = grammar.start()
        masks = [matcher.advance([token]) for token in encode(model, text)]
        return END_OF_TURN in allowed(masks[-1])
    except RequestError as error:
        if "does not allow" not in str(error):
            raise
        return False


@pytest.mark.parametrize("thinking", [True, False, None])
@pytest.mark.parametrize("schema", [OK, None, {"$defs": {"node": NODE}, **NODE}, SHORT])
def test_json_answers(schema, thinking):
    model, rng = text_model("xml"), random.Random(0)
    prompt = model.chat_prompt(HI, None, {} if thinking is None else {"enable_thinking": thinking})
    grammar = model.grammar(prompt, JsonAnswer(schema))
    thought = [*encode(model, "free <tool_call> text"), THINK_END]
    openings = {True: [thought], False: [[]], None: [[], [THINK_START, *thought]]}[thinking]
    for opening in openings * 4:
        reply = read_reply(model, prompt, walk(model, grammar, rng, opening))
        jsonschema.validate(strict_json(reply.text), schema or {"type": "object"})
        assert reply.reasoning == ("free <tool_call> text" if opening else "")
    if not thinking:
        assert (THINK_START in allowed(grammar.start().advance([]))) == (thinking is None)


@pytest.mark.parametrize("kind", CALL_KINDS)
@pytest.mark.parametrize("name", SCHEMAS)
def test_a_named_call_follows_its_schema(kind, name):
    model, rng = text_model(kind), random.Random(0)
    prompt = model.chat_prompt(HI, TOOLS)
    grammar = model.grammar(prompt, ToolCalls([name], parallel=False))
    validator = jsonschema.Draft202012Validator(SCHEMAS[name])
    for _ in range(12 if kind == "xml" else 3):
        reply = read_reply(model, prompt, walk(model, grammar, rng))
        [(called, arguments)] = reply.parsed_calls()
        assert (called, reply.text) == (name, "")
        validator.validate(arguments)


@pytest.mark.parametrize("kind", CALL_KINDS)
def test_calls_or_an_answer(kind):
    model, rng = text_model(kind, special_tags=True), random.Random(0)
    prompt = model.chat_prompt(HI, TOOLS)
    grammar = model.grammar(prompt, CallsOrAnswer(ToolCalls(["ls", "union"]), JsonAnswer(OK)))
    counts = set()
    for _ in range(40):
        reply = read_reply(model, prompt, walk(model, grammar, rng))
        for name, arguments in reply.parsed_calls():
            assert jsonschema.Draft202012Validator(SCHEMAS[name]).is_valid(arguments)
        assert reply.text == "" if reply.calls else strict_json(reply.text).keys() == {"ok"}
        counts.add(min(len(reply.calls), 2))
    assert counts == ({0, 1} if kind == "bare" else {0, 1, 2})


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_think", "qwen3_6", "xml"])
def test_calls_as_the_template_writes_them_are_allowed(kind):
    model = text_model(kind)
    calls = [
        ("edit", {"text": "a<b\n</p>\n", "line": 7, "mode": None, "dry": False}),
        ("mixed", {"either": "5 a", "maybe": True, "tree": {"name": "é", "next": None}}),
        ("map", {"other": False}),
    ]
    turn = Reply(calls=calls).message()
    text = model.chat_prompt([*HI, turn, *HI], TOOLS).text.split("<|im_start|>assistant\n")[1]
    text = text.partition("<|im_end|>")[0]
    prompt = model.chat_prompt(HI, TOOLS, {"enable_thinking": False})
    assert accepts(model, model.grammar(prompt, ToolCalls(list(SCHEMAS))), text)
    assert not accepts(model, model.grammar(prompt, ToolCalls(list(SCHEMAS), False)), text)


def test_whitespace_is_allowed_but_bounded():
    model = text_model("xml")
    grammar = model.grammar(model.chat_prompt(HI), JsonAnswer())
    for layout in ({}, {"indent": 4}, {"separators": ",:"}):
        assert accepts(model, grammar, "\n\n" + json.dumps({"a": [1, {"b": None}]}, **layout))
    for text in ("\n\n\n{}", "{\n\n\n}", "{" + " " * 50 + "}", "{}\n\n\n"):
        assert not accepts(model, grammar, text)
    closed = model.chat_prompt(HI, None, {"enable_thinking": False})
    assert not accepts(model, model.grammar(closed, JsonAnswer()), "\n{}")


@pytest.mark.parametrize(
    ("keywords", "good", "bad"),
    [
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"format": "date-time"}, "2000-12-31T23:59:59.5+01:00", "2000-04-31T00:00:00Z"),
        ({"format": "duration"}, "P1DT2H", "PT"),
        ({"format": "email"}, "a.b@example.com", "a..b@example.com"),
        ({"format": "ipv4"}, "192.0.2.255", "192.0.2.256"),
        ({"format": "ipv6"}, "2001:db8::1", "1::2::3"),
        ({"format": "uri"}, "https://example.com/a?b=%20#c", "no scheme"),
        ({"format": "uuid"}, "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ({"pattern": "b[$^/]"}, "a\nb/c", "ab"),
        ({"pattern": "^(a|b)c", "maxLength": 3}, "bc\n", "bcde"),
        ({"minLength": 1, "maxLength": 50_000}, "é\n</para", ""),
        ({"type": ["string", "null", "array"], "maxLength": 50_000}, "null?", "[a"),
        ({}, "</function>", "a\n<parameter=x>"),
        ({"type": ["string", "integer"], "minimum": 5}, "3 a", "3"),
    ],
)
def test_raw_strings(keywords, good, bad):
    model = text_model("xml")
    prompt = model.chat_prompt(HI, [tool("f", {"x": {"type": "string"} | keywords})])
    grammar = model.grammar(prompt, ToolCalls(["f"]))
    for value in (good, bad):
        text = prompt.call_format.write([{"name": "f", "arguments": {"x": value}}])
        assert accepts(model, grammar, text) == (value is good)


def chain(length, end):
    links = [{"items": {"$ref": f"#/properties/x/$defs/{i + 1}"}} for i in range(length)]
    return links[0] | {"$defs": {str(i): link for i, link in enumerate([*links, end])}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "null"}}, "'not'"),
        ({"dependencies": {"a": ["b"]}}, "dependencies"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"type": "string", "format": "sonnet"}, "sonnet"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"$ref": "other.json#/a"}, "same schema"),
        ({"$ref": "#/nowhere"}, "same schema"),
        ({"$ref": "#/properties/x"}, "back to itself"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum|satisf"),
        ({"type": "string", "minLength": "2"}, "minLength"),
        ({"type": "text"}, "text"),
        ({"const": float("nan")}, "JSON"),
        ({"properties": []}, "properties"),
        (nested(60), "nested"),
        (chain(2000, end={}), "can nest"),
        (chain(2000, end={"$ref": "#/properties/x/$defs/0"}), "can nest"),
        ({"required": list(map(str, range(3000)))}, "names of properties"),
    ],
)
def test_a_schema_that_cannot_be_enforced(schema, cause):
    model, tools = text_model("xml"), [tool("f", {"x": schema}, required=["x"])]
    prompt = model.chat_prompt(HI, tools)
    for constraint, subject in [
        (ToolCalls(["f"], strict=["f"]), "'f'"),
        (JsonAnswer(prompt.tools["f"]), "format"),
    ]:
        with pytest.raises(RequestError, match=cause) as refusal:
            model.grammar(prompt, constraint)
        assert subject in str(refusal.value)


def writes(model, prompt, grammar, **arguments):
    return accepts(
        model, grammar, prompt.call_format.write([{"name": "f", "arguments": arguments}])
    )


@pytest.mark.parametrize("kind", ["xml", "json"])
@pytest.mark.parametrize(
    ("schema", "good", "keyword"),
    [
        ({"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z.]+$"}, "a@b", "pattern"),
        ({"type": "string", "pattern": r"(a)\1"}, "aa", "pattern"),
        ({"type": "string", "format": "path"}, "/a", "format"),
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1], "uniqueItems"),
        ({"type": "integer", "not": {"const": 3}}, 4, "not"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 0.5, "oneOf"),
        ({"$ref": "other.json"}, 1, "$ref"),
        ({"type": "int"}, 1, "type"),
    ],
)
def test_an_awkward_keyword_leaves_the_rest_enforced(kind, schema, good, keyword):
    model, small = text_model(kind), {"type": "integer", "maximum": 9}
    prompt = model.chat_prompt(HI, [tool("f", {"x": schema, "n": small}, required=["x", "n"])])
    grammar = model.grammar(prompt, ToolCalls(["f"]))
    assert grammar.unenforced == [f"f:{keyword}"]
    assert writes(model, prompt, grammar, x=good, n=9)
    assert not writes(model, prompt, grammar, x=good, n=10)
    assert not writes(model, prompt, grammar, n=9)
    with pytest.raises(RequestError, match="'f' cannot be enforced"):
        model.grammar(prompt, ToolCalls(["f"], strict=["f"]))


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=-(2**63), le=2**63 - 1)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    barks: bool


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


@pytest.mark.parametrize("kind", ["xml", "json"])
def test_a_discriminated_union_with_a_64_bit_integer_is_enforced(kind):
    model = text_model(kind)
    prompt = model.chat_prompt(HI, [tool("f", **Home.model_json_schema())])
    grammar = model.grammar(prompt, ToolCalls(["f"], strict=["f"]))
    for pet in ({"kind": "cat", "lives": -(2**62)}, {"kind": "dog", "barks": True}):
        assert writes(model, prompt, grammar, pet=pet)
    for pet in ({"kind": "cat", "barks": True}, {"kind": "cat", "lives": 2**63}):
        assert not writes(model, prompt, grammar, pet=pet)


def passes(model, grammar, text):
    """As the engine would: it asks again after each mask, and otherwise only at a trigger."""
    matcher, pending = grammar.start(), []
    mask = matcher.advance([])
    for token in [*encode(model, text), END_OF_TURN]:
        if mask is not None and token not in allowed(mask):
            return False
        pending.append(token)
        if mask is not None or token in grammar.triggers:
            mask, pending = matcher.advance(pending), []
    return True


@pytest.mark.parametrize("kind", CALL_KINDS)
def test_a_strict_tool_holds_only_its_own_calls(kind):
    model = text_model(kind)
    prompt = model.chat_prompt(HI, [tool("f", **OK), tool("g", **OK)])
    grammar = model.grammar(prompt, StrictCalls(["f"]))

    def call(name, ok):
        return prompt.call_format.write([{"name": name, "arguments": {"ok": ok}}])

    bad = call("f", "maybe")
    for text in (call("f", True), call("g", "maybe"), "A <tool_call> tag.", f"```\n{bad}\n```"):
        assert passes(model, grammar, text)
    assert not passes(model, grammar, bad)
    assert passes(model, grammar, f"So:\n{call('f', True)}\n{bad}") == (kind == "bare")


def test_calls_that_cannot_be_demanded():
    model = text_model("xml")
    prompt = model.chat_prompt(HI, [tool("a>b")])
    for names, cause in [([], "no tools"), (["g"], "not among"), (["a>b"], "cannot be written")]:
        with pytest.raises(RequestError, match=cause):
            model.grammar(prompt, ToolCalls(names))


def test_alternatives_that_multiply_are_refused_but_still_parsed():
    model = text_model("xml")
    either = {"anyOf": [{"type": "integer"}, {"type": "null"}]}
    prompt = model.chat_prompt(HI, [tool("f", {"x": {"allOf": [either] * 60}})])
    with pytest.raises(RequestError, match="too many alternatives"):
        model.grammar(prompt, ToolCalls(["f"], strict=["f"]))
    text = prompt.call_format.write([{"name": "f", "arguments": {"x": 1}}])
    assert read_reply(model, prompt, encode(model, text)).calls == [("f", '{"x": 1}')]


def test_a_mask_that_is_too_costly_fails_its_request():
    model, schema = text_model("xml"), {"type": "array", "items": {"const": 1}, "minItems": 10**8}
    prompt = model.chat_prompt(HI, [tool("f", {"x": schema})])
    grammar = model.grammar(prompt, ToolCalls(["f"]))
    with pytest.raises(RequestError, match="the grammar failed"):
        accepts(model, grammar, "<tool_call>\n<function=f>\n<parameter=x>\n[1, 1, 1")


def test_sentencepiece_with_a_normalizer(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [0]})
    model = TextProcessor(tmp_path, "a")
    prompt, schema = model.chat_prompt(HI), {"const": {"a b": "中 ae\u0301"}}
    tokens = walk(model, model.grammar(prompt, JsonAnswer(schema)), random.Random(0))
    assert strict_json(read_reply(model, prompt, tokens).text) == schema["const"]
