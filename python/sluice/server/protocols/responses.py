"""POST /v1/responses: reading the request. Nothing is stored, so it holds the whole history."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from sluice.server.errors import invalid
from sluice.server.inputs import Conversation, GenerateInput, Json
from sluice.server.protocols.base import GenerationRequest, ResponseInfo, Writer
from sluice.server.protocols.chat import ThinkingFields
from sluice.server.protocols.content import Typed
from sluice.server.protocols.fields import (
    Content,
    EffortConfig,
    Fields,
    Items,
    Options,
    ParseState,
    PositiveTokenLimit,
    Tools,
    TopLogprobs,
)
from sluice.server.protocols.openai import NO_OP_FIELDS, UNSUPPORTED_FIELDS
from sluice.server.protocols.responses_history import STATELESS, Format, History
from sluice.server.protocols.responses_tools import ToolName, ToolRegistry
from sluice.server.protocols.responses_writer import ResponsesWriter


class _AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[Items[Json], Field(min_length=1)]

    def names(self) -> list[str]:
        """Without the built-in tools, which are never offered."""
        return [
            ToolName.read(tool, f"tool_choice.tools[{index}]").flat()
            for index, tool in enumerate(self.tools)
            if tool.get("type", "function") in ("function", "custom")
        ]


class _Reasoning(Options, EffortConfig):
    NO_OP = frozenset({"summary", "generate_summary"})  # the thinking itself is returned


class _TextConfig(Options):
    format: Format = Field(default_factory=Format)


class ResponsesRequest(GenerationRequest, ThinkingFields):
    ID_PREFIX = "resp_"
    # max_tool_calls counts only built-in tools.
    NO_OP = NO_OP_FIELDS | {"client_metadata", "max_tool_calls", "stream_options"}
    UNSUPPORTED: ClassVar = UNSUPPORTED_FIELDS | {
        "background": (False, "nothing is stored"),
        "conversation": (None, STATELESS),
        "logit_bias": ({}, "use /v1/chat/completions"),
        "n": (1, "use /v1/chat/completions"),
        "previous_response_id": (None, STATELESS),
        "prompt": (None, STATELESS),
    }

    input: Content
    instructions: str | None = None
    max_output_tokens: PositiveTokenLimit | None = None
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

    _registry: ToolRegistry

    def to_input(self, parsing: ParseState) -> GenerateInput:
        if self.store:
            parsing.ignored.append("store")
        if self.truncation == "auto":  # a prompt that is too long is still an error
            parsing.ignored.append("truncation")
        self._registry = ToolRegistry(parsing)
        self._registry.add(self.tools, "tools")
        history = self._history(parsing)
        conversation = Conversation(
            messages=history.messages,
            field_name="input",
            variables=self.variables(history.effort),
            effort=history.effort,
            thinking_budget=self.budget(),
            tools=self._registry.functions(),
            strict_tools=self._registry.strict_names(),
            parallel_calls=self.parallel_tool_calls,
            answer=history.answer,
            ignored=parsing.ignored,
        )
        self._choose_tools(conversation)
        with_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return GenerateInput(
            source=conversation,
            sampling=self.sampling(max_tokens=self.max_output_tokens),
            logprobs=self.top_logprobs if with_logprobs else None,
        )

    def writer(self, info: ResponseInfo) -> Writer:
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
        echoed |= {"reasoning", "temperature", "tool_choice", "top_logprobs", "top_p"}
        settings = self.model_dump(include=echoed) | {
            "text": {"format": self.text.format.model_dump(by_alias=True, exclude_none=True)},
            "tools": self._registry.offered,
            "store": False,
            "truncation": "disabled",
        }
        encodes = "reasoning.encrypted_content" in self.include
        return ResponsesWriter(info, settings, self._registry, with_encrypted=encodes)

    def _choose_tools(self, conversation: Conversation) -> None:
        if isinstance(self.tool_choice, str):
            conversation.tool_choice = self.tool_choice
            return
        match Typed.read(self.tool_choice, "tool_choice").type:
            case "function" | "custom":
                conversation.require(ToolName.read(self.tool_choice, "tool_choice").flat())
            case "allowed_tools":
                allowed = _AllowedTools.read(self.tool_choice, "tool_choice")
                conversation.tool_choice = allowed.mode
                conversation.allowed_tools = allowed.names()
            case built_in:
                raise invalid("tool_choice.type", f"the server has no tool of type {built_in!r}")

    def _history(self, parsing: ParseState) -> History:
        answer = self.text.format.answer("text.format")
        history = History(self._registry, parsing, self.reasoning.effort, answer)
        if self.instructions:
            history.messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            history.messages.append({"role": "user", "content": self.input})
        else:
            for index, item in enumerate(self.input):
                history.add(item, f"input[{index}]")
        if not history.messages:
            raise invalid("input", "there must be at least one message")
        return history
