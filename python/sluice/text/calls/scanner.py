"""Finds the tool calls in text that arrives in pieces."""

import re
from collections.abc import Mapping
from typing import Any

from sluice.text.calls.formats import CallFormat
from sluice.text.calls.json_calls import JsonCalls
from sluice.text.calls.reader import Reader, Waiting
from sluice.text.calls.xml_calls import XmlCalls
from sluice.text.events import Event, Text

_TAG_START = re.compile("<")


class CallScanner:
    """Works on text, so a tag may be one token or be spelled in several.

    All that is not a call comes out as `Text`, unchanged.
    """

    def __init__(self, call_format: CallFormat, tools: Mapping[str, Mapping[str, Any]]) -> None:
        self._events: list[Event] = []
        self._reader = Reader()
        # The parser has no reference to this object, so it is freed without a collection.
        calls = (
            XmlCalls(self._reader, tools, self._events.append)
            if call_format.is_xml
            else JsonCalls(self._reader, call_format, tools, self._events.append)
        )
        self._parser = _scan(self._reader, calls, self._events, is_tagged=bool(call_format.opener))

    def push(self, text: str) -> list[Event]:
        self._reader.feed(text, self._parser)
        return self._take_events()

    def finish(self, *, cut: bool) -> list[Event]:
        self._reader.end(self._parser, cut=cut)
        return self._take_events()

    def _take_events(self) -> list[Event]:
        events = self._events.copy()
        self._events.clear()
        return events


def _scan(
    reader: Reader, calls: XmlCalls | JsonCalls, events: list[Event], *, is_tagged: bool
) -> Waiting[None]:
    def show(text: str) -> None:
        events.append(Text(text))

    if not is_tagged:
        while (yield from calls.read()):
            pass
        yield from reader.copy_rest(show)
    while (yield from reader.copy_until(_TAG_START, show)):
        if not (yield from calls.read()):
            show(reader.take(1))
