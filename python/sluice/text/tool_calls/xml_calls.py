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
from collections.abc import Collection

from sluice.text.events import CallArguments, CallStart, Text
from sluice.text.schema import declared_names
from sluice.text.tool_calls.buffer import FormatParser, Parsing
from sluice.text.tool_calls.formats import (
    FUNCTION_END,
    FUNCTION_START,
    PARAMETER_END,
    PARAMETER_START,
    XML,
    to_json,
)
from sluice.text.tool_calls.json_stream import copy_json
from sluice.text.tool_calls.values import ValueType, ValueWriter
from sluice.text.tool_calls.xml_tags import Kind, find_tag, peek_next_tag, peek_tag
from sluice.text.tool_calls.xml_values import ValueReader, closes_markup

_TAG_START = re.compile("<")
_ENDS_FUNCTION = (FUNCTION_END, XML.closer, XML.opener, FUNCTION_START)


class XmlToolParser(FormatParser):
    def begins_without_opener(self) -> Parsing[bool]:
        """The model sometimes leaves the opener out, and goes straight to a tool that it has."""
        if not (yield from self._buffer.match(0, FUNCTION_START)):
            return False
        tag = yield from peek_tag(self._buffer, 0)
        return bool(tag and tag.is_usual and tag.name in self._tools)

    def read(self, opener: str) -> Parsing[bool]:
        """Reads the call that begins here. If none does, takes nothing."""
        buffer = self._buffer
        function = yield from peek_next_tag(buffer, len(opener))
        if not function or function.kind is not Kind.FUNCTION or not function.name:
            return False
        body = yield from buffer.blank(function.end)
        if not opener and not (yield from buffer.match(body, PARAMETER_START, FUNCTION_END)):
            return False
        buffer.take(function.end)
        self._emit(CallStart(function.name))
        if (yield from buffer.follows(0, "{", '"')):
            yield from copy_json(buffer, self._write, in_call=True)
        else:
            yield from self._read_parameters(function.name)
        while (yield from buffer.skip(FUNCTION_END)) or (yield from buffer.skip(XML.closer)):
            pass
        return True

    def _read_parameters(self, tool: str) -> Parsing[None]:
        buffer, schema = self._buffer, self._tools.get(tool, {})
        unseen = declared_names(schema)
        names = {tool, *unseen}
        stray: list[str] = []
        separator = ""
        self._write("{")
        while (yield from buffer.copy_until(_TAG_START, stray.append)):
            if (yield from buffer.match(0, *_ENDS_FUNCTION)):
                break
            key = yield from self._take_key(unseen)
            if key:
                unseen.discard(key)
                names.add(key)
                self._write(f"{separator}{to_json(key)}: ")
                separator = ", "
                value = ValueWriter(key, ValueType.of(schema, key), self._write)
                has_ended = yield from ValueReader(buffer, names, unseen).read(value.push)
                value.close(cut=not has_ended)
            elif (tag := (yield from peek_tag(buffer, 0))) and closes_markup(tag, names):
                buffer.take(tag.end)
            elif buffer.cut and buffer.ends_within(
                0, PARAMETER_START, PARAMETER_END, *_ENDS_FUNCTION
            ):
                buffer.take(len(buffer.text))
            else:
                stray.append(buffer.take(1))
        if buffer.text or not buffer.cut:
            self._write("}")
        if text := "".join(stray).strip():
            self._emit(Text(text))

    def _take_key(self, unseen: Collection[str]) -> Parsing[str]:
        """Takes the tag that opens a parameter, which the model may write as <KEY>."""
        buffer = self._buffer
        tag = yield from peek_tag(buffer, 0)
        if tag and tag.kind is Kind.PARAMETER and tag.name:
            buffer.take(tag.end)
            return tag.name
        element = yield from buffer.match(0, *(f"<{key}>" for key in unseen))
        closer = (yield from find_tag(buffer, 0)) if element else None
        if closer and closer.text in (f"</{element[1:]}", PARAMETER_END):
            return buffer.take(len(element))[1:-1]
        return ""

    def _write(self, text: str) -> None:
        self._emit(CallArguments(text))
