"""Writes the grammars of answers and calls, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from sluice.errors import RequestError
from sluice.text.grammar.schemas import SchemaCopier
from sluice.text.grammar.strings import ANY_TEXT, literal, one_of, regex, string_conditions
from sluice.text.schema import Branch, Budget, branches, type_of
from sluice.text.tool_calls import json_calls, xml_tags
from sluice.text.tool_calls.formats import (
    FUNCTION_END,
    FUNCTION_START,
    PARAMETER_END,
    PARAMETER_START,
    XML,
    CallFormat,
)
from sluice.text.tool_calls.json_stream import LITERALS, NUMBER
from sluice.text.tool_calls.values import CONTAINERS, ValueType

# Whitespace is bounded everywhere, or a model could write it without end.
_ANSWER_LAYOUT = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
# As templates write past calls, so that the next prompt begins with the tokens of this reply.
_CALL_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_GAP = r"/[ \n]{1,8}/"
_VALUE_END = f"\n{PARAMETER_END}\n"
# Unlike any text, this negates to nothing at once. Otherwise the lexer would have to prove that
# for each length that a string may have, and would run out of fuel.
_ANY_BYTES = r"(~/[^\s\S]/)"
_WOULD_END_VALUE = (
    f"({_ANY_BYTES} {one_of([PARAMETER_END, PARAMETER_START, XML.closer])} {_ANY_BYTES})"
)
_NOT_FOR_XML = ("patternProperties", "minProperties", "maxProperties", "const", "enum")
_MAX_UNORDERED = 64  # llguidance gives a rule this many bits of state
_MAX_STEPS = 300_000
_MAX_CHARACTERS = 4 << 20


class LarkWriter:
    """Each method adds rules, and returns an expression that refers to them."""

    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        self._control_tokens = control_tokens
        self._copier = SchemaCopier()
        self._budget = Budget(_MAX_STEPS)
        self._characters = 0
        self._rules: list[str] = []
        self._names: dict[str, str] = {}

    def flush(self, answer: str, *, after_thinking: bool = False) -> str:
        """Ends a grammar. After thinking, the answer may begin with the framing newlines."""
        rules, self._rules, self._names = self._rules, [], {}
        framing = r"/\n{1,2}/?" if after_thinking else ""
        return "\n".join([f"start: {framing} {answer}", *rules])

    def json_answer(self, schema: object) -> str:
        return self._json(schema, schema, _ANSWER_LAYOUT)

    def calls(self, call_format: CallFormat, bodies: list[str], *, parallel: bool) -> str:
        call = self._rule(" | ".join(bodies))
        if not call_format.opener:
            return call  # these templates take one call a turn
        opener = self._tag(call_format.opener)
        if call_format.is_list:
            return f'{opener} "[" {call} ' + (f'(", " {call})* ' if parallel else "") + '"]"'
        tagged = self._rule(rf'{opener} "\n" {call} "\n" {self._tag(call_format.closer)}')
        return rf'{tagged} ("\n" {tagged})*' if parallel else tagged

    def opened_call(self, call_format: CallFormat, bodies: list[str]) -> str:
        """What follows an opener, up to where the parser can read no more arguments."""
        call = self._rule(" | ".join(bodies))
        if call_format.is_list:
            return f'{_GAP}? "[" {call} (", " {call})* "]"'
        if call_format.opener and not call_format.is_xml:
            return rf'{_GAP}? {call} "\n" {self._tag(call_format.closer)}'
        return f"{_GAP}? {call}"

    def free_call_body(self, call_format: CallFormat, name: str) -> str:
        """A call with any arguments. Raw ones need no grammar, so it ends with the name."""
        _check_name(name, is_xml=call_format.is_xml)
        if call_format.is_xml:
            return literal(f"{FUNCTION_START}{name}>\n")
        return (
            f'{literal(call_format.json_header(name))} {self.json_answer({"type": "object"})} "}}"'
        )

    def call_body(self, call_format: CallFormat, name: str, schema: Mapping[str, Any]) -> str:
        _check_name(name, is_xml=call_format.is_xml)
        objects = [
            branch
            for branch in branches(schema, schema, self._budget)
            if "object" in branch.types()
        ]
        if not objects:
            raise RequestError("it must describe an object")
        if call_format.is_xml:
            arguments = " | ".join(self._xml_arguments(branch, schema) for branch in objects)
            header = literal(f"{FUNCTION_START}{name}>\n")
            return self._rule(f"{header} ({arguments}) {literal(FUNCTION_END)}")
        header = literal(call_format.json_header(name))
        arguments = self._json({"allOf": [schema, _closed(objects)]}, schema, _CALL_LAYOUT)
        return self._rule(f'{header} {arguments} "}}"')

    def _xml_arguments(self, branch: Branch, root: Mapping[str, Any]) -> str:
        for keyword in _NOT_FOR_XML:
            if branch.each(keyword):
                raise RequestError(f"the keyword {keyword!r} is not supported at its top level")
        required = branch.required()
        names = list(dict.fromkeys(required + branch.property_names()))
        parameters = []  # the required ones first
        for name in names:
            _check_name(name, is_xml=True)
            if value := self._xml_value(branch, name, root):
                header = literal(f"{PARAMETER_START}{name}>\n")
                parameters.append(self._rule(f"{header} {value}"))
            elif name in required:
                raise RequestError(f"no value satisfies the required property {name!r}")
        arguments = self._in_any_order(parameters, len(required))

        if _invites_others(branch) and (value := self._xml_value(branch, None, root)):
            known = _known_names(branches(root, root, self._budget))
            key = regex(r"[\w.-]{1,64}") + (f" & ~{one_of(known)}" if known else "")
            header = self._terminal(rf'{literal(PARAMETER_START)} ({key}) ">\n"')
            arguments += f" ({header} {value})*"
        return arguments

    def _in_any_order(self, items: list[str], required: int) -> str:
        """Each item at most once, and the first `required` of them for certain."""
        if not 1 < len(items) <= _MAX_UNORDERED:
            return " ".join(items[:required] + [f"{item}?" for item in items[required:]]) or '""'
        rest = f"rest_{len(self._rules)}"  # its parameter has a bit for each item so far
        options = [f"{x} {rest}::set_bit({i}) %if bit_clear({i})" for i, x in enumerate(items)]
        end = f'"" %if is_ones([0:{required}])' if required else '""'
        self._rules.append(f"{rest}::_ : {' | '.join([end, *options])}")
        return self._rule(f"{rest}::0x0")

    def _xml_value(self, owner: Branch, name: str | None, root: Mapping[str, Any]) -> str:
        """A value with its closing tag, or nothing if the schema allows none."""
        schema = owner.property_schema(name)
        options = branches(schema, root, self._budget)
        parsed_as = ValueType.of(root, name, self._budget)
        end = literal(_VALUE_END)
        # The end belongs to the string's terminal, since the lexer never goes back.
        choices = [
            self._terminal(f"({text}) {end}")
            for option in options
            if "string" in option.types() and (text := _raw_string(option, parsed_as))
        ]
        others = sorted({kind for option in options for kind in option.types()} - {"string"})
        if others:
            typed = self._json({"allOf": [schema, {"type": others}]}, root, _CALL_LAYOUT)
            words = [literal(word) for word in ("True", "False", "None") if _allows(options, word)]
            choices.append(f"({' | '.join([typed, *words])}) {end}")
        return self._rule(" | ".join(choices)) if choices else ""

    def _json(self, schema: object, root: object, layout: Mapping[str, Any]) -> str:
        copy = self._copier.standalone(schema, root) | {"x-guidance": layout}
        return self._rule(f"%json {json.dumps(copy, allow_nan=False)}")

    def _tag(self, tag: str) -> str:
        return f"<[{self._control_tokens[tag]}]>" if tag in self._control_tokens else literal(tag)

    def _rule(self, body: str, prefix: str = "rule") -> str:
        self._characters += len(body)
        if self._characters > _MAX_CHARACTERS:
            raise RequestError(f"the grammar is longer than {_MAX_CHARACTERS} characters")
        if body not in self._names:
            self._names[body] = f"{prefix}_{len(self._rules)}"
            self._rules.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def _terminal(self, body: str) -> str:
        return self._rule(body, "TERMINAL")


def _raw_string(option: Branch, parsed_as: ValueType) -> str:
    """The strings that the schema allows and that the parser will read back as themselves."""
    conditions = [regex(ANY_TEXT), *string_conditions(option), f"~{_WOULD_END_VALUE}"]
    values = option.values()
    if values is not None:
        strings = [value for value in values if isinstance(value, str)]
        return " & ".join([one_of(strings), *conditions]) if strings else ""
    types = parsed_as.types
    scalars = [word for word, value in LITERALS.items() if type_of(value) in types]
    scalars += [NUMBER] if "number" in types else []
    lookalikes = [rf'{regex("|".join(scalars))} ("\n" {_ANY_BYTES})?'] if scalars else []
    lookalikes += [f'"{char}" {_ANY_BYTES}' for char, kind in CONTAINERS.items() if kind in types]
    return " & ".join(conditions + [f"~({terminal})" for terminal in lookalikes])


def _allows(options: list[Branch], word: str) -> bool:
    value = LITERALS[word]
    return any(
        type_of(value) in option.types() and any(v is value for v in option.values() or [value])
        for option in options
    )


def _known_names(objects: list[Branch]) -> list[str]:
    names = (name for branch in objects for name in branch.property_names() + branch.required())
    return list(dict.fromkeys(names))


def _invites_others(branch: Branch) -> bool:
    """A tool has no use for unlisted arguments unless its schema mentions them."""
    keywords = ("additionalProperties", "patternProperties", "minProperties", "const", "enum")
    return any(value is not False for keyword in keywords for value in branch.each(keyword))


def _closed(objects: list[Branch]) -> dict[str, Any]:
    if any(map(_invites_others, objects)):
        return {"type": "object"}
    properties = dict.fromkeys(_known_names(objects), True)
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _check_name(name: str, *, is_xml: bool) -> None:
    parser = xml_tags if is_xml else json_calls
    if not parser.NAME.fullmatch(name) or not 0 < len(name) <= parser.MAX_NAME_LENGTH:
        raise RequestError(f"the name {name!r:.300} cannot be written in this model's calls")
