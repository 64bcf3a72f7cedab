"""The one request that every protocol is read into."""

from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]

UNLIMITED = 1 << 30  # a thinking budget that overrides the server's default


@dataclass
class AnswerFormat:
    """The answer must be JSON."""

    schema: Json | None  # None allows any object
    field: str  # what the protocol calls it, for errors


@dataclass(kw_only=True)
class Conversation:
    """Messages and tools are in the shape of OpenAI's chat API, and hold only text."""

    messages: list[Json]
    continues: bool = False  # the last message is the beginning of the reply
    variables: Json = field(default_factory=dict)  # for the template
    thinks_by_default: bool | None = None  # if neither the request nor the server says
    thinking_budget: int | None = None
    tools: list[Json] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: list[str] | None = None  # None allows all
    parallel_calls: bool = True
    answer: AnswerFormat | None = None

    def require(self, tool: str) -> None:
        """The reply must be one call of this tool."""
        self.tool_choice, self.allowed_tools, self.parallel_calls = "required", [tool], False


@dataclass(kw_only=True)
class Prompts:
    """Texts or token ids to continue as they are."""

    items: list[str | list[int]]
    add_special_tokens: bool = True
    echo: bool = False


@dataclass(kw_only=True)
class Request:
    source: Conversation | Prompts
    source_field: str  # what the protocol calls it, for errors
    sampling: Json  # the fields of SamplingParams that the client set
    default_max_tokens: int | None = None  # if neither the request nor the server says
    n: int = 1
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # alternatives for each token
    include_stop: bool = False
    cache_salt: str = ""
