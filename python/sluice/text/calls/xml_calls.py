"""Qwen3.5's calls. They look like XML, but nothing in a value is escaped.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from sluice.text.calls.formats import (
    FUNCTION_END,
    FUNCTION_START,
    PARAMETER_END,
    PARAMETER_START,
    XML,
    to_json,
)
from sluice.text.calls.reader import Reader, Waiting
from sluice.text.calls.values import ValueType, ValueWriter
from sluice.text.events import CallArguments, CallStart, Event, Text
from sluice.text.schema import TooComplexError, branches

NAME = re.compile(r"[^<>\n]*")
LONGEST_NAME = 256

_TAG_START = re.compile("<")
_MAY_END_VALUE = re.compile("[<\n]")
_ENDS_FUNCTION = (FUNCTION_END, XML.closer, XML.opener, FUNCTION_START)


class XmlCalls:
    def __init__(
        self, reader: Reader, tools: Mapping[str, Mapping[str, Any]], emit: Callable[[Event], None]
    ) -> None:
        self._reader = reader
        self._tools = tools
        self._emit = emit

    def read(self) -> Waiting[bool]:
        """Reads the call that begins here. If none does, takes nothing."""
        reader = self._reader
        opener = yield from reader.match(0, XML.opener)
        start = yield from reader.blank(len(opener))
        name, end = yield from self._named_tag(start, FUNCTION_START)
        name = name.strip()
        if not name:
            return False
        if not opener:  # the model sometimes leaves it out, so ask for other signs
            body = yield from reader.blank(end)
            has_body = yield from reader.match(body, PARAMETER_START, FUNCTION_END)
            if name not in self._tools or not has_body:
                return False
        reader.take(end)
        self._emit(CallStart(name))
        yield from self._read_arguments(self._tools.get(name, {}))
        yield from reader.skip(XML.closer)
        return True

    def _read_arguments(self, schema: Mapping[str, Any]) -> Waiting[None]:
        reader = self._reader
        unseen = _declared_names(schema)
        stray: list[str] = []
        separator = ""
        self._write("{")
        while (yield from reader.copy_until(_TAG_START, stray.append)):
            key, end = yield from self._named_tag(0, PARAMETER_START)
            if key:
                reader.take(end)
                unseen.discard(key)
                self._write(f"{separator}{to_json(key)}: ")
                separator = ", "
                value = ValueWriter(key, ValueType.of(schema, key), self._write)
                yield from self._read_value(value, unseen)
            elif (yield from reader.match(0, *_ENDS_FUNCTION)):
                break
            elif reader.cut and reader.ends_within(0, PARAMETER_START, *_ENDS_FUNCTION):
                reader.take(len(reader.text))
            elif not (yield from reader.skip(PARAMETER_END)):
                stray.append(reader.take(1))
        if reader.text or not reader.cut:
            self._write("}")
        yield from reader.skip(FUNCTION_END)
        if text := "".join(stray).strip():
            self._emit(Text(text))

    def _read_value(self, value: ValueWriter, unseen: Collection[str]) -> Waiting[None]:
        """One newline at each end is framing."""
        reader = self._reader
        reader.take(len((yield from reader.match(0, "\n"))))
        while char := (yield from reader.copy_until(_MAY_END_VALUE, value.push)):
            end = yield from self._value_end(1 if char == "\n" else 0, unseen)
            if end is not None:
                reader.take(end)
                value.close(cut=False)
                return
            value.push(reader.take(1))
        value.close(cut=reader.cut)

    def _value_end(self, start: int, unseen: Collection[str]) -> Waiting[int | None]:
        """How much to take if the value ends at the tag at `start`. A value may mention tags."""
        reader = self._reader
        tag = yield from reader.match(start, PARAMETER_END, FUNCTION_END, PARAMETER_START)
        end = start + len(tag)
        begins_line = start > 0
        if tag == PARAMETER_END:
            followers = [PARAMETER_START, FUNCTION_END, XML.closer] + [tag] * begins_line
            after = yield from reader.blank(end)
            is_followed = yield from reader.match(after, *followers)
            return end if is_followed or reader.ends_within(after, *followers) else None
        # The others end a value whose closing tag the model forgot.
        if tag == FUNCTION_END and (yield from reader.follows(end, XML.closer)):
            return start
        if tag == PARAMETER_START and begins_line:
            key, _ = yield from self._named_tag(start, tag)
            return start if key in unseen else None
        return None

    def _named_tag(self, offset: int, tag: str) -> Waiting[tuple[str, int]]:
        """The name in `<tag=NAME>` and where that ends. The name is empty if it is not there."""
        reader = self._reader
        if (yield from reader.match(offset, tag)):
            start = offset + len(tag)
            end = yield from reader.span(start, NAME, LONGEST_NAME)
            if (yield from reader.char(end)) == ">":
                return reader.text[start:end], end + 1
        return "", offset

    def _write(self, text: str) -> None:
        self._emit(CallArguments(text))


def _declared_names(schema: Mapping[str, Any]) -> set[str]:
    try:
        return {name for branch in branches(schema, schema) for name in branch.property_names()}
    except TooComplexError:
        return set()
