"""The items of /v1/responses, as the messages that a template knows."""

import re
from collections.abc import Callable
from typing import Literal

from pydantic import Field

from sluice.server.errors import invalid
from sluice.server.inputs import AnswerFormat, Json
from sluice.server.protocols.content import (
    CUSTOM_INPUT,
    TextPart,
    Typed,
    decode_thinking,
    function_call,
    media_part,
    note,
    past_arguments,
    placeholder,
    readable,
    text_part,
    tool_message,
)
from sluice.server.protocols.fields import Content, EffortConfig, Fields, Items, ParseState, Tools
from sluice.server.protocols.responses_tools import ToolName, ToolRegistry, ToolUpdate
from sluice.text.capabilities import Effort

STATELESS = "nothing is stored, so send the whole conversation as input"

# Calls of OpenAI's built-in tools, as they stand in a history that began elsewhere. An item whose
# type ends in "_output" answers each of these.
_BUILT_IN_CALLS = {
    *("apply_patch_call", "clock_call", "computer_call", "local_shell_call", "multi_agent_call"),
    *("program", "shell_call", "video_metadata_call", "video_read_call"),
}
# These hold their own results, in the fields named.
_HOSTED_CALLS = {
    "code_interpreter_call": ("outputs",),
    "file_search_call": ("results",),
    "image_generation_call": ("error",),
    "mcp_call": ("output", "error"),
    "web_search_call": ("results",),
}
_NOTES = {"mcp_approval_request", "mcp_approval_response", "reasoning_deadline"}
_BOOKKEEPING = {"type", "id", "call_id", "status", "agent", "caller", "execution", "fingerprint"}
_REFUSED = {
    "item_reference": STATELESS,
    "compaction": "only the server that wrote it can read it",
    "compaction_trigger": "the client has to summarise the conversation",
}
_UNREADABLE = {
    "input_file": "file",
    "input_audio": "audio",
    "input_video_reference": "video",
}
_CIPHERTEXT = re.compile(r"[\w+/=-]{64,}", re.ASCII)


