"""What an answer can be held to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class JsonAnswer:
    schema: Mapping[str, Any] | None = None
    """None allows any object."""


@dataclass(frozen=True)
class ToolCalls:
    """One call of these tools, or with `parallel` at least one, and no text."""

    names: Sequence[str]
    parallel: bool = True


@dataclass(frozen=True)
class CallsOrJson:
    calls: ToolCalls
    answer: JsonAnswer


Constraint = JsonAnswer | ToolCalls | CallsOrJson
