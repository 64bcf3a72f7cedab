"""Copies JSON as a model writes it, and sees to it that the copy is valid."""

import enum
import re

from sluice.text.calls.formats import TAGGED_JSON, to_json
from sluice.text.calls.reader import Reader, Sink, Waiting

NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
# Qwen3.5's template writes Python's spellings, and so does the model.
LITERALS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}

_SCALAR = re.compile(r"[-+.\w]*")
LONGEST_SCALAR = 4000  # Python reads no integer of more than 4300 digits
_HEX = re.compile(r"[0-9a-fA-F]*")
_NEEDS_CARE = re.compile(r"""["'\\\x00-\x1f]""")
_CLOSERS = {"{": "}", "[": "]"}
_MAX_NESTING = 100


class _Next(enum.Enum):
    KEY = enum.auto()
    COLON = enum.auto()
    VALUE = enum.auto()
    COMMA = enum.auto()


def copy_json(reader: Reader, write: Sink) -> Waiting[bool]:
    """Copies the object or array that comes next, and returns whether it was complete.

    Python's spellings, trailing commas and faulty escapes are mended. At any other fault the copy
    is closed and the rest is left unread. Only a cut leaves the copy open.
    """
    closers: list[str] = []
    expected = _Next.VALUE
    comma = ""  # written only once an item follows it
    while char := (yield from reader.skip_blank()):
        may_close = expected in (_Next.KEY, _Next.COMMA) or char == "]"
        if closers and char == closers[-1] and may_close:
            reader.take(1)
            write(closers.pop())
            if not closers:
                return True
            expected = _Next.COMMA
        elif expected is _Next.COMMA and char == ",":
            reader.take(1)
            comma, expected = ", ", _Next.KEY if closers[-1] == "}" else _Next.VALUE
            continue
        elif expected is _Next.COLON and char == ":":
            write(reader.take(1) + " ")
            expected = _Next.VALUE
        elif expected in (_Next.KEY, _Next.VALUE) and char in "\"'":
            write(comma)
            yield from _copy_string(reader, write)
            expected = _Next.COLON if expected is _Next.KEY else _Next.COMMA
        elif expected is _Next.VALUE and char in _CLOSERS and len(closers) < _MAX_NESTING:
            write(comma + reader.take(1))
            closers.append(_CLOSERS[char])
            expected = _Next.KEY if char == "{" else _Next.VALUE
        elif expected is _Next.VALUE and (scalar := (yield from _take_scalar(reader))):
            write(comma + scalar)
            expected = _Next.COMMA
        else:
            break
        comma = ""

    if reader.cut:
        write(comma + reader.take(len(reader.text)))
        return False
    if expected is _Next.COLON:
        write(": null")
    elif expected is _Next.VALUE and closers[-1] == "}":
        write("null")
    write("".join(reversed(closers)))
    return False


def escape(text: str) -> str:
    """The inside of a JSON string."""
    return to_json(text)[1:-1]


def _take_scalar(reader: Reader) -> Waiting[str]:
    end = yield from reader.span(0, _SCALAR, LONGEST_SCALAR)
    word = reader.text[:end]
    if word in LITERALS:
        return to_json(LITERALS[reader.take(end)])
    return reader.take(end) if re.fullmatch(NUMBER, word) else ""


def _copy_string(reader: Reader, write: Sink) -> Waiting[None]:
    quote = reader.take(1)
    write('"')
    while char := (yield from reader.copy_until(_NEEDS_CARE, write)):
        if char == "\\":
            write((yield from _take_escape(reader)))
        elif char == quote and (yield from _ends_string(reader)):
            reader.take(1)
            write('"')
            return
        else:
            write(escape(reader.take(1)))
    if not reader.cut:
        write('"')


def _ends_string(reader: Reader) -> Waiting[bool]:
    """A quote that ordinary text follows is one that the model forgot to escape."""
    after = yield from reader.blank(1)
    follower = yield from reader.match(after, ",", ":", "}", "]", TAGGED_JSON.closer)
    return bool(follower) or after == len(reader.text)


def _take_escape(reader: Reader) -> Waiting[str]:
    letter = yield from reader.char(1)
    if letter and letter in '"\\/bfnrt':
        return reader.take(2)
    if letter == "'":
        return reader.take(2)[1]
    if letter == "u" and (yield from reader.span(2, _HEX, 4)) == len(r"\u0000"):
        return reader.take(len(r"\u0000"))
    return escape(reader.take(1))
