"""The one request that every protocol is read into."""

from dataclasses import dataclass, field
from typing import Any, Literal

from sluice.text.capabilities import Effort
from sluice.text.grammar.constraints import Answer

Json = dict[str, Any]

UNLIMITED = 1 << 30  # a budget or a limit that overrides the server's default


@dataclass
class AnswerFormat:
    """The answer must be JSON."""

    schema: Json | None  # None allows any object
    field: str  # what the protocol calls it, for errors
    strict: bool = False


@dataclass(kw_only=True)
class Conversation:
    """Messages and tools are in the shape of OpenAI's chat API, and hold text and images."""

    messages: list[Json]
    field_name: str = "messages"  # what the protocol calls them, for errors
    continues: bool = False  # the last message is the beginning of the reply
    variables: Json = field(default_factory=dict)  # for the template
    thinks_by_default: bool | None = None  # if neither the request nor the server says
    effort: Effort | None = None
    thinking_budget: int | None = None
    tools: list[Json] = field(default_factory=list)
    strict_tools: set[str] = field(default_factory=set)  # besides those that say so themselves
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: list[str] | None = None  # None allows all
    parallel_calls: bool = True
    answer: AnswerFormat | None = None
    ignored: list[str] = field(default_factory=list)  # gains the keywords that are not enforced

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
class GenerateInput:
    source: Conversation | Prompts
    sampling: Json  # the fields of SamplingParams that the client set
    default_max_tokens: int | None = None  # if neither the request nor the server says
    n: int = 1
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # alternatives for each token
    include_stop: bool = False
    skip_special_tokens: bool = False  # in a chat; a continuation never shows them
    cache_salt: str = ""
    structured_outputs: Answer | None = None
    priority: int = 0
    kept_prompt_tokens: int | None = None  # the last ones; -1 for as many as fit
