"""The tools of /v1/responses, as the plain functions that a model knows."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from sluice.server.errors import invalid
from sluice.server.protocols.content import Typed, function_tool
from sluice.server.protocols.fields import Fields, Name, Reading, Tools
from sluice.server.request import Json

CUSTOM_INPUT = "input"  # a custom tool takes free text, which becomes its one parameter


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


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    def __init__(self, reading: Reading, *, enforced: bool) -> None:
        """`enforced`: whether a grammar will hold calls to their schemas."""
        self._reading = reading
        self._enforced = enforced
        self._tools: dict[str, ClientTool] = {}
        self.functions: list[Json] = []
        self.offered: list[Json] = []  # as they came, without those that are skipped

    def add(self, tools: list[Json], where: str) -> None:
        for index, fields in enumerate(tools):
            place = f"{where}[{index}]"
            match Typed.read(fields, place).type:
                case "function" | "custom":
                    self._add(_Tool.read(fields, place), place)
                case "namespace":
                    self._add_namespace(_Namespace.read(fields, place), place)
                case built_in:
                    self._reading.ignored.append(f"{place}:{built_in}")
                    continue
            self.offered.append(fields)

    def find(self, name: str) -> ClientTool:
        """A name that the model made up is passed on, for the client to answer."""
        return self._tools.get(name) or ClientTool(name)

    def _add_namespace(self, namespace: _Namespace, where: str) -> None:
        for index, fields in enumerate(namespace.tools):
            place = f"{where}.tools[{index}]"
            tool = _Tool.read(fields, place)
            if index == 0 and namespace.description:
                tool.description = f"{namespace.description}\n\n{tool.description or ''}".strip()
            self._add(tool, place, namespace.name)

    def _add(self, tool: _Tool, where: str, namespace: str = "") -> None:
        name = flat_name(namespace, tool.name)
        if name in self._tools:
            raise invalid(f"{where}.name", f"there is already a tool named {name!r}")
        self._tools[name] = ClientTool(tool.name, namespace, tool.type == "custom")
        if tool.strict and not self._enforced:
            self._reading.ignored.append(f"{where}.strict")
        parameters = tool.parameters
        if tool.type == "custom":
            text = {"type": "string"}
            if tool.format.definition:  # shown to the model, but not enforced
                grammar = tool.format
                text["description"] = (
                    f"Follows this {grammar.syntax} grammar:\n{grammar.definition}"
                )
                self._reading.ignored.append(f"{where}.format")
            parameters = {
                "type": "object",
                "properties": {CUSTOM_INPUT: text},
                "required": [CUSTOM_INPUT],
            }
        self.functions.append(function_tool(name, tool.description, parameters))
