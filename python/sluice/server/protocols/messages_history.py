"""The messages and tools of /v1/messages, as a template knows them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from sluice.server.errors import invalid
from sluice.server.inputs import Json
from sluice.server.protocols.content import (
    TextPart,
    ToolSet,
    Typed,
    decode_thinking,
    function_call,
    media_part,
    placeholder,
    readable,
    text_part,
    tool_message,
)
from sluice.server.protocols.fields import (
    Content,
    EffortConfig,
    Fields,
    Items,
    Name,
    Options,
    ParseState,
)
from sluice.text.capabilities import Effort

_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
# Of the tools that Anthropic runs. Their content is structured.
_SERVER_RESULTS = {
    f"{tool}_tool_result"
    for tool in (
        *("advisor", "bash_code_execution", "code_execution", "text_editor_code_execution"),
        *("tool_search", "web_fetch", "web_search"),
    )
}
_NOT_FOR_THE_MODEL = ("fallback", "mcp_tool_listing", "redacted_thinking")


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Content | None = None
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: EffortConfig = Field(default_factory=EffortConfig)


class _ThinkingBlock(Fields):
    thinking: str = ""
    signature: str = ""


class _ToolUse(Fields):
    id: str
    name: Name
    input: Json


class _ServerResult(Fields):
    tool_use_id: str


class _ToolResult(_ServerResult):
    content: Content = ""
    is_error: bool = False


class _ToolReference(Fields):
    tool_name: str


class _ChangedTool(Typed):
    name: str = ""
    definition: Json = Field(default_factory=dict)


class _ToolChange(Typed):
    tool: _ChangedTool


class _Compaction(Fields):
    content: str = ""
    tool_changes: Items[Json] = Field(default_factory=list)


class _ImageSource(Fields):
    type: Literal["base64", "url", "file"]
    data: str = ""
    url: str = ""
    file_id: str = ""

    def part(self) -> Json:
        url = f"data:;base64,{self.data}" if self.type == "base64" else self.url
        return {"type": "image", "image": url, "file_id": self.file_id}


class _Image(Fields):
    source: _ImageSource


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
    NO_OP = frozenset({"cache_control", "defer_loading", "eager_input_streaming", "type"})

    name: Name
    description: str | None = None
    input_schema: Json
    strict: bool = False


@dataclass(frozen=True)
class _Block:
    kind: str
    fields: Json
    where: str


class History:
    def __init__(self, parsing: ParseState, effort: Effort | None) -> None:
        self._parsing = parsing
        self._turn: Json | None = None  # the message that blocks are being added to
        self.messages: list[Json] = []
        self.tools = ToolSet()
        self.effort = effort
        """As the latest system message left it."""

    def define_tool(self, fields: Json, where: str) -> None:
        if fields.get("type") in (None, "custom"):
            tool = _Tool.read(fields, where)
            tool.check_unread(self._parsing, f"{where}.")
            self.tools.define(tool.name, tool.description, tool.input_schema, tool.strict)
        else:  # one that Anthropic defines or runs
            self._parsing.ignored.append(f"{where}:{Typed.read(fields, where).type}")

    def add(self, messages: list[Message]) -> None:
        last_user = max((i for i, m in enumerate(messages) if m.role == "user"), default=0)
        for index, message in enumerate(messages):
            where = f"messages[{index}].content"
            if message.content is None and message.role != "system":
                raise invalid(where, "field required")
            self.effort = message.output_config.effort or self.effort
            self._turn = None
            is_cleared = message.clear_at == "next_user_message" and index < last_user
            if message.content is not None:
                for block in _blocks(message.content or "", where):
                    if not (is_cleared and block.kind == "text"):
                        self._add_block(message.role, block)

    def text(self, content: Content, where: str) -> list[Json]:
        return [part for block in _blocks(content, where) for part in self._parts(block)]

    def _add_block(self, role: str, block: _Block) -> None:
        kind, fields, where = block.kind, block.fields, block.where
        if kind in _NOT_FOR_THE_MODEL:
            self._parsing.ignored.append(where)
        elif kind in ("tool_addition", "tool_removal"):
            self._change_tools(fields, where)
        elif kind == "compaction":
            self._compact(_Compaction.read(fields, where), where)
        elif kind in ("tool_result", "mcp_tool_result") or kind in _SERVER_RESULTS:
            self.messages.append(self._result(block))
            self._turn = None
        elif kind == "thinking" and role == "assistant":
            thought, turn = _ThinkingBlock.read(fields, where), self._open_turn(role)
            text = thought.thinking or decode_thinking(thought.signature)
            turn["reasoning_content"] = turn.get("reasoning_content", "") + text
        elif kind in _CALLS and role == "assistant":
            use, turn = _ToolUse.read(fields, where), self._open_turn(role)
            turn.setdefault("tool_calls", []).append(function_call(use.id, use.name, use.input))
        else:
            self._open_turn(role)["content"] += self._parts(block)

    def _open_turn(self, role: str) -> Json:
        if self._turn is None:
            self._turn = {"role": role, "content": []}
            self.messages.append(self._turn)
        return self._turn

    def _change_tools(self, fields: Json, where: str) -> None:
        change = _ToolChange.read(fields, where)
        if change.tool.type == "tool_definition":
            self.define_tool(change.tool.definition, f"{where}.tool.definition")
        elif change.tool.type != "tool_reference":  # of an MCP server, which is never offered
            self._parsing.ignored.append(where)
        elif change.type == "tool_removal":
            self.tools.removed.add(change.tool.name)
        else:
            self.tools.removed.discard(change.tool.name)

    def _compact(self, compaction: _Compaction, where: str) -> None:
        """Its summary stands for the turns before it. Without one, the compaction failed."""
        for index, change in enumerate(compaction.tool_changes):
            self._change_tools(change, f"{where}.tool_changes[{index}]")
        if compaction.content:
            summary = f"[summary of the conversation so far]\n{compaction.content}"
            self.messages, self._turn = [{"role": "user", "content": summary}], None

    def _result(self, block: _Block) -> Json:
        if block.kind in _SERVER_RESULTS:
            call_id = _ServerResult.read(block.fields, block.where).tool_use_id
            return tool_message(call_id, readable(block.fields.get("content")))
        result = _ToolResult.read(block.fields, block.where)
        parts = self.text(result.content, f"{block.where}.content")
        if result.is_error:  # templates have no other way to say so
            parts.insert(0, text_part("[error] "))
        return tool_message(result.tool_use_id, parts)

    def _parts(self, block: _Block) -> list[Json]:
        """The parts that stand for one block."""
        fields, where = block.fields, block.where
        match block.kind:
            case "text":
                return [text_part(TextPart.read(fields, where).text)]
            case "image":
                return [media_part(_Image.read(fields, where).source.part(), where, self._parsing)]
            case "container_upload":
                return [placeholder("file", where, self._parsing)]
            case "browser_state":
                return [text_part(readable(fields))]
            case "tool_reference":  # deferred tools are in the prompt from the start
                name = _ToolReference.read(fields, where).tool_name
                return [text_part(f"[tool available: {name}]")]
            case "search_result":
                result = _SearchResult.read(fields, where)
                heading = text_part(f"{result.title}\n{result.source}\n")
                return [heading, *self.text(result.content, f"{where}.content")]
            case "document":
                return self._document(_Document.read(fields, where), where)
        raise invalid(f"{where}.type", f"a block of type {block.kind!r} is not supported here")

    def _document(self, document: _Document, where: str) -> list[Json]:
        source = document.source
        if source.type not in ("text", "content"):
            return [placeholder("file", where, self._parsing)]
        heading = [text_part(f"{line}\n") for line in (document.title, document.context) if line]
        return heading + self.text(source.data or source.content, f"{where}.source.content")


def _blocks(content: Content, where: str) -> Iterator[_Block]:
    for index, fields in enumerate([text_part(content)] if isinstance(content, str) else content):
        place = f"{where}[{index}]"
        yield _Block(Typed.read(fields, place).type, fields, place)
