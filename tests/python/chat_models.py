"""Text models for each kind of template, and replies read as a client would."""

import json
import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from sluice.text.events import CallArguments, CallStart, Reasoning, Text
from sluice.text.parser import ChatParser
from sluice.text.processor import TextProcessor
from synthetic.text import CHAT_TEMPLATE, JSON_CHAT_TEMPLATE, write_text_files

PUBLISHED = ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"]
HI = [{"role": "user", "content": "hi"}]

# Strings only, any role, and no notion of tools or calls.
_TURNS = """\
{% for message in messages %}
{{ "<|im_start|>" + message.role + "\\n" + message.content }}<|im_end|>
{% endfor %}
<|im_start|>assistant
{{ "" }}"""
_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}\n"
_TEMPLATES = {
    "xml": CHAT_TEMPLATE,
    "json": JSON_CHAT_TEMPLATE,
    "plain": _TURNS,
    "bare": _TOOLS + _TURNS,
    "list": "Call with <|tool_call|> and a list.\n" + _TOOLS + _TURNS,
}


@cache
def text_model(kind, *, special_tags=False):
    """The synthetic tokenizer with one of our templates, or with a published one."""
    if kind in _TEMPLATES:
        source = _TEMPLATES[kind]
    elif "SLUICE_TEST_DATA" in os.environ:
        path = Path(os.environ["SLUICE_TEST_DATA"], f"published/chat_templates/{kind}.jinja")
        source = path.read_text("utf-8")
    else:
        pytest.skip("needs SLUICE_TEST_DATA, a folder with oracle/ and published/")
    with TemporaryDirectory() as folder:
        write_text_files(Path(folder), special_tags=special_tags)
        model = TextProcessor(Path(folder), source)
        assert model.eos_token_ids  # read while the folder is there
    return model


def tool(name, properties=None, **keywords):
    schema = {"type": "object", "properties": properties or {}} | keywords
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def encode(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)  # of (name, the JSON of the arguments)
    reasoning: str = ""

    def parsed_calls(self):
        return [(name, strict_json(arguments)) for name, arguments in self.calls]

    def message(self):
        calls = [{"function": {"name": name, "arguments": text}} for name, text in self.calls]
        fields = {"content": self.text or None, "reasoning": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", **fields}


def strict_json(text):
    return json.loads(text.encode(), parse_constant=lambda name: pytest.fail(f"{name} in JSON"))


def collect(events):
    reply = Reply()
    for event in events:
        match event:
            case Reasoning(text):
                reply.reasoning += text
            case Text(text):
                reply.text += text
            case CallStart(name):
                reply.calls.append((name, ""))
            case CallArguments(text):
                name, earlier = reply.calls.pop()
                reply.calls.append((name, earlier + text))
    return reply


def read_reply(model, prompt, tokens, *, cut=False, **options):
    parser = ChatParser(model.tokenizer, prompt, **options)
    return collect([event for t in tokens for event in parser.push(t)] + parser.finish(cut=cut))
