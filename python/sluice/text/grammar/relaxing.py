"""Leaves out of a schema what a grammar cannot enforce, and keeps the rest.

Every value of the schema is still a value of the result.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sluice.text.grammar.schemas import (
    ONE_SCHEMA,
    PLAIN,
    SCHEMA_BY_NAME,
    SCHEMA_LIST,
    exclusive_options,
    is_unsupported,
)
from sluice.text.schema import resolve

Schema = dict[str, Any]

_DEFINITIONS = {"$defs", "definitions"}
_MAX_DEPTH = 32


class SchemaRelaxer:
    """Tries three schemas in turn: the whole, one without its awkward keywords, and its outline."""

    def __init__(self, compiles: Callable[[Schema], bool], *, is_tool: bool) -> None:
        """A tool's schema is relaxed even where it is invalid, so that it blocks no other tool."""
        self._compiles = compiles
        self._is_tool = is_tool
        self._root: Mapping[str, Any] = {}
        self._verdicts: dict[str, bool] = {}
        self.dropped: dict[str, None] = {}
        """The keywords that were left out, in order."""

    def relax(self, schema: Mapping[str, Any]) -> Schema:
        if self._compiles(dict(schema)):
            return dict(schema)
        self._root = schema
        relaxed: Schema = self._without_unsupported(schema, 0)
        if not self._is_tool or self._compiles(relaxed):
            return relaxed
        outline = self._outline(relaxed)
        return outline if self._compiles(outline) else {"additionalProperties": True}

    def _without_unsupported(self, schema: object, depth: int) -> Any:
        if not isinstance(schema, Mapping) or depth > _MAX_DEPTH:
            is_kept = isinstance(schema, bool) or not self._is_tool
            return schema if is_kept else self._drop("schema")

        def each(schemas: Iterable[object]) -> list[Any]:
            return [self._without_unsupported(part, depth + 1) for part in schemas]

        kept: Schema = {}
        for keyword, value in schema.items():
            if keyword in SCHEMA_LIST and isinstance(value, list):
                kept[keyword] = each(value)
            elif keyword in SCHEMA_BY_NAME | _DEFINITIONS and isinstance(value, Mapping):
                kept[keyword] = dict(zip(value, each(value.values()), strict=True))
            elif keyword in ONE_SCHEMA:
                [kept[keyword]] = each([value])
            elif keyword in PLAIN and self._is_enforceable(kept, keyword, value):
                kept[keyword] = value
            elif (
                keyword in PLAIN
                or is_unsupported(keyword, value)
                or (self._is_tool and self._is_invalid(keyword, value))
            ):
                self._drop(keyword)
            else:
                kept[keyword] = value
        self._relax_combinations(kept)
        return kept

    def _is_enforceable(self, kept: Schema, keyword: str, value: object) -> bool:
        """Together with the plain keywords that came before it."""
        if keyword == "type" and not self._is_tool:
            return True  # a misspelt one is an error
        return self._compiles_as_value({k: kept[k] for k in kept.keys() & PLAIN} | {keyword: value})

    def _is_invalid(self, keyword: str, value: object) -> bool:
        if keyword == "$ref":
            return not isinstance(value, str) or resolve(value, self._root) is None
        return keyword in SCHEMA_LIST | SCHEMA_BY_NAME

    def _relax_combinations(self, schema: Schema) -> None:
        if "oneOf" in schema and not exclusive_options(schema["oneOf"], self._root):
            self._drop("oneOf")
            schema["allOf"] = [*schema.get("allOf", ()), {"anyOf": schema.pop("oneOf")}]
        if isinstance(patterns := schema.get("patternProperties"), Mapping):
            names = {"patternProperties": dict.fromkeys(patterns, True)}
            if not self._compiles_as_value(names | {"additionalProperties": False}):
                self._drop("patternProperties")
                del schema["patternProperties"]
                schema["additionalProperties"] = True

    def _outline(self, schema: Schema) -> Schema:
        """A tool's arguments, each with its schema if that compiles by itself."""
        self._drop("schema")
        definitions = {keyword: schema[keyword] for keyword in schema.keys() & _DEFINITIONS}
        properties = {}
        for name, whole in schema.get("properties", {}).items():
            kind = {"type": whole["type"]} if isinstance(whole, dict) and "type" in whole else {}
            for candidate in (whole, kind, True):
                alone = {"properties": {name: candidate}, "required": [name]}
                if self._compiles(definitions | alone):
                    properties[name] = candidate
                    break
        required = [name for name in schema.get("required", ()) if name in properties]
        outline = definitions | {"properties": properties, "required": required}
        is_closed = properties and not schema.keys() & (SCHEMA_LIST | {"patternProperties", "$ref"})
        return outline | {"additionalProperties": schema.get("additionalProperties", not is_closed)}

    def _compiles_as_value(self, schema: Schema) -> bool:
        key = repr(schema)
        if key not in self._verdicts:
            self._verdicts[key] = self._compiles({"properties": {"x": schema}, "required": ["x"]})
        return self._verdicts[key]

    def _drop(self, keyword: str) -> bool:
        """Returns the schema that allows anything."""
        self.dropped[keyword] = None
        return True
