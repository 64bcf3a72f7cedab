"""Runs requests on the engine and turns their tokens into pieces of text."""

import json
from collections.abc import Generator, Sequence
from contextlib import suppress
from datetime import timedelta

from sluice import _core
from sluice.errors import RequestError
from sluice.options import SamplingParams, core_params, stop_strings
from sluice.outputs import CompletionOutput, FinishReason, Logprob, ToolCall
from sluice.text.grammar import Grammar, Guide
from sluice.text.prompt import ChatPrompt
from sluice.text.reply import (
    CallArguments,
    CallStart,
    Event,
    PlainParser,
    Reasoning,
    ReplyParser,
    Text,
)
from sluice.text.tokenizer import Detokenizer, Tokenizer

# Python handles Ctrl-C only between waits.
_LONGEST_WAIT = timedelta(milliseconds=50)

_FINISH_REASONS: dict[_core.FinishReason, FinishReason] = {
    _core.FinishReason.STOP: "stop",
    _core.FinishReason.LENGTH: "length",
    _core.FinishReason.CANCELLED: "abort",
    _core.FinishReason.ERROR: "error",
}


class Completion:
    """One request on the text side. Its output depends on the tokens, never on their timing."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        eos_token_ids: Sequence[int],
    ) -> None:
        native = core_params(params)
        stops = stop_strings(params)
        if stops and tokenizer is None:
            raise RequestError("stop strings need a tokenizer, and the model has no tokenizer.json")
        self._stop_token_ids = native.stop_token_ids
        if not native.ignore_eos:
            native.stop_token_ids = [*self._stop_token_ids, *eos_token_ids]
        self._parser: PlainParser | ReplyParser = PlainParser(tokenizer, prompt, stops)
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._wants_prompt_logprobs = params.prompt_logprobs is not None
        self._cumulative_logprob = None if params.logprobs is None else 0.0
        self.request = _core.Request(prompt, native)
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self.cached_tokens = 0
        self.error: str | None = None
        self.guide: Guide | None = None
        self.unguided: list[int] = []  # the tokens since the last mask

    def advance(self, output: _core.Output) -> CompletionOutput:
        """The piece that these tokens add. None may follow one that has a finish reason."""
        reason = _FINISH_REASONS.get(output.finish_reason)
        tokens = output.tokens
        stop_token = tokens.pop() if reason == "stop" else None
        piece = CompletionOutput(finish_reason=reason)
        for token in tokens:
            piece.token_ids.append(token)
            self._add(piece, token, self._parser.push(token))
            if self._parser.matched_stop is not None:
                break
        else:
            if stop_token is not None:
                piece.token_ids.append(stop_token)
                piece.stop_reason = stop_token if stop_token in self._stop_token_ids else None
            if reason:
                self._add(piece, None, self._parser.finish(cut=reason != "stop"))

        if self._parser.matched_stop is not None:
            piece.finish_reason, piece.stop_reason = "stop", self._parser.matched_stop
        elif reason == "error":
            self.error = output.error
        if self.guide:
            self.unguided += tokens
        self.cached_tokens = output.cached_tokens
        self._add_logprobs(output, piece)
        return piece

    def _add(self, piece: CompletionOutput, _token: int | None, events: list[Event]) -> None:
        """Takes the events of a token, or with None those of the end."""
        piece.text += "".join(event.text for event in events if isinstance(event, Text))

    def _add_logprobs(self, output: _core.Output, piece: CompletionOutput) -> None:
        if self._wants_prompt_logprobs and self.prompt_logprobs is None:
            self.prompt_logprobs = [
                None,
                *map(self._by_token, self._prompt[1:], output.prompt_logprobs),
            ]
        if self._cumulative_logprob is not None:
            piece.logprobs = list(map(self._by_token, piece.token_ids, output.logprobs))
            for token, logprobs in zip(piece.token_ids, piece.logprobs, strict=True):
                self._cumulative_logprob += logprobs[token].logprob
            piece.cumulative_logprob = self._cumulative_logprob

    def _by_token(self, token: int, logprobs: _core.Logprobs) -> dict[int, Logprob]:
        entries = {token: Logprob(logprobs.logprob, None, self._token_text(token))}
        for rank, (other, logprob) in enumerate(logprobs.top, 1):
            entries[other] = Logprob(logprob, rank, self._token_text(other))
        return entries

    def _token_text(self, token: int) -> str | None:
        if self._tokenizer is None:
            return None
        return self._tokenizer.token_bytes(token).decode(errors="replace")


class ChatCompletion(Completion):
    """Its pieces have the parts of the reply, and beside them the text as the model wrote it."""

    def __init__(
        self,
        prompt: ChatPrompt,
        params: SamplingParams,
        tokenizer: Tokenizer,
        eos_token_ids: Sequence[int],
        grammar: Grammar | None,
    ) -> None:
        super().__init__(prompt.token_ids, params, tokenizer, eos_token_ids)
        self._stops = stop_strings(params)
        self._parser = ReplyParser(
            tokenizer, prompt, stops=self._stops, skipped_tokens=eos_token_ids
        )
        self._detokenizer = Detokenizer(tokenizer, prompt.token_ids)
        self._unshown = ""  # text in which the parser may yet find a stop
        self._call: tuple[str, list[str]] | None = None  # the name, and pieces of the arguments
        self.request.thinking = prompt.thinking(budget=None)
        if grammar:
            self.request.guided, self.request.grammar_triggers = True, list(grammar.triggers)
            self.guide = grammar.start()

    def _add(self, piece: CompletionOutput, token: int | None, events: list[Event]) -> None:
        self._unshown += (
            self._detokenizer.flush() if token is None else self._detokenizer.push(token)
        )
        for event in events:
            match event:
                case Reasoning(text):
                    piece.reasoning += text
                    self._show_through(piece, text)
                case Text(text):
                    self._end_call(piece)
                    piece.content += text
                    self._show_through(piece, text)
                case CallStart(name):
                    self._end_call(piece)
                    self._call = name, []
                case CallArguments(text) if self._call:
                    self._call[1].append(text)
        stop = self._parser.matched_stop
        if stop is not None:
            piece.text += self._unshown.partition(stop)[0]
        elif token is None or not self._stops:
            piece.text, self._unshown = piece.text + self._unshown, ""
        if stop is not None or token is None:
            self._end_call(piece)

    def _show_through(self, piece: CompletionOutput, passed: str) -> None:
        """Shows the text up to the end of a part that the parser has passed."""
        before, found, after = self._unshown.partition(passed)
        if found:
            piece.text, self._unshown = piece.text + before + found, after

    def _end_call(self, piece: CompletionOutput) -> None:
        if self._call:
            name, arguments = self._call
            with suppress(json.JSONDecodeError):  # the length limit cut it, so it must not be run
                piece.tool_calls.append(ToolCall(name, json.loads("".join(arguments))))
        self._call = None


def follow(
    stream: _core.Stream, completions: Sequence[Completion]
) -> Generator[tuple[int, CompletionOutput], None, None]:
    """Yields (request index, piece) until all have finished. Leaving early cancels the rest."""
    running = set(range(len(completions)))
    try:
        while running:
            for output in stream.next(_LONGEST_WAIT):
                if output.index not in running:  # computed before a stop string cancelled it
                    continue
                completion = completions[output.index]
                piece = completion.advance(output)
                if piece.finish_reason:
                    running.remove(output.index)
                    stream.cancel(output.index)
                elif output.wants_mask and completion.guide:
                    completion.guide.answer(stream, output.index, completion.unguided)
                    completion.unguided = []
                if piece.token_ids or piece.finish_reason:
                    yield output.index, piece
    finally:
        for index in running:
            stream.cancel(index)
