"""Everything about a checkpoint's text."""

import hashlib
import json
import os
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sluice import _core
from sluice.errors import CheckpointError, RequestError
from sluice.multimodal.parts import MediaParts
from sluice.multimodal.sources import MediaAccess
from sluice.text.capabilities import EFFORTS, Effort, TemplateCaps, TemplateProbe, nearest_effort
from sluice.text.escaping import TokenEscaper
from sluice.text.gguf_tokenizer import GgufVocabulary
from sluice.text.grammar.constraints import Constraint
from sluice.text.grammar.matcher import Grammar
from sluice.text.history import History, Turn, split_inline_thinking
from sluice.text.messages import (
    REASONING_FIELDS,
    read_messages,
    read_tools,
    read_variables,
    tool_functions,
)
from sluice.text.prompt import THINK_END, THINK_START, ChatPrompt
from sluice.text.template import ChatTemplate, Message, Tool
from sluice.text.tokenizer import Tokenizer
from sluice.text.tokenizer_config import GgufTokenizerConfig, TokenizerConfig

if TYPE_CHECKING:
    from sluice.multimodal.loader import Frame, ImageLoader
    from sluice.text.grammar.compiler import Compiler

_MAX_CACHED_CAPS = 64


class TextProcessor:
    """Any thread may call it."""

    def __init__(self, model: Path, chat_template: str | None = None) -> None:
        """`chat_template` is the source of a template that replaces the checkpoint's."""
        self.config, self.tokenizer = _read_folder(model) if model.is_dir() else _read_gguf(model)
        if chat_template is not None:
            self._template = ChatTemplate(self.config, chat_template)
        self.image_refusal = "only text works here"
        """Why no image is taken, if none is."""
        self._vision: Mapping[str, Any] = {}
        self._media_access = MediaAccess()
        self._caps: dict[bytes, TemplateCaps] = {}  # by a hash of what they were probed with
        self._compiler: Compiler | None = None
        self._compiler_lock = threading.Lock()

    @cached_property
    def eos_token_ids(self) -> list[int]:
        """The tokens that end a reply. A fine-tune's configs may name only its base model's."""
        if self.tokenizer is None:
            return []
        name = self.config.special_tokens().get("eos_token")
        own = self.tokenizer.token_id(name) if name else None
        named = dict.fromkeys((own, *self.config.eos_token_ids(), self._end_of_turn()))
        return [token for token in named if token is not None and 0 <= token < self.tokenizer.size]

    @cached_property
    def efforts(self) -> tuple[Effort, ...]:
        """The values of `reasoning_effort` that the template knows, if it takes that variable."""
        return TemplateProbe(self._template, {}, with_tools=False).efforts()

    @property
    def lack_of_tokenizer(self) -> str:
        path = self.config.path
        return f"{path} has no {'tokenizer.json' if path.is_dir() else 'tokenizer'}"

    def accept_images(self, plan: Mapping[str, Any], access: MediaAccess) -> None:
        """If the plan has a vision tower."""
        self._vision, self._media_access = plan["vision"], access
        self.image_refusal = "" if self._vision["enabled"] else plan["reasons"]["vision.enabled"]

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise CheckpointError(f"{self.lack_of_tokenizer}, so prompts must be token ids")
        return self.tokenizer

    def chat_prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        continue_final_message: bool = False,
        check_length: Callable[[str], None] | None = None,
    ) -> ChatPrompt:
        """The prompt for the assistant's next turn, or for the rest of its last message.

        `check_length` gets the text before it is encoded, and raises if it is far too long.
        """
        tokenizer = self.require_tokenizer()
        tools, variables = read_tools(tools), read_variables(variables)
        if variables.get("reasoning_effort") in EFFORTS:
            effort = nearest_effort(variables["reasoning_effort"], self.efforts)
            variables["reasoning_effort"] = effort
        key = hashlib.blake2b(json.dumps([bool(tools), variables]).encode()).digest()
        escaper = TokenEscaper(tokenizer)
        variables = {
            k: v if k.endswith("_token") else escaper.escape(v) for k, v in variables.items()
        }
        probe = TemplateProbe(self._template, variables, with_tools=bool(tools))
        caps = self._cached_caps(key, probe)
        media = MediaParts(self._open_image, tokenizer)
        turns = read_messages(media.take_from(messages), caps.part_separator)
        if tools and not caps.shows_tools:
            raise RequestError("tools were given, but this model's chat template takes none")
        _check_roles(turns, probe)

        end_mark = secrets.token_hex(8)  # the rendered text is cut there
        prefill, is_thinking = _mark_end(turns, end_mark) if continue_final_message else ("", False)
        history = History(caps, escaper)
        try:
            text = self._template.render(
                history.adapt(turns), escaper.escape(tools) or None, variables
            )
        except RequestError as error:
            raise RequestError(escaper.unescape(history.restore(str(error)))) from error
        text, found, _ = history.restore(text).partition(end_mark)
        if continue_final_message and not found:
            raise RequestError("the chat template does not show the message to be continued")
        if not text:
            raise RequestError("the chat template gave an empty prompt")

        text = media.spell(text, numbered=bool(variables.get("add_vision_id")))
        shown, tail = escaper.unescape(text), text.rstrip()
        if check_length:
            check_length(shown)
        start, end = map(tokenizer.control_tokens.get, (THINK_START, THINK_END))
        if start is None or end is None:
            start = end = None
        is_thinking = start is not None and (is_thinking or tail.endswith(THINK_START))
        functions = tool_functions(tools)
        token_ids, images = media.expand(escaper.encode(text))
        return ChatPrompt(
            text=shown,
            token_ids=token_ids,
            images=images,
            think_start=start,
            think_end=end,
            before_think_end=tokenizer.encode_plain(caps.before_think_end),
            thinking_open=is_thinking,
            answer_begun=not is_thinking and (continue_final_message or tail.endswith(THINK_END)),
            prefill=prefill,
            call_format=caps.call_format,
            tools={name: f.get("parameters") or {} for name, f in functions.items()},
            strict_tools={name for name, f in functions.items() if f.get("strict") is True},
        )

    def load_images(self, prompt: ChatPrompt, salt: int = 0) -> list[_core.PromptImage]:
        """Decodes them, which is slow, so check first that the prompt fits."""
        return [
            _core.PromptImage(at, self._images.load(frames, salt)) for at, frames in prompt.images
        ]

    def grammar(self, prompt: ChatPrompt, constraint: Constraint) -> Grammar:
        """Compiles a constraint on the answer. Slow, but mostly without the GIL.

        The first call indexes the vocabulary, which for a large one holds the GIL for a second.
        """
        with self._compiler_lock:
            if self._compiler is None:
                from sluice.text.grammar.compiler import Compiler  # imports llguidance

                self._compiler = Compiler(self.require_tokenizer(), self.eos_token_ids)
        return self._compiler.compile(prompt, constraint)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.config)

    @cached_property
    def _images(self) -> "ImageLoader":
        from sluice.multimodal.loader import ImageLoader  # imports Pillow

        return ImageLoader(self._vision, self._media_access)

    def _open_image(self, source: object, field: str, video_frames: int) -> "Frame":
        if self.image_refusal:
            raise RequestError(f"{field}: no image can be read: {self.image_refusal}")
        return self._images.open(source, field, video_frames)

    def _cached_caps(self, key: bytes, probe: TemplateProbe) -> TemplateCaps:
        caps = self._caps.get(key) or probe.caps()
        if len(self._caps) >= _MAX_CACHED_CAPS:
            self._caps.clear()
        self._caps[key] = caps
        return caps

    def _end_of_turn(self) -> int | None:
        """The first special token after a reply. One spelled <|...|> need not be marked so."""
        tokenizer, text = self.require_tokenizer(), ""
        with suppress(CheckpointError, RequestError):  # a chat reports these; plain text needs none
            text = TemplateProbe(self._template, {}, with_tools=False).after_answer()
        special = {
            token
            for name, token in tokenizer.control_tokens.items()
            if name.startswith("<|") or not tokenizer.has_text(token)
        }
        tokens = tokenizer.encode(text, add_special_tokens=False)
        return next((token for token in tokens if token in special), None)


