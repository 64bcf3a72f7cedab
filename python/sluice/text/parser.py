"""Splits the tokens of a chat reply into reasoning, text and tool calls, as they arrive."""

from collections.abc import Collection, Sequence

from sluice.text.events import CallStart, Event, Reasoning, Text, joined
from sluice.text.prompt import ChatPrompt
from sluice.text.stop_checker import StopChecker
from sluice.text.tokenizer import IncrementalDetokenizer, Tokenizer
from sluice.text.tool_calls.parser import ToolParser

_MAX_FRAMING = 64  # characters of whitespace around a call; any more is text


class ChatParser:
    """Never raises, and drops only tags and the whitespace that the template puts around them."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: ChatPrompt,
        *,
        stops: Sequence[str] = (),
        parse_calls: bool = True,
        skipped_tokens: Collection[int] = (),
        thinking_budget: int | None = None,
    ) -> None:
        """Special tokens are text like any other, but for those that are skipped."""
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._parse_calls = parse_calls and bool(prompt.tools)
        tags = map(tokenizer.control_tokens.get, prompt.call_format.tags)
        self._skipped_tokens = set(skipped_tokens).difference(tags)
        self._thinking_budget = thinking_budget
        self._detokenizer = IncrementalDetokenizer(tokenizer, prompt.token_ids)
        self._start, self._end = prompt.think_start, prompt.think_end
        self._may_think = not prompt.prefill
        self._reasoning = self._new_reasoning(prompt.prefill) if prompt.thinking_open else None
        scanner = self._new_scanner("" if prompt.thinking_open else prompt.prefill)
        self._answer = _ContentParser(scanner, prompt.call_format.after_text, stops)
        self.stops = self._answer.stops
        self.reasoning_tokens = 0
        """Between the tags. What closes thinking once its budget is spent does not count."""

    @property
    def matched_stop(self) -> str | None:
        """Once it is set, which `finish` can also do, further tokens are ignored."""
        return self.stops.matched

    def push(self, token: int) -> list[Event]:
        """Takes any token but the stop token that ends the reply."""
        may_think, self._may_think = self._may_think, False
        if self._reasoning is None:
            if may_think and token == self._start:
                self._reasoning = self._new_reasoning("")
                self._decode(token)
                return []
            return joined(self._answer.push(self._text(token)))
        if token != self._end:
            self.reasoning_tokens += self.reasoning_tokens != self._thinking_budget
            return joined(self._reasoning.push(self._text(token)))
        reasoning, self._reasoning = self._reasoning, None
        self._answer.follows_thinking = True
        rest = self._decode(None)
        self._decode(token)
        return joined(reasoning.push(rest) + reasoning.close())

    def finish(self, *, cut: bool) -> list[Event]:
        """`cut` says that a length limit ended the reply, so that an open call stays open."""
        rest = self._decode(None)
        if self._reasoning is None:
            return joined(self._answer.push(rest) + self._answer.finish(cut=cut))
        events = self._reasoning.push(rest)
        return joined(events + (self._reasoning.close() if cut else self._reasoning.end_as_calls()))

    def _text(self, token: int) -> str:
        if self._tokenizer.has_text(token) or token in self._skipped_tokens:
            return self._decode(token)
        return self._decode(None) + self._tokenizer.token_bytes(token).decode()

    def _decode(self, token: int | None) -> str:
        """All text passes here once, even a tag. None flushes an unfinished character."""
        return self._detokenizer.flush() if token is None else self._detokenizer.push(token)

    def _new_scanner(self, prefill: str) -> ToolParser | None:
        prompt = self._prompt
        return ToolParser(prompt.call_format, prompt.tools, prefill) if self._parse_calls else None

    def _new_reasoning(self, prefill: str) -> "_ReasoningParser":
        scanner = self._new_scanner(prefill) if self._prompt.call_format.opener else None
        return _ReasoningParser(scanner, has_begun=bool(prefill))


class RawTextParser(ChatParser):
    """Also keeps the text as the model wrote it, without special tokens and up to the stop."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: ChatPrompt, stops: Sequence[str], eos: Collection[int]
    ) -> None:
        super().__init__(tokenizer, prompt, stops=stops, skipped_tokens=eos)
        self._has_stops = bool(stops)
        self._ready: list[str] = []
        self._held = ""  # text in which a stop may yet be found

    def take_text(self) -> str:
        ready, self._ready = self._ready, []
        return "".join(ready)

    def push(self, token: int) -> list[Event]:
        return self._release(super().push(token), may_stop=self._has_stops)

    def finish(self, *, cut: bool) -> list[Event]:
        return self._release(super().finish(cut=cut), may_stop=False)

    def _decode(self, token: int | None) -> str:
        text = super()._decode(token)
        self._held += text
        return text

    def _release(self, events: list[Event], *, may_stop: bool) -> list[Event]:
        for event in events:  # the text up to the end of each is known to come before any stop
            if isinstance(event, Reasoning | Text) and event.text in self._held:
                before, found, self._held = self._held.partition(event.text)
                self._ready += [before, found]
        if self.matched_stop is not None:
            self._ready.append(self._held.partition(self.matched_stop)[0])
        elif not may_stop:
            self._ready.append(self._held)
            self._held = ""
        return events


