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


class Nargs(Enum):
    NOTHING = auto()
    OPTIONAL = auto()
    ONE = auto()
    SEVERAL = auto()


@dataclass(frozen=True)
class FlagSpec:
    name: str  # the usual one, with its dashes
    nargs: Nargs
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
class CommandLine:
    flags: list[Flag] = field(default_factory=list)
    others: list[str] = field(default_factory=list)  # arguments, and flags that are unknown

    def words(self) -> list[str]:
        words = []
        for flag in self.flags:
            words += [f"{flag.name}={value}" for value in flag.values] or [flag.word]
        return words + self.others


def switch_specs(name: str) -> dict[str, FlagSpec]:
    """Each has a --no- form, and --enable-x and --disable-x are opposites."""
    stems = {name[2:]: True}
    for prefix, opposite in (("--enable-", "disable-"), ("--disable-", "enable-")):
        if name.startswith(prefix):
            stems[opposite + name.removeprefix(prefix)] = False
    specs = {}
    for stem, on in stems.items():
        specs[f"--{stem}"] = FlagSpec(name, Nargs.NOTHING, on)
        specs[f"--no-{stem}"] = FlagSpec(name, Nargs.NOTHING, not on)
    return specs


class ArgumentParser:
    def __init__(self, specs: Mapping[str, FlagSpec], *, abbreviations: bool = False) -> None:
        self._specs = specs
        self._abbreviations = abbreviations

    def find(self, word: str) -> FlagSpec | None:
        word = word.replace("_", "-")
        if word in self._specs or not (self._abbreviations and word.startswith("--")):
            return self._specs.get(word)
        found = {known for text, known in self._specs.items() if text.startswith(word)}
        if len(found) > 1:
            names = ", ".join(sorted({spec.name for spec in found}))
            raise typer.BadParameter(f"{word} could be any of {names}")
        return found.pop() if found else None

    def read(self, words: Iterable[str]) -> CommandLine:
        """A dotted key becomes a flag with the whole object so far, so the last one has it all."""
        line, rest = CommandLine(), deque(words)
        while rest and rest[0] != "--":
            word = rest.popleft()
            key, has_value, value = _JOINED.sub(r"\g<0>=", word).partition("=")
            name, _, path = key.partition(".")
            spec = self.find(name) if _FLAG.fullmatch(word) else None
            if spec is None:
                line.others.append(word)
            elif spec.nargs is Nargs.NOTHING:
                if has_value or path:
                    raise typer.BadParameter("it takes no value", param_hint=spec.name)
                line.flags.append(Flag(spec.name, on=spec.on))
            elif spec.nargs is Nargs.OPTIONAL and not has_value and not _is_value_next(rest):
                line.flags.append(Flag(spec.name))
            elif not has_value and not rest:
                raise typer.BadParameter("it needs a value", param_hint=spec.name)
            else:
                values = [value if has_value else rest.popleft()]
                if path:
                    values = [_with_member(line, spec.name, path, values[0])]
                elif spec.nargs is Nargs.SEVERAL and not has_value:
                    while _is_value_next(rest):
                        values.append(rest.popleft())
                line.flags.append(Flag(spec.name, values))
        line.others += rest
        return line


def _is_value_next(words: deque[str]) -> bool:
    return bool(words) and not _FLAG.fullmatch(words[0])


def _with_member(line: CommandLine, name: str, path: str, text: str) -> str:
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
    def specs(self) -> dict[str, FlagSpec]:
        specs = dict.fromkeys(("--help", "-h"), FlagSpec("--help", Nargs.NOTHING))
        for option in self.params:
            if isinstance(option, TyperOption):
                name = option.opts[0]
                if option.is_flag:
                    specs |= switch_specs(name)
                else:
                    specs |= dict.fromkeys(option.opts, FlagSpec(name, Nargs.ONE))
        return specs

    def read(self, context: Any, words: list[str]) -> CommandLine:
        return ArgumentParser(self.specs()).read(words)

    # The context's class is private to Typer in some versions, and Click's in others.
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, self.read(ctx, args).words())

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """In their groups, as plain text, in which no name is ever cut."""
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            usual = "Options" if isinstance(parameter, TyperOption) else "Arguments"
            title = getattr(parameter, "rich_help_panel", None) or usual
            if record := parameter.get_help_record(ctx):
                groups.setdefault(title, []).append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)
