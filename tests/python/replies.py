"""Reads a model's output in every way that it could arrive."""

import random

from chat_models import HI, collect, encode, read_reply, text_model, tool
from sluice.text.tool_calls.parser import ToolParser
from synthetic.text import THINK_END, THINK_START

STRING = {"type": "string"}
TOOLS = [tool("f", {"a": STRING, "b": STRING, "n": {"type": "integer"}, "o": {"type": "object"}})]
BYTE_TOKENS = {text_model("xml").tokenizer.token_bytes(token)[0]: token for token in range(256)}
LS = "<tool_call>\n<function=ls>\n</function>\n</tool_call>"


def xml_call(**values):
    body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def json_call(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'


def in_bytes(model, token):
    if token in (THINK_START, THINK_END):
        return [token]
    return [BYTE_TOKENS[byte] for byte in model.tokenizer.token_bytes(token)]


def scan(prompt, pieces, cut):
    scanner = ToolParser(prompt.call_format, prompt.tools)
    return collect([e for piece in pieces for e in scanner.push(piece)] + scanner.finish(cut=cut))


def read(text, kind="xml", tools=TOOLS, thinking=False, cut=False, **options):
    """Also checks that it makes no difference how the tags are tokenized, or the text is cut up."""
    model, special = text_model(kind), text_model(kind, special_tags=True)
    prompt = model.chat_prompt(HI, tools, {} if thinking is None else {"enable_thinking": thinking})
    tokens = encode(model, text)
    spelled = [part for token in tokens for part in in_bytes(model, token)]
    reply = read_reply(model, prompt, tokens, cut=cut, **options)
    assert read_reply(model, prompt, spelled, cut=cut, **options) == reply
    assert read_reply(special, prompt, tokens, cut=cut, **options) == reply

    edges = sorted(random.Random(0).choices(range(len(text) + 1), k=len(text) // 5))
    chunks = [text[start:end] for start, end in zip([0, *edges], [*edges, None], strict=True)]
    assert scan(prompt, chunks, cut) == scan(prompt, [text], cut) == scan(prompt, text, cut)
    return reply
