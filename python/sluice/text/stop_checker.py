"""Stop strings."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache


class StopChecker:
    """Passes text through until a stop string appears, and never shows a part of one.

    The stop that ends first wins, and of those the longest, so it does not matter how the text is
    cut into pieces. The time per character does not grow with the number or length of the stops.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._prefixes = _automaton(tuple(stops))
        self._held = self._prefixes[0]
        self.matched: str | None = None
        self.is_waiting = False
        """Until this is cleared, a stop is text like any other."""

    def push(self, piece: str) -> str:
        """The text that is now known to come before any stop."""
        if self.matched is not None:
            return ""
        if len(self._prefixes) == 1:
            return piece
        before = prefix = self._held
        for count, char in enumerate(piece, 1):
            prefix = self._prefixes[_next_index(self._prefixes, prefix, char)]
            if prefix.ends_with is not None and not self.is_waiting:
                self.matched, self._held = prefix.ends_with, self._prefixes[0]
                return _without_end(before, piece[:count], len(prefix.ends_with))
        self._held = prefix
        return _without_end(before, piece, prefix.length)

    def flush(self) -> str:
        """The end of the text, which looked like the beginning of a stop. A new text may follow."""
        held, self._held = self._held, self._prefixes[0]
        return held.stop[: held.length]


@dataclass(slots=True)
class _Prefix:
    """`stop[:length]`, as a state of an Aho-Corasick automaton. Links are indices of states."""

    stop: str
    length: int
    longer: dict[str, int] = field(default_factory=dict)
    fallback: int = 0  # the longest proper suffix that also begins a stop
    ends_with: str | None = None  # the longest stop that is a suffix


@lru_cache(maxsize=4)  # the choices of one request share it
def _automaton(stops: tuple[str, ...]) -> list[_Prefix]:
    prefixes = [_Prefix("", 0)]
    for stop in stops:
        prefix = prefixes[0]
        for length, char in enumerate(stop, 1):
            if char not in prefix.longer:
                prefix.longer[char] = len(prefixes)
                prefixes.append(_Prefix(stop, length))
            prefix = prefixes[prefix.longer[char]]
        prefix.ends_with = stop

    queue = deque(prefixes[0].longer.values())
    while queue:
        parent = prefixes[queue.popleft()]
        for char, index in parent.longer.items():
            child = prefixes[index]
            child.fallback = _next_index(prefixes, prefixes[parent.fallback], char)
            child.ends_with = child.ends_with or prefixes[child.fallback].ends_with
            queue.append(index)
    return prefixes


def _next_index(prefixes: list[_Prefix], prefix: _Prefix, char: str) -> int:
    while prefix.length and char not in prefix.longer:
        prefix = prefixes[prefix.fallback]
    return prefix.longer.get(char, 0)


def _without_end(held: _Prefix, piece: str, end: int) -> str:
    """The held text and `piece`, less the last `end` characters, which are not copied."""
    count = held.length + len(piece) - end
    return held.stop[: min(count, held.length)] + piece[: max(count - held.length, 0)]
