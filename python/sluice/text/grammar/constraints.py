"""What an answer can be held to."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class JsonAnswer:
    schema: Mapping[str, Any] | None = None
    """None allows any object."""
    strict: bool = True
    """A keyword that cannot be enforced is an error. Otherwise it is left out."""


@dataclass(frozen=True)
class ToolCalls:
    """One call of these tools, or with `parallel` at least one, and no text."""

    names: Sequence[str]
    parallel: bool = True
    strict: Collection[str] = ()
    """The tools whose schemas are strict, as a `JsonAnswer`'s can be."""


@dataclass(frozen=True)
class CallsOrJson:
    calls: ToolCalls
    answer: JsonAnswer


@dataclass(frozen=True)
class StrictCalls:
    """Any text and any calls, but a call of one of these tools keeps to its schema."""

    names: Collection[str]


Constraint = JsonAnswer | ToolCalls | CallsOrJson | StrictCalls
