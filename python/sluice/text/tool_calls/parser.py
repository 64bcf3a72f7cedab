"""Finds the tool calls in text that arrives in pieces."""

import re

from sluice.text.events import Event, Text
from sluice.text.tool_calls.buffer import Parsing, TextBuffer
from sluice.text.tool_calls.formats import FUNCTION_START, CallFormat, ToolSchemas
from sluice.text.tool_calls.json_calls import JsonToolParser
from sluice.text.tool_calls.markdown import Markdown
from sluice.text.tool_calls.xml_calls import XmlToolParser

_TAG_START = re.compile("<")


class ToolParser:
    """Works on text, so a tag may be one token or be spelled in several.

    All that is not a call comes out as `Text`, unchanged.
    """

    def __init__(self, call_format: CallFormat, tools: ToolSchemas, prefill: str = "") -> None:
        """`prefill` is the part of the text that stands in the prompt."""
        # The parser has no reference to this object, so it is freed without a collection.
        self._scan = _ParserState(call_format, tools, prefill)
        self._parser = self._scan.run()

    def push(self, text: str) -> list[Event]:
        self._scan.buffer.feed(text, self._parser)
        return self._take_events()

    def finish(self, *, cut: bool) -> list[Event]:
        self._scan.buffer.end(self._parser, cut=cut)
        return self._take_events()

    def opening(self) -> str | None:
        """The text after the opener of a call that has opened, and is not yet read any further."""
        scan = self._scan
        if scan.opener is None or scan.buffer.position != scan.opener_position:
            return None
        return scan.buffer.text[len(scan.opener) :]

    def _take_events(self) -> list[Event]:
        events = self._scan.events.copy()
        self._scan.events.clear()
        return events


class _ParserState:
    def __init__(self, call_format: CallFormat, tools: ToolSchemas, prefill: str) -> None:
        self.buffer = TextBuffer()
        self.events: list[Event] = []
        self.opener: str | None = None  # empty where the model left it out
        self.opener_position = 0
        self._format = call_format
        self._markdown = Markdown()
        self._markdown.push(prefill)
        self._is_continuation = bool(prefill.strip())
        self._xml = XmlToolParser(self.buffer, tools, self.events.append)
        self._json = JsonToolParser(self.buffer, tools, self.events.append)

    def run(self) -> Parsing[None]:
        buffer = self.buffer
        if not self._format.opener:
            while not self._is_continuation and (yield from self._json.read_bare()):
                pass
            yield from buffer.copy_rest(self._show)
        while (yield from buffer.copy_until(_TAG_START, self._show)):
            opener = yield from buffer.match(0, *self._format.openers)
            is_bare = self._format.is_xml and (yield from self._xml.begins_without_opener())
            if not opener and not is_bare:
                self._show(buffer.take(1))
            elif self._markdown.is_quoting():
                # With its function, which would otherwise pass for a call that lacks an opener.
                end = yield from buffer.follows(len(opener), FUNCTION_START)
                self._show(buffer.take(end or len(opener)))
            else:
                yield from self._read_calls(opener)

    def _read_calls(self, opener: str) -> Parsing[None]:
        """A model that knows one format sometimes writes the other."""
        self.opener, self.opener_position = opener, self.buffer.position
        if (yield from self._xml.read(opener)) or (yield from self._json.read(opener)):
            self._markdown = Markdown()
        else:
            self._show(self.buffer.take(len(opener) or 1))

    def _show(self, text: str) -> None:
        self._markdown.push(text)
        self.events.append(Text(text))
