"""What a protocol provides: a body that becomes a request, and a writer for the reply."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar

from sluice.server.errors import ApiError
from sluice.server.events import Delta, Reply
from sluice.server.protocols.encoding import json_pieces
from sluice.server.protocols.fields import Options, Reading, Sampling
from sluice.server.request import Json, Request


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def event_pieces(event: Json) -> Iterator[str]:
    yield f"event: {event['type']}\ndata: "
    yield from json_pieces(event)
    yield "\n\n"


def named_event(event: Json) -> str:
    return "".join(event_pieces(event))


class Writer(ABC):
    """Writes one reply: as a whole, or as server-sent events from `start` to `end` or `fail`.

    Text comes in pieces, which must be read to their end before the next call.
    """

    @abstractmethod
    def whole(self, deltas: Iterable[Delta]) -> Json:
        """`deltas` are in order of choice. The result is for `json_pieces`."""

    @abstractmethod
    def start(self) -> Iterable[str]: ...

    @abstractmethod
    def write(self, delta: Delta) -> Iterable[str]: ...

    @abstractmethod
    def keep_alive(self) -> Iterable[str]: ...

    @abstractmethod
    def end(self) -> Iterable[str]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> Iterable[str]: ...


class Body(Options):
    model: str | None = None


class GenerationBody(Body, Sampling):
    ID_PREFIX: ClassVar[str]

    stream: bool = False
    cache_salt: str = ""

    @abstractmethod
    def request(self, reading: Reading) -> Request: ...

    @abstractmethod
    def writer(self, reply: Reply) -> Writer:
        """Called after `request`."""
