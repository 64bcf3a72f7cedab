"""The parts of a reply."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of the JSON object that holds the arguments of the latest call."""

    text: str


Event = Reasoning | Text | CallStart | CallArguments
