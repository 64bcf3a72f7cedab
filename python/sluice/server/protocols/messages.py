"""POST /v1/messages: reading Anthropic's request."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from sluice.server.errors import invalid
from sluice.server.inputs import AnswerFormat, Conversation, GenerateInput, Json
from sluice.server.protocols.base import GenerationRequest, ResponseInfo, Writer
from sluice.server.protocols.content import Typed
from sluice.server.protocols.fields import (
    Content,
    EffortConfig,
    Fields,
    Items,
    Name,
    Options,
    ParseState,
    Stops,
    TokenLimit,
    Tools,
)
from sluice.server.protocols.messages_history import History, Message
from sluice.server.protocols.messages_writer import MessagesWriter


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


class _OutputConfig(Options, EffortConfig):
    format: _Format | None = None


class _ContextManagement(Options):
    edits: Items[Typed] = Field(default_factory=list)


class CountTokensRequest(GenerationRequest):
    ID_PREFIX = "msg_"
    NO_OP = frozenset(
        {"betas", "cache_control", "inference_geo", "metadata", "service_tier", "speed"}
    )
    UNSUPPORTED: ClassVar[dict[str, tuple[object, str]]] = {
        "compaction": (None, "the client has to summarise the conversation"),
        "container": (None, "no code runs on the server"),
        "mcp_servers": ([], "connect them to the client"),
        "thread": (None, "nothing is stored, so send the whole conversation"),
    }

    messages: Annotated[Items[Message], Field(min_length=1)]
    system: Content = ""
    stop_sequences: Stops | None = None
    tools: Tools = Field(default_factory=list)
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    output_format: _Format | None = None  # the earlier place of output_config.format
    context_management: _ContextManagement = Field(default_factory=_ContextManagement)
    chat_template_kwargs: Json = Field(default_factory=dict)

    def to_input(self, parsing: ParseState) -> GenerateInput:
        answer = self.output_config.format or self.output_format
        history = self._history(parsing)
        ends_with_answer = history.messages[-1]["role"] == self.messages[-1].role == "assistant"
        conversation = Conversation(
            messages=history.messages,
            continues=ends_with_answer,
            variables=self.chat_template_kwargs,
            thinks_by_default=False,
            effort=history.effort,
            tools=history.tools.functions(),
            strict_tools=history.tools.strict_names(),
            parallel_calls=not self.tool_choice.disable_parallel_tool_use,
            ignored=parsing.ignored,
        )
        if answer:
            where = "output_config.format"
            conversation.answer = AnswerFormat(answer.definition, where, strict=True)
        if self.thinking:
            conversation.variables["enable_thinking"] = self.thinking.type != "disabled"
            conversation.thinking_budget = self.thinking.budget_tokens
        self._choose_tools(conversation)
        # Which thinking stays in the prompt is the template's choice. Nothing else is cleared.
        parsing.ignored += [
            f"context_management.edits[{index}]"
            for index, edit in enumerate(self.context_management.edits)
            if not edit.type.startswith("clear_thinking")
        ]
        return GenerateInput(source=conversation, sampling=self.sampling(stop=self.stop_sequences))

    def writer(self, info: ResponseInfo) -> Writer:
        hidden = self.thinking is not None and self.thinking.display == "omitted"
        return MessagesWriter(info, hide_thinking=hidden)

    def _history(self, parsing: ParseState) -> History:
        history = History(parsing, self.output_config.effort)
        for index, fields in enumerate(self.tools):
            history.define_tool(fields, f"tools[{index}]")
        history.add(self.messages)
        if self.system or not history.messages:
            system = {"role": "system", "content": history.text(self.system, "system")}
            history.messages.insert(0, system)
        return history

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


class MessagesRequest(CountTokensRequest):
    max_tokens: TokenLimit  # 0 only puts the prompt in the cache
