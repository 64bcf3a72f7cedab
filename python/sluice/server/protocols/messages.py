"""POST /v1/messages: reading Anthropic's request."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from sluice.server.errors import invalid
from sluice.server.events import Reply
from sluice.server.protocols.base import GenerationBody, Writer
from sluice.server.protocols.content import (
    TextPart,
    Typed,
    function_call,
    function_tool,
    placeholder,
    text_part,
    unseal,
)
from sluice.server.protocols.fields import (
    EFFORT_BUDGETS,
    Effort,
    Fields,
    Items,
    Name,
    Options,
    Reading,
    Stops,
    Tools,
)
from sluice.server.protocols.messages_writer import MessageWriter
from sluice.server.request import AnswerFormat, Conversation, Json, Request

Content = str | Items[Json]


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Content


class _ThinkingBlock(Fields):
    thinking: str = ""
    signature: str = ""


class _ToolUse(Fields):
    id: str
    name: Name
    input: Json


class _ToolResult(Fields):
    tool_use_id: str
    content: Content = ""
    is_error: bool = False


class _ToolReference(Fields):
    tool_name: str


class _DocumentSource(Typed):
    data: str = ""
    content: Content = ""


class _Document(Fields):
    source: _DocumentSource
    title: str = ""
    context: str = ""


class _SearchResult(Fields):
    source: str
    title: str
    content: Content


class _Tool(Options):
    INERT = frozenset({"cache_control", "defer_loading", "eager_input_streaming", "type"})

    name: Name
    description: str | None = None
    input_schema: Json
    strict: bool = False


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Options):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str | None = None


class _Format(Fields):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputConfig(Options):
    effort: Effort | None = None
    format: _Format | None = None


class _ContextManagement(Options):
    edits: Items[Typed] = Field(default_factory=list)


class CountTokensBody(GenerationBody):
    ID_PREFIX = "msg_"
    INERT = frozenset(
        {"betas", "cache_control", "inference_geo", "metadata", "service_tier", "speed"}
    )
    UNSUPPORTED: ClassVar[dict[str, tuple[object, str]]] = {
        "container": (None, "no code runs on the server"),
        "mcp_servers": ([], "connect them to the client"),
        "thread": (None, "nothing is stored, so send the whole conversation"),
    }

    messages: Annotated[Items[_Message], Field(min_length=1)]
    system: Content = ""
    stop_sequences: Stops | None = None
    tools: Tools = Field(default_factory=list)
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    output_format: _Format | None = None  # the earlier place of output_config.format
    context_management: _ContextManagement = Field(default_factory=_ContextManagement)
    chat_template_kwargs: Json = Field(default_factory=dict)

    def request(self, reading: Reading) -> Request:
        answer = self.output_config.format or self.output_format
        conversation = Conversation(
            messages=list(self._messages(reading)),
            continues=self.messages[-1].role == "assistant",
            variables=self.chat_template_kwargs,
            thinks_by_default=False,
            thinking_budget=EFFORT_BUDGETS.get(self.output_config.effort),
            tools=list(self._tools(reading)),
            parallel_calls=not self.tool_choice.disable_parallel_tool_use,
            answer=AnswerFormat(answer.definition, "output_config.format") if answer else None,
        )
        if self.thinking:
            conversation.variables["enable_thinking"] = self.thinking.type != "disabled"
            if self.thinking.budget_tokens is not None:
                conversation.thinking_budget = self.thinking.budget_tokens
        self._choose_tools(conversation)
        # Which thinking stays in the prompt is the template's choice. Nothing else is cleared.
        reading.ignored += [
            f"context_management.edits[{index}]"
            for index, edit in enumerate(self.context_management.edits)
            if not edit.type.startswith("clear_thinking")
        ]
        return Request(
            source=conversation,
            source_field="messages",
            sampling=self.sampling(stop=self.stop_sequences),
        )

    def writer(self, reply: Reply) -> Writer:
        hidden = self.thinking is not None and self.thinking.display == "omitted"
        return MessageWriter(reply, hide_thinking=hidden)

    def _messages(self, reading: Reading) -> Iterator[Json]:
        if self.system:
            yield {"role": "system", "content": _text(self.system, "system", reading)}
        for index, message in enumerate(self.messages):
            blocks = list(_blocks(message.content or "", f"messages[{index}].content"))
            if message.role == "assistant":
                yield _assistant_turn(blocks, reading)
                continue
            for is_result, run in groupby(blocks, lambda block: block[0] == "tool_result"):
                if is_result:
                    yield from (_tool_message(block, where, reading) for _, block, where in run)
                else:
                    parts = [part for block in run for part in _parts(*block, reading)]
                    yield {"role": message.role, "content": parts}

    def _tools(self, reading: Reading) -> Iterator[Json]:
        for index, fields in enumerate(self.tools):
            where = f"tools[{index}]"
            if fields.get("type") in (None, "custom"):
                tool = _Tool.read(fields, where)
                tool.check_unread(reading, f"{where}.")
                if tool.strict and self.tool_choice.type == "auto":
                    reading.ignored.append(f"{where}.strict")
                yield function_tool(tool.name, tool.description, tool.input_schema)
            else:  # one that Anthropic defines or runs
                reading.ignored.append(f"{where}:{Typed.read(fields, where).type}")

    def _choose_tools(self, conversation: Conversation) -> None:
        match self.tool_choice.type:
            case "any":
                conversation.tool_choice = "required"
            case "none":
                conversation.tool_choice = "none"
            case "tool" if self.tool_choice.name:
                conversation.require(self.tool_choice.name)
            case "tool":
                raise invalid("tool_choice.name", "field required")


class MessagesBody(CountTokensBody):
    max_tokens: Annotated[int, Field(ge=1)]


def _blocks(content: Content, where: str) -> Iterator[tuple[str, Json, str]]:
    """The type, fields and place of each block."""
    for index, block in enumerate([text_part(content)] if isinstance(content, str) else content):
        place = f"{where}[{index}]"
        yield Typed.read(block, place).type, block, place


def _text(content: Content, where: str, reading: Reading) -> list[Json]:
    return [part for block in _blocks(content, where) for part in _parts(*block, reading)]


def _parts(kind: str, block: Json, where: str, reading: Reading) -> list[Json]:
    """The text parts that stand for one block."""
    match kind:
        case "text":
            return [text_part(TextPart.read(block, where).text)]
        case "image":
            return [placeholder("image", where, reading)]
        case "tool_reference":  # deferred tools are in the prompt from the start
            return [text_part(f"[tool available: {_ToolReference.read(block, where).tool_name}]")]
        case "search_result":
            result = _SearchResult.read(block, where)
            heading = text_part(f"{result.title}\n{result.source}\n")
            return [heading, *_text(result.content, f"{where}.content", reading)]
        case "document":
            document = _Document.read(block, where)
            source = document.source
            if source.type not in ("text", "content"):
                return [placeholder("file", where, reading)]
            heading_parts = [text_part(f"{t}\n") for t in (document.title, document.context) if t]
            body = _text(source.data or source.content, f"{where}.source.content", reading)
            return heading_parts + body
    raise invalid(f"{where}.type", f"a block of type {kind!r} is not supported here")


def _tool_message(block: Json, where: str, reading: Reading) -> Json:
    result = _ToolResult.read(block, where)
    parts = _text(result.content, f"{where}.content", reading)
    if result.is_error:  # templates have no other way to say so
        parts.insert(0, text_part("[error] "))
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": parts}


def _assistant_turn(blocks: list[tuple[str, Json, str]], reading: Reading) -> Json:
    turn: Json = {"role": "assistant", "content": []}
    for kind, block, where in blocks:
        if kind == "thinking":
            thought = _ThinkingBlock.read(block, where)
            text = thought.thinking or unseal(thought.signature)
            turn["reasoning_content"] = turn.get("reasoning_content", "") + text
        elif kind == "redacted_thinking":
            reading.ignored.append(where)
        elif kind == "tool_use":
            use = _ToolUse.read(block, where)
            turn.setdefault("tool_calls", []).append(function_call(use.id, use.name, use.input))
        else:
            turn["content"] += _parts(kind, block, where, reading)
    return turn
