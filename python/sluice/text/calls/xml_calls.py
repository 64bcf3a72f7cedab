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
from sluice.text.calls.json_stream import copy_json
from sluice.text.calls.reader import Reader, Waiting
from sluice.text.calls.values import ValueType, ValueWriter
from sluice.text.calls.xml_tags import Kind, find_tag, peek_next_tag, peek_tag
from sluice.text.calls.xml_values import ValueReader, closes_markup
from sluice.text.events import CallArguments, CallStart, Event, Text
from sluice.text.schema import declared_names

_TAG_START = re.compile("<")
_ENDS_FUNCTION = (FUNCTION_END, XML.closer, XML.opener, FUNCTION_START)


class XmlCalls:
    def __init__(
        self, reader: Reader, tools: Mapping[str, Mapping[str, Any]], emit: Callable[[Event], None]
    ) -> None:
        self._reader = reader
        self._tools = tools
        self._emit = emit

    def begins_without_opener(self) -> Waiting[bool]:
        """The model sometimes leaves the opener out, and goes straight to a tool that it has."""
        if not (yield from self._reader.match(0, FUNCTION_START)):
            return False
        tag = yield from peek_tag(self._reader, 0)
        return bool(tag and tag.is_usual and tag.name in self._tools)

    def read(self, opener: str) -> Waiting[bool]:
        """Reads the call that begins here. If none does, takes nothing."""
        reader = self._reader
        function = yield from peek_next_tag(reader, len(opener))
        if not function or function.kind is not Kind.FUNCTION or not function.name:
            return False
        body = yield from reader.blank(function.end)
        if not opener and not (yield from reader.match(body, PARAMETER_START, FUNCTION_END)):
            return False
        reader.take(function.end)
        self._emit(CallStart(function.name))
        if (yield from reader.follows(0, "{", '"')):
            yield from copy_json(reader, self._write, in_call=True)
        else:
            yield from self._read_parameters(function.name)
        while (yield from reader.skip(FUNCTION_END)) or (yield from reader.skip(XML.closer)):
            pass
        return True

    def _read_parameters(self, tool: str) -> Waiting[None]:
        reader, schema = self._reader, self._tools.get(tool, {})
        unseen = declared_names(schema)
        names = {tool, *unseen}
        stray: list[str] = []
        separator = ""
        self._write("{")
        while (yield from reader.copy_until(_TAG_START, stray.append)):
            if (yield from reader.match(0, *_ENDS_FUNCTION)):
                break
            key = yield from self._take_key(unseen)
            if key:
                unseen.discard(key)
                names.add(key)
                self._write(f"{separator}{to_json(key)}: ")
                separator = ", "
                value = ValueWriter(key, ValueType.of(schema, key), self._write)
                has_ended = yield from ValueReader(reader, names, unseen).read(value.push)
                value.close(cut=not has_ended)
            elif (tag := (yield from peek_tag(reader, 0))) and closes_markup(tag, names):
                reader.take(tag.end)
            elif reader.cut and reader.ends_within(
                0, PARAMETER_START, PARAMETER_END, *_ENDS_FUNCTION
            ):
                reader.take(len(reader.text))
            else:
                stray.append(reader.take(1))
        if reader.text or not reader.cut:
            self._write("}")
        if text := "".join(stray).strip():
            self._emit(Text(text))

    def _take_key(self, unseen: Collection[str]) -> Waiting[str]:
        """Takes the tag that opens a parameter, which the model may write as <KEY>."""
        reader = self._reader
        tag = yield from peek_tag(reader, 0)
        if tag and tag.kind is Kind.PARAMETER and tag.name:
            reader.take(tag.end)
            return tag.name
        element = yield from reader.match(0, *(f"<{key}>" for key in unseen))
        closer = (yield from find_tag(reader, 0)) if element else None
        if closer and closer.text in (f"</{element[1:]}", PARAMETER_END):
            return reader.take(len(element))[1:-1]
        return ""

    def _write(self, text: str) -> None:
        self._emit(CallArguments(text))
