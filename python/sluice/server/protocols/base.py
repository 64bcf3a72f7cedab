"""What a protocol provides: a body that becomes a request, and a writer for the reply."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from sluice.server.errors import ApiError
from sluice.server.events import Delta, Reply
from sluice.server.protocols.fields import Options, Reading, Sampling
from sluice.server.request import Json, Request

# ASCII only: some clients also split lines at U+2028 and U+0085.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def named_event(event: Json) -> str:
    return f"event: {event['type']}\ndata: {to_json(event)}\n\n"


class Writer(ABC):
    """Writes one reply: as a whole, or as server-sent events from `start` to `end` or `fail`."""

    @abstractmethod
    def whole(self, deltas: Sequence[Delta]) -> Json: ...

    @abstractmethod
    def start(self) -> str: ...

    @abstractmethod
    def write(self, delta: Delta) -> str: ...

    @abstractmethod
    def keep_alive(self) -> str: ...

    @abstractmethod
    def end(self) -> str: ...

    @abstractmethod
    def fail(self, error: ApiError) -> str: ...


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
