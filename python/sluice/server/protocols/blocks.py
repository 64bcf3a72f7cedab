"""Replies that are a list of blocks, which open, grow and close: messages and responses."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from sluice.output_processor import Delta
from sluice.server.inputs import Json
from sluice.server.protocols.base import ResponseInfo, Writer, event_pieces
from sluice.text.events import CallStart, Reasoning, Text


@dataclass
class Block:
    kind: Literal["thinking", "text", "call"]
    index: int
    name: str = ""  # of the tool
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(Writer):
    """A whole reply is the state that its events leave behind."""

    def __init__(self, info: ResponseInfo) -> None:
        self._info = info
        self._block: Block | None = None
        self._latest = Delta(0)

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grow(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _snapshot(self) -> Json: ...

    def whole(self, deltas: Iterable[Delta]) -> Json:
        for delta in deltas:
            for _ in self._events(delta):
                pass
        return self._snapshot()

    def write(self, delta: Delta) -> Iterator[str]:
        for event in self._events(delta):
            yield from event_pieces(event)

    def _events(self, delta: Delta) -> Iterator[Json]:
        for part in delta.parts:
            block = self._block
            index = block.index + 1 if block else 0
            match part:
                case CallStart(name):
                    block = Block("call", index, name)
                case Reasoning() if not block or block.kind != "thinking":
                    block = Block("thinking", index)
                case Text() if not block or block.kind != "text":
                    block = Block("text", index)
            assert block  # arguments follow the start of their call
            if block is not self._block:
                if self._block:
                    yield from self._close(self._block)
                self._block = block
                yield from self._open(block)
            if not isinstance(part, CallStart):
                block.pieces.append(part.text)
                yield from self._grow(block, part.text)
        self._latest = delta
        if delta.finish and self._block:
            yield from self._close(self._block)
