"""Checks messages and tools as clients send them, and gives each field one form."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from sluice.errors import RequestError
from sluice.text.template import Message, Tool

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ROLE_SYNONYMS = {"developer": "system", "function": "tool"}
_RESERVED_VARIABLES = ("messages", "tools")
_MAX_NESTING = 128


def read_messages(messages: Sequence[Message], part_separator: str) -> list[dict[str, Any]]:
    """Copies in which `content` is a string, and the arguments of each call are an object."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError("a conversation must be a non-empty list of messages")
    return [
        _read_message(message, f"messages[{index}]", part_separator)
        for index, message in enumerate(messages)
    ]


def read_tools(tools: Sequence[Tool] | None) -> list[dict[str, Any]]:
    copies = _plain_data([] if tools is None else tools, "tools")
    if not isinstance(copies, list):
        raise RequestError("tools must be a list")
    for index, tool in enumerate(copies):
        function = _function(tool, f"tools[{index}]")
        if not isinstance(function.get("parameters") or {}, dict):
            raise RequestError(f"tools[{index}].function.parameters must be a JSON schema")
    return copies


def tool_functions(tools: Sequence[Tool]) -> dict[str, Tool]:
    """By name, of tools that `read_tools` has checked."""
    functions = [tool.get("function", tool) for tool in tools]
    return {function["name"]: function for function in functions}


def read_variables(variables: Mapping[str, Any] | None) -> dict[str, Any]:
    copy = _plain_data({} if variables is None else variables, "chat_template_kwargs")
    if not isinstance(copy, dict):
        raise RequestError("chat_template_kwargs must be an object")
    for name in _RESERVED_VARIABLES:
        if name in copy:
            raise RequestError(f"chat_template_kwargs cannot set {name}")
    return copy


def _read_message(message: Message, field: str, part_separator: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{field} must be a dict with a role")
    fields = {k: v for k, v in _plain_data(message, field).items() if v is not None}
    fields["role"] = _ROLE_SYNONYMS.get(fields["role"], fields["role"])
    fields["content"] = _text(fields.get("content", ""), f"{field}.content", part_separator)

    calls = fields.get("tool_calls", [])
    if not isinstance(calls, list):
        raise RequestError(f"{field}.tool_calls must be a list")
    if not calls:
        fields.pop("tool_calls", None)  # some templates only ask whether the field is there
    elif fields["role"] != "assistant":
        raise RequestError(f"{field}.tool_calls belong in a message of the assistant")
    for index, call in enumerate(calls):
        place = f"{field}.tool_calls[{index}]"
        function = _function(call, place)
        function["arguments"] = _arguments(function.get("arguments"), f"{place}.function.arguments")

    given = [name for name in REASONING_FIELDS if name in fields]
    for name in given:
        if not isinstance(fields[name], str):
            raise RequestError(f"{field}.{name} must be a string")
    if not given:
        return fields
    reasoning = next((fields[name] for name in given if fields[name]), "")
    return {"thinking": reasoning, **fields, "reasoning_content": reasoning}


def _text(content: object, field: str, part_separator: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{field} must be a string or a list of text parts")
    texts = []
    for index, part in enumerate(content):
        text = part.get("text") if isinstance(part, dict) else part
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind not in ("text", "input_text", "output_text"):
            raise RequestError(f"{field}[{index}] is of type {kind!r}; only text and images work")
        if not isinstance(text, str):
            raise RequestError(f"{field}[{index}].text must be a string")
        texts.append(text)
    return part_separator.join(texts)


def _function(holder: object, field: str) -> dict[str, Any]:
    """The function of a tool or a call. Templates also take it without the wrapper."""
    function = holder.get("function", holder) if isinstance(holder, dict) else None
    if not isinstance(function, dict):
        raise RequestError(f"{field}.function must be an object")
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise RequestError(f"{field}.function.name must be a non-empty string")
    return function


def _arguments(arguments: object, field: str) -> dict[str, Any]:
    if isinstance(arguments, str):
        try:
            arguments = _plain_data(json.loads(arguments.strip() or "{}", strict=False), field)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{field} is not valid JSON: {error}") from None
    if arguments is None:
        return {}
    if not isinstance(arguments, dict):
        raise RequestError(f"{field} must be a JSON object")
    return arguments


def _plain_data(value: object, field: str) -> Any:
    """A copy made of JSON types, so that the template can reach no method of a caller's object."""
    try:
        text = json.dumps(dict(value) if isinstance(value, Mapping) else value, ensure_ascii=False)
        copy = json.loads(text.encode())
    except UnicodeEncodeError:
        raise RequestError(f"{field} is not valid Unicode") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{field} must be JSON data: {error}") from error
    level = [copy]
    for _ in range(_MAX_NESTING + 1):
        containers = [value for value in level if isinstance(value, dict | list)]
        if not containers:
            return copy
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    raise RequestError(f"{field} is nested more than {_MAX_NESTING} deep")
