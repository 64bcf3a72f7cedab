"""The tools of /v1/responses, as the plain functions that a model knows."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from sluice.server.errors import invalid
from sluice.server.inputs import Json
from sluice.server.protocols.content import CUSTOM_INPUT, ToolSet, Typed
from sluice.server.protocols.fields import Fields, Name, ParseState, Tools


class ToolName(Fields):
    name: Name
    namespace: str = ""

    def flat(self) -> str:
        return _flat_name(self.namespace, self.name)


class ToolUpdate(Fields):
    """Entries of `add` and `replace` hold a definition or a reference."""

    add: Tools = Field(default_factory=list)
    remove: Tools = Field(default_factory=list)
    replace: Tools | None = None


class _Entry(Fields):
    definition: Json | None = None
    reference: Json = Field(default_factory=dict)


class _Grammar(Fields):
    syntax: str = ""
    definition: str = ""


class _Tool(Fields):
    type: Literal["function", "custom"]
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    format: _Grammar = Field(default_factory=_Grammar)


class _Namespace(Fields):
    name: Name
    description: str = ""
    tools: Tools


@dataclass(frozen=True)
class ClientTool:
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    custom: bool = False


class ToolRegistry(ToolSet):
    """Flattens namespaces and custom tools, and remembers what the client calls each."""

    def __init__(self, parsing: ParseState) -> None:
        super().__init__()
        self._parsing = parsing
        self._tools: dict[str, ClientTool] = {}
        self.offered: list[Json] = []  # as they came, without those that are skipped

    def find(self, name: str) -> ClientTool:
        """A name that the model made up is passed on, for the client to answer."""
        return self._tools.get(name) or ClientTool(name)

    def add(self, tools: list[Json], where: str) -> list[str]:
        """Returns their names as the model knows them."""
        names: dict[str, None] = {}
        for index, fields in enumerate(tools):
            place = f"{where}[{index}]"
            for name in self._define(fields, place):
                if name in names:
                    raise invalid(f"{place}.name", f"there is already a tool named {name!r}")
                names[name] = None
        return list(names)

    def update(self, update: ToolUpdate, where: str) -> None:
        field, entries = (
            ("add", update.add) if update.replace is None else ("replace", update.replace)
        )
        if update.replace is not None:
            self.removed = set(self._tools)
        for index, reference in enumerate(update.remove):
            self.removed.update(self._referred(reference, f"{where}.remove[{index}]"))
        for index, fields in enumerate(entries):
            place = f"{where}.{field}[{index}]"
            entry = _Entry.read(fields, place)
            if entry.definition is None:
                self.removed -= self._referred(entry.reference, f"{place}.reference")
            else:
                self._define(entry.definition, f"{place}.definition")

    def _referred(self, reference: Json, where: str) -> set[str]:
        match Typed.read(reference, where).type:
            case "function" | "custom":
                return {ToolName.read(reference, where).flat()}
            case "namespace":
                namespace = ToolName.read(reference, where).name
                return {name for name, tool in self._tools.items() if tool.namespace == namespace}
        return set()  # a built-in one, which is never offered

    def _define(self, fields: Json, where: str) -> list[str]:
        match Typed.read(fields, where).type:
            case "function" | "custom":
                names = [self._define_function(_Tool.read(fields, where), where)]
            case "namespace":
                names = self._define_namespace(_Namespace.read(fields, where), where)
            case built_in:
                self._parsing.ignored.append(f"{where}:{built_in}")
                return []
        self.offered.append(fields)
        return names

    def _define_namespace(self, namespace: _Namespace, where: str) -> list[str]:
        names = []
        for index, fields in enumerate(namespace.tools):
            place = f"{where}.tools[{index}]"
            tool = _Tool.read(fields, place)
            if index == 0 and namespace.description:
                tool.description = f"{namespace.description}\n\n{tool.description or ''}".strip()
            names.append(self._define_function(tool, place, namespace.name))
        return names

    def _define_function(self, tool: _Tool, where: str, namespace: str = "") -> str:
        name = _flat_name(namespace, tool.name)
        parameters = tool.parameters
        if tool.type == "custom":
            text = {"type": "string"}
            if tool.format.definition:  # shown to the model, but not enforced
                grammar = tool.format
                text["description"] = (
                    f"Follows this {grammar.syntax} grammar:\n{grammar.definition}"
                )
                self._parsing.ignored.append(f"{where}.format")
            parameters = {
                "type": "object",
                "properties": {CUSTOM_INPUT: text},
                "required": [CUSTOM_INPUT],
            }
        self._tools[name] = ClientTool(tool.name, namespace, tool.type == "custom")
        self.define(name, tool.description, parameters, tool.strict)
        return name


def _flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
