"""Deltas that have been generated and not yet sent, kept small and counted."""

import io
import pickle
import struct
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from sluice import _core
from sluice.server.events import Delta

_MOST_LOOSE = 128  # deltas; a reader that keeps up never has any packed
_PAIR = struct.Struct("if")  # a token and its logprob
_LOGPROBS_BYTES = 200  # of the engine's object, without its pairs


class _PackedLogprobs(NamedTuple):
    logprob: float
    pairs: bytes

    @property
    def top(self) -> list[tuple[int, float]]:
        return list(_PAIR.iter_unpack(self.pairs))


def _reduce_logprobs(scores: _core.Logprobs) -> tuple[Any, ...]:
    top = scores.top
    pairs = struct.pack(_PAIR.format * len(top), *chain.from_iterable(top))
    return _PackedLogprobs, (scores.logprob, pairs)


class _Run(NamedTuple):
    """Consecutive deltas of one choice. Pickled, they cost the garbage collector nothing."""

    choice: int
    content: bytes | list[Delta]
    size: int

    def deltas(self) -> list[Delta]:
        return pickle.loads(self.content) if isinstance(self.content, bytes) else self.content


def _pack(deltas: list[Delta]) -> _Run:
    first = deltas[0]
    if scored := first.prompt_logprobs:  # so many that packing them would hold up the event loop
        size = len(scored) * (_LOGPROBS_BYTES + _PAIR.size * len(scored[0].top))
        return _Run(first.choice, deltas, size)
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.dispatch_table = {_core.Logprobs: _reduce_logprobs}
    pickler.dump(deltas)
    return _Run(first.choice, file.getvalue(), file.tell())


class Backlog:
    def __init__(self) -> None:
        self.size = 0  # in bytes, but for the few loose deltas
        self._runs: deque[_Run] = deque()
        self._loose: list[Delta] = []  # newer than any run
        self._sorted: list[_Run] = []  # what `by_choice` is reading

    def __bool__(self) -> bool:
        return bool(self._runs or self._loose)

    @property
    def is_short(self) -> bool:
        return not self._runs

    def add(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            self._loose.append(delta)
            if len(self._loose) >= _MOST_LOOSE or delta.prompt_logprobs:
                self._pack_loose()

    def take(self) -> list[Delta]:
        """Some of the oldest. Those of one choice stay in order."""
        deltas: list[Delta] = []
        while self._runs and len(deltas) < _MOST_LOOSE:
            run = self._runs.popleft()
            self.size -= run.size
            deltas += run.deltas()
            if isinstance(run.content, list):  # it is large by itself
                break
        if not deltas:
            deltas, self._loose = self._loose, []
        return deltas

    def by_choice(self) -> Iterator[Delta]:
        """All, unpacked as any thread reads them. They count until `clear`, which ends them."""
        loose = (_Run(delta.choice, [delta], 0) for delta in self._loose)
        self._sorted = sorted([*self._runs, *loose], key=lambda run: run.choice)
        return chain.from_iterable(map(_Run.deltas, self._sorted))

    def clear(self) -> None:
        self.size = 0
        self._runs.clear()
        self._loose.clear()
        self._sorted.clear()

    def _pack_loose(self) -> None:
        by_choice = defaultdict(list)
        for delta in self._loose:
            by_choice[delta.choice].append(delta)
        self._loose = []
        for run in map(_pack, by_choice.values()):
            self._runs.append(run)
            self.size += run.size
