"""String schemas as Lark terminals for raw text. llguidance only has them for JSON's strings."""

import re

from llguidance import regex_to_lark

from sluice.errors import RequestError
from sluice.text.schema import Branch
from sluice.text.tool_calls.formats import to_json

ANY_TEXT = "(?s:.*)"

_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([0-9]{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = "[0-9A-Fa-f]{1,4}"
_URI_TEXT = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"


def _ipv6() -> str:
    def groups(maximum: int) -> str:
        return f"({_GROUP}(:{_GROUP}){{0,{maximum - 1}}})?" if maximum else ""

    shortened = [f"{groups(before)}::{groups(7 - before)}" for before in range(8)]
    return "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *shortened])


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _ipv6(),
    "uuid": "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}
# An escape, a character class, or any other character.
_REGEX_ATOM = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def literal(text: str) -> str:
    return to_json(text).replace("\x7f", r"\u007f")


def one_of(texts: list[str]) -> str:
    return f"({' | '.join(map(literal, texts))})"


def string_conditions(branch: Branch) -> list[str]:
    """Terminals that a string must all match, apart from enum and const."""
    conditions = [regex(f"(?s:.{{{int(minimum)},}})") for minimum in branch.each("minLength")]
    conditions += [regex(f"(?s:.{{0,{int(maximum)}}})") for maximum in branch.each("maxLength")]
    conditions += [regex(_unanchored(pattern)) for pattern in branch.each("pattern")]
    for name in branch.each("format"):
        if name not in _FORMATS:
            raise RequestError(f"the format {name!r} is not supported")
        conditions.append(regex(_FORMATS[name]))
    return conditions


def _unanchored(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it says ^ or $; a terminal matches the whole."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for atom in _REGEX_ATOM.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(atom)
    wholes = []
    for atoms in alternatives:
        starts, ends = atoms[:1] == ["^"], atoms[-1:] == ["$"]
        inner = atoms[starts : len(atoms) - ends]
        if "^" in inner or "$" in inner:
            raise RequestError(f"'pattern' can have ^ and $ only at its ends: {pattern!r:.200}")
        wholes.append(f"{'' if starts else ANY_TEXT}({''.join(inner)}){'' if ends else ANY_TEXT}")
    return "|".join(wholes)
