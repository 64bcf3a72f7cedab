"""Turns the tokens of one sequence into deltas, for both `LLM` and the server."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from sluice import _core
from sluice.text.events import CallStart, Event, Text, joined
from sluice.text.grammar.matcher import GrammarMatcher
from sluice.text.parser import ChatParser, PlainParser

Finish = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class Delta:
    """What is new in one choice."""

    choice: int
    parts: list[Event] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[_core.Logprobs] = field(default_factory=list)  # of `tokens`
    prompt_logprobs: Sequence[_core.Logprobs] = ()  # from the second token on, in the first Delta
    finish: Finish | None = None
    stop: str | int | None = None  # the client's stop string or token that ended it
    context_full: bool = False  # the finish is "length" because the context filled

    def extend(self, later: "Delta") -> None:
        self.parts += later.parts
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.prompt_logprobs = self.prompt_logprobs or later.prompt_logprobs
        self.finish, self.stop, self.context_full = later.finish, later.stop, later.context_full


@dataclass
class OutputProcessor:
    """Its deltas, once joined, depend on the tokens and never on when they arrive."""

    parser: ChatParser | PlainParser
    matcher: GrammarMatcher | None = None
    parallel_calls: bool = True
    stop_tokens: Collection[int] = ()  # the client's own, which a delta names
    include_stop: bool = False
    min_tokens: int = 0  # in so many more, no stop string counts
    tokens_left: int | None = None  # in the context, unless the request's own limit is as low
    _calls: int = field(default=0, init=False)

    def process(self, output: _core.Output) -> list[Delta]:
        """One delta, or with logprobs one for each token. Call no more once one has a finish."""
        tokens, logprobs, reason = output.tokens, output.logprobs, output.finish_reason
        stop_index = len(tokens) - 1 if reason == _core.FinishReason.STOP else None
        if self.tokens_left is not None:
            self.tokens_left -= len(tokens)
        if self.matcher:
            self.matcher.pending_tokens += tokens
        deltas = [Delta(output.index, prompt_logprobs=output.prompt_logprobs)]
        for index, token in enumerate(tokens):
            if logprobs:
                if index:
                    deltas.append(Delta(output.index))
                deltas[-1].logprobs.append(logprobs[index])
            deltas[-1].tokens.append(token)
            self.parser.stops.is_waiting = self.min_tokens > 0
            self.min_tokens -= 1
            if index != stop_index:
                self._add(deltas[-1], self.parser.push(token))
            if self._ended_early():
                break
        else:
            if reason != _core.FinishReason.NONE:
                self._add(deltas[-1], self.parser.finish(cut=stop_index is None))

        last = deltas[-1]
        if self._ended_early() or stop_index is not None:
            last.finish = "tool_calls" if self._calls else "stop"
            last.stop = self.parser.matched_stop
            if last.stop is not None and self.include_stop:
                last.parts.append(Text(last.stop))
            if not self._ended_early() and tokens[-1] in self.stop_tokens:
                last.stop = tokens[-1]
        elif reason != _core.FinishReason.NONE:
            last.finish, last.context_full = "length", self.tokens_left == 0
        last.parts = joined(last.parts)
        return deltas

    def _has_extra_call(self) -> bool:
        return self._calls > 1 and not self.parallel_calls

    def _ended_early(self) -> bool:
        return self._has_extra_call() or self.parser.matched_stop is not None

    def _add(self, delta: Delta, parts: list[Event]) -> None:
        for part in parts:
            self._calls += isinstance(part, CallStart)
            if self._has_extra_call():
                return
            delta.parts.append(part)
