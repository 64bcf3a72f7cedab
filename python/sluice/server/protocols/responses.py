"""POST /v1/responses: reading the request. Nothing is stored, so it holds the whole history."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from sluice.server.errors import invalid
from sluice.server.events import Reply
from sluice.server.protocols.base import GenerationBody, Writer
from sluice.server.protocols.chat import ThinkingFields
from sluice.server.protocols.content import (
    TextPart,
    Typed,
    function_call,
    placeholder,
    read_arguments,
    text_part,
    unseal,
)
from sluice.server.protocols.fields import (
    Effort,
    Fields,
    Items,
    Name,
    Options,
    Reading,
    Tools,
    TopLogprobs,
)
from sluice.server.protocols.openai import INERT_FIELDS, UNSUPPORTED_FIELDS
from sluice.server.protocols.responses_tools import CUSTOM_INPUT, Toolbox, flat_name
from sluice.server.protocols.responses_writer import ResponseWriter
from sluice.server.request import AnswerFormat, Conversation, Json, Request

Content = str | Items[Json]

_STATELESS = "nothing is stored, so send the whole conversation as input"


class _Message(Fields):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class _Refusal(Fields):
    refusal: str


class _ReasoningItem(Fields):
    content: Items[TextPart] = Field(default_factory=list)
    summary: Items[TextPart] = Field(default_factory=list)
    encrypted_content: str = ""

    def text(self) -> str:
        return (
            "".join(part.text for part in self.content)
            or unseal(self.encrypted_content)
            or "\n\n".join(part.text for part in self.summary)
        )


class _ToolName(Fields):
    name: Name
    namespace: str = ""

    def flat(self) -> str:
        return flat_name(self.namespace, self.name)


class _FunctionCall(_ToolName):
    call_id: str
    arguments: str | Json


class _CustomCall(_ToolName):
    call_id: str
    input: str


class _CallOutput(Fields):
    call_id: str = ""
    output: Content


class _AdditionalTools(Fields):
    tools: Tools


class _AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[Items[_ToolName], Field(min_length=1)]


class _Reasoning(Options):
    INERT = frozenset({"summary", "generate_summary"})  # the thinking itself is returned

    effort: Effort | None = None


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: Json | None = Field(default=None, alias="schema")


class _TextConfig(Options):
    format: _Format = Field(default_factory=_Format)


class ResponsesBody(GenerationBody, ThinkingFields):
    ID_PREFIX = "resp_"
    # max_tool_calls counts only built-in tools.
    INERT = INERT_FIELDS | {"client_metadata", "max_tool_calls", "stream_options"}
    UNSUPPORTED: ClassVar = UNSUPPORTED_FIELDS | {
        "background": (False, "nothing is stored"),
        "conversation": (None, _STATELESS),
        "logit_bias": ({}, "use /v1/chat/completions"),
        "n": (1, "use /v1/chat/completions"),
        "previous_response_id": (None, _STATELESS),
        "prompt": (None, _STATELESS),
    }

    input: Content
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Tools = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = Field(default_factory=_Reasoning)
    text: _TextConfig = Field(default_factory=_TextConfig)
    include: Items[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    store: bool = False
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json = Field(default_factory=dict)

    _toolbox: Toolbox

    def request(self, reading: Reading) -> Request:
        if self.store:
            reading.ignored.append("store")
        if self.truncation == "auto":  # a prompt that is too long is still an error
            reading.ignored.append("truncation")
        answer = self.text.format
        if answer.type == "json_schema" and answer.definition is None:
            raise invalid("text.format.schema", "field required")
        conversation = Conversation(
            messages=[],
            variables=self.variables(self.reasoning.effort),
            thinking_budget=self.budget(self.reasoning.effort),
            parallel_calls=self.parallel_tool_calls,
            answer=None
            if answer.type == "text"
            else AnswerFormat(answer.definition, "text.format"),
        )
        self._choose_tools(conversation)
        self._toolbox = Toolbox(reading, enforced=conversation.tool_choice != "auto")
        self._toolbox.add(self.tools, "tools")
        conversation.messages = self._messages(reading)
        conversation.tools = self._toolbox.functions
        with_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return Request(
            source=conversation,
            source_field="input",
            sampling=self.sampling(max_tokens=self.max_output_tokens),
            logprobs=self.top_logprobs if with_logprobs else None,
        )

    def writer(self, reply: Reply) -> Writer:
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
        echoed |= {"reasoning", "temperature", "tool_choice", "top_logprobs", "top_p"}
        settings = self.model_dump(include=echoed) | {
            "text": {"format": self.text.format.model_dump(by_alias=True, exclude_none=True)},
            "tools": self._toolbox.offered,
            "store": False,
            "truncation": "disabled",
        }
        seals = "reasoning.encrypted_content" in self.include
        return ResponseWriter(reply, settings, self._toolbox, seal_thinking=seals)

    def _choose_tools(self, conversation: Conversation) -> None:
        if isinstance(self.tool_choice, str):
            conversation.tool_choice = self.tool_choice
            return
        match Typed.read(self.tool_choice, "tool_choice").type:
            case "function" | "custom":
                conversation.require(_ToolName.read(self.tool_choice, "tool_choice").flat())
            case "allowed_tools":
                allowed = _AllowedTools.read(self.tool_choice, "tool_choice")
                conversation.tool_choice = allowed.mode
                conversation.allowed_tools = [tool.flat() for tool in allowed.tools]
            case built_in:
                raise invalid("tool_choice.type", f"the server has no tool of type {built_in!r}")

    def _messages(self, reading: Reading) -> list[Json]:
        history = _History(self._toolbox, reading)
        if self.instructions:
            history.messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            history.messages.append({"role": "user", "content": self.input})
        else:
            for index, item in enumerate(self.input):
                history.add(item, f"input[{index}]")
        if not history.messages:
            raise invalid("input", "there must be at least one message")
        return history.messages


class _History:
    """Gathers items into messages. One turn of the assistant is several items."""

    def __init__(self, toolbox: Toolbox, reading: Reading) -> None:
        self._toolbox = toolbox
        self._reading = reading
        self.messages: list[Json] = []

    def add(self, item: Json, where: str) -> None:
        match item.get("type") or "message":
            case "message":
                message = _Message.read(item, where)
                parts = self._parts(message.content, f"{where}.content")
                if message.role == "assistant":
                    self._turn().setdefault("content", []).extend(parts)
                else:
                    self.messages.append({"role": message.role, "content": parts})
            case "reasoning":  # it comes first in its turn
                thinking = _ReasoningItem.read(item, where).text()
                self.messages.append({"role": "assistant", "reasoning_content": thinking})
            case "function_call":
                call = _FunctionCall.read(item, where)
                arguments = self._arguments(call.arguments, f"{where}.arguments")
                self._add_call(function_call(call.call_id, call.flat(), arguments))
            case "custom_tool_call":
                custom = _CustomCall.read(item, where)
                arguments = {CUSTOM_INPUT: custom.input}
                self._add_call(function_call(custom.call_id, custom.flat(), arguments))
            case "function_call_output" | "custom_tool_call_output":
                result = _CallOutput.read(item, where)
                parts = self._parts(result.output, f"{where}.output")
                self.messages.append(
                    {"role": "tool", "tool_call_id": result.call_id, "content": parts}
                )
            case "additional_tools":
                self._toolbox.add(_AdditionalTools.read(item, where).tools, f"{where}.tools")
            case "item_reference":
                raise invalid(where, f"item_reference is not supported; {_STATELESS}")
            case other:
                raise invalid(f"{where}.type", f"an item of type {other!r} is not supported")

    def _turn(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant"})
        return self.messages[-1]

    def _add_call(self, call: Json) -> None:
        self._turn().setdefault("tool_calls", []).append(call)

    def _arguments(self, arguments: str | Json, where: str) -> Json:
        """Codex replays a call that a limit cut off, which must not fail every later turn."""
        if isinstance(arguments, dict):
            return arguments
        if (parsed := read_arguments(arguments, unfinished=True)) is None:
            raise invalid(where, "this is not a JSON object")
        return parsed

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
            case "input_image" | "input_file" as kind:
                return placeholder(kind.removeprefix("input_"), where, self._reading)
            case other:
                raise invalid(f"{where}.type", f"content of type {other!r} is not supported")
