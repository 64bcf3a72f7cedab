"""The pieces of a conversation that the protocols have in common."""

import base64
import json
import re
from typing import Literal

from pydantic_core import from_json

from sluice.multimodal.parts import VIDEO_PARTS
from sluice.server.errors import invalid
from sluice.server.inputs import UNLIMITED, Json
from sluice.server.protocols.encoding import to_json
from sluice.server.protocols.fields import Fields, Name, ParseState

_THINKING_PREFIX = "sluice:"
_OPAQUE = ("encrypted_", "cache_control")

CUSTOM_INPUT = "input"  # a custom tool takes free text, which becomes its one parameter

# Claude Code opens its system prompt with this line, which differs in every request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


class Typed(Fields):
    type: Name


class TextPart(Fields):
    text: str


class ToolSet:
    """The tools as the conversation has left them. A later definition replaces an earlier one."""

    def __init__(self) -> None:
        self._definitions: dict[str, tuple[Json, bool]] = {}
        self.removed: set[str] = set()

    def define(self, name: str, description: str | None, schema: Json | None, strict: bool) -> None:
        function = {"name": name, "description": description, "parameters": schema}
        self._definitions[name] = {k: v for k, v in function.items() if v is not None}, strict
        self.removed.discard(name)

    def functions(self) -> list[Json]:
        offered = (f for name, (f, _) in self._definitions.items() if name not in self.removed)
        return [{"type": "function", "function": function} for function in offered]

    def strict_names(self) -> set[str]:
        return {name for name, (_, strict) in self._definitions.items() if strict} - self.removed


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def media_part(part: Json, where: str, parsing: ParseState) -> Json:
    """An image or a video in a form that `MediaParts` reads, or else its placeholder."""
    kind = "video" if part["type"] in VIDEO_PARTS else "image"
    left = parsing.media_left[kind] = parsing.media_left.get(kind, UNLIMITED) - 1
    if not parsing.takes_images:  # the plan's reason may name the server's files
        return placeholder(kind, where, parsing, "no vision tower is loaded; see the server's log")
    if left < 0:
        return placeholder(kind, where, parsing, "there are more than --limit-mm-per-prompt allows")
    if part.get("file_id"):
        return placeholder(kind, where, parsing, "the server stores no files, so send the image")
    return part | {"field": where}


def placeholder(
    kind: str, where: str, parsing: ParseState, reason: str = "the model reads text and images"
) -> Json:
    """A note in the place of what the model cannot read, if the server allows that."""
    if not parsing.image_placeholders:
        raise invalid(
            where,
            f"{kind} input is not supported: {reason}. "
            "With `--images placeholder` the server puts a note in its place",
        )
    parsing.ignored.append(where)
    return text_part(f"[{kind} omitted: this model cannot see it]")


def note(text: str) -> Json:
    """A message for what the conversation holds besides its turns."""
    return {"role": "system", "content": text}


def tool_message(call_id: str, content: str | list[Json]) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def readable(value: object) -> str:
    """A structured result as text, without the parts that only its vendor can read."""

    def plain(item: object) -> object:
        if isinstance(item, dict):
            kept = {k: v for k, v in item.items() if v is not None and not k.startswith(_OPAQUE)}
            if kept.get("type") == "base64":
                del kept["type"]
                kept.pop("data", None)
            return {key: plain(part) for key, part in kept.items()}
        return list(map(plain, item)) if isinstance(item, list) else item

    return value if isinstance(value, str) else json.dumps(plain(value), ensure_ascii=False)


def without_billing_line(content: object) -> object:
    """A system message's content. The line would end every match with the prefix cache."""
    match content:
        case str():
            return _BILLING_LINE.sub("", content)
        case [{"text": str(text)}, *others] if _BILLING_LINE.match(text):
            rest = _BILLING_LINE.sub("", text)
            return [text_part(rest), *others] if rest else others
    return content


def function_call(call_id: str, name: str, arguments: Json | str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_arguments(text: str, *, unfinished: bool = False) -> Json | None:
    """Of a call, as far as they go. `unfinished` keeps a string that has not ended."""
    partial: Literal["trailing-strings", "on"] = "trailing-strings" if unfinished else "on"
    try:
        arguments = from_json(text.lstrip() or "{}", allow_partial=partial)
        to_json(arguments)  # refuses NaN, and 1e999
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def past_arguments(arguments: str | Json) -> Json:
    """Of a call in the history. One that was cut off or malformed must not fail later turns."""
    if isinstance(arguments, dict):
        return arguments
    try:
        whole = json.loads(arguments.strip() or "{}", strict=False)
        json.dumps(whole, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        whole = read_arguments(arguments, unfinished=True) or arguments
    if whole is None:
        return {}
    return whole if isinstance(whole, dict) else {"arguments": arguments}


def encode_thinking(thinking: str) -> str:
    """For the opaque fields in which clients carry thinking to the next turn. Not encrypted."""
    return _THINKING_PREFIX + base64.b64encode(thinking.encode()).decode()


def decode_thinking(encoded: str) -> str:
    """Empty for what another server encoded."""
    if not encoded.startswith(_THINKING_PREFIX):
        return ""
    try:
        return base64.b64decode(encoded.removeprefix(_THINKING_PREFIX)).decode()
    except ValueError:
        return ""
