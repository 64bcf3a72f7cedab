"""Prepares a client's JSON schema for llguidance."""

from collections.abc import Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any

from sluice.errors import RequestError
from sluice.text.schema import resolve

_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties"}
_SCHEMA_LIST = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_SCHEMA_BY_NAME = {"properties", "patternProperties"}
_PLAIN = {
    *("type", "const", "enum", "required", "pattern", "format", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}
# The other keywords that constrain a value, in any draft. All the rest are annotations.
_UNSUPPORTED = {
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems"),
    *("dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
    *("divisibleBy", "disallow", "extends", "x-guidance"),
}
_WITHOUT_EFFECT = (("uniqueItems", False), ("propertyNames", {"type": "string"}))

_MAX_NESTING = 48
# llguidance follows references recursively, and a stack overflow there would end the process.
_MAX_REFERENCE_DEPTH = 256
_MAX_SUBSCHEMAS = 100_000
_MAX_PROPERTY_NAMES = 2000  # an object compiles in quadratic time


class SchemaCopier:
    """For all the schemas of one grammar, whose total size it bounds."""

    def __init__(self) -> None:
        self._count = 0

    def standalone(self, schema: object, root: object) -> dict[str, Any]:
        """A copy without annotations, which holds all that it refers to in `root`.

        Refuses what would otherwise be ignored or fetched.
        """
        self._root = root
        self._property_names: set[str] = set()
        self._names: dict[str, str] = {}
        self._pending: list[tuple[str, object]] = []
        self._references: dict[str, int] = {}  # of the definition being copied, with their depth
        copy = self._copy(schema, 0)
        definitions, references = {}, {}
        while self._pending:
            name, target = self._pending.pop()
            references[name] = self._references = {}
            definitions[name] = self._copy(target, 0)
        if _depth_bound(references) > _MAX_REFERENCE_DEPTH:
            raise RequestError(f"through '$ref' it can nest more than {_MAX_REFERENCE_DEPTH} deep")
        try:
            TopologicalSorter({k: _same_value(v) for k, v in definitions.items()}).prepare()
        except CycleError:
            raise RequestError("a '$ref' leads back to itself with nothing in between") from None
        return {"allOf": [copy], "$defs": definitions}

    def _copy(self, schema: object, depth: int) -> Any:
        self._count += 1
        if self._count > _MAX_SUBSCHEMAS:
            raise RequestError(f"it has more than {_MAX_SUBSCHEMAS} subschemas")
        if depth > _MAX_NESTING:
            raise RequestError(f"it is nested more than {_MAX_NESTING} deep")
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, Mapping):
            raise RequestError(f"a schema must be an object, not {type(schema).__name__}")

        for names in (schema.get("properties"), schema.get("required")):
            self._property_names.update(
                map(str, names) if isinstance(names, Mapping | list) else ()
            )
        if len(self._property_names) > _MAX_PROPERTY_NAMES:
            raise RequestError(f"it has more than {_MAX_PROPERTY_NAMES} names of properties")

        copy: dict[str, Any] = {}
        for keyword, value in schema.items():
            if keyword in _SCHEMA_LIST and isinstance(value, list):
                copy[keyword] = [self._copy(item, depth + 1) for item in value]
            elif keyword in _SCHEMA_BY_NAME and isinstance(value, Mapping):
                copy[keyword] = {name: self._copy(item, depth + 1) for name, item in value.items()}
            elif keyword in _ONE_SCHEMA:
                copy[keyword] = self._copy(value, depth + 1)
            elif keyword == "$ref":
                name = self._definition(value)
                self._references[name] = max(depth + 1, self._references.get(name, 0))
                copy[keyword] = f"#/$defs/{name}"
            elif keyword in _PLAIN:
                copy[keyword] = value
            elif keyword in _SCHEMA_LIST | _SCHEMA_BY_NAME:
                raise RequestError(f"{keyword!r} has a value of the wrong type")
            elif keyword in _UNSUPPORTED and (keyword, value) not in _WITHOUT_EFFECT:
                raise RequestError(f"the keyword {keyword!r} is not supported")
        return copy

    def _definition(self, reference: object) -> str:
        if not isinstance(reference, str):
            raise RequestError("'$ref' must be a string")
        if reference not in self._names:
            target = resolve(reference, self._root)
            if target is None:
                raise RequestError(f"'$ref' must point into the same schema: {reference!r:.200}")
            self._names[reference] = str(len(self._names))
            self._pending.append((self._names[reference], target))
        return self._names[reference]


def _same_value(copy: Any) -> list[str]:
    """The definitions that a copy applies to its own value, and not to a part of it."""
    if isinstance(copy, bool):
        return []
    parts = [part for keyword in ("allOf", "anyOf", "oneOf") for part in copy.get(keyword, ())]
    own = [copy["$ref"].rpartition("/")[2]] if "$ref" in copy else []
    return own + [name for part in parts for name in _same_value(part)]


def _depth_bound(references: dict[str, dict[str, int]]) -> int:
    """How deep a search can get, in whatever order, if it enters each definition once."""
    order = TopologicalSorter(references)
    with suppress(CycleError):  # what leads to no cycle still comes in order
        order.prepare()
    depths: dict[str, int] = {}
    while ready := order.get_ready():
        for name in ready:
            depths[name] = max((d + depths[to] for to, d in references[name].items()), default=0)
        order.done(*ready)
    cyclic = (max(own.values()) for name, own in references.items() if name not in depths)
    return sum(cyclic) + max(depths.values(), default=0)
