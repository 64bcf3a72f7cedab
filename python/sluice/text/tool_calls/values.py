"""Gives the untyped text of an XML parameter the type that the tool's schema asks for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from sluice.text.schema import ALL_TYPES, Budget, TooComplexError, branches, type_of
from sluice.text.tool_calls.buffer import Parsing, Sink, TextBuffer
from sluice.text.tool_calls.formats import to_json
from sluice.text.tool_calls.json_stream import LITERALS, MAX_SCALAR, NUMBER, copy_json, escape

CONTAINERS = {"{": "object", "[": "array"}
_PADDED_INTEGER = re.compile(r"(-?)0{1,20}([0-9]{1,20})")
_NUMERIC = re.compile(r"[-+.0-9eE]*")


@dataclass(frozen=True)
class ValueType:
    types: frozenset[str] = ALL_TYPES
    strings: frozenset[str] = frozenset()
    """Those that an enum lists. They stay strings whatever they look like."""

    @classmethod
    def of(
        cls, parameters: Mapping[str, Any], name: str | None, budget: Budget | None = None
    ) -> Self:
        try:
            schemas = [b.property_schema(name) for b in branches(parameters, parameters, budget)]
            options = branches({"anyOf": schemas}, parameters, budget)
        except TooComplexError:
            return cls()
        types = frozenset(kind for option in options for kind in option.types())
        values = [value for option in options for value in option.values() or ()]
        return cls(types or ALL_TYPES, frozenset(v for v in values if isinstance(v, str)))


class ValueWriter:
    """Takes the text of one value in pieces, and writes its JSON as early as that is certain."""

    def __init__(self, key: str, value_type: ValueType, write: Sink) -> None:
        self._key = key
        self._type = value_type
        self._write = write
        self._pieces: list[str] = []
        self._buffer = TextBuffer()
        self._parser = self._convert()

    def push(self, text: str) -> None:
        self._pieces.append(text)
        self._buffer.feed(text, self._parser)

    def close(self, *, cut: bool) -> None:
        self._buffer.end(self._parser, cut=cut)

    def _convert(self) -> Parsing[None]:
        buffer, types = self._buffer, self._type.types
        if "string" not in types:
            if (yield from buffer.skip_blank()) in CONTAINERS:
                yield from self._stream_container()
            else:
                text = yield from self._whole_text()
                self._write(_lenient_scalar(text.strip()) or self._string(text))
        elif CONTAINERS.get((yield from buffer.char())) in types:
            yield from self._container_or_string()
        elif scalar := (yield from self._exact_scalar()):
            self._write(scalar)
        else:
            self._write('"')
            yield from buffer.copy_rest(lambda text: self._write(escape(text)))
            self._write("" if buffer.cut else '"')

    def _stream_container(self) -> Parsing[None]:
        is_whole = yield from copy_json(self._buffer, self._write)
        if is_whole and not (yield from self._buffer.skip_blank()):
            return
        was_cut_short = self._buffer.cut and not is_whole
        text = yield from self._whole_text()
        if not was_cut_short:
            # What is sent cannot be taken back, but of two equal keys the last counts. The tool
            # then gets what the model wrote, and not a part that looks valid.
            self._write(f", {to_json(self._key)}: {self._string(text)}")

    def _container_or_string(self) -> Parsing[None]:
        copy: list[str] = []
        is_whole = yield from copy_json(self._buffer, copy.append)
        is_whole = is_whole and not (yield from self._buffer.skip_blank())
        text = yield from self._whole_text()
        is_container = is_whole and text not in self._type.strings
        self._write("".join(copy) if is_container else self._string(text))

    def _exact_scalar(self) -> Parsing[str]:
        """Where a string would do too, only the very spelling of another type is taken for it."""
        buffer, types = self._buffer, self._type.types
        words = [word for word, value in LITERALS.items() if type_of(value) in types]
        end = len((yield from buffer.match(0, *words)))
        if not end and "number" in types:
            end = yield from buffer.span(0, _NUMERIC, MAX_SCALAR)
        if not end or (yield from buffer.char(end)) or buffer.text in self._type.strings:
            return ""
        return _scalar(buffer.text)

    def _whole_text(self) -> Parsing[str]:
        yield from self._buffer.copy_rest(lambda _text: None)
        return "".join(self._pieces)

    def _string(self, text: str) -> str:
        return to_json(text)[: -1 if self._buffer.cut else None]


def _scalar(text: str) -> str:
    if text in LITERALS:
        return to_json(LITERALS[text])
    return text if len(text) <= MAX_SCALAR and re.fullmatch(NUMBER, text) else ""


def _lenient_scalar(text: str) -> str:
    if integer := _PADDED_INTEGER.fullmatch(text):
        return integer[1] + integer[2]
    return _scalar(text) or _scalar(text.lower())
