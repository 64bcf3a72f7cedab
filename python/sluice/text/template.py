"""Renders conversations with a checkpoint's chat template, as transformers does."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import exceptions, ext, nodes, parser, sandbox, utils

from sluice.errors import CheckpointError, RequestError
from sluice.text.config import TextConfig

Message = Mapping[str, Any]
Tool = Mapping[str, Any]

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class ChatTemplate:
    def __init__(self, config: TextConfig) -> None:
        self._folder = config.folder
        self._sources = config.chat_templates()
        self._special_tokens = config.special_tokens()

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt for the assistant's next turn."""
        template = self._template(with_tools=tools is not None)
        context = _plain_data(
            {"documents": None, "add_generation_prompt": True, "tools": tools}
            | self._special_tokens
            | dict(variables or {})
            | {"messages": _normalize(messages)}
        )
        try:
            return template.render(context)
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(f"the chat template rejected the conversation: {error}") from error

    def _template(self, *, with_tools: bool) -> jinja2.Template:
        source = self._sources.get("tool_use") if with_tools else None
        source = source or self._sources.get("default")
        if not source:
            raise CheckpointError(
                f"{self._folder} has no chat template; give it plain text, "
                "with `LLM.generate` or `sluice run --raw`"
            )
        try:
            return _compile(source)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"the chat template of {self._folder} is invalid at line {error.lineno}: "
                f"{error.message}"
            ) from error


def _normalize(messages: Sequence[Message]) -> list[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError("a conversation must be a non-empty list of messages")
    return [_normalize_message(message, index) for index, message in enumerate(messages)]


def _normalize_message(message: Message, index: int) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"messages[{index}] must be a dict with a role")
    fields = {name: value for name, value in message.items() if value is not None}
    # A multimodal template would write a placeholder that no image ever fills.
    for part in fields["content"] if isinstance(fields.get("content"), list | tuple) else ():
        if isinstance(part, Mapping) and "text" not in part:
            kind = part.get("type", "unknown")
            raise RequestError(f"messages[{index}] has content of type {kind!r}; only text works")
    for name in _REASONING_FIELDS:
        if name in fields:
            return {"thinking": fields[name], **fields, "reasoning_content": fields[name]}
    return fields


def _plain_data(context: Mapping[str, Any]) -> Any:
    """A copy made of JSON types, so that the template can reach no method of a caller's object."""
    try:
        return json.loads(json.dumps(context))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"messages and tools must be JSON data: {error}") from error


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        dict=_DictFactory(),
        namespace=_PublicNamespace,
        raise_exception=_raise_exception,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
    )
    return environment.from_string(source)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training; here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_render"), [], [], body).set_lineno(line)

    def _render(self, caller: Callable[[], str]) -> str:
        return caller()


class _DictFactory:
    """`dict` without the type's unbound methods, which the sandbox does not check."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _PublicNamespace(utils.Namespace):
    """A namespace that cannot hold the underscored names which Python itself looks up."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise exceptions.SecurityError(f"a namespace cannot have the attribute {name!r}")
        super().__setitem__(name, value)
