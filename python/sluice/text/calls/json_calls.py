"""Calls of the form {"name": NAME, "arguments": {...}}: between tags, in a list, or bare."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from sluice.text.calls.formats import TAGGED_JSON
from sluice.text.calls.json_stream import copy_json, copy_string, take_scalar
from sluice.text.calls.reader import Reader, Waiting
from sluice.text.events import CallArguments, CallStart, Event, Text
from sluice.text.schema import declared_names

NAME = re.compile(r'[^"\\\x00-\x1f]*')
LONGEST_NAME = 256

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "params", "input")
_LABEL_KEYS = {"type", "id"}
_QUOTES = re.compile("[\"']?")
_KEY = re.compile(r"[\w.-]*")
# Models miscount their brackets, and write whichever closer they were trained on.
_CLOSERS = ("}", "]", ")", TAGGED_JSON.closer, "<|/tool_call|>")


class JsonCalls:
    def __init__(
        self, reader: Reader, tools: Mapping[str, Mapping[str, Any]], emit: Callable[[Event], None]
    ) -> None:
        self._reader = reader
        self._tools = tools
        self._emit = emit

    def read_bare(self) -> Waiting[bool]:
        """With no opener, only the usual form and a known name tell a call from an answer."""
        name, end = yield from self._header(0)
        if name in self._tools:
            yield from self._stream(name, end)
        return name in self._tools

    def read(self, opener: str) -> Waiting[bool]:
        """Reads the JSON object, or list of them, after the opener. Takes nothing else."""
        reader = self._reader
        start = (yield from reader.follows(len(opener), "[")) or len(opener)
        if not (yield from reader.follows(start, "{")):
            return False
        while (yield from self._read_call(start)):
            yield from self._skip_closers()
            start = yield from reader.follows(0, ",")
            if not (yield from self._key(start, "{"))[0]:
                if start and (yield from reader.follows(start, "]")):
                    reader.take(start)
                    yield from self._skip_closers()
                break
        return True

    def _read_call(self, start: int) -> Waiting[bool]:
        """If the object at `start` is no call, it comes out as text, with all that precedes it."""
        reader = self._reader
        name, end = yield from self._header(start)
        if name:
            yield from self._stream(name, end)
            return True
        with reader.recording() as written:
            members = yield from self._read_members(start)
        after = yield from reader.blank(0)
        is_closed = yield from reader.match(after, *_CLOSERS)
        is_whole = is_closed or not (reader.cut or (yield from reader.char(after)))
        call = self._as_call(members) if is_whole else None
        if call is None:
            self._emit(Text("".join(written)))
            return False
        self._emit(CallStart(call[0]))
        self._emit(CallArguments(call[1]))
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
        reader = self._reader
        reader.take(arguments_start)
        self._emit(CallStart(name))
        yield from copy_json(reader, lambda text: self._emit(CallArguments(text)), in_call=True)
        while True:
            key, end = yield from self._key(0, ",")
            if key not in _LABEL_KEYS:
                break
            reader.take(end)
            yield from self._read_value()
        yield from reader.skip("}")

    def _read_members(self, start: int) -> Waiting[dict[str, Any]]:
        """Of the object at `start`, up to its closing brace or a fault. Empty if one is invalid."""
        members: dict[str, Any] = {}
        key, end = yield from self._key(start, "{")
        if not key:
            self._reader.take(start)
        while key:
            self._reader.take(end)
            try:
                members[key] = json.loads((yield from self._read_value()))
            except ValueError:
                return {}
            for separator in ((",",), ("}", ","), ()):  # also a brace too many, or no comma
                key, end = yield from self._key(0, *separator)
                if key:
                    break
        return members

    def _key(self, offset: int, *before: str) -> Waiting[tuple[str, int]]:
        """The key that follows these marks, and where its colon ends."""
        reader = self._reader
        if before and not (offset := (yield from reader.follows(offset, *before))):
            return "", 0
        opening = yield from reader.blank(offset)
        start = yield from reader.span(opening, _QUOTES, 1)
        end = yield from reader.span(start, _KEY, LONGEST_NAME)
        closing = yield from reader.span(end, _QUOTES, 1)
        colon = yield from reader.follows(closing, ":")
        is_key = colon and (before or start > opening)
        return (reader.text[start:end], colon) if is_key else ("", 0)

    def _read_value(self) -> Waiting[str]:
        """As JSON, or empty."""
        reader = self._reader
        pieces: list[str] = []
        char = yield from reader.skip_blank()
        if char in ("{", "["):
            yield from copy_json(reader, pieces.append, in_call=True)
        elif char in ('"', "'"):
            yield from copy_string(reader, pieces.append, in_call=True)
        else:
            pieces.append((yield from take_scalar(reader)))
        return "".join(pieces)

    def _skip_closers(self) -> Waiting[None]:
        reader = self._reader
        while True:
            start = yield from reader.blank(0)
            if closer := (yield from reader.match(start, *_CLOSERS)):
                reader.take(start + len(closer))
                continue
            if reader.cut and reader.ends_within(start, *_CLOSERS):
                reader.take(len(reader.text))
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
