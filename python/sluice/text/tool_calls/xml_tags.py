"""The tags of Qwen3.5's calls, as they are meant and as models misspell them."""

import enum
import re
from dataclasses import dataclass

from sluice.text.tool_calls.buffer import Parsing, TextBuffer
from sluice.text.tool_calls.formats import XML

NAME = re.compile(r"[^<>\n]*")
MAX_NAME_LENGTH = 256

# After "<function" or "<parameter".
_NAMING = re.compile(r"""\s*=(.*)|\s+name\s*=\s*(["'][^"']*["']|[\w.-]+)\s*|:?\s+([\w.-]+)|""")
_WORD = re.compile(r"[\w.-]*")


class Kind(enum.Enum):
    CALL = enum.auto()
    FUNCTION = enum.auto()
    PARAMETER = enum.auto()
    CLOSER = enum.auto()


_BEGINNINGS = {
    XML.opener: Kind.CALL,
    "<function": Kind.FUNCTION,
    "<parameter": Kind.PARAMETER,
    "</": Kind.CLOSER,
}


@dataclass(frozen=True)
class Tag:
    kind: Kind
    name: str  # of the function or the parameter, or the first word of a closer
    text: str
    start: int
    end: int

    @property
    def is_usual(self) -> bool:
        """For a function or a parameter: spelled as the template spells it."""
        return self.text.endswith(f"={self.name}>")


def peek_tag(buffer: TextBuffer, start: int) -> Parsing[Tag | None]:
    """The tag that stands at `start`. One that ends its line may lack the last bracket."""
    beginning = yield from buffer.match(start, *_BEGINNINGS)
    if not beginning:
        return None
    kind, end, name = _BEGINNINGS[beginning], start + len(beginning), ""
    if kind is not Kind.CALL:
        inside = end
        end = yield from buffer.span(inside, NAME, MAX_NAME_LENGTH + len(' name=""'))
        body, last = buffer.text[inside:end], (yield from buffer.char(end))
        found = _WORD.match(body) if kind is Kind.CLOSER else _NAMING.fullmatch(body)
        if not found or last not in (">", "\n", "") or (not last and buffer.cut):
            return None
        name = found[found.lastindex or 0].strip().strip("\"'")
        if last == ">":
            end += 1
        elif not name or not _WORD.fullmatch(name if kind is not Kind.CLOSER else body):
            return None
    return Tag(kind, name, buffer.text[start:end], start, end)


def peek_next_tag(buffer: TextBuffer, offset: int) -> Parsing[Tag | None]:
    """The tag that follows `offset` after nothing but whitespace."""
    return (yield from peek_tag(buffer, (yield from buffer.blank(offset))))


def find_tag(buffer: TextBuffer, offset: int) -> Parsing[Tag | None]:
    """The first tag from `offset` on, or None once the text has ended without one."""
    while (start := (yield from buffer.find("<", offset))) >= 0:
        if tag := (yield from peek_tag(buffer, start)):
            return tag
        offset = start + 1
    return None
