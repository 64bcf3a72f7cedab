"""Calls of the form {"name": NAME, "arguments": {...}}: between tags, in a list, or bare."""

import json
import re
from typing import Any

from sluice.text.events import CallArguments, CallStart, Text
from sluice.text.schema import declared_names
from sluice.text.tool_calls.buffer import FormatParser, Parsing
from sluice.text.tool_calls.formats import TAGGED_JSON
from sluice.text.tool_calls.json_stream import copy_json, copy_string, take_scalar

NAME = re.compile(r'[^"\\\x00-\x1f]*')
MAX_NAME_LENGTH = 256

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "params", "input")
_LABEL_KEYS = {"type", "id"}
_QUOTES = re.compile("[\"']?")
_KEY = re.compile(r"[\w.-]*")
# Models miscount their brackets, and write whichever closer they were trained on.
_CLOSERS = ("}", "]", ")", TAGGED_JSON.closer, "<|/tool_call|>")


class JsonToolParser(FormatParser):
    def read_bare(self) -> Parsing[bool]:
        """With no opener, only the usual form and a known name tell a call from an answer."""
        name, end = yield from self._header(0)
        if name in self._tools:
            yield from self._stream(name, end)
        return name in self._tools

    def read(self, opener: str) -> Parsing[bool]:
        """Reads the JSON object, or list of them, after the opener. Takes nothing else."""
        buffer = self._buffer
        start = (yield from buffer.follows(len(opener), "[")) or len(opener)
        if not (yield from buffer.follows(start, "{")):
            return False
        while (yield from self._read_call(start)):
            yield from self._skip_closers()
            start = yield from buffer.follows(0, ",")
            if not (yield from self._key(start, "{"))[0]:
                if start and (yield from buffer.follows(start, "]")):
                    buffer.take(start)
                    yield from self._skip_closers()
                break
        return True

    def _read_call(self, start: int) -> Parsing[bool]:
        """If the object at `start` is no call, it comes out as text, with all that precedes it."""
        buffer = self._buffer
        name, end = yield from self._header(start)
        if name:
            yield from self._stream(name, end)
            return True
        with buffer.recording() as written:
            members = yield from self._read_members(start)
        after = yield from buffer.blank(0)
        is_closed = yield from buffer.match(after, *_CLOSERS)
        is_whole = is_closed or not (buffer.cut or (yield from buffer.char(after)))
        call = self._as_call(members) if is_whole else None
        if call is None:
            self._emit(Text("".join(written)))
            return False
        self._emit(CallStart(call[0]))
        self._emit(CallArguments(call[1]))
        return True

    def _header(self, offset: int) -> Parsing[tuple[str, int]]:
        """The name of a call in the usual order, and where its arguments begin."""
        buffer = self._buffer
        if start := (yield from buffer.follows(offset, "{", '"name"', ":", '"')):
            end = yield from buffer.span(start, NAME, MAX_NAME_LENGTH)
            for key in _ARGUMENT_KEYS:
                if brace := (yield from buffer.follows(end, '"', ",", f'"{key}"', ":", "{")):
                    return buffer.text[start:end], brace - 1
        return "", offset

    def _stream(self, name: str, arguments_start: int) -> Parsing[None]:
        buffer = self._buffer
        buffer.take(arguments_start)
        self._emit(CallStart(name))
        yield from copy_json(buffer, lambda text: self._emit(CallArguments(text)), in_call=True)
        while True:
            key, end = yield from self._key(0, ",")
            if key not in _LABEL_KEYS:
                break
            buffer.take(end)
            yield from self._read_value()
        yield from buffer.skip("}")

    def _read_members(self, start: int) -> Parsing[dict[str, Any]]:
        """Of the object at `start`, up to its closing brace or a fault. Empty if one is invalid."""
        members: dict[str, Any] = {}
        key, end = yield from self._key(start, "{")
        if not key:
            self._buffer.take(start)
        while key:
            self._buffer.take(end)
            try:
                members[key] = json.loads((yield from self._read_value()))
            except ValueError:
                return {}
            for separator in ((",",), ("}", ","), ()):  # also a brace too many, or no comma
                key, end = yield from self._key(0, *separator)
                if key:
                    break
        return members

    def _key(self, offset: int, *before: str) -> Parsing[tuple[str, int]]:
        """The key that follows these marks, and where its colon ends."""
        buffer = self._buffer
        if before and not (offset := (yield from buffer.follows(offset, *before))):
            return "", 0
        opening = yield from buffer.blank(offset)
        start = yield from buffer.span(opening, _QUOTES, 1)
        end = yield from buffer.span(start, _KEY, MAX_NAME_LENGTH)
        closing = yield from buffer.span(end, _QUOTES, 1)
        colon = yield from buffer.follows(closing, ":")
        is_key = colon and (before or start > opening)
        return (buffer.text[start:end], colon) if is_key else ("", 0)

    def _read_value(self) -> Parsing[str]:
        """As JSON, or empty."""
        buffer = self._buffer
        pieces: list[str] = []
        char = yield from buffer.skip_blank()
        if char in ("{", "["):
            yield from copy_json(buffer, pieces.append, in_call=True)
        elif char in ('"', "'"):
            yield from copy_string(buffer, pieces.append, in_call=True)
        else:
            pieces.append((yield from take_scalar(buffer)))
        return "".join(pieces)

    def _skip_closers(self) -> Parsing[None]:
        buffer = self._buffer
        while True:
            start = yield from buffer.blank(0)
            if closer := (yield from buffer.match(start, *_CLOSERS)):
                buffer.take(start + len(closer))
                continue
            if buffer.cut and buffer.ends_within(start, *_CLOSERS):
                buffer.take(len(buffer.text))
            return

    def _as_call(self, members: dict[str, Any]) -> tuple[str, str] | None:
        """The name and the arguments, if the members leave no doubt and nothing else is in them."""
        members = {key: value for key, value in members.items() if key not in _LABEL_KEYS}
        if members.keys() == {"function"} and isinstance(members["function"], dict):
            members = members["function"]
        name = self._take_name(members)
        key = next((key for key in _ARGUMENT_KEYS if members.keys() == {key}), None)
        try:
            arguments = members if key is None else members[key] or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if not isinstance(arguments, dict):
                return None
            if key is None:  # the arguments stand beside the name
                name = name if arguments.keys() <= self._declared(name) else ""
            elif not name:
                name = self._implied_name(arguments)
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            (name + text).encode()  # half a surrogate pair could not be sent
        except (ValueError, RecursionError):
            return None
        return (name, text) if name else None

    def _take_name(self, members: dict[str, Any]) -> str:
        """The member "name", or else one that holds a tool's name."""
        texts = {key: value for key, value in members.items() if isinstance(value, str)}
        naming = [key for key, text in texts.items() if text in self._tools]
        key = "name" if "name" in texts else next(iter(naming), None)
        return "" if key is None else str(members.pop(key))

    def _implied_name(self, arguments: dict[str, Any]) -> str:
        """A name that a missing brace put among the arguments, or the one tool that takes them."""
        name = arguments.get("name")
        if isinstance(name, str) and name in self._tools and "name" not in self._declared(name):
            return str(arguments.pop("name"))
        takers = [name for name in self._tools if arguments.keys() <= self._declared(name)]
        return takers[0] if arguments and len(takers) == 1 else ""

    def _declared(self, name: str) -> set[str]:
        return declared_names(self._tools.get(name, {}))
