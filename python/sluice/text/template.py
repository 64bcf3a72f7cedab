"""Renders conversations with a checkpoint's chat template, as transformers does."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import jinja2

from sluice.errors import CheckpointError, RequestError
from sluice.text import sandbox
from sluice.text.tokenizer_config import TokenizerConfig

Message = Mapping[str, Any]
Tool = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, config: TokenizerConfig, source: str | None = None) -> None:
        """`source` replaces the checkpoint's templates."""
        self._name = f"the chat template of {config.path}"
        self._model = config.path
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
            return sandbox.render(template, context)
        except sandbox.TemplateLimitError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(f"the chat template rejected the conversation: {error}") from error

    def source(self, *, with_tools: bool) -> str:
        source = self._sources.get("tool_use") if with_tools else None
        return source or self._sources.get("default", "")

    def _template(self, *, with_tools: bool) -> jinja2.Template:
        source = self.source(with_tools=with_tools)
        if not source:
            raise CheckpointError(
                f"{self._model} has no chat template; give it plain text, "
                "with `LLM.generate` or `sluice run --raw`"
            )
        try:
            return _compile(source)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"{self._name} is invalid at line {error.lineno}: {error.message}"
            ) from error


_compile = lru_cache(maxsize=8)(sandbox.compile_template)
