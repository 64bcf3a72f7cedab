"""What a protocol provides: a body that becomes a request, and a writer for the reply."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from sluice.output_processor import Delta
from sluice.server.errors import ApiError
from sluice.server.inputs import GenerateInput, Json
from sluice.server.protocols.encoding import json_pieces
from sluice.server.protocols.fields import Options, ParseState, Sampling
from sluice.text.grammar.constraints import read_structured_outputs
from sluice.text.tokenizer import Tokenizer


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def event_pieces(event: Json) -> Iterator[str]:
    yield f"event: {event['type']}\ndata: "
    yield from json_pieces(event)
    yield "\n\n"


@dataclass(slots=True)
class Usage:
    """A prompt counts once, however many choices it has."""

    prompt: int = 0
    cached: int = 0
    matched: int = 0  # how far the prompt agreed with the cache
    output: int = 0
    reasoning: int = 0


@dataclass(frozen=True)
class ResponseInfo:
    """What a writer knows besides the deltas."""

    id: str
    model: str
    created: int
    prompts: Sequence[Sequence[int]]  # of each choice
    echoes: Sequence[str]  # their text, if it was asked for
    usage: Usage  # kept up to date
    tokenizer: Tokenizer | None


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


class BaseRequest(Options):
    model: str | None = None


class GenerationRequest(BaseRequest, Sampling):
    ID_PREFIX: ClassVar[str]

    stream: bool = False
    cache_salt: str = ""
    structured_outputs: Json | None = None
    priority: Annotated[int, Field(ge=-(1 << 31), lt=1 << 31)] = 0
    truncate_prompt_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = None

    def whole_input(self, parsing: ParseState) -> GenerateInput:
        """`to_input`, with the fields that all routes have."""
        request = self.to_input(parsing)
        request.cache_salt, request.priority = self.cache_salt, self.priority
        request.kept_prompt_tokens = self.truncate_prompt_tokens
        if self.structured_outputs is not None:
            request.structured_outputs = read_structured_outputs(self.structured_outputs)
        return request

    @abstractmethod
    def to_input(self, parsing: ParseState) -> GenerateInput: ...

    @abstractmethod
    def writer(self, info: ResponseInfo) -> Writer:
        """Called after `to_input`."""
