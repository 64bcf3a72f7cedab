"""The one stream of events that every protocol writes from."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, Protocol

from sluice.text.events import Event, joined
from sluice.text.tokenizer import Tokenizer

Finish = Literal["stop", "length", "tool_calls"]


class Logprobs(Protocol):
    """The engine's own, or their packed form."""

    @property
    def logprob(self) -> float: ...

    @property
    def top(self) -> list[tuple[int, float]]: ...


@dataclass(slots=True)
class Delta:
    """What is new in one choice. If logprobs are asked for, it has at most one token."""

    choice: int
    parts: list[Event] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)  # of `tokens`
    prompt_logprobs: Sequence[Logprobs] = ()  # from the second token on, in the first Delta
    finish: Finish | None = None
    stop: str | int | None = None  # the client's stop string or token that ended it
    context_full: bool = False  # the finish is "length" because the context filled


@dataclass(slots=True)
class Usage:
    """A prompt counts once, however many choices it has."""

    prompt: int = 0
    cached: int = 0
    matched: int = 0  # how far the prompt agreed with the cache
    output: int = 0
    reasoning: int = 0


@dataclass(frozen=True)
class Reply:
    """What a writer knows besides the deltas."""

    id: str
    model: str
    created: int
    prompts: Sequence[Sequence[int]]  # of each choice
    echoes: Sequence[str]  # their text, if it was asked for
    usage: Usage  # kept up to date
    tokenizer: Tokenizer | None


def whole_choices(deltas: Iterable[Delta]) -> Iterator[Delta]:
    """One Delta for each choice, from deltas that are in order of choice."""
    for choice, run in groupby(deltas, lambda delta: delta.choice):
        whole = Delta(choice)
        for delta in run:
            whole.parts += delta.parts
            whole.tokens += delta.tokens
            whole.logprobs += delta.logprobs
            whole.prompt_logprobs = whole.prompt_logprobs or delta.prompt_logprobs
            whole.finish, whole.stop = delta.finish, delta.stop
            whole.context_full = delta.context_full
        whole.parts = joined(whole.parts)
        yield whole
