"""A rendered conversation, with what it takes to read or constrain the reply."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from sluice import _core
from sluice.errors import RequestError
from sluice.multimodal.parts import Frames
from sluice.text.tool_calls.formats import BARE_JSON, CallFormat, ToolSchemas

THINK_START, THINK_END = "<think>", "</think>"


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    token_ids: list[int]
    think_start: int | None
    think_end: int | None
    """The ids of <think> and </think>, if the model has both."""
    before_think_end: list[int]
    """The tokens that the template puts between thinking and </think>."""
    thinking_open: bool
    """The reply begins inside thinking."""
    answer_begun: bool
    """The prompt has closed the thinking, or holds the first words of the answer."""
    prefill: str
    """The words that the prompt holds of that thinking or that answer."""
    call_format: CallFormat
    tools: ToolSchemas
    strict_tools: set[str]
    images: Sequence[tuple[int, Frames]] = ()
    """With the offset of each one's first token."""

    @classmethod
    def plain(cls) -> Self:
        """What a grammar needs to know of a text that is continued as it is."""
        return cls("", [], None, None, [], False, True, "", BARE_JSON, {}, set())

    def truncated(self, length: int) -> Self:
        """With only its last tokens."""
        cut = max(0, len(self.token_ids) - length)
        if any(offset < cut < offset + frames[0].tokens for offset, frames in self.images):
            raise RequestError("truncate_prompt_tokens would cut through an image")
        images = [(offset - cut, frames) for offset, frames in self.images if offset >= cut]
        return replace(self, token_ids=self.token_ids[cut:], images=images)

    def thinking(self, budget: int | None) -> _core.Thinking | None:
        if self.think_start is None or self.think_end is None:
            return None
        return _core.Thinking(
            self.think_start, self.think_end, self.thinking_open, budget, self.before_think_end
        )