class PlainParser:
    """A `ChatParser` for a continuation, in which everything is text."""

    reasoning_tokens = 0

    def __init__(
        self, tokenizer: Tokenizer | None, prompt: Sequence[int], stops: Sequence[str]
    ) -> None:
        self._detokenizer = IncrementalDetokenizer(tokenizer, prompt) if tokenizer else None
        self.stops = StopChecker(stops)

    @property
    def matched_stop(self) -> str | None:
        return self.stops.matched

    def push(self, token: int) -> list[Event]:
        text = self.stops.push(self._detokenizer.push(token)) if self._detokenizer else ""
        return [Text(text)] if text else []

    def finish(self, *, cut: bool) -> list[Event]:
        rest = self._detokenizer.flush() if self._detokenizer else ""
        text = self.stops.push(rest) + self.stops.flush()
        return [Text(text)] if text else []


class _ReasoningParser:
    """Thinking. A call in it is held back: it is one only if the model ends its turn there."""

    def __init__(self, scanner: ToolParser | None, *, has_begun: bool) -> None:
        self._scanner = scanner
        self._pieces: list[str] = []
        self._shown = 0  # characters of the pieces
        self._held: list[Event] = []  # from the first call on
        self._has_begun = has_begun
        self._newlines = 0  # at the end, where they may be framing

    def push(self, text: str) -> list[Event]:
        if self._scanner is None:
            return self._show(text)
        self._pieces.append(text)
        events: list[Event] = []
        for event in self._scanner.push(text):
            if isinstance(event, Text) and not self._held:
                self._shown += len(event.text)
                events += self._show(event.text)
            else:
                self._held.append(event)
        return events

    def close(self) -> list[Event]:
        """Ends it with everything as reasoning."""
        return self._show("".join(self._pieces)[self._shown :])

    def end_as_calls(self) -> list[Event]:
        held = self._held + (self._scanner.finish(cut=False) if self._scanner else [])
        if all(isinstance(event, Text) for event in held):
            return self.close()
        around = "".join(event.text for event in held if isinstance(event, Text))
        return self._show(around.rstrip()) + [e for e in held if not isinstance(e, Text)]

    def _show(self, text: str) -> list[Event]:
        if not self._has_begun:
            text = text.lstrip("\n")
        body = text.rstrip("\n")
        if not body:
            self._newlines += len(text)
            return []
        shown = "\n" * self._newlines + body
        self._has_begun, self._newlines = True, len(text) - len(body)
        return [Reasoning(shown)]


class _ContentParser:
    """What follows thinking. Stops apply to its text, and not to its calls."""

    def __init__(self, scanner: ToolParser | None, before_call: str, stops: Sequence[str]) -> None:
        self._scanner = scanner
        self._before_call = before_call
        self._held = ""  # whitespace that is framing if a call comes next
        self._has_text = False  # since the start or the last call
        self._has_calls = False
        self.stops = StopChecker(stops)
        self.follows_thinking = False

    def push(self, text: str) -> list[Event]:
        if self.follows_thinking:
            text = text.lstrip("\n")
            self.follows_thinking = not text
        if self._scanner is None:
            return [Text(self.stops.push(text))]
        return self._unframed(self._scanner.push(text))

    def finish(self, *, cut: bool) -> list[Event]:
        events = self._unframed(self._scanner.finish(cut=cut)) if self._scanner else []
        rest = self._held if self._has_text or not self._has_calls else ""
        return [*events, Text(self.stops.push(rest) + self.stops.flush())]

    def _unframed(self, scanned: list[Event]) -> list[Event]:
        events: list[Event] = []
        for event in scanned:
            if self.stops.matched is not None:
                break
            if isinstance(event, Text):
                events.append(Text(self.stops.push(self._release(event.text))))
                continue
            if isinstance(event, CallStart):
                self._held, self._has_text, self._has_calls = "", False, True
                events.append(Text(self.stops.flush()))
            events.append(event)
        return events

    def _release(self, text: str) -> str:
        text = self._held + text
        self._has_text = self._has_text or bool(text.strip()) or len(text) > _MAX_FRAMING
        newlines = len(text) - len(text.rstrip("\n"))
        shown = len(text) - min(newlines, len(self._before_call)) if self._has_text else 0
        self._held = text[shown:]
        return text[:shown]
