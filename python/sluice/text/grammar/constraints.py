"""What an answer can be held to."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sluice.errors import RequestError

_MAX_PATTERN_CHARACTERS = 1 << 18


@dataclass(frozen=True)
class JsonAnswer:
    schema: Mapping[str, Any] | None = None
    """None allows any object."""
    strict: bool = True
    """A keyword that cannot be enforced is an error. Otherwise it is left out."""


@dataclass(frozen=True)
class RegexAnswer:
    pattern: str


@dataclass(frozen=True)
class ChoiceAnswer:
    choices: list[str]


@dataclass(frozen=True)
class GrammarAnswer:
    source: str
    """In Lark, or in llama.cpp's GBNF."""


Answer = JsonAnswer | RegexAnswer | ChoiceAnswer | GrammarAnswer


@dataclass(frozen=True)
class ToolCalls:
    """One call of these tools, or with `parallel` at least one, and no text."""

    names: Sequence[str]
    parallel: bool = True
    strict: Collection[str] = ()
    """The tools whose schemas are strict, as a `JsonAnswer`'s can be."""


@dataclass(frozen=True)
class CallsOrAnswer:
    calls: ToolCalls
    answer: Answer


@dataclass(frozen=True)
class StrictCalls:
    """Any text and any calls, but a call of one of these tools keeps to its schema."""

    names: Collection[str]


Constraint = Answer | ToolCalls | CallsOrAnswer | StrictCalls


def constraint_for(answer: Answer | None, calls: ToolCalls) -> Constraint | None:
    """Where the model may choose between an answer and those calls."""
    if answer is None:
        return StrictCalls(calls.strict) if calls.strict else None
    return CallsOrAnswer(calls, answer) if calls.names else answer


def read_structured_outputs(fields: Mapping[str, Any]) -> Answer:
    """From vLLM's `structured_outputs`."""
    given = [(name, value) for name, value in fields.items() if value not in (None, False)]
    match given:
        case [("json", Mapping() as schema)]:
            return JsonAnswer(schema)
        case [("json", str(text))]:
            try:
                return read_structured_outputs({"json": dict(json.loads(text))})
            except (ValueError, TypeError, RecursionError) as error:
                raise RequestError(f"structured_outputs.json is not a schema: {error}") from None
        case [("json_object", True)]:
            return JsonAnswer()
        case [("regex" | "grammar" as name, str(text))] if len(text) > _MAX_PATTERN_CHARACTERS:
            raise RequestError(
                f"structured_outputs.{name} is longer than {_MAX_PATTERN_CHARACTERS} characters"
            )
        case [("regex", str(pattern))]:
            return RegexAnswer(pattern)
        case [("grammar", str(source))]:
            return GrammarAnswer(source)
        case [("choice", [_, *_] as choices)] if all(isinstance(c, str) and c for c in choices):
            return ChoiceAnswer(list(choices))
    raise RequestError(
        "structured_outputs must have exactly one of json (a schema), json_object (true), regex, "
        f"grammar (strings) and choice (a list of strings); it has {[name for name, _ in given]}"
    )
