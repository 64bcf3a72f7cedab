"""JSON in pieces, so that a large reply never exists as a whole, in objects or in text."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

_MAX_EAGER = 8  # items of a list


@dataclass(frozen=True)
class LazyList:
    """A JSON array whose items are made as they are written."""

    items: Callable[[], Iterable[object]]


def mapped(function: Callable[..., object], *columns: Sequence[Any]) -> list[object] | LazyList:
    """`map` as a JSON array."""
    if len(columns[0]) <= _MAX_EAGER:
        return list(map(function, *columns))
    return LazyList(lambda: map(function, *columns))


class _LazyError(TypeError):
    """The value has a LazyList in it."""


def _refuse(value: object) -> NoReturn:
    kind = _LazyError if isinstance(value, LazyList) else TypeError
    raise kind(f"{type(value).__name__} is not JSON data")


# ASCII only: some clients also split lines at U+2028 and U+0085.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_refuse).encode


def json_pieces(value: Any) -> Iterable[str]:
    """Joined, they are what `to_json` gives with a list in place of each LazyList."""
    if isinstance(value, LazyList):
        return _array_pieces(value.items())
    try:
        return [to_json(value)]
    except _LazyError:
        return _object_pieces(value) if isinstance(value, dict) else _array_pieces(value)


def _array_pieces(items: Iterable[object]) -> Iterator[str]:
    yield "["
    for index, item in enumerate(items):
        if index:
            yield ","
        yield from json_pieces(item)
    yield "]"


def _object_pieces(members: dict[str, object]) -> Iterator[str]:
    yield "{"
    for index, (name, value) in enumerate(members.items()):
        yield f"{',' if index else ''}{to_json(name)}:"
        yield from json_pieces(value)
    yield "}"
