"""Requests made from the type definitions of the openai and anthropic packages.

A field or an item that a later version adds fails here, until the server reads it or it is listed.
"""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from types import UnionType
from typing import Literal, Union, get_args, get_origin

import pytest
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses
from typing_extensions import get_type_hints, is_typeddict

from server.samples import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, request
from server.scripted import serve_scripted

REQUESTS = {
    "chat": (CHAT, chat.CompletionCreateParamsBase),
    "completions": (COMPLETIONS, completions.CompletionCreateParamsBase),
    "responses": (RESPONSES, responses.ResponseCreateParamsBase),
    "messages": (MESSAGES, messages.MessageCreateParamsBase),
    "beta": (MESSAGES, beta_messages.MessageCreateParamsBase),
}
HISTORIES = {CHAT: "messages", RESPONSES: "input", MESSAGES: "messages"}

# Options that are accepted and reported in x-sluice-ignored.
IGNORED = """
    access_programs background_options billing_policy context_management context_management.edits
    diagnostics fallback_credit_token fallbacks image output_config.task_budget reasoning.context
    reasoning.experimental reasoning.mode resumption server_timeout_minutes storage_routing
    text.verbosity thinking.block_binding tools tools.allowed_callers tools.format
    tools.input_examples tools.tools.format truncation user_profile_id verbosity web_search_options
    workspace_id
"""
# What cannot be honoured in a history, by the words of its refusal.
REFUSALS = ("item_reference is not", "compaction is not", "compaction_trigger is not")
# Texts in a history that the model is not shown: identifiers, citations, what only the vendor can
# read, and the older of two fields that say the same.
UNSHOWN = """
    call_id caller_id container_id file_id id name namespace server_label server_name tool_call_id
    tool_id tool_use_id toolset_name cited_text document_title filename source title token url
    data encrypted_content encrypted_index encrypted_stdout fingerprint result signature
    arguments refusal
"""

fields_of = cache(get_type_hints)


def examples(kind, name="", inside=()):
    """Values of a type, in which each member of each union comes at least once.

    A text is the name of its field between marks, so that it can be looked for.
    """
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return [value for member in arguments for value in examples(member, name, inside)]
    if origin is Literal:
        return list(arguments)
    if is_typeddict(kind):
        if kind in inside:
            return []
        each = {key: examples(hint, key, (*inside, kind)) for key, hint in fields_of(kind).items()}
        first = {key: values[0] for key, values in each.items() if values}
        return [first, *(first | {key: v} for key, values in each.items() for v in values[1:])]
    if kind is object or (origin and issubclass(origin, Mapping)):
        return [{}]
    if origin and (issubclass(origin, Iterable) or "Sequence" in origin.__name__):
        return [[value] for value in examples(arguments[0], name, inside)]
    # Null is the same as absent, and a reply's own classes and files stand for dicts and texts.
    return {str: [f"~{name}~"], int: [1], float: [0.5], bool: [False]}.get(kind, [])


@pytest.fixture(scope="module")
def lenient(model):
    with serve_scripted(model, image_placeholders=True) as server:
        server.say("ok")
        yield server


@pytest.mark.parametrize("client", REQUESTS)
def test_every_option_is_read_or_known(lenient, client):
    route, kind = REQUESTS[client]
    ignored = set()
    for name, hint in fields_of(kind).items():
        if name in ("model", HISTORIES.get(route)):
            continue
        for value in examples(hint, name):
            answer = lenient.post(route, request(route) | {name: value})
            if answer.status != 200:
                assert answer.status == 400, answer.text
                assert re.match(rf"{name}\b|output_config", answer.json["error"]["message"]), value
            ignored.update(re.sub(r"\[\d+\]|:.*", "", field) for field in answer.ignored)
    assert not ignored - {"", *IGNORED.split()}


def in_place(route, item):
    """Anthropic's type allows any block in a message of any role. A call needs the assistant's."""
    if route == MESSAGES and isinstance(item["content"], list):
        kind = item["content"][0]["type"]
        if kind.endswith(("tool_use", "thinking")):
            return item | {"role": "assistant"}
    return item


@pytest.mark.parametrize("client", ["chat", "responses", "messages", "beta"])
def test_every_history_reaches_the_model_or_is_refused_by_field(lenient, client):
    route, kind = REQUESTS[client]
    name, unshown = HISTORIES[route], set()
    items = [value[0] for value in examples(fields_of(kind)[name]) if isinstance(value, list)]
    assert len(items) > 10
    for item in items:
        after = [] if route != MESSAGES else [{"role": "system", "content": "end"}]
        answer = lenient.post(
            route, request(route) | {name: [*HELLO, in_place(route, item), *after]}
        )
        if answer.status != 200:
            message = answer.json["error"]["message"]
            assert (answer.status, message.startswith(f"{name}[1]")) == (400, True), (message, item)
            assert any(words in message for words in REFUSALS), (message, item)
        elif answer.ignored == [""]:
            texts = re.findall(r"~\w+~", repr(item))
            unshown.update(text.strip("~") for text in texts if text not in lenient.prompt)
    assert not unshown - set(UNSHOWN.split())
