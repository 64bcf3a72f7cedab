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


class ChatTemplate:
    def __init__(self, config: TextConfig, source: str | None = None) -> None:
        """`source` replaces the checkpoint's templates."""
        self._name = f"the chat template of {config.folder}"
        self._folder = config.folder
        self._sources = config.chat_templates() if source is None else {"default": source}
        self._special_tokens = config.special_tokens()
        if source is not None:
            self._name = "the given chat template"
            self._template(with_tools=False)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt for the assistant's next turn.

        The arguments must be of JSON's types only, or the template could call their methods.
        """
        template = self._template(with_tools=tools is not None)
        context = (
            {"documents": None, "add_generation_prompt": True}
            | self._special_tokens
            | dict(variables or {})
            | {"messages": messages, "tools": tools}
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
                f"{self._name} is invalid at line {error.lineno}: {error.message}"
            ) from error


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
