"""The ways in which models write tool calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

FUNCTION_START, FUNCTION_END = "<function=", "</function>"
PARAMETER_START, PARAMETER_END = "<parameter=", "</parameter>"

ToolSchemas = Mapping[str, Mapping[str, Any]]  # of the arguments, by the name of the tool


@dataclass(frozen=True)
class CallFormat:
    opener: str = ""
    """Without one, a call is the whole answer."""
    closer: str = ""
    after_text: str = "\n"
    """What the template puts between the answer's text and the first call."""
    is_xml: bool = False
    is_list: bool = False
    """One opener precedes a JSON list of all the calls."""
    arguments_key: str = "arguments"
    other_openers: tuple[str, ...] = ()
    """What the model writes in practice, whatever its template tells it."""

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, *self.other_openers) if self.opener else ()

    @property
    def tags(self) -> tuple[str, ...]:
        return (*self.openers, self.closer) if self.closer else self.openers

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Calls as the model writes them, for a template that ignores `tool_calls`."""
        bodies = [self._body(call["name"], call["arguments"]) for call in calls]
        if self.is_list:
            return f"{self.opener}[{', '.join(bodies)}]"
        if self.opener:
            bodies = [f"{self.opener}\n{body}\n{self.closer}" for body in bodies]
        return "\n".join(bodies)

    def json_header(self, name: str) -> str:
        """What precedes the arguments of a call in JSON."""
        return f'{{"name": {to_json(name)}, "{self.arguments_key}": '

    def _body(self, name: str, arguments: Mapping[str, Any]) -> str:
        if not self.is_xml:
            return self.json_header(name) + to_json(arguments) + "}"
        lines = [f"{FUNCTION_START}{name}>"]
        for key, value in arguments.items():
            text = value if isinstance(value, str) else to_json(value)
            lines += [f"{PARAMETER_START}{key}>", text, PARAMETER_END]
        return "\n".join([*lines, FUNCTION_END])


XML = CallFormat("<tool_call>", "</tool_call>", after_text="\n\n", is_xml=True)  # Qwen3.5
TAGGED_JSON = CallFormat("<tool_call>", "</tool_call>")  # Qwen3
# Granite 3
JSON_LIST = CallFormat("<|tool_call|>", after_text="", is_list=True, other_openers=(XML.opener,))
LLAMA_JSON = CallFormat(arguments_key="parameters")
BARE_JSON = CallFormat()


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
