"""Copies JSON as a model writes it, and sees to it that the copy is valid."""

import enum
import re

from sluice.text.tool_calls.buffer import Parsing, Sink, TextBuffer
from sluice.text.tool_calls.formats import TAGGED_JSON, to_json

NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
# Qwen3.5's template writes Python's spellings, and so does the model.
LITERALS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}

_SCALAR = re.compile(r"[-+.\w]*")
MAX_SCALAR = 4000  # Python reads no integer of more than 4300 digits
_HEX = re.compile(r"[0-9a-fA-F]*")
_NEEDS_CARE = re.compile(r"""["'\\\x00-\x1f]""")
_NEEDS_CARE_IN_CALL = re.compile(r"""["'\\\x00-\x1f}]""")
_BRACKETS = re.compile(r"[}\]\s]*")
_KEY = re.compile(r"[\w.-]*")
_MAX_LOOKAHEAD = 256
_CLOSERS = {"{": "}", "[": "]"}
_MAX_NESTING = 100


class _Next(enum.Enum):
    KEY = enum.auto()
    COLON = enum.auto()
    VALUE = enum.auto()
    COMMA = enum.auto()


def copy_json(buffer: TextBuffer, write: Sink, *, in_call: bool = False) -> Parsing[bool]:
    """Copies the object or array that comes next, and returns whether it was complete.

    Python's spellings, trailing commas and faulty escapes are mended. So are, where a call leaves
    no doubt that the text is JSON, keys without quotes, missing commas and unclosed strings. At any
    other fault the copy is closed and the rest is left unread. Only a cut leaves the copy open.
    """
    closers: list[str] = []
    expected = _Next.VALUE
    comma = ""  # written only once an item follows it
    while char := (yield from buffer.skip_blank()):
        may_close = expected in (_Next.KEY, _Next.COMMA) or char == "]"
        if closers and char == closers[-1] and may_close:
            buffer.take(1)
            write(closers.pop())
            if not closers:
                return True
            expected = _Next.COMMA
        elif expected is _Next.COMMA and char == ",":
            buffer.take(1)
            comma, expected = ", ", _Next.KEY if closers[-1] == "}" else _Next.VALUE
            continue
        elif expected is _Next.COMMA and in_call and (yield from _begins_member(buffer, 0)):
            if closers[-1] != "}":
                break
            comma, expected = ", ", _Next.KEY
            continue
        elif expected is _Next.KEY and in_call and (key := (yield from _take_bare_key(buffer))):
            write(comma + to_json(key))
            expected = _Next.COLON
        elif expected is _Next.COLON and char == ":":
            write(buffer.take(1) + " ")
            expected = _Next.VALUE
        elif expected in (_Next.KEY, _Next.VALUE) and char in "\"'":
            write(comma)
            yield from copy_string(buffer, write, in_call=in_call)
            expected = _Next.COLON if expected is _Next.KEY else _Next.COMMA
        elif expected is _Next.VALUE and char in _CLOSERS and len(closers) < _MAX_NESTING:
            write(comma + buffer.take(1))
            closers.append(_CLOSERS[char])
            expected = _Next.KEY if char == "{" else _Next.VALUE
        elif expected is _Next.VALUE and (scalar := (yield from take_scalar(buffer))):
            write(comma + scalar)
            expected = _Next.COMMA
        else:
            break
        comma = ""

    if buffer.cut:
        write(comma + buffer.take(len(buffer.text)))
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


def take_scalar(buffer: TextBuffer) -> Parsing[str]:
    end = yield from buffer.span(0, _SCALAR, MAX_SCALAR)
    word = buffer.text[:end]
    if word in LITERALS:
        return to_json(LITERALS[buffer.take(end)])
    return buffer.take(end) if re.fullmatch(NUMBER, word) else ""


def copy_string(buffer: TextBuffer, write: Sink, *, in_call: bool) -> Parsing[None]:
    quote = buffer.take(1)
    write('"')
    needs_care = _NEEDS_CARE_IN_CALL if in_call else _NEEDS_CARE
    while char := (yield from buffer.copy_until(needs_care, write)):
        if char == "\\":
            write((yield from _take_escape(buffer)))
        elif char == quote and (yield from _ends_string(buffer, in_call=in_call)):
            buffer.take(1)
            break
        elif in_call and char in "}\n" and (yield from _ends_call(buffer)):
            break
        else:
            write(escape(buffer.take(1)))
    if char or not buffer.cut:
        write('"')


def _ends_string(buffer: TextBuffer, *, in_call: bool) -> Parsing[bool]:
    """A quote that ordinary text follows is one that the model forgot to escape."""
    after = yield from buffer.blank(1)
    follower = yield from buffer.match(after, ",", ":", "}", "]", TAGGED_JSON.closer)
    if follower or after == len(buffer.text):
        return True
    return in_call and (yield from _begins_member(buffer, after))


def _ends_call(buffer: TextBuffer) -> Parsing[bool]:
    """Whether only the call's closing markup is left, so that a string in it was not closed."""
    end = yield from buffer.span(0, _BRACKETS, _MAX_LOOKAHEAD)
    if closer := (yield from buffer.match(end, TAGGED_JSON.closer)):
        end += len(closer)
        if (yield from buffer.match(end, "\n" + TAGGED_JSON.opener)):
            return True
        end = yield from buffer.blank(end)
    return not (yield from buffer.char(end)) and not buffer.cut


def _begins_member(buffer: TextBuffer, offset: int) -> Parsing[bool]:
    if (yield from buffer.char(offset)) != '"':
        return False
    end = yield from buffer.span(offset + 1, _KEY, _MAX_LOOKAHEAD)
    return end > offset + 1 and bool((yield from buffer.match(end, '":')))


def _take_bare_key(buffer: TextBuffer) -> Parsing[str]:
    end = yield from buffer.span(0, _KEY, _MAX_LOOKAHEAD)
    return buffer.take(end) if end and (yield from buffer.follows(end, ":")) else ""


def _take_escape(buffer: TextBuffer) -> Parsing[str]:
    letter = yield from buffer.char(1)
    if letter and letter in '"\\/bfnrt':
        return buffer.take(2)
    if letter == "'":
        return buffer.take(2)[1]
    if letter == "u" and (yield from buffer.span(2, _HEX, 4)) == len(r"\u0000"):
        return buffer.take(len(r"\u0000"))
    return escape(buffer.take(1))
