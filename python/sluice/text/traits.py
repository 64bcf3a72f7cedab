"""Finds out what a chat template can render, by giving it small conversations."""

import re
from dataclasses import dataclass
from typing import Any

from sluice.errors import RequestError
from sluice.text.calls import formats
from sluice.text.template import ChatTemplate, Message

_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {"text": {"type": "string", "description": "A text."}},
            "required": ["text"],
        },
    },
}
_CALL_ID = "probecall"  # nine characters, as Mistral's templates demand
_CALL = {
    "id": _CALL_ID,
    "type": "function",
    "function": {"name": "probe_tool", "arguments": {"text": "probe_argument"}},
}


@dataclass(frozen=True)
class Traits:
    shows_tools: bool
    shows_calls: bool
    shows_later_system: bool
    """A system message that is not the first, where it stands."""
    shows_system: bool
    takes_repeated_users: bool
    part_separator: str
    """What goes between the text parts of a message."""
    call_format: formats.CallFormat


class Prober:
    """For the template that serves conversations with tools, or the one for those without."""

    def __init__(self, template: ChatTemplate, *, with_tools: bool) -> None:
        self._template = template
        self._tools = [_TOOL] if with_tools else None

    def traits(self) -> Traits:
        user, assistant = _message("user"), _message("assistant")
        calling = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        plain, with_call = self._render(user), self._render(user, calling, user)
        later_system = self._render(user, assistant, _message("system"), _message("user", "last"))
        parts = [{"type": "text", "text": text} for text in ("probe_one", "probe_two")]
        joins_parts = "probe_oneprobe_two" in self._render(_message("user", parts))
        # A template that fails even this needs something that only the real request has.
        unknown = not plain
        return Traits(
            shows_tools=unknown or "probe_tool" in plain,
            shows_calls=unknown or "probe_argument" in with_call,
            shows_later_system=unknown or "probe_system" in later_system.partition("_assistant")[2],
            shows_system=unknown or "probe_system" in self._render(_message("system"), user),
            takes_repeated_users=unknown or bool(self._render(user, user)),
            part_separator="" if joins_parts else "\n",
            call_format=_call_format(with_call + plain),
        )

    def drops(self, role: str) -> bool:
        """Whether a message of this role would vanish, without any error."""
        calling = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        message = {"role": role, "content": "probe_content", "tool_call_id": _CALL_ID}
        text = self._render(_message("user"), calling, message)
        return bool(text) and "probe_content" not in text

    def _render(self, *messages: Message) -> str:
        try:
            return self._template.render(messages, self._tools)
        except RequestError:
            return ""


def _message(role: str, content: Any = None) -> Message:
    return {"role": role, "content": content or f"probe_{role}"}


def _call_format(text: str) -> formats.CallFormat:
    if re.search(r"<tool_call>\s*<function=", text):
        return formats.XML
    if re.search(r"<tool_call>\s*\{", text):
        return formats.TAGGED_JSON
    if formats.JSON_LIST.opener in text:
        return formats.JSON_LIST
    if re.search(r'"parameters":\s*\{"text": "probe_argument', text):
        return formats.LLAMA_JSON
    return formats.BARE_JSON
