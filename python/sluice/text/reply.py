"""Splits the tokens of a chat reply into reasoning, text and tool calls, as they arrive."""

from collections.abc import Sequence
from itertools import groupby

from sluice.text.calls.scanner import CallScanner
from sluice.text.events import CallArguments, CallStart, Event, Reasoning, Text
from sluice.text.prompt import THINK_END, THINK_START, ChatPrompt
from sluice.text.stops import StopScanner
from sluice.text.tokenizer import Detokenizer, Tokenizer

__all__ = ["CallArguments", "CallStart", "Event", "Reasoning", "ReplyParser", "Text"]

_LONGEST_FRAMING = 64  # characters of whitespace around a call; any more is text


class ReplyParser:
    """Never raises, and drops only tags and the whitespace that the template puts around them."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: ChatPrompt,
        *,
        stops: Sequence[str] = (),
        parse_calls: bool = True,
    ) -> None:
        self._prompt = prompt
        self._parse_calls = parse_calls and bool(prompt.tools)
        self._detokenizer = Detokenizer(tokenizer, prompt.token_ids)
        self._start, self._end = prompt.think_start, prompt.think_end
        # Some checkpoints make the tags special tokens, which the detokenizer would hide.
        tags = (THINK_START, THINK_END, *prompt.call_format.tags)
        self._tags = {
            i: tag for tag in tags if (i := tokenizer.control_tokens.get(tag)) is not None
        }
        self._is_first_token = True
        self._thought = self._new_thought() if prompt.thinking_open else None
        scanner = CallScanner(prompt.call_format, prompt.tools) if self._parse_calls else None
        self._answer = _Answer(scanner, prompt.call_format.after_text, stops)
        self.reasoning_tokens = 0
        """Between the tags, which do not count."""

    @property
    def matched_stop(self) -> str | None:
        """Once it is set, which `finish` can also do, further tokens are ignored."""
        return self._answer.stops.matched

    def push(self, token: int) -> list[Event]:
        """Takes any token but the stop token that ends the reply."""
        is_first, self._is_first_token = self._is_first_token, False
        if self._thought is None:
            if is_first and token == self._start:
                self._thought = self._new_thought()
                return []
            return _joined(self._answer.push(self._text(token)))
        if token != self._end:
            self.reasoning_tokens += 1
            return _joined(self._thought.push(self._text(token)))
        thought, self._thought = self._thought, None
        self._answer.follows_thinking = True
        return _joined(thought.push(self._detokenizer.flush()) + thought.close())

    def finish(self, *, cut: bool) -> list[Event]:
        """`cut` says that a length limit ended the reply, so that an open call stays open."""
        rest = self._detokenizer.flush()
        if self._thought is None:
            return _joined(self._answer.push(rest) + self._answer.finish(cut=cut))
        events = self._thought.push(rest)
        return _joined(events + (self._thought.close() if cut else self._thought.end_as_calls()))

    def _text(self, token: int) -> str:
        if token in self._tags:
            return self._detokenizer.flush() + self._tags[token]
        return self._detokenizer.push(token)

    def _new_thought(self) -> "_Thought":
        call_format = self._prompt.call_format
        has_calls = self._parse_calls and call_format.opener
        return _Thought(CallScanner(call_format, self._prompt.tools) if has_calls else None)


class _Thought:
    """Thinking. A call in it is held back: it is one only if the model ends its turn there."""

    def __init__(self, scanner: CallScanner | None) -> None:
        self._scanner = scanner
        self._pieces: list[str] = []
        self._shown = 0  # characters of the pieces
        self._held: list[Event] = []  # from the first call on
        self._has_begun = False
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


class _Answer:
    """What follows thinking. Stops apply to its text, and not to its calls."""

    def __init__(self, scanner: CallScanner | None, before_call: str, stops: Sequence[str]) -> None:
        self._scanner = scanner
        self._before_call = before_call
        self._held = ""  # whitespace that is framing if a call comes next
        self._has_text = False  # since the start or the last call
        self._has_calls = False
        self.stops = StopScanner(stops)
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
        self._has_text = self._has_text or bool(text.strip()) or len(text) > _LONGEST_FRAMING
        newlines = len(text) - len(text.rstrip("\n"))
        shown = len(text) - min(newlines, len(self._before_call)) if self._has_text else 0
        self._held = text[shown:]
        return text[:shown]


def _joined(events: list[Event]) -> list[Event]:
    """Without empty events, and with each run of one kind of text as one."""
    said = [event for event in events if isinstance(event, CallStart) or event.text]
    if len(said) < 2:
        return said
    joined: list[Event] = []
    for kind, run in groupby(said, type):
        if kind is CallStart:
            joined += run
        else:
            joined.append(kind("".join(e.text for e in run if not isinstance(e, CallStart))))
    return joined
