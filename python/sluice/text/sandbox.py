"""Jinja as transformers sets it up, with limits on what a template can reach and spend."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import exceptions, ext, nodes, parser, runtime, sandbox, utils

from sluice.errors import RequestError

MAX_SECONDS = 5  # of the thread's own CPU time, so that a busy machine stops no template
MAX_LENGTH = 1 << 26  # of the output, and of any string or list on the way
_MAX_INTEGER_BITS = 1 << 16

_deadline: ContextVar[float] = ContextVar("deadline")


class TemplateLimitError(RequestError):
    """A template took too long, or wrote too much."""


def compile_template(source: str) -> jinja2.Template:
    environment = _Environment()
    tree = environment.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "_timed", [], [], None, None)
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = nodes.Filter(assignment.node, "_bounded", [], [], None, None)
    tree.set_lineno(1).set_environment(environment)
    return environment.from_string(tree)


def render(template: jinja2.Template, context: Mapping[str, Any]) -> str:
    _deadline.set(time.thread_time() + MAX_SECONDS)
    pieces, length = [], 0
    for piece in template.generate(context):
        pieces.append(piece)
        length += len(piece)
        _check_length(length)
    return "".join(pieces)


class _Environment(sandbox.ImmutableSandboxedEnvironment):
    """A template repeats work only in loops and calls, and grows only the values that it keeps."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        # Optimising would run the template's constant parts while compiling, with no deadline.
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            extensions=[_GenerationTag, ext.loopcontrols],
        )
        self.filters.update(tojson=_to_json, _timed=_timed, _bounded=_bounded)
        self.globals.update(
            dict=_DictFactory(),
            namespace=_PublicNamespace,
            raise_exception=_raise_exception,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
        )
        del self.globals["lipsum"]  # one call writes any amount of filler

    def call(self, context: runtime.Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time()
        for value in (*args, *kwargs.values()):
            _bounded(value)
        return _bounded(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: runtime.Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            factor = right if operator == "**" else 2
            if max(abs(left), abs(right)).bit_length() * factor > _MAX_INTEGER_BITS:
                raise TemplateLimitError("the chat template computes too large a number")
        for items, count in ((left, right), (right, left)):
            if isinstance(items, Sized) and isinstance(count, int):
                _check_length(len(items) * count)
        return super().call_binop(context, operator, left, right)


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_length(len(value))
    return value


def _check_time() -> None:
    if time.thread_time() > _deadline.get():
        raise TemplateLimitError(f"the chat template ran for more than {MAX_SECONDS} seconds")


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise TemplateLimitError(f"the chat template wrote more than {MAX_LENGTH} characters")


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
