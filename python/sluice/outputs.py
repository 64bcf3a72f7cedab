"""What generation returns, under vLLM's names."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model's raw logits."""

    logprob: float
    rank: int | None = None
    """1 for the likeliest token. None for a token that is not among the alternatives asked for."""
    decoded_token: str | None = None


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass
class CompletionOutput:
    """Generated text and tokens: all of them, or in a stream those that are new."""

    text: str = ""
    """Without special tokens, and without the stop string or stop token."""
    token_ids: list[int] = field(default_factory=list)
    """Up to and including the token that ended generation."""
    finish_reason: FinishReason | None = None
    """None until the last piece of a stream."""
    stop_reason: str | int | None = None
    """The entry of `stop` or `stop_token_ids` that ended generation, if one did."""
    logprobs: list[dict[int, Logprob]] | None = None
    """If asked for, one entry for each of `token_ids`: that token first, then its alternatives."""
    cumulative_logprob: float | None = None
    """With `logprobs`, the sum over all tokens so far."""
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """In a chat, these three are the parts of the reply, as the server returns them."""
    index: int = 0
    """Among the `n` outputs of its prompt."""


@dataclass
class RequestOutput:
    """A prompt and what was generated from it."""

    prompt: str | None
    """For a chat, the rendered template. None if the prompt was given as token ids."""
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    """If asked for, one entry for each of `prompt_token_ids`. The first is None."""
    num_cached_tokens: int = field(default=0, compare=False)
    """Prompt tokens that came from the prefix cache. They never change a result."""
