"""The parts of a reply."""

from dataclasses import dataclass
from itertools import groupby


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


def joined(events: list[Event]) -> list[Event]:
    """Without empty events, and with each run of one kind of text as one."""
    said = [event for event in events if isinstance(event, CallStart) or event.text]
    if len(said) < 2:
        return said
    runs: list[Event] = []
    for kind, run in groupby(said, type):
        if kind is CallStart:
            runs += run
        else:
            runs.append(kind("".join(e.text for e in run if not isinstance(e, CallStart))))
    return runs
