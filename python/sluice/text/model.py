"""Everything about a checkpoint's text."""

import os
import secrets
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sluice.errors import CheckpointError, RequestError
from sluice.text.config import TextConfig
from sluice.text.grammar import Constraint, Grammar
from sluice.text.history import History, Turn
from sluice.text.messages import read_messages, read_tools, read_variables, tool_schemas
from sluice.text.prompt import THINK_END, THINK_START, ChatPrompt
from sluice.text.quoting import Quoter
from sluice.text.template import ChatTemplate, Message, Tool
from sluice.text.tokenizer import Tokenizer
from sluice.text.traits import Prober, Traits

if TYPE_CHECKING:
    from sluice.text.grammar.compiler import Compiler

__all__ = ["ChatPrompt", "TextModel"]


class TextModel:
    """Any thread may call it."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        """`chat_template` is the source of a template that replaces the checkpoint's."""
        self._config = TextConfig.read(folder)
        file = folder / "tokenizer.json"
        self.tokenizer = Tokenizer(file) if os.path.lexists(file) else None
        if chat_template is not None:
            self._template = ChatTemplate(self._config, chat_template)
        self._traits: dict[bool, Traits] = {}  # by whether there are tools
        self._compiler: Compiler | None = None
        self._compiler_lock = threading.Lock()

    @cached_property
    def eos_token_ids(self) -> list[int]:
        """The tokens that end a reply. Configs do not always list the tokenizer's end of turn."""
        if self.tokenizer is None:
            return []
        name = self._config.special_tokens().get("eos_token")
        own = self.tokenizer.token_id(name) if name else None
        named = [token for token in (own, *self._config.eos_token_ids()) if token is not None]
        return [token for token in dict.fromkeys(named) if 0 <= token < self.tokenizer.size]

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise CheckpointError(
                f"{self._config.folder} has no tokenizer.json, so prompts must be token ids"
            )
        return self.tokenizer

    def chat_prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        continue_final_message: bool = False,
    ) -> ChatPrompt:
        """The prompt for the assistant's next turn, or for the rest of its last message."""
        tokenizer = self.require_tokenizer()
        tools, variables = read_tools(tools), read_variables(variables)
        prober = Prober(self._template, with_tools=bool(tools))
        if bool(tools) not in self._traits:
            self._traits[bool(tools)] = prober.traits()
        traits = self._traits[bool(tools)]
        turns = read_messages(messages, traits.part_separator)
        if tools and not traits.shows_tools:
            raise RequestError("tools were given, but this model's chat template takes none")
        _check_roles(turns, prober)

        quoter = Quoter(tokenizer)
        history = History(traits, quoter)
        end_mark = _mark_end(turns) if continue_final_message else None
        variables = {
            k: v if k.endswith("_token") else quoter.quote(v) for k, v in variables.items()
        }
        try:
            text = self._template.render(
                history.adapt(turns), quoter.quote(tools) or None, variables
            )
        except RequestError as error:
            raise RequestError(quoter.unquote(history.restore(str(error)))) from error
        text = history.restore(text)
        if end_mark:
            text, found, _ = text.partition(end_mark)
            if not found:
                raise RequestError("the chat template does not show the message to be continued")
        if not text:
            raise RequestError("the chat template gave an empty prompt")

        start, end = map(tokenizer.control_tokens.get, (THINK_START, THINK_END))
        if start is None or end is None:
            start = end = None
        tail = text.rstrip()
        return ChatPrompt(
            text=quoter.unquote(text),
            token_ids=quoter.encode(text),
            think_start=start,
            think_end=end,
            thinking_open=start is not None and tail.endswith(THINK_START),
            answer_begun=continue_final_message or tail.endswith(THINK_END),
            call_format=traits.call_format,
            tools=tool_schemas(tools),
        )

    def grammar(self, prompt: ChatPrompt, constraint: Constraint) -> Grammar:
        """Compiles a constraint on the answer. Slow, but mostly without the GIL."""
        return self.grammar_compiler().compile(prompt, constraint)

    def grammar_compiler(self) -> "Compiler":
        """The first call builds it, and holds the GIL for a second if the vocabulary is large."""
        with self._compiler_lock:
            if self._compiler is None:
                from sluice.text.grammar.compiler import Compiler  # imports llguidance

                self._compiler = Compiler(self.require_tokenizer(), self.eos_token_ids)
            return self._compiler

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._config)


def _check_roles(turns: list[Turn], prober: Prober) -> None:
    checked = {"system", "user", "assistant"}
    for index, turn in enumerate(turns):
        role = turn["role"]
        if role not in checked and prober.drops(role):
            raise RequestError(f"messages[{index}].role: the chat template ignores {role!r}")
        checked.add(role)


def _mark_end(turns: list[Turn]) -> str:
    """Appends a mark to the last message, at which the rendered text is to be cut."""
    last = turns[-1]
    if last["role"] != "assistant" or "tool_calls" in last:
        raise RequestError(
            f"messages[{len(turns) - 1}] cannot be continued: only the assistant's text can"
        )
    mark = secrets.token_hex(8)
    last["content"] += mark
    return mark
