"""Runs requests on the engine and turns their tokens into pieces of text."""

from collections.abc import Generator, Sequence
from datetime import timedelta

from sluice import _core
from sluice.errors import RequestError
from sluice.options import SamplingParams, core_params, stop_strings
from sluice.outputs import CompletionOutput, FinishReason, Logprob
from sluice.text.stops import StopScanner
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
        self._scanner = StopScanner(stops)
        self._detokenizer = Detokenizer(tokenizer, prompt) if tokenizer else None
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._wants_prompt_logprobs = params.prompt_logprobs is not None
        self._cumulative_logprob = None if params.logprobs is None else 0.0
        self.request = _core.Request(prompt, native)
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self.cached_tokens = 0
        self.error: str | None = None

    def advance(self, output: _core.Output) -> CompletionOutput:
        """The piece that these tokens add. None may follow one that has a finish reason."""
        reason = _FINISH_REASONS.get(output.finish_reason)
        tokens = output.tokens
        stop_token = tokens.pop() if reason == "stop" else None
        piece = CompletionOutput(finish_reason=reason)
        for token in tokens:
            piece.token_ids.append(token)
            if self._detokenizer:
                piece.text += self._scanner.push(self._detokenizer.push(token))
            if self._scanner.matched is not None:
                break
        else:
            if stop_token is not None:
                piece.token_ids.append(stop_token)
                piece.stop_reason = stop_token if stop_token in self._stop_token_ids else None
            if reason and self._detokenizer:
                piece.text += self._scanner.push(self._detokenizer.flush()) + self._scanner.flush()

        if self._scanner.matched is not None:
            piece.finish_reason, piece.stop_reason = "stop", self._scanner.matched
        elif reason == "error":
            self.error = output.error
        self.cached_tokens = output.cached_tokens
        self._add_logprobs(output, piece)
        return piece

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
                piece = completions[output.index].advance(output)
                if piece.finish_reason:
                    running.remove(output.index)
                    stream.cancel(output.index)
                yield output.index, piece
    finally:
        for index in running:
            stream.cancel(index)
