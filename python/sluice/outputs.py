"""What generation returns, under vLLM's names."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "abort", "error"]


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


@dataclass
class RequestOutput:
    """A prompt and what was generated from it."""

    prompt: str | None
    """For a chat, the rendered template. None if the prompt was given as token ids."""
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
