"""The `LLM` class."""

import json
import logging
import operator
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from sluice import _core
from sluice.errors import DeviceError, RequestError
from sluice.generation import PlainPrompt, RequestState, request_states, run_requests
from sluice.locate import locate_model
from sluice.multimodal.sources import MediaAccess
from sluice.options import EngineOptions, SamplingParams, core_options
from sluice.outputs import CompletionOutput, RequestOutput
from sluice.progress import loading_bar, progress_bar
from sluice.text.chat_tokenizer import ChatTokenizer
from sluice.text.processor import TextProcessor
from sluice.text.prompt import ChatPrompt
from sluice.text.template import Message, Tool

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Prompt = str | Sequence[int]
BatchParams = SamplingParams | Sequence[SamplingParams] | None
_Encoded = PlainPrompt | ChatPrompt


class LLM:
    """A loaded model. Any thread may call it; concurrent requests share the engine's steps."""

    def __init__(self, model: str | os.PathLike[str], **options: Unpack[EngineOptions]) -> None:
        """Loads a checkpoint folder, a GGUF file, or a hub id, which is downloaded if need be."""
        native_options = core_options(options)
        path = locate_model(model, options)
        # The small files come first, so that a damaged one is reported without a long wait.
        self._text = TextProcessor(path)
        with loading_bar() as progress:
            # As a string: a Ctrl-C that lands while nanobind converts a Path becomes a TypeError.
            self._engine = _core.Engine(os.fspath(path), native_options, progress)
        self._text.accept_images(self.plan, MediaAccess(is_trusted=True))
        for warning in self.plan["warnings"]:
            logging.getLogger(__name__).warning("%s", warning)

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
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: BatchParams = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continues one prompt or a batch of them, each a string or a list of token ids."""
        encoded = [self._encode(prompt) for prompt in _as_batch(prompts)]
        return self._run(encoded, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: BatchParams = None,
        *,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Writes the assistant's next turn for one conversation or a batch of them."""
        is_batch = (
            isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        )
        chats = cast(Sequence[Sequence[Message]], messages if is_batch else [messages])
        prompts = [self._text.chat_prompt(chat, tools, chat_template_kwargs) for chat in chats]
        return self._run(prompts, sampling_params, use_tqdm)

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
        prompt = self._text.chat_prompt(messages, tools, chat_template_kwargs)
        return self._stream(prompt, sampling_params)

    def get_tokenizer(self) -> ChatTokenizer:
        return ChatTokenizer(self._text)

    def logits(self, prompt: Prompt) -> "NDArray[np.float32]":
        """The logits after each token of the prompt: [tokens, vocabulary]."""
        return self._engine.logits(self._encode(prompt).token_ids)

    def expert_load(self) -> "NDArray[np.int64]":
        """The tokens routed to each expert since loading: [MoE layers, experts]."""
        import numpy as np

        return np.array(self._engine.expert_load(), np.int64)

    def _run(
        self, prompts: Sequence[_Encoded], params: BatchParams, use_tqdm: bool
    ) -> list[RequestOutput]:
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"{len(prompts)} prompts were given {len(each)} sampling_params")
        groups = list(map(self._request_states, prompts, each))
        states = [state for group in groups for state in group]
        for state in states:
            state.request.interactive = False  # nobody sees the pace of its tokens

        stream = self._engine.submit([state.request for state in states])
        with (
            closing(run_requests(stream, states)) as updates,
            progress_bar("Generating", " outputs", delay=2, shown=use_tqdm) as progress,
        ):
            for done in accumulate(state.finish_reason is not None for state in updates):
                progress(done, len(states))
        results = [first.take_output() for first, *_ in groups]
        for result, (_, *others) in zip(results, groups, strict=True):
            result.outputs += [state.take_output().outputs[0] for state in others]
        for index, group in enumerate(groups):
            if failed := next((state for state in group if state.finish_reason == "error"), None):
                self._check_device()
                error = RequestError(f"prompt {index} failed: {failed.error}")
                error.outputs = results
                raise error
        return results

    def _stream(
        self, prompt: _Encoded, params: SamplingParams | None
    ) -> Generator[CompletionOutput, None, None]:
        state, *others = self._request_states(prompt, params)
        if others or (params and params.prompt_logprobs is not None):
            raise RequestError(
                "a stream has no place for n or prompt_logprobs; use generate or chat"
            )
        with closing(run_requests(self._engine.submit([state.request]), [state])) as updates:
            for _ in updates:
                if state.finish_reason == "error":
                    self._check_device()
                    raise RequestError(state.error)
                yield state.take_output().outputs[0]

    def _check_device(self) -> None:
        if failure := self._engine.stats().failure:
            raise DeviceError(failure)

    def _request_states(
        self, prompt: _Encoded, params: SamplingParams | None
    ) -> list[RequestState]:
        vocab_size = self._engine.vocab_size()
        eos = [token for token in self._text.eos_token_ids if token < vocab_size]
        return request_states(
            self._text, prompt, SamplingParams() if params is None else params, eos
        )

    def _encode(self, prompt: Prompt) -> PlainPrompt:
        if not isinstance(prompt, str):
            return PlainPrompt(None, _token_ids(prompt, self._engine.vocab_size()))
        tokenizer = self._text.require_tokenizer()
        if not prompt:
            raise RequestError("the prompt is empty")
        return PlainPrompt(prompt, tokenizer.encode(prompt, add_special_tokens=True))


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
