"""Follows one reply through a compiled grammar."""

import re
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sluice.errors import RequestError
from sluice.text.prompt import ChatPrompt

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(frozen=True)
class Grammar:
    alternatives: "Sequence[LLMatcher]"
    """The answer must match one. They are only ever copied."""
    prompt: ChatPrompt
    eos_token_ids: Collection[int]

    def start(self) -> "Guide":
        return Guide(self)


class Guide:
    """For one choice, and one call at a time. Thinking is followed as in the core, and is free."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matchers: list[LLMatcher] | None = None
        self._start, self._end = grammar.prompt.think_start, grammar.prompt.think_end
        self._is_thinking = grammar.prompt.thinking_open
        self._may_think = not (self._is_thinking or grammar.prompt.answer_begun)

    def advance(self, tokens: Sequence[int]) -> bytes:
        """Takes all the output since the last call, and returns the mask for the next token.

        Bit t of the mask, counted from the low end of each byte, allows token t.
        """
        if self._matchers is None:  # copied here, which is off the caller's event loop
            self._matchers = [matcher.deep_copy() for matcher in self._grammar.alternatives]
        for token in tokens:
            if self._is_thinking:
                self._is_thinking = token != self._end
            elif self._may_think and token == self._start:
                self._is_thinking = True
            elif token not in self._grammar.eos_token_ids:  # with ignore_eos, more of them follow
                self._matchers = _advanced(self._matchers, token)
            self._may_think = False

        allowed = size = 0
        for matcher in self._matchers:
            mask = matcher.compute_bitmask()
            _check(matcher)
            allowed, size = allowed | int.from_bytes(mask, "little"), len(mask)
        if self._may_think and self._start is not None:
            allowed |= 1 << self._start
        return allowed.to_bytes(size, "little")


def _advanced(matchers: "list[LLMatcher]", token: int) -> "list[LLMatcher]":
    """Those that take the token."""
    taking = [matcher for matcher in matchers if matcher.try_consume_tokens([token])]
    for matcher in matchers:
        _check(matcher)
    if not taking:
        raise RequestError(f"the grammar does not allow token {token} here")
    return taking


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        raise RequestError(f"the grammar failed: {summary(matcher.get_error())}")


def summary(error: str) -> str:
    """The cause, without llguidance's position in our grammar and its listing of that."""
    cause = re.split(r"\n(?:\s*\d+ \||<non-verbose)", error)[0]
    return textwrap.shorten(re.sub(r"at \d+\(\d+\): ", "", cause), 400)
