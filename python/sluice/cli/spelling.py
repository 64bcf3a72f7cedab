"""Reads flags in every spelling that vLLM's parser takes, and gives Typer the one that it knows."""

import json
import re
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from sluice.cli.values import parse_member, parse_object

_FLAG = re.compile(r"--?[A-Za-z]\S*|--?[A-Za-z][\w.+-]*=.*|--", re.DOTALL)
_JOINED = re.compile(r"^-O(?=\w)|^-[nr](?=\d)")  # as in -O3


class Takes(Enum):
    NOTHING = auto()
    OPTIONAL = auto()
    ONE = auto()
    SEVERAL = auto()


@dataclass(frozen=True)
class Spelling:
    name: str  # the usual one, with its dashes
    takes: Takes
    on: bool = True  # False for the negative of a switch


@dataclass
class Flag:
    name: str
    values: list[str] = field(default_factory=list)
    on: bool = True

    @property
    def word(self) -> str:
        return self.name if self.on else f"--no-{self.name[2:]}"


@dataclass
class Line:
    flags: list[Flag] = field(default_factory=list)
    others: list[str] = field(default_factory=list)  # arguments, and flags that are unknown

    def words(self) -> list[str]:
        words = []
        for flag in self.flags:
            words += [f"{flag.name}={value}" for value in flag.values] or [flag.word]
        return words + self.others


def switch_spellings(name: str) -> dict[str, Spelling]:
    """Each has a --no- form, and --enable-x and --disable-x are opposites."""
    stems = {name[2:]: True}
    for prefix, opposite in (("--enable-", "disable-"), ("--disable-", "enable-")):
        if name.startswith(prefix):
            stems[opposite + name.removeprefix(prefix)] = False
    spellings = {}
    for stem, on in stems.items():
        spellings[f"--{stem}"] = Spelling(name, Takes.NOTHING, on)
        spellings[f"--no-{stem}"] = Spelling(name, Takes.NOTHING, not on)
    return spellings


class Reader:
    def __init__(self, spellings: Mapping[str, Spelling], *, abbreviations: bool = False) -> None:
        self._spellings = spellings
        self._abbreviations = abbreviations

    def find(self, word: str) -> Spelling | None:
        word = word.replace("_", "-")
        if word in self._spellings or not (self._abbreviations and word.startswith("--")):
            return self._spellings.get(word)
        found = {known for text, known in self._spellings.items() if text.startswith(word)}
        if len(found) > 1:
            names = ", ".join(sorted({spelling.name for spelling in found}))
            raise typer.BadParameter(f"{word} could be any of {names}")
        return found.pop() if found else None

    def read(self, words: Iterable[str]) -> Line:
        """A dotted key becomes a flag with the whole object so far, so the last one has it all."""
        line, rest = Line(), deque(words)
        while rest and rest[0] != "--":
            word = rest.popleft()
            key, has_value, value = _JOINED.sub(r"\g<0>=", word).partition("=")
            name, _, path = key.partition(".")
            spelling = self.find(name) if _FLAG.fullmatch(word) else None
            if spelling is None:
                line.others.append(word)
            elif spelling.takes is Takes.NOTHING:
                if has_value or path:
                    raise typer.BadParameter("it takes no value", param_hint=spelling.name)
                line.flags.append(Flag(spelling.name, on=spelling.on))
            elif spelling.takes is Takes.OPTIONAL and not has_value and not _is_value_next(rest):
                line.flags.append(Flag(spelling.name))
            elif not has_value and not rest:
                raise typer.BadParameter("it needs a value", param_hint=spelling.name)
            else:
                values = [value if has_value else rest.popleft()]
                if path:
                    values = [_with_member(line, spelling.name, path, values[0])]
                elif spelling.takes is Takes.SEVERAL and not has_value:
                    while _is_value_next(rest):
                        values.append(rest.popleft())
                line.flags.append(Flag(spelling.name, values))
        line.others += rest
        return line


def _is_value_next(words: deque[str]) -> bool:
    return bool(words) and not _FLAG.fullmatch(words[0])


def _with_member(line: Line, name: str, path: str, text: str) -> str:
    """The flag's JSON object with `text` at `path`, such as a.b, or a.b+ to add to a list."""
    earlier = [flag.values[0] for flag in line.flags if flag.name == name]
    try:
        whole = parse_object(earlier[-1]) if earlier else {}
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=name) from None
    *parents, key = path.removesuffix("+").split(".")
    inner = whole
    for parent in parents:
        if not isinstance(inner.get(parent), dict):
            inner[parent] = {}
        inner = inner[parent]
    if path.endswith("+"):
        inner[key] = (inner[key] if isinstance(inner.get(key), list) else []) + text.split(",")
    else:
        inner[key] = parse_member(text)
    return json.dumps(whole)


class FlexibleCommand(TyperCommand):
    def spellings(self) -> dict[str, Spelling]:
        spellings = {"--help": Spelling("--help", Takes.NOTHING)}
        for option in self.params:
            if isinstance(option, TyperOption):
                name = option.opts[0]
                if option.is_flag:
                    spellings |= switch_spellings(name)
                else:
                    spellings |= dict.fromkeys(option.opts, Spelling(name, Takes.ONE))
        return spellings

    def read(self, context: Any, words: list[str]) -> Line:
        return Reader(self.spellings()).read(words)

    # The context's class is private to Typer in some versions, and Click's in others.
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, self.read(ctx, args).words())
