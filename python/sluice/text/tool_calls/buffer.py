"""Lets a parser read text that is still being written as if it were all there.

A parser is a generator that yields when it needs more text. Only what it has not yet taken is
kept, and in a well-formed call it looks a bounded way ahead, so that parsing is linear.
"""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from sluice.text.events import Event
from sluice.text.tool_calls.formats import ToolSchemas

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]
Sink = Callable[[str], None]

_BLANK = re.compile(r"\s*")
_MAX_BLANK = 256
_NO_CHARACTER = re.compile("(?!)")


class TextBuffer:
    def __init__(self) -> None:
        self.text = ""
        """What has arrived and is not yet taken. Offsets count from its start."""
        self.position = 0
        """How much has been taken."""
        self.ended = False
        self.cut = False
        """A length limit ended the text."""
        self._recordings: list[list[str]] = []

    def feed(self, text: str, parser: Parsing[object]) -> None:
        self.text += text
        next(parser, None)

    def end(self, parser: Parsing[object], *, cut: bool) -> None:
        self.ended, self.cut = True, cut
        next(parser, None)

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        self.position += len(taken)
        for pieces in self._recordings:
            pieces.append(taken)
        return taken

    @contextmanager
    def recording(self) -> Iterator[list[str]]:
        """Collects what is taken, for a parser that may find it to be no call after all."""
        self._recordings.append([])
        yield self._recordings[-1]
        self._recordings.pop()

    def char(self, offset: int = 0) -> Parsing[str]:
        """Empty at the end of the text."""
        while offset >= len(self.text) and not self.ended:
            yield
        return self.text[offset : offset + 1]

    def match(self, offset: int, *words: str) -> Parsing[str]:
        """The word that stands at `offset`, or an empty string."""
        while True:
            for word in words:
                if self.text.startswith(word, offset):
                    return word
            if self.ended or not self.ends_within(offset, *words):
                return ""
            yield

    def ends_within(self, offset: int, *words: str) -> bool:
        """Whether all that has arrived from `offset` on is the beginning of one of the words."""
        left = len(self.text) - offset
        return any(left < len(word) and word.startswith(self.text[offset:]) for word in words)

    def span(self, offset: int, run: re.Pattern[str], longest: int) -> Parsing[int]:
        """Where a run of a class of characters ends."""
        limit = offset + longest
        while True:
            found = run.match(self.text, offset, limit)
            offset = found.end() if found else offset
            if offset < len(self.text) or offset == limit or self.ended:
                return offset
            yield

    def find(self, char: str, offset: int) -> Parsing[int]:
        """Where the character next stands, or -1 if the text ends first."""
        while (found := self.text.find(char, offset)) < 0 and not self.ended:
            offset = max(offset, len(self.text))
            yield
        return found

    def blank(self, offset: int) -> Parsing[int]:
        return self.span(offset, _BLANK, _MAX_BLANK)

    def follows(self, offset: int, *words: str) -> Parsing[int]:
        """Where the words end if they come in this order, each after any whitespace, or else 0."""
        for word in words:
            offset = yield from self.blank(offset)
            if not (yield from self.match(offset, word)):
                return 0
            offset += len(word)
        return offset

    def skip(self, word: str) -> Parsing[bool]:
        """Takes the word and the whitespace before it, if it comes next, or what a cut left."""
        end = yield from self.follows(0, word)
        if not end and self.cut and word.startswith(self.text.lstrip()):
            self.take(len(self.text))
        self.take(end)
        return end > 0

    def skip_blank(self) -> Parsing[str]:
        """Takes all whitespace, and returns the next character."""
        while end := (yield from self.blank(0)):
            self.take(end)
        return self.text[:1]

    def copy_until(self, stop: re.Pattern[str], sink: Sink) -> Parsing[str]:
        """Passes text on up to a character of a class, and returns that one without taking it."""
        while True:
            found = stop.search(self.text)
            if text := self.take(found.start() if found else len(self.text)):
                sink(text)
            if found or self.ended:
                return self.text[:1]
            yield

    def copy_rest(self, sink: Sink) -> Parsing[str]:
        return self.copy_until(_NO_CHARACTER, sink)


@dataclass
class FormatParser:
    """Reads the calls of one format."""

    _buffer: TextBuffer
    _tools: ToolSchemas
    _emit: Callable[[Event], None]
