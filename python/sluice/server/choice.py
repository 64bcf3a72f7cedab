"""Turns the tokens of one sequence into deltas. They never depend on how the tokens arrive."""

from collections.abc import Collection

from sluice import _core
from sluice.server.events import Delta
from sluice.text.events import joined
from sluice.text.reply import CallStart, Event, PlainParser, ReplyParser, Text


class Choice:
    def __init__(
        self,
        parser: ReplyParser | PlainParser,
        *,
        stop_tokens: Collection[int],
        include_stop: bool,
        parallel_calls: bool,
        room: int | None,
    ) -> None:
        """`stop_tokens` are the client's own, which the reply names.

        `room` is the tokens that the context has left, unless the request's own limit is as low.
        """
        self._room = room
        self._tokens = 0
        self._parser = parser
        self._stop_tokens = stop_tokens
        self._include_stop = include_stop
        self._parallel_calls = parallel_calls
        self._calls = 0
        self._overran = False  # the model began a call too many

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens

    def advance(self, output: _core.Output) -> list[Delta]:
        """At least one delta. Call no more once one has a finish."""
        tokens, logprobs, reason = output.tokens, output.logprobs, output.finish_reason
        stop_index = len(tokens) - 1 if reason == _core.FinishReason.STOP else None
        self._tokens += len(tokens)
        deltas = [Delta(output.index, prompt_logprobs=output.prompt_logprobs)]
        for index, token in enumerate(tokens):
            if logprobs:
                if index:
                    deltas.append(Delta(output.index))
                deltas[-1].logprobs.append(logprobs[index])
            deltas[-1].tokens.append(token)
            if index != stop_index:
                self._add(deltas[-1], self._parser.push(token))
            if self._ended_early():
                break
        else:
            if reason != _core.FinishReason.NONE:
                self._add(deltas[-1], self._parser.finish(cut=stop_index is None))

        last = deltas[-1]
        if self._ended_early() or stop_index is not None:
            last.finish = "tool_calls" if self._calls else "stop"
            last.stop = self._parser.matched_stop
            if last.stop is not None and self._include_stop:
                last.parts.append(Text(last.stop))
            if not self._ended_early() and tokens[-1] in self._stop_tokens:
                last.stop = tokens[-1]
        elif reason != _core.FinishReason.NONE:
            last.finish, last.context_full = "length", self._tokens == self._room
        last.parts = joined(last.parts)
        return deltas

    def _ended_early(self) -> bool:
        return self._overran or self._parser.matched_stop is not None

    def _add(self, delta: Delta, parts: list[Event]) -> None:
        for part in parts:
            if isinstance(part, CallStart):
                if self._calls and not self._parallel_calls:
                    self._overran = True
                    return
                self._calls += 1
            delta.parts.append(part)