class Format(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None

    def answer(self, where: str) -> AnswerFormat | None:
        if self.type == "text":
            return None
        schema = self.definition or ({} if self.type == "json_schema" else None)
        return AnswerFormat(schema, where, bool(self.strict))


class _Message(Fields):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class _AgentMessage(Fields):
    author: str
    recipient: str
    content: Content


class _Refusal(Fields):
    refusal: str


class _Encrypted(Fields):
    encrypted_content: str


class _ReasoningItem(Fields):
    content: Items[TextPart] = Field(default_factory=list)
    summary: Items[TextPart] = Field(default_factory=list)
    encrypted_content: str = ""

    def text(self) -> str:
        return (
            "".join(part.text for part in self.content)
            or decode_thinking(self.encrypted_content)
            or "\n\n".join(part.text for part in self.summary)
        )


class _Call(Fields):
    id: str = ""
    call_id: str = ""

    def identity(self) -> str:
        return self.call_id or self.id


class _FunctionCall(_Call, ToolName):
    arguments: str | Json


class _CustomCall(_Call, ToolName):
    input: str


class _CallOutput(_Call):
    output: Content


class _ToolList(_Call):
    tools: Tools


class _TimeReminder(Fields):
    current_time: str


class _TextUpdate(Fields):
    format: Format


class _ConfigurationUpdate(Fields):
    reasoning: EffortConfig = Field(default_factory=EffortConfig)
    text: _TextUpdate | None = None
    tools: ToolUpdate = Field(default_factory=ToolUpdate)


class History:
    """Gathers items into messages. One turn of the assistant is several items."""

    def __init__(
        self,
        registry: ToolRegistry,
        parsing: ParseState,
        effort: Effort | None,
        answer: AnswerFormat | None,
    ) -> None:
        self._registry = registry
        self._parsing = parsing
        self.messages: list[Json] = []
        self.effort = effort
        self.answer = answer
        """These two as the latest update left them."""

    def add(self, item: Json, where: str) -> None:
        is_reference = item.keys() <= {"id", "type"} and "id" in item
        usual = "item_reference" if is_reference else "message"
        kind = usual if item.get("type") is None else Typed.read(item, where).type
        if read := _READERS.get(kind):
            read(self, item, where)
        elif kind in _BUILT_IN_CALLS or kind in _HOSTED_CALLS:
            self._built_in_call(kind, item, where)
        elif kind.removesuffix("_output") in _BUILT_IN_CALLS:
            self._built_in_output(item, where)
        elif kind in _NOTES:
            self.messages.append(note(f"{kind}: {readable(_payload(item))}"))
        elif kind in _REFUSED:
            raise invalid(where, f"{kind} is not supported; {_REFUSED[kind]}")
        else:
            raise invalid(f"{where}.type", f"an item of type {kind!r} is not supported")

    def _message(self, item: Json, where: str) -> None:
        message = _Message.read(item, where)
        parts = self._parts(message.content, f"{where}.content")
        if message.role == "assistant":
            self._turn().setdefault("content", []).extend(parts)
        else:
            self.messages.append({"role": message.role, "content": parts})

    def _agent_message(self, item: Json, where: str) -> None:
        message = _AgentMessage.read(item, where)
        heading = text_part(f"[message from {message.author} to {message.recipient}]\n")
        parts = self._parts(message.content, f"{where}.content")
        self.messages.append({"role": "user", "content": [heading, *parts]})

    def _reasoning(self, item: Json, where: str) -> None:
        """It comes first in its turn."""
        thinking = _ReasoningItem.read(item, where).text()
        self.messages.append({"role": "assistant", "reasoning_content": thinking})

    def _function_call(self, item: Json, where: str) -> None:
        call = _FunctionCall.read(item, where)
        self._add_call(call, call.flat(), past_arguments(call.arguments))

    def _custom_call(self, item: Json, where: str) -> None:
        call = _CustomCall.read(item, where)
        self._add_call(call, call.flat(), {CUSTOM_INPUT: call.input})

    def _call_output(self, item: Json, where: str) -> None:
        result = _CallOutput.read(item, where)
        parts = self._parts(result.output, f"{where}.output")
        self.messages.append(tool_message(result.identity(), parts))

    def _built_in_call(self, kind: str, item: Json, where: str) -> None:
        call, arguments = _Call.read(item, where), _payload(item)
        results = {name: arguments.pop(name, None) for name in _HOSTED_CALLS.get(kind, ())}
        if kind == "image_generation_call":
            arguments.pop("result", None)  # the image itself
        self._add_call(call, kind.removesuffix("_call"), arguments)
        if results:
            outcome = readable({"status": item.get("status"), **results})
            self.messages.append(tool_message(call.identity(), outcome))

    def _built_in_output(self, item: Json, where: str) -> None:
        content: str | list[Json]
        match item.get("output"):
            case {"type": "computer_screenshot"}:
                content = [self._part(item["output"], f"{where}.output")]
            case {"frames": _} | {"audio": _}:
                content = [placeholder("video", f"{where}.output", self._parsing)]
            case str(text) if text:
                content = text
            case _:
                content = readable({"status": item.get("status"), **_payload(item)})
        self.messages.append(tool_message(_Call.read(item, where).identity(), content))

    def _tool_search_call(self, item: Json, where: str) -> None:
        given = item.get("arguments")
        arguments = past_arguments(given if isinstance(given, dict) else readable(given))
        self._add_call(_Call.read(item, where), "tool_search", arguments)

    def _tool_search_output(self, item: Json, where: str) -> None:
        found = _ToolList.read(item, where)
        names = ", ".join(self._registry.add(found.tools, f"{where}.tools")) or "none"
        self.messages.append(tool_message(found.identity(), f"[tools available: {names}]"))

    def _additional_tools(self, item: Json, where: str) -> None:
        self._registry.add(_ToolList.read(item, where).tools, f"{where}.tools")

    def _configuration_update(self, item: Json, where: str) -> None:
        update = _ConfigurationUpdate.read(item, where)
        self.effort = update.reasoning.effort or self.effort
        if update.text:
            self.answer = update.text.format.answer(f"{where}.text.format")
        self._registry.update(update.tools, f"{where}.tools")

    def _time_reminder(self, item: Json, where: str) -> None:
        time = _TimeReminder.read(item, where).current_time
        self.messages.append(note(f"The current time is {time}."))

    def _ignore(self, _item: Json, where: str) -> None:
        self._parsing.ignored.append(where)

    def _turn(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant"})
        return self.messages[-1]

    def _add_call(self, call: _Call, name: str, arguments: Json) -> None:
        calls = self._turn().setdefault("tool_calls", [])
        calls.append(function_call(call.identity(), name, arguments))

    def _parts(self, content: Content, where: str) -> list[Json]:
        if isinstance(content, str):
            return [text_part(content)]
        return [self._part(part, f"{where}[{index}]") for index, part in enumerate(content)]

    def _part(self, part: Json, where: str) -> Json:
        match Typed.read(part, where).type:
            case "input_text" | "output_text" | "text":
                return text_part(TextPart.read(part, where).text)
            case "refusal":
                return text_part(_Refusal.read(part, where).refusal)
            case "encrypted_content":  # unless it looks like ciphertext, it can be read
                text = _Encrypted.read(part, where).encrypted_content
                if _CIPHERTEXT.fullmatch(text):
                    raise invalid(where, "only the server that encrypted this can read it")
                return text_part(text)
            case "input_image" | "computer_screenshot":
                return media_part(part | {"type": "input_image"}, where, self._parsing)
            case kind if kind in _UNREADABLE:
                return placeholder(_UNREADABLE[kind], where, self._parsing)
            case other:
                raise invalid(f"{where}.type", f"content of type {other!r} is not supported")


_READERS: dict[str, Callable[[History, Json, str], None]] = {
    "message": History._message,
    "agent_message": History._agent_message,
    "reasoning": History._reasoning,
    "function_call": History._function_call,
    "custom_tool_call": History._custom_call,
    "function_call_output": History._call_output,
    "custom_tool_call_output": History._call_output,
    "tool_search_call": History._tool_search_call,
    "tool_search_output": History._tool_search_output,
    "additional_tools": History._additional_tools,
    "configuration_update": History._configuration_update,
    "current_time_reminder": History._time_reminder,
    "mcp_list_tools": History._ignore,  # tools that the vendor's server would call
}


def _payload(item: Json) -> Json:
    return {k: v for k, v in item.items() if k not in _BOOKKEEPING and v is not None}
