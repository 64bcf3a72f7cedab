"""Runs the requests of an `LLM`, and turns their deltas into vLLM's outputs."""

import json
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from sluice import _core
from sluice.errors import RequestError
from sluice.options import SamplingParams, choice_seed, core_params, stop_strings
from sluice.output_processor import Delta, OutputProcessor
from sluice.outputs import CompletionOutput, FinishReason, Logprob, RequestOutput, ToolCall
from sluice.text.events import CallArguments, CallStart, Event, Reasoning, Text
from sluice.text.grammar.constraints import ToolCalls, constraint_for, read_structured_outputs
from sluice.text.grammar.matcher import Grammar
from sluice.text.parser import PlainParser, RawTextParser
from sluice.text.processor import TextProcessor
from sluice.text.prompt import ChatPrompt

MAX_WAIT = timedelta(milliseconds=50)  # Python handles Ctrl-C only between waits

_FAILURES: dict[_core.FinishReason, FinishReason] = {
    _core.FinishReason.CANCELLED: "abort",
    _core.FinishReason.ERROR: "error",
}


class PlainPrompt(NamedTuple):
    text: str | None
    token_ids: list[int]


def request_states(
    text: TextProcessor,
    prompt: PlainPrompt | ChatPrompt,
    params: SamplingParams,
    eos_token_ids: Sequence[int],
) -> "list[RequestState]":
    """One for each of the prompt's `n` outputs."""
    core_params(params)  # checks them
    if params.thinking_token_budget is not None and isinstance(prompt, PlainPrompt):
        raise RequestError("thinking_token_budget needs a chat")
    chat = prompt if isinstance(prompt, ChatPrompt) else ChatPrompt.plain()
    given, answer = params.structured_outputs, None
    if given is not None:
        answer = read_structured_outputs(
            given if isinstance(given, Mapping) else getattr(given, "__dict__", {})
        )
    constraint = constraint_for(answer, ToolCalls(list(chat.tools), strict=chat.strict_tools))
    grammar = text.grammar(chat, constraint) if constraint else None
    images = text.load_images(chat)
    states = [
        RequestState(text, prompt, params, eos_token_ids, grammar, index)
        for index in range(params.n)
    ]
    for state in states:
        state.request.images = images
    return states


class RequestState:
    """One sequence, and the output that has not been taken from it yet."""

    def __init__(
        self,
        text: TextProcessor,
        prompt: PlainPrompt | ChatPrompt,
        params: SamplingParams,
        eos_token_ids: Sequence[int],
        grammar: Grammar | None,
        index: int,
    ) -> None:
        native, stops = core_params(params), stop_strings(params)
        if stops and text.tokenizer is None:
            raise RequestError(f"stop strings need a tokenizer, and {text.lack_of_tokenizer}")
        native.seed = choice_seed(native.seed, index)
        stop_tokens = native.stop_token_ids
        if not native.ignore_eos:
            native.stop_token_ids = [*stop_tokens, *eos_token_ids]
        self.request = _core.Request(prompt.token_ids, native)

        parser: PlainParser | RawTextParser
        if isinstance(prompt, ChatPrompt):
            parser = RawTextParser(text.require_tokenizer(), prompt, stops, eos_token_ids)
            self.request.thinking = prompt.thinking(params.thinking_token_budget)
        else:
            parser = PlainParser(text.tokenizer, prompt.token_ids, stops)
        if matcher := grammar.start() if grammar else None:
            matcher.constrain(self.request)
        self.processor = OutputProcessor(
            parser, matcher, stop_tokens=stop_tokens, min_tokens=native.min_tokens
        )

        self.index = index
        self._tokenizer = text.tokenizer
        self._prompt = prompt
        self._wants_prompt_logprobs = params.prompt_logprobs is not None
        self._cumulative_logprob = None if params.logprobs is None else 0.0
        self._cached_tokens = 0
        self._delta = Delta(0)
        self._call: tuple[str, list[str]] | None = None  # the name, and pieces of the arguments
        self.finish_reason: FinishReason | None = None
        self.error = ""

    def update(self, output: _core.Output) -> None:
        for delta in self.processor.process(output):
            self._delta.extend(delta)
        self._cached_tokens = output.cached_tokens
        if self._delta.finish == "length":
            self.finish_reason = _FAILURES.get(output.finish_reason, "length")
            self.error = output.error
        elif self._delta.finish:
            self.finish_reason = "stop"

    def take_output(self) -> RequestOutput:
        """With all that is new since the last call."""
        delta, self._delta = self._delta, Delta(0)
        piece = CompletionOutput("", delta.tokens, self.finish_reason, delta.stop, index=self.index)
        if isinstance(self.processor.parser, RawTextParser):
            piece.text = self.processor.parser.take_text()
            self._add_chat_parts(piece, delta.parts)
        else:
            piece.text = "".join(part.text for part in delta.parts if isinstance(part, Text))
        if self._cumulative_logprob is not None:
            piece.logprobs = list(map(self._by_token, delta.tokens, delta.logprobs))
            for token, logprobs in zip(delta.tokens, piece.logprobs, strict=True):
                self._cumulative_logprob += logprobs[token].logprob
            piece.cumulative_logprob = self._cumulative_logprob

        text, token_ids = self._prompt.text, self._prompt.token_ids
        result = RequestOutput(text, token_ids, [piece], num_cached_tokens=self._cached_tokens)
        if self._wants_prompt_logprobs:
            scored = map(self._by_token, token_ids[1:], delta.prompt_logprobs)
            result.prompt_logprobs = [None, *scored]
        return result

    def _add_chat_parts(self, piece: CompletionOutput, parts: list[Event]) -> None:
        for part in parts:
            match part:
                case Reasoning(text):
                    piece.reasoning += text
                case Text(text):
                    self._end_call(piece)
                    piece.content += text
                case CallStart(name):
                    self._end_call(piece)
                    self._call = name, []
                case CallArguments(text) if self._call:
                    self._call[1].append(text)
        if self.finish_reason:
            self._end_call(piece)

    def _end_call(self, piece: CompletionOutput) -> None:
        if self._call:
            name, arguments = self._call
            with suppress(json.JSONDecodeError):  # the length limit cut it, so it must not be run
                piece.tool_calls.append(ToolCall(name, json.loads("".join(arguments))))
        self._call = None

    def _by_token(self, token: int, logprobs: _core.Logprobs) -> dict[int, Logprob]:
        entries = {token: Logprob(logprobs.logprob, None, self._token_text(token))}
        for rank, (other, logprob) in enumerate(logprobs.top, 1):
            entries[other] = Logprob(logprob, rank, self._token_text(other))
        return entries

    def _token_text(self, token: int) -> str | None:
        if self._tokenizer is None:
            return None
        return self._tokenizer.token_bytes(token).decode(errors="replace")


def run_requests(
    stream: _core.Stream, states: Sequence[RequestState]
) -> Generator[RequestState, None, None]:
    """Yields each state that has new output, until all finish. Leaving early cancels the rest."""
    running = set(range(len(states)))
    try:
        while running:
            for output in stream.next(MAX_WAIT):
                if output.index not in running:  # computed before a stop string cancelled it
                    continue
                state = states[output.index]
                state.update(output)
                if state.finish_reason:
                    running.remove(output.index)
                    stream.cancel(output.index)
                elif output.wants_mask and state.processor.matcher:
                    state.processor.matcher.send_mask(stream, output)
                if output.tokens or state.finish_reason:
                    yield state
    finally:
        for index in running:
            stream.cancel(index)
