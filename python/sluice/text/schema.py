"""Reads JSON schemas far enough to know what types a value can have. Any JSON is accepted."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

ALL_TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})
_MAX_STEPS = 4000
_ITEMS_PER_STEP = 16
_MAX_DEPTH = 32


class TooComplexError(Exception):
    """A schema has too many alternatives, or refers to itself without end."""


@dataclass
class Budget:
    """Bounds the work on a schema, whose alternatives can multiply."""

    steps: int
    within: "Budget | None" = None

    def spend(self, steps: int) -> None:
        if self.within:
            self.within.spend(steps)
        self.steps -= steps
        if self.steps < 0:
            raise TooComplexError


@dataclass(frozen=True)
class Branch:
    """One alternative of a schema: parts that all hold, whose $ref and anyOf are dealt with."""

    parts: tuple[Mapping[str, Any], ...] = ()

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def values(self) -> list[Any] | None:
        """The only values allowed, if enum or const lists them."""
        lists = [[value] for value in self.each("const")]
        lists += [values for values in self.each("enum") if isinstance(values, list)]
        if not lists:
            return None
        others = [{repr(value) for value in values} for values in lists[1:]]
        return [value for value in lists[0] if all(repr(value) in other for other in others)]

    def types(self) -> frozenset[str]:
        """Integers count as numbers."""
        values = self.values()
        types = ALL_TYPES if values is None else frozenset(map(type_of, values))
        for named in self.each("type"):
            names = {str(name) for name in (named if isinstance(named, list) else [named])}
            types &= names | ({"number"} if "integer" in names else set())
        return types

    def property_names(self) -> list[str]:
        listed = [names for names in self.each("properties") if isinstance(names, dict)]
        return list(dict.fromkeys(name for names in listed for name in names))

    def required(self) -> list[str]:
        lists = [names for names in self.each("required") if isinstance(names, list)]
        return list(dict.fromkeys(n for names in lists for n in names if isinstance(n, str)))

    def property_schema(self, name: str | None) -> dict[str, Any]:
        """None stands for any name that is not listed."""
        schemas = []
        for part in self.parts:
            listed = part.get("properties")
            if isinstance(listed, dict) and name in listed:
                schemas.append(listed[name])
            elif "additionalProperties" in part:
                schemas.append(part["additionalProperties"])
        return {"allOf": schemas or [True]}


def branches(schema: object, root: object, budget: Budget | None = None) -> list[Branch]:
    """The alternatives that `schema` allows, with references looked up in `root`."""
    own = Budget(_MAX_STEPS, budget)
    found = [Branch(parts) for parts in _expand(schema, root, own, 0)]
    for branch in found:  # for the work of reading it
        lists = (v for key in ("enum", "properties", "required", "type") for v in branch.each(key))
        own.spend(sum(len(v) for v in lists if isinstance(v, list | dict)) // _ITEMS_PER_STEP)
    return found


def declared_names(schema: Mapping[str, Any]) -> set[str]:
    """The properties that any alternative of an object's schema lists."""
    try:
        return {name for branch in branches(schema, schema) for name in branch.property_names()}
    except TooComplexError:
        return set()


def resolve(reference: str, root: object) -> object:
    """What a JSON pointer such as #/$defs/Point names, or None. Nothing is ever fetched."""
    start, *path = unquote(reference).split("/")
    target = root if start == "#" else None
    for step in path:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            is_index = re.fullmatch("[0-9]{1,9}", key) and int(key) < len(target)
            target = target[int(key)] if is_index else None
        else:
            target = target.get(key) if isinstance(target, Mapping) else None
    return target


def type_of(value: object) -> str:
    match value:
        case None:
            return "null"
        case bool():
            return "boolean"
        case int() | float():
            return "number"
        case str():
            return "string"
        case list():
            return "array"
    return "object"


_Parts = tuple[Mapping[str, Any], ...]


def _expand(schema: object, root: object, budget: Budget, depth: int) -> list[_Parts]:
    budget.spend(1)
    if depth > _MAX_DEPTH:
        raise TooComplexError
    if not isinstance(schema, Mapping):
        return [] if schema is False else [()]

    factors = [[part] for part in _listed(schema, "allOf")]
    factors += [options for key in ("anyOf", "oneOf") if (options := _listed(schema, key))]
    if isinstance(reference := schema.get("$ref"), str):
        factors.append([resolve(reference, root)])
    products: list[_Parts] = [(schema,)]
    for options in factors:
        expanded = [parts for part in options for parts in _expand(part, root, budget, depth + 1)]
        earlier, products = products, []
        for left in earlier:
            for right in expanded:
                budget.spend(1 + len(left + right) // _ITEMS_PER_STEP)
                products.append(left + right)
    return products


def _listed(schema: Mapping[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
