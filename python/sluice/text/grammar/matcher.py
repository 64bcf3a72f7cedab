"""Follows one reply through a compiled grammar."""

import re
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

from sluice import _core
from sluice.errors import RequestError
from sluice.text.events import CallArguments, CallStart
from sluice.text.prompt import ChatPrompt
from sluice.text.tool_calls.formats import FUNCTION_START
from sluice.text.tool_calls.parser import ToolParser

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(frozen=True)
class Vocabulary:
    tokens: Sequence[bytes]
    byte_tokens: Mapping[int, int]
    eos_token_ids: Collection[int]
    prose_mask: int
    """The tokens that show the text after an opener to be no call."""


@dataclass(frozen=True)
class Grammar:
    alternatives: "Sequence[LLMatcher]"
    """The answer must match one. They are only ever copied."""
    prompt: ChatPrompt
    vocabulary: Vocabulary
    triggers: Sequence[int] = ()
    """If there are any, only calls are constrained, and a call can open only at one of these."""
    unenforced: Sequence[str] = ()
    """The keywords that were left out, each after the name of its tool."""

    def start(self) -> "GrammarMatcher":
        return _ToolCallMatcher(self) if self.triggers else _AnswerMatcher(self)


class GrammarMatcher(ABC):
    """For one choice, and one call at a time. Thinking is followed as in the core, and is free."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._start, self._end = grammar.prompt.think_start, grammar.prompt.think_end
        self._is_thinking = grammar.prompt.thinking_open
        self._may_think = not (self._is_thinking or grammar.prompt.answer_begun)
        self.pending_tokens: list[int] = []  # the output since the last `send_mask`

    def constrain(self, request: _core.Request) -> None:
        """Makes the engine ask for this request's masks."""
        request.guided, request.grammar_triggers = True, list(self._grammar.triggers)

    def advance(self, tokens: Sequence[int]) -> bytes | None:
        """Takes all the output since the last call, and returns the mask for the next token.

        Bit t of the mask, counted from the low end of each byte, allows token t. None allows any
        token, until one of the grammar's triggers.
        """
        vocabulary = self._grammar.vocabulary
        for token in tokens:
            if self._is_thinking:
                self._is_thinking = token != self._end
            elif self._may_think and token == self._start:
                self._is_thinking = True
            elif token not in vocabulary.eos_token_ids:  # with ignore_eos, more of them follow
                self._consume(token)
            self._may_think = False
        allowed = self._allowed()
        return None if allowed is None else self._as_bytes(allowed)

    def send_mask(self, stream: _core.Stream, output: _core.Output) -> None:
        """Gives the engine the mask that `output` asks for. Until then, no more tokens arrive."""
        tokens, self.pending_tokens = self.pending_tokens, []
        if (mask := self.advance(tokens)) is None:
            stream.allow_any(output.index)
        else:
            drafts, masks = self.look_ahead(output.drafts, output.max_drafts)
            stream.allow(output.index, b"".join([mask, *masks]), drafts)

    def look_ahead(self, guesses: Sequence[int], limit: int) -> tuple[list[int], list[bytes]]:
        """Tokens that may come next, with the mask after each: those that the grammar forces, and
        the engine's guesses for as long as it agrees with them."""
        drafts: list[int] = []
        masks: list[bytes] = []
        current = None if self._may_think or limit == 0 else self._only_matcher()
        if current is None or not (guesses or current.compute_ff_tokens()):
            return drafts, masks
        matcher = current.deep_copy()
        while len(drafts) < limit:
            guessed = guesses[len(drafts) :] if guesses[: len(drafts)] == drafts else []
            token = next(chain(matcher.compute_ff_tokens(), guessed), None)
            if token is None or token in self._grammar.vocabulary.eos_token_ids:
                break
            # Once a call is complete, the next token is not the grammar's to allow.
            if not matcher.try_consume_tokens([token]) or matcher.is_accepting():
                break
            mask = matcher.compute_bitmask()
            if matcher.is_error():  # it may never come to that
                break
            drafts.append(token)
            masks.append(self._as_bytes(int.from_bytes(mask, "little")))
        return drafts, masks

    def _as_bytes(self, mask: int) -> bytes:
        return mask.to_bytes(-(-len(self._grammar.vocabulary.tokens) // 32) * 4, "little")

    @abstractmethod
    def _only_matcher(self) -> "LLMatcher | None":
        """The one that alone decides the masks, until it accepts."""

    @abstractmethod
    def _consume(self, token: int) -> None: ...

    @abstractmethod
    def _allowed(self) -> int | None: ...

    def _new_matchers(self) -> "list[LLMatcher]":
        return [matcher.deep_copy() for matcher in self._grammar.alternatives]


class _AnswerMatcher(GrammarMatcher):
    @cached_property
    def _matchers(self) -> "list[LLMatcher]":
        """Copied on first use, which is off the caller's event loop."""
        return self._new_matchers()

    def _consume(self, token: int) -> None:
        self._matchers = _advanced(self._matchers, token)

    def _only_matcher(self) -> "LLMatcher | None":
        return self._matchers[0] if len(self._matchers) == 1 else None

    def _allowed(self) -> int:
        allowed = 1 << self._start if self._may_think and self._start is not None else 0
        for matcher in self._matchers:
            allowed |= _mask(matcher)
        return allowed


class _ToolCallMatcher(GrammarMatcher):
    """Reads the answer as its parser will, and so starts the grammar only where a call opens."""

    def __init__(self, grammar: Grammar) -> None:
        super().__init__(grammar)
        prompt = grammar.prompt
        prefill = "" if prompt.thinking_open else prompt.prefill
        self._scanner = ToolParser(prompt.call_format, prompt.tools, prefill)
        self._matcher: LLMatcher | None = None
        self._may_be_mention = False  # nothing since the opener says that it is a call

    def _consume(self, token: int) -> None:
        tokens, call_format = self._grammar.vocabulary.tokens, self._grammar.prompt.call_format
        text = tokens[token].decode(errors="replace") if token < len(tokens) else ""
        events = self._scanner.push(text)
        opening = self._scanner.opening()
        if matcher := self._matcher:
            is_taken = matcher.try_consume_tokens([token])
            _check(matcher)
            if is_taken and not matcher.is_accepting():
                self._may_be_mention = self._may_be_mention and not text.strip()
                return
            self._matcher = None
        elif opening is not None:
            self._begin(opening)
            self._may_be_mention = not opening.strip() or opening.startswith(FUNCTION_START)
        elif not call_format.opener and events and isinstance(events[0], CallStart):
            # With no opener, a call is known for one only once its arguments have begun.
            arguments = "".join(e.text for e in events if isinstance(e, CallArguments))
            self._begin(call_format.json_header(events[0].name) + arguments)

    def _begin(self, written: str) -> None:
        [matcher] = self._new_matchers()
        byte_tokens = self._grammar.vocabulary.byte_tokens
        tokens = [byte_tokens[byte] for byte in written.encode() if byte in byte_tokens]
        if matcher.try_consume_tokens(tokens) == len(tokens) and not matcher.is_accepting():
            self._matcher = matcher

    def _only_matcher(self) -> "LLMatcher | None":
        return None if self._may_be_mention else self._matcher

    def _allowed(self) -> int | None:
        if self._matcher is None:
            return None
        prose = self._grammar.vocabulary.prose_mask if self._may_be_mention else 0
        return _mask(self._matcher) | prose


def _mask(matcher: "LLMatcher") -> int:
    mask = matcher.compute_bitmask()
    _check(matcher)
    return int.from_bytes(mask, "little")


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
