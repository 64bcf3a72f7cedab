"""Prepares a client's JSON schema for llguidance."""

from collections.abc import Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any

from sluice.errors import RequestError
from sluice.text.schema import Branch, TooComplexError, branches, resolve, type_of

ONE_SCHEMA = {"items", "additionalItems", "additionalProperties"}
SCHEMA_LIST = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
SCHEMA_BY_NAME = {"properties", "patternProperties"}
PLAIN = {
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
_MAX_PROPERTY_PATTERNS = 16  # each two are compared
_MAX_ALTERNATIVES = 256  # likewise
_MAX_BOUND = 9 * 10**18  # llguidance has no room for the ends of a 64-bit integer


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
        self._patterns = 0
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

        patterns = schema.get("patternProperties")
        self._patterns += len(patterns) if isinstance(patterns, Mapping) else 0
        if self._patterns > _MAX_PROPERTY_PATTERNS:
            raise RequestError(f"it has more than {_MAX_PROPERTY_PATTERNS} patternProperties")

        copy: dict[str, Any] = {}
        for keyword, value in _plainer(schema, self._root).items():
            if keyword in SCHEMA_LIST and isinstance(value, list):
                copy[keyword] = [self._copy(item, depth + 1) for item in value]
            elif keyword in SCHEMA_BY_NAME and isinstance(value, Mapping):
                copy[keyword] = {name: self._copy(item, depth + 1) for name, item in value.items()}
            elif keyword in ONE_SCHEMA:
                copy[keyword] = self._copy(value, depth + 1)
            elif keyword == "$ref":
                name = self._definition(value)
                self._references[name] = max(depth + 1, self._references.get(name, 0))
                copy[keyword] = f"#/$defs/{name}"
            elif keyword in PLAIN:
                copy[keyword] = value
            elif keyword in SCHEMA_LIST | SCHEMA_BY_NAME:
                raise RequestError(f"{keyword!r} has a value of the wrong type")
            elif is_unsupported(keyword, value):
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


def is_unsupported(keyword: str, value: object) -> bool:
    return keyword in _UNSUPPORTED and (keyword, value) not in _WITHOUT_EFFECT


def exclusive_options(options: object, root: object) -> list[Any] | None:
    """The alternatives of a oneOf as those of an anyOf, if no value can match two of them.

    Objects are told apart by a property that differs, as in Pydantic's discriminated unions. Where
    that has a default, it becomes required.
    """
    if not isinstance(options, list) or len(options) > _MAX_ALTERNATIVES:
        return None
    try:
        each = [branches(option, root) for option in options]
        if _are_exclusive(each):
            return options
        if any(branch.types() != {"object"} for option in each for branch in option):
            return None
        for name in each[0][0].property_names() if each[0] else ():
            tags = [branches({"anyOf": [b.property_schema(name) for b in o]}, root) for o in each]
            if _are_exclusive(tags):
                return [
                    option
                    if all(name in branch.required() for branch in own)
                    else {"allOf": [option, {"required": [name]}]}
                    for option, own in zip(options, each, strict=True)
                ]
    except TooComplexError:
        pass
    return None


def _are_exclusive(options: list[list[Branch]]) -> bool:
    """By their types, or by the values that they list."""
    seen: dict[str, set[object] | None] = {}  # by type; None is all values
    for option in options:
        own: dict[str, set[object] | None] = {}
        for branch in option:
            for kind in branch.types():
                values, earlier = branch.values(), own.get(kind, set())
                if values is None or earlier is None or kind in ("array", "object"):
                    own[kind] = None
                else:
                    own[kind] = earlier | {value for value in values if type_of(value) == kind}
        for kind, listed in own.items():
            before = seen.get(kind, set())
            if kind in seen and (listed is None or before is None or listed & before):
                return False
            seen[kind] = None if listed is None or before is None else listed | before
    return True


def _plainer(schema: Mapping[str, Any], root: object) -> dict[str, Any]:
    """Says in llguidance's terms what it would refuse as written. No invalid value gets in."""
    plain = dict(schema)
    if "anyOf" not in plain and (options := exclusive_options(plain.get("oneOf"), root)):
        del plain["oneOf"]
        plain["anyOf"] = options
    if plain.get("type") in ("integer", ["integer", "null"], ["null", "integer"]):
        for keyword in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"):
            bound, sign = plain.get(keyword), 1 if keyword.endswith("aximum") else -1
            if isinstance(bound, int | float) and sign * bound > _MAX_BOUND:
                plain[keyword] = sign * _MAX_BOUND
    return plain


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
