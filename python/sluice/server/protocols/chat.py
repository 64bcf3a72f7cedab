"""POST /v1/chat/completions: reading the request."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from sluice.multimodal.parts import IMAGE_PARTS, VIDEO_PARTS
from sluice.server.errors import invalid
from sluice.server.inputs import UNLIMITED, AnswerFormat, Conversation, GenerateInput, Json
from sluice.server.protocols.base import ResponseInfo, Writer
from sluice.server.protocols.chat_writer import ChatWriter
from sluice.server.protocols.content import (
    CUSTOM_INPUT,
    function_call,
    media_part,
    past_arguments,
    placeholder,
    text_part,
)
from sluice.server.protocols.fields import (
    Fields,
    Items,
    Name,
    ParseState,
    PositiveTokenLimit,
    Tools,
    TopLogprobs,
)
from sluice.server.protocols.openai import NO_OP_FIELDS, UNSUPPORTED_FIELDS, ChoicesRequest
from sluice.text.capabilities import Effort

_UNREADABLE = {"file": "file", "input_audio": "audio"}


class _Function(Fields):
    name: Name


class _NamedFunction(Fields):
    type: Literal["function"] = "function"
    function: _Function


class _AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[Items[_NamedFunction], Field(min_length=1)]


class _AllowedChoice(Fields):
    allowed_tools: _AllowedTools


class _JsonSchema(Fields):
    definition: Json = Field(default_factory=dict, alias="schema")
    strict: bool = False


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None
    definition: Json | None = Field(default=None, alias="schema")  # as llama.cpp's clients put it

    def answer(self) -> AnswerFormat | None:
        if self.type == "text":
            return None
        if given := self.json_schema:
            return AnswerFormat(given.definition, "response_format", given.strict)
        schema = self.definition or ({} if self.type == "json_schema" else None)
        return AnswerFormat(schema, "response_format")


class ThinkingFields(Fields):
    """The switches that vLLM and Qwen's own API add to OpenAI's."""

    chat_template_kwargs: Json = Field(default_factory=dict)
    enable_thinking: bool | None = None
    thinking_token_budget: Annotated[int, Field(ge=-1)] | None = None

    def variables(self, effort: Effort | None) -> Json:
        thinks = self.enable_thinking
        if thinks is None and effort:
            thinks = effort != "none"
        if not isinstance(self.chat_template_kwargs.get("enable_thinking", True), bool):
            raise invalid("chat_template_kwargs.enable_thinking", "input should be a valid boolean")
        return ({} if thinks is None else {"enable_thinking": thinks}) | self.chat_template_kwargs

    def budget(self) -> int | None:
        return UNLIMITED if self.thinking_token_budget == -1 else self.thinking_token_budget


class ChatFields(ThinkingFields):
    """All that decides the prompt. The text layer checks messages and tools."""

    messages: Annotated[Items[Json], Field(min_length=1)]
    tools: Tools = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat = Field(default_factory=_ResponseFormat)
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def conversation(self, parsing: ParseState) -> Conversation:
        conversation = Conversation(
            messages=[
                _plain_message(message, f"messages[{index}]", parsing)
                for index, message in enumerate(self.messages)
            ],
            continues=self.continue_final_message,
            variables=self.variables(self.reasoning_effort),
            effort=self.reasoning_effort,
            thinking_budget=self.budget(),
            tools=list(self._functions(parsing)),
            parallel_calls=self.parallel_tool_calls,
            answer=self.response_format.answer(),
            ignored=parsing.ignored,
        )
        if not self.add_generation_prompt and not self.continue_final_message:
            conversation.variables["add_generation_prompt"] = False
        self._choose_tools(conversation)
        return conversation

    def _functions(self, parsing: ParseState) -> Iterator[Json]:
        for index, tool in enumerate(self.tools):
            match tool:
                case {"type": "custom"}:
                    raise invalid(f"tools[{index}].type", "custom tools need /v1/responses")
                case {"type": str(built_in)} if built_in != "function":
                    parsing.ignored.append(f"tools[{index}]:{built_in}")
                    continue
            yield tool

    def _choose_tools(self, conversation: Conversation) -> None:
        if isinstance(self.tool_choice, str):
            conversation.tool_choice = self.tool_choice
        elif self.tool_choice.get("type") == "allowed_tools":
            allowed = _AllowedChoice.read(self.tool_choice, "tool_choice").allowed_tools
            conversation.tool_choice = allowed.mode
            conversation.allowed_tools = [tool.function.name for tool in allowed.tools]
        else:
            conversation.require(_NamedFunction.read(self.tool_choice, "tool_choice").function.name)


class ChatCompletionRequest(ChoicesRequest, ChatFields):
    ID_PREFIX = "chatcmpl-"
    NO_OP = NO_OP_FIELDS | {"prediction", "store"}
    UNSUPPORTED: ClassVar = UNSUPPORTED_FIELDS | {
        "add_special_tokens": (False, "the template writes them"),
        "audio": (None, "replies are text"),
        "documents": ([], "pass them in chat_template_kwargs"),
        "echo": (False, "use /v1/completions"),
        "function_call": ("none", "use tool_choice"),
        "functions": ([], "use tools"),
        "modalities": (["text"], "replies are text"),
    }

    max_completion_tokens: PositiveTokenLimit | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    skip_special_tokens: bool = False

    def to_input(self, parsing: ParseState) -> GenerateInput:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        return GenerateInput(
            source=self.conversation(parsing),
            sampling=self.sampling(max_tokens=self.max_completion_tokens),
            n=self.n,
            logit_bias=self.biases(),
            logprobs=self.top_logprobs if self.logprobs else None,
            include_stop=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
        )

    def writer(self, info: ResponseInfo) -> Writer:
        return ChatWriter(self, info, with_logprobs=self.logprobs)


def _plain_message(message: Json, where: str, parsing: ParseState) -> Json:
    """With only text, images and calls of functions. The text layer reports what is malformed."""
    plain = dict(message)
    content, calls = message.get("content"), message.get("tool_calls")
    if isinstance(content, list):
        plain["content"] = [
            _plain_part(part, f"{where}.content[{index}]", parsing)
            for index, part in enumerate(content)
        ]
    if not content and message.get("refusal"):
        plain["content"] = message["refusal"]
    elif not content and message.get("audio"):
        plain["content"] = [placeholder("audio", f"{where}.audio", parsing)]
    if not calls and message.get("function_call"):
        calls = [{"type": "function", "function": message["function_call"]}]
    if isinstance(calls, list):
        plain["tool_calls"] = list(map(_plain_call, calls))
    return plain


def _plain_part(part: Any, where: str, parsing: ParseState) -> Any:
    match part:
        case {"type": str(kind)} if kind in IMAGE_PARTS + VIDEO_PARTS:
            return media_part(part, where, parsing)
        case {"type": str(kind)} if kind in _UNREADABLE:
            return placeholder(_UNREADABLE[kind], where, parsing)
        case {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
    return part


def _plain_call(call: Any) -> Any:
    match call:
        case {"function": {"arguments": str(text)} as function}:
            return call | {"function": function | {"arguments": past_arguments(text)}}
        case {"custom": {"name": str(name), "input": str(text)}}:
            return function_call(call.get("id", ""), name, {CUSTOM_INPUT: text})
    return call
