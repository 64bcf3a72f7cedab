"""The `LLM` class."""

import json
import operator
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from sluice import _core
from sluice.errors import CheckpointError, RequestError
from sluice.generation import Completion, follow
from sluice.locate import locate_model
from sluice.options import EngineOptions, SamplingParams, core_options
from sluice.outputs import CompletionOutput, RequestOutput
from sluice.progress import loading_bar
from sluice.text.config import TextConfig
from sluice.text.template import ChatTemplate, Message, Tool
from sluice.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Prompt = str | Sequence[int]
BatchParams = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. Any thread may call it; concurrent requests share the engine's steps."""

    def __init__(self, model: str | os.PathLike[str], **options: Unpack[EngineOptions]) -> None:
        """Loads a checkpoint folder, or a hub id, which is downloaded if need be."""
        native_options = core_options(options)
        folder = locate_model(model, native_options)
        # The small files come first, so that a damaged one is reported without a long wait.
        self._text_config = TextConfig.read(folder)
        tokenizer_file = folder / "tokenizer.json"
        self._tokenizer = Tokenizer(tokenizer_file) if os.path.lexists(tokenizer_file) else None
        with loading_bar() as progress:
            # As a string: a Ctrl-C that lands while nanobind converts a Path becomes a TypeError.
            self._engine = _core.Engine(os.fspath(folder), native_options, progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the model. Requests still running finish with the reason "abort"."""
        self._engine.close()

    @property
    def plan(self) -> dict[str, Any]:
        """What runs and why, as `sluice plan --json` prints it."""
        plan: dict[str, Any] = json.loads(self._engine.plan_json())
        return plan

    def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: BatchParams = None
    ) -> list[RequestOutput]:
        """Continues one prompt or a batch of them, each a string or a list of token ids."""
        return self._run([self._encode(prompt) for prompt in _as_batch(prompts)], sampling_params)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: BatchParams = None,
        *,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Writes the assistant's next turn for one conversation or a batch of them."""
        is_batch = (
            isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        )
        conversations = cast(Sequence[Sequence[Message]], messages if is_batch else [messages])
        results = [self._encode_chat(chat, tools, chat_template_kwargs) for chat in conversations]
        return self._run(results, sampling_params)

    def stream(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None
    ) -> Generator[CompletionOutput, None, None]:
        """`generate` for one prompt, in pieces. Closing the generator cancels the request."""
        return self._stream(self._encode(prompt), sampling_params)

    def stream_chat(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[CompletionOutput, None, None]:
        """`chat` for one conversation, in pieces. Closing the generator cancels the request."""
        result = self._encode_chat(messages, tools, chat_template_kwargs)
        return self._stream(result, sampling_params)

    def logits(self, prompt: Prompt) -> "NDArray[np.float32]":
        """The logits after each token of the prompt: [tokens, vocabulary]."""
        return self._engine.logits(self._encode(prompt).prompt_token_ids)

    def expert_load(self) -> "NDArray[np.int64]":
        """The tokens routed to each expert since loading: [MoE layers, experts]."""
        import numpy as np

        return np.array(self._engine.expert_load(), np.int64)

    def _run(self, results: list[RequestOutput], params: BatchParams) -> list[RequestOutput]:
        """Generates from the prompts of `results`, into their outputs."""
        each = params if isinstance(params, Sequence) else [params] * len(results)
        if len(each) != len(results):
            raise RequestError(f"{len(results)} prompts were given {len(each)} sampling_params")
        completions = list(map(self._completion, results, each))
        stream = self._engine.submit([completion.request for completion in completions])
        with closing(follow(stream, completions)) as pieces:
            for index, piece in pieces:
                whole = results[index].outputs[0]
                whole.text += piece.text
                whole.token_ids += piece.token_ids
                whole.finish_reason, whole.stop_reason = piece.finish_reason, piece.stop_reason

        for index, completion in enumerate(completions):
            if completion.error is not None:
                error = RequestError(f"prompt {index} failed: {completion.error}")
                error.outputs = results
                raise error
        return results

    def _stream(
        self, result: RequestOutput, params: SamplingParams | None
    ) -> Generator[CompletionOutput, None, None]:
        completion = self._completion(result, params)
        stream = self._engine.submit([completion.request])
        with closing(follow(stream, [completion])) as pieces:
            for _, piece in pieces:
                if completion.error is not None:
                    raise RequestError(completion.error)
                yield piece

    def _completion(self, result: RequestOutput, params: SamplingParams | None) -> Completion:
        params = SamplingParams() if params is None else params
        return Completion(result.prompt_token_ids, params, self._tokenizer, self._eos_token_ids)

    def _encode(self, prompt: Prompt, *, add_special_tokens: bool = True) -> RequestOutput:
        """A result that has its prompt and an empty output."""
        if not isinstance(prompt, str):
            token_ids = _token_ids(prompt, self._engine.vocab_size())
            return RequestOutput(None, token_ids, [CompletionOutput()])
        if self._tokenizer is None:
            raise CheckpointError(
                f"{self._text_config.folder} has no tokenizer.json, so prompts must be token ids"
            )
        if not prompt:
            raise RequestError("the prompt is empty")
        token_ids = self._tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
        return RequestOutput(prompt, token_ids, [CompletionOutput()])

    def _encode_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None,
        variables: Mapping[str, Any] | None,
    ) -> RequestOutput:
        text = self._chat_template.render(messages, tools, variables)
        return self._encode(text, add_special_tokens=False)  # the template writes its own

    @cached_property
    def _chat_template(self) -> ChatTemplate:
        return ChatTemplate(self._text_config)

    @cached_property
    def _eos_token_ids(self) -> list[int]:
        """The tokenizer's end of turn, which a checkpoint's configs do not always list."""
        token = self._text_config.special_tokens().get("eos_token")
        token_id = self._tokenizer.token_id(token) if self._tokenizer and token else None
        return [token_id] if token_id is not None and token_id < self._engine.vocab_size() else []


def _as_batch(prompts: Prompt | Iterable[Prompt]) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    is_one_prompt = items and not isinstance(items[0], Iterable)
    return [items] if is_one_prompt else items


def _token_ids(prompt: Sequence[int], vocab_size: int) -> list[int]:
    expected = "a prompt must be a string or a list of token ids"
    if isinstance(prompt, bytes | Mapping):
        raise RequestError(f"{expected}, not {type(prompt).__name__}")
    try:
        token_ids = [operator.index(token) for token in prompt]
    except TypeError as error:
        raise RequestError(f"{expected}: {error}") from None
    # Checked here too, because Python's integers need not fit the core's.
    for token in token_ids:
        if not 0 <= token < vocab_size:
            raise RequestError(f"token id {token} is outside the vocabulary, 0 to {vocab_size - 1}")
    return token_ids
