"""POST /v1/responses: reading the request. Nothing is stored, so it holds the whole history."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from sluice.server.errors import invalid
from sluice.server.events import Reply
from sluice.server.protocols.base import GenerationBody, Writer
from sluice.server.protocols.chat import ThinkingFields
from sluice.server.protocols.content import Typed
from sluice.server.protocols.fields import (
    Fields,
    Items,
    Options,
    PositiveTokenLimit,
    Reading,
    Tools,
    TopLogprobs,
)
from sluice.server.protocols.openai import INERT_FIELDS, UNSUPPORTED_FIELDS
from sluice.server.protocols.responses_history import STATELESS, Content, Format, History
from sluice.server.protocols.responses_tools import Toolbox, ToolName
from sluice.server.protocols.responses_writer import ResponseWriter
from sluice.server.request import Conversation, Json, Request
from sluice.text.traits import Effort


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


class _Reasoning(Options):
    INERT = frozenset({"summary", "generate_summary"})  # the thinking itself is returned

    effort: Effort | None = None


class _TextConfig(Options):
    format: Format = Field(default_factory=Format)


class ResponsesBody(GenerationBody, ThinkingFields):
    ID_PREFIX = "resp_"
    # max_tool_calls counts only built-in tools.
    INERT = INERT_FIELDS | {"client_metadata", "max_tool_calls", "stream_options"}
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

    _toolbox: Toolbox

    def request(self, reading: Reading) -> Request:
        if self.store:
            reading.ignored.append("store")
        if self.truncation == "auto":  # a prompt that is too long is still an error
            reading.ignored.append("truncation")
        self._toolbox = Toolbox(reading)
        self._toolbox.add(self.tools, "tools")
        history = self._history(reading)
        conversation = Conversation(
            messages=history.messages,
            variables=self.variables(history.effort),
            effort=history.effort,
            thinking_budget=self.budget(),
            tools=self._toolbox.functions(),
            strict_tools=self._toolbox.strict_names(),
            parallel_calls=self.parallel_tool_calls,
            answer=history.answer,
            ignored=reading.ignored,
        )
        self._choose_tools(conversation)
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
                conversation.require(ToolName.read(self.tool_choice, "tool_choice").flat())
            case "allowed_tools":
                allowed = _AllowedTools.read(self.tool_choice, "tool_choice")
                conversation.tool_choice = allowed.mode
                conversation.allowed_tools = allowed.names()
            case built_in:
                raise invalid("tool_choice.type", f"the server has no tool of type {built_in!r}")

    def _history(self, reading: Reading) -> History:
        answer = self.text.format.answer("text.format")
        history = History(self._toolbox, reading, self.reasoning.effort, answer)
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
