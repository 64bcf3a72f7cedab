"""Deltas that have been generated and not yet sent, kept small and counted."""

import pickle
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from sluice.output_processor import Delta

_MAX_UNPACKED = 128  # deltas; a reader that keeps up never has any packed
_PAIR_BYTES = 8  # a token and its logprob
_LOGPROBS_BYTES = 200  # of the engine's object, without its pairs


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
        size = len(scored) * (_LOGPROBS_BYTES + _PAIR_BYTES * len(scored[0].top))
        return _Run(first.choice, deltas, size)
    content = pickle.dumps(deltas)
    return _Run(first.choice, content, len(content))


class OutputCollector:
    def __init__(self) -> None:
        self.size = 0  # in bytes, but for the few unpacked deltas
        self._runs: deque[_Run] = deque()
        self._unpacked: list[Delta] = []  # newer than any run
        self._sorted: list[_Run] = []  # what `by_choice` is reading

    def __bool__(self) -> bool:
        return bool(self._runs or self._unpacked)

    @property
    def is_short(self) -> bool:
        return not self._runs

    def add(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            self._unpacked.append(delta)
            if len(self._unpacked) >= _MAX_UNPACKED or delta.prompt_logprobs:
                self._pack_pending()

    def take(self) -> list[Delta]:
        """Some of the oldest. Those of one choice stay in order."""
        deltas: list[Delta] = []
        while self._runs and len(deltas) < _MAX_UNPACKED:
            run = self._runs.popleft()
            self.size -= run.size
            deltas += run.deltas()
            if isinstance(run.content, list):  # it is large by itself
                break
        if not deltas:
            deltas, self._unpacked = self._unpacked, []
        return deltas

    def by_choice(self) -> Iterator[Delta]:
        """All, unpacked as any thread reads them. They count until `clear`, which ends them."""
        unpacked = (_Run(delta.choice, [delta], 0) for delta in self._unpacked)
        self._sorted = sorted([*self._runs, *unpacked], key=lambda run: run.choice)
        return chain.from_iterable(map(_Run.deltas, self._sorted))

    def clear(self) -> None:
        self.size = 0
        self._runs.clear()
        self._unpacked.clear()
        self._sorted.clear()

    def _pack_pending(self) -> None:
        by_choice = defaultdict(list)
        for delta in self._unpacked:
            by_choice[delta.choice].append(delta)
        self._unpacked = []
        for run in map(_pack, by_choice.values()):
            self._runs.append(run)
            self.size += run.size
