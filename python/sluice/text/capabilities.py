"""Finds out what a chat template can render, by giving it small conversations."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from sluice.errors import RequestError
from sluice.text.prompt import THINK_END
from sluice.text.sandbox import TemplateLimitError
from sluice.text.template import ChatTemplate, Message
from sluice.text.tool_calls import formats

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)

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
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


@dataclass(frozen=True)
class TemplateCaps:
    shows_tools: bool
    shows_calls: bool
    shows_later_system: bool
    """A system message that is not the first, where it stands."""
    shows_system: bool
    shows_reasoning: bool
    """From a message's `reasoning_content`."""
    needs_user: bool
    takes_repeated_users: bool
    part_separator: str
    """What goes between the text parts of a message."""
    before_think_end: str
    call_format: formats.CallFormat


class TemplateProbe:
    """For a template as these variables set it, in conversations with tools or without."""

    def __init__(
        self, template: ChatTemplate, variables: Mapping[str, Any], *, with_tools: bool
    ) -> None:
        self._template = template
        self._variables = variables
        self._tools = [_TOOL] if with_tools else None

    def caps(self) -> TemplateCaps:
        user, assistant, system = _message("user"), _message("assistant"), _message("system")
        plain, with_call = self._render(user), self._render(user, _CALLING, user)
        later_system = self._render(user, assistant, system, _message("user", "last"))
        parts = [{"type": "text", "text": text} for text in ("probe_one", "probe_two")]
        joins_parts = "probe_oneprobe_two" in self._render(_message("user", parts))
        thought = self._render(user, {**assistant, "reasoning_content": "probe_thought"})
        closing = re.search(rf"probe_thought(\s*){THINK_END}", thought)
        # A template that fails even this needs something that only the real request has.
        unknown = not plain
        return TemplateCaps(
            shows_tools=unknown or "probe_tool" in plain,
            shows_calls=unknown or "probe_argument" in with_call,
            shows_later_system=unknown or "probe_system" in later_system.partition("_assistant")[2],
            shows_system=unknown or "probe_system" in self._render(system, user),
            shows_reasoning=closing is not None,
            needs_user=not (unknown or self._render(system)),
            takes_repeated_users=unknown or bool(self._render(user, user)),
            part_separator="" if joins_parts else "\n",
            before_think_end=closing[1] if closing else "\n",
            # The instructions come first: they are what the model will follow.
            call_format=_call_format(plain) or _call_format(with_call) or formats.BARE_JSON,
        )

    def efforts(self) -> tuple[Effort, ...]:
        """The values of `reasoning_effort` that the template knows."""
        source = self._template.source(with_tools=self._tools is not None)
        if "reasoning_effort" not in source:
            return ()

        def render(effort: str) -> str:
            return self._render(_message("user"), enable_thinking=True, reasoning_effort=effort)

        # A template may treat a value that it does not know as its default, which it then names.
        unknown = render("probe_effort")
        return tuple(
            effort
            for effort in EFFORTS
            if (text := render(effort))
            and (text != unknown or re.search(f"[\"']{effort}[\"']", source))
        )

    def after_answer(self) -> str:
        """What the template writes between an assistant's text and the next user's."""
        text = self._render(_message("user", "first"), _message("assistant"), _message("user"))
        return text.partition("probe_assistant")[2].partition("probe_user")[0]

    def drops(self, role: str) -> bool:
        """Whether a message of this role would vanish, without any error."""
        message = {"role": role, "content": "probe_content", "tool_call_id": _CALL_ID}
        text = self._render(_message("user"), _CALLING, message)
        return bool(text) and "probe_content" not in text

    def _render(self, *messages: Message, **variables: object) -> str:
        try:
            return self._template.render(messages, self._tools, {**self._variables, **variables})
        except TemplateLimitError:
            raise
        except RequestError:
            return ""


def nearest_effort(effort: Effort, known: tuple[Effort, ...]) -> Effort:
    """Of two that are as near, the higher. Only "none" turns thinking off."""
    thinking = [other for other in reversed(known) if other != "none" or effort == "none"]
    place = EFFORTS.index(effort)
    return min(thinking, key=lambda other: abs(EFFORTS.index(other) - place), default=effort)


def _message(role: str, content: Any = None) -> Message:
    return {"role": role, "content": content or f"probe_{role}"}


def _call_format(text: str) -> formats.CallFormat | None:
    if re.search(r"<tool_call>\s*<function=", text):
        return formats.XML
    if re.search(r"<tool_call>\s*\{", text):
        return formats.TAGGED_JSON
    if formats.JSON_LIST.opener in text:
        return formats.JSON_LIST
    if re.search(r'"parameters":\s*\{"text": "probe_argument', text):
        return formats.LLAMA_JSON
    return None