def _read_folder(folder: Path) -> tuple[TokenizerConfig, Tokenizer | None]:
    file = folder / "tokenizer.json"
    return TokenizerConfig.read(folder), Tokenizer.read(file) if os.path.lexists(file) else None


def _read_gguf(file: Path) -> tuple[TokenizerConfig, Tokenizer | None]:
    vocabulary = GgufVocabulary(file)
    config = GgufTokenizerConfig(file, vocabulary.settings(), vocabulary.eos_token_ids)
    tokenizer = vocabulary.tokenizer()
    return config, Tokenizer(tokenizer) if tokenizer is not None else None


def _check_roles(turns: list[Turn], probe: TemplateProbe) -> None:
    checked = {"system", "user", "assistant"}
    for index, turn in enumerate(turns):
        role = turn["role"]
        if role not in checked and probe.drops(role):
            raise RequestError(f"messages[{index}].role: the chat template ignores {role!r}")
        checked.add(role)


def _mark_end(turns: list[Turn], mark: str) -> tuple[str, bool]:
    """Marks the end of the last message. Returns its last words, and whether they are thinking."""
    last = turns[-1]
    if last["role"] != "assistant" or "tool_calls" in last:
        raise RequestError(
            f"messages[{len(turns) - 1}] cannot be continued: only the assistant's text can"
        )
    if not last["content"] and last.get("reasoning_content"):
        last["content"] = f"{THINK_START}\n{last['reasoning_content']}"
        for name in REASONING_FIELDS:
            last.pop(name, None)
    thinking, answer = split_inline_thinking(last)
    last["content"] += mark
    if thinking is None or THINK_END in last["content"]:
        return answer, False
    return thinking.lstrip("\n"), True
