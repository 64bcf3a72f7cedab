"""Finds where a raw value ends. Nothing in it is escaped, so it may mention tags or quote calls.

A value that is properly closed is taken verbatim. One that is not ends before the first tag that
was meant to close it. To tell the two apart, the text from such a tag on is held back.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from sluice.text.tool_calls.buffer import Parsing, Sink, TextBuffer
from sluice.text.tool_calls.formats import FUNCTION_END, PARAMETER_END, PARAMETER_START, XML
from sluice.text.tool_calls.xml_tags import Kind, Tag, find_tag, peek_next_tag, peek_tag

_MAY_END_VALUE = re.compile("[<\n]")
_SPACES = re.compile(r"[ \t\r]*")
_MARKUP_NAME = re.compile(r"param.*|arg(ument)?s?|value|string|functions?|tool_calls?|invoke")
_FOLLOWERS = (PARAMETER_START, FUNCTION_END, XML.closer)


def closes_markup(tag: Tag, names: Collection[str]) -> bool:
    """Whether a closer names a part of the call: the tool, a parameter, or markup of any kind."""
    return tag.kind is Kind.CLOSER and (tag.name in names or bool(_MARKUP_NAME.fullmatch(tag.name)))


@dataclass(frozen=True)
class _End:
    offset: int | None  # None if a length limit came first
    is_proper: bool = False


class ValueReader:
    """For one value, whose opening tag has been taken. The closing one is left."""

    def __init__(self, buffer: TextBuffer, names: Collection[str], unseen: Collection[str]) -> None:
        """`names` are the tool's and its parameters'; `unseen` are the parameters yet to come."""
        self._buffer = buffer
        self._names = names
        self._unseen = unseen
        self._is_framed = False  # its tags have lines of their own
        self._pieces: list[str] = []

    def read(self, write: Sink) -> Parsing[bool]:
        """Returns whether the value ended. One newline at each end is framing."""
        buffer = self._buffer

        def keep(text: str) -> None:
            self._pieces.append(text)
            write(text)

        self._is_framed = bool(buffer.take(len((yield from buffer.match(0, "\n")))))
        while char := (yield from buffer.copy_until(_MAY_END_VALUE, keep)):
            start = 1 if char == "\n" else 0
            if not (yield from self._may_end_at(start)):
                keep(buffer.take(1))
                continue
            end = yield from self._find_end(skips_quotes=True)
            if end.offset is None:
                keep(buffer.take(len(buffer.text)))
                return False
            if not end.is_proper:
                end = yield from self._find_end(skips_quotes=False)
            write(buffer.take(end.offset or 0).removesuffix("\n"))
            return True
        return not buffer.cut

    def _may_end_at(self, offset: int) -> Parsing[bool]:
        tag = yield from peek_tag(self._buffer, offset)
        if tag is None:
            return not (yield from self._buffer.char(offset))
        is_other_closer = tag.kind is Kind.CLOSER and tag.text != PARAMETER_END
        return not is_other_closer or (yield from self._is_typo(tag))

    def _find_end(self, *, skips_quotes: bool) -> Parsing[_End]:
        """With `skips_quotes`, the calls and parameters that open in the value must close in it."""
        buffer = self._buffer
        typo: Tag | None = None  # the first tag that the model may have meant to close it with
        calls = parameters = offset = 0
        while tag := (yield from find_tag(buffer, offset)):
            offset = tag.end
            if tag.kind is Kind.FUNCTION:
                calls += skips_quotes and (yield from self._has_body(tag))
            elif calls:
                calls -= tag.text == FUNCTION_END
            elif (yield from self._begins_next(tag, typo, skips_quotes=skips_quotes)):
                return _End((typo or tag).start)
            elif tag.kind is Kind.PARAMETER:
                parameters += skips_quotes
            elif tag.text == PARAMETER_END and parameters:
                parameters -= 1
            elif tag.text == PARAMETER_END and (yield from self._is_followed(tag)):
                return _End(tag.start, is_proper=True)
            elif not typo and (yield from self._is_typo(tag)):
                typo = tag
                if not skips_quotes and (yield from self._precedes_element(tag)):
                    break
        if buffer.cut and skips_quotes:
            return _End(None)
        return _End(typo.start if typo else len(buffer.text))

    def _has_body(self, function: Tag) -> Parsing[bool]:
        tag = yield from peek_next_tag(self._buffer, function.end)
        return tag is not None and (tag.kind is Kind.PARAMETER or tag.text == FUNCTION_END)

    def _begins_next(self, tag: Tag, typo: Tag | None, *, skips_quotes: bool) -> Parsing[bool]:
        """Whether the next parameter or call begins here, though the value was not closed."""
        buffer = self._buffer
        if tag.kind is Kind.CALL and not skips_quotes and (typo or self._is_in_place(tag)):
            function = yield from peek_next_tag(buffer, tag.end)
            return function is not None and function.kind is Kind.FUNCTION
        if tag.kind is not Kind.PARAMETER or not tag.name:
            return False
        if typo:
            return tag.name in self._unseen or (yield from buffer.blank(typo.end)) == tag.start
        return tag.name in self._unseen and tag.is_usual and self._is_in_place(tag)

    def _is_followed(self, closer: Tag) -> Parsing[bool]:
        """By what can follow a value. The closer may be doubled."""
        buffer = self._buffer
        followers = [*_FOLLOWERS, PARAMETER_END] if self._begins_line(closer) else _FOLLOWERS
        after = yield from buffer.blank(closer.end)
        return bool((yield from buffer.match(after, *followers))) or buffer.ends_within(
            after, *followers
        )

    def _is_typo(self, tag: Tag) -> Parsing[bool]:
        """A closer of the call's markup that ends or begins its line, and closes nothing else."""
        if not closes_markup(tag, self._names):
            return False
        after = yield from self._buffer.span(tag.end, _SPACES, 64)
        if not self._is_in_place(tag) and (yield from self._buffer.char(after)) not in "\n<":
            return False
        if tag.text in (PARAMETER_END, FUNCTION_END, XML.closer):
            return True
        value = "".join(self._pieces) + self._buffer.text[: tag.start]
        return value.count(f"<{tag.name}") <= value.count(f"</{tag.name}")

    def _precedes_element(self, closer: Tag) -> Parsing[bool]:
        """Whether the next parameter follows, written as <KEY>."""
        after = yield from self._buffer.blank(closer.end)
        return bool((yield from self._buffer.match(after, *(f"<{key}>" for key in self._unseen))))

    def _is_in_place(self, tag: Tag) -> bool:
        return self._begins_line(tag) or not self._is_framed

    def _begins_line(self, tag: Tag) -> bool:
        if tag.start:
            return self._buffer.text[tag.start - 1] == "\n"
        return self._is_framed and not self._pieces
