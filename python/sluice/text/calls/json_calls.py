"""Calls of the form {"name": NAME, "arguments": {...}}: between tags, in a list, or bare."""

import json
import re
from collections.abc import Callable, Collection

from sluice.text.calls.formats import CallFormat
from sluice.text.calls.json_stream import copy_json
from sluice.text.calls.reader import Reader, Waiting
from sluice.text.events import CallArguments, CallStart, Event, Text

NAME = re.compile(r'[^"\\\x00-\x1f]*')
LONGEST_NAME = 256

_ARGUMENT_KEYS = ("arguments", "parameters")
_TAG_START = re.compile("<")


class JsonCalls:
    def __init__(
        self,
        reader: Reader,
        call_format: CallFormat,
        tools: Collection[str],
        emit: Callable[[Event], None],
    ) -> None:
        self._reader = reader
        self._format = call_format
        self._tools = tools
        self._emit = emit

    def read(self) -> Waiting[bool]:
        """Reads the calls that begin here. If nothing like one does, takes nothing."""
        reader = self._reader
        if not self._format.opener:
            name, end = yield from self._header(0)
            if name in self._tools:
                yield from self._stream(name, end)
            return name in self._tools

        opener = yield from reader.match(0, self._format.opener, *self._format.other_openers)
        if not opener:
            return False
        list_start = yield from reader.follows(len(opener), "[")
        start = list_start or len(opener)
        if not (yield from reader.follows(start, "{")):
            return False
        name, end = yield from self._header(start)
        if not name:
            yield from self._read_whole(opener)
            return True
        while name:
            yield from self._stream(name, end)
            comma = yield from reader.follows(0, ",")
            name, end = yield from self._header(comma)
        if list_start:
            yield from reader.skip("]")
        if self._format.closer:
            yield from reader.skip(self._format.closer)
        return True

    def _header(self, offset: int) -> Waiting[tuple[str, int]]:
        """The name of a call in the usual order, and where its arguments begin."""
        reader = self._reader
        if start := (yield from reader.follows(offset, "{", '"name"', ":", '"')):
            end = yield from reader.span(start, NAME, LONGEST_NAME)
            for key in _ARGUMENT_KEYS:
                if brace := (yield from reader.follows(end, '"', ",", f'"{key}"', ":", "{")):
                    return reader.text[start:end], brace - 1
        return "", offset

    def _stream(self, name: str, arguments_start: int) -> Waiting[None]:
        self._reader.take(arguments_start)
        self._emit(CallStart(name))
        if (yield from copy_json(self._reader, lambda text: self._emit(CallArguments(text)))):
            yield from self._reader.skip("}")

    def _read_whole(self, opener: str) -> Waiting[None]:
        """Any other shape can only be judged when it is complete."""
        reader, closer = self._reader, self._format.closer
        reader.take(len(opener))
        pieces: list[str] = []
        tag = ""
        while (yield from reader.copy_until(_TAG_START, pieces.append)):
            if tag := (yield from reader.match(0, *self._format.tags)):
                break
            pieces.append(reader.take(1))
        body, ending = "".join(pieces), reader.take(len(closer) if tag == closer else 0)
        for event in _whole_calls(body) or [Text(opener + body + ending)]:
            self._emit(event)


def _whole_calls(text: str) -> list[Event]:
    """Nothing unless all of the text is calls."""
    events: list[Event] = []
    try:
        parsed = json.loads(text, strict=False)
        for call in parsed if isinstance(parsed, list) else [parsed]:
            if not isinstance(call, dict):
                return []
            name = call.pop("name", None)
            arguments = next((call.pop(key) for key in _ARGUMENT_KEYS if key in call), None)
            arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
            if not name or not isinstance(name, str) or not isinstance(arguments, dict | None):
                return []
            if call.keys() - {"type", "id"}:
                return []
            copy = json.dumps(arguments or {}, ensure_ascii=False, allow_nan=False)
            (name + copy).encode()  # half a surrogate pair could not be sent
            events += [CallStart(name), CallArguments(copy)]
    except (ValueError, RecursionError):
        return []
    return events
