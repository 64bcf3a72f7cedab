"""POST /v1/completions."""

import codecs
from collections import defaultdict
from typing import Any, ClassVar

from sluice._core import Logprobs
from sluice.output_processor import Delta
from sluice.server.inputs import GenerateInput, Json, Prompts
from sluice.server.protocols.base import ResponseInfo, Writer
from sluice.server.protocols.encoding import mapped
from sluice.server.protocols.fields import Items, ParseState, Token, TokenLimit, TopLogprobs
from sluice.server.protocols.openai import (
    NO_OP_FIELDS,
    UNSUPPORTED_FIELDS,
    ChoicesRequest,
    ChoicesWriter,
)
from sluice.text.events import Text

_OPENAI_DEFAULT_MAX_TOKENS = 16


class CompletionRequest(ChoicesRequest):
    ID_PREFIX = "cmpl-"
    NO_OP = NO_OP_FIELDS
    UNSUPPORTED: ClassVar = UNSUPPORTED_FIELDS | {
        "suffix": ("", "write the model's fill-in-the-middle tokens in the prompt"),
        "response_format": ({"type": "text"}, "use structured_outputs"),
    }

    prompt: str | Items[Token] | Items[str] | Items[Items[Token]]
    max_tokens: TokenLimit | None = None
    echo: bool = False
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True

    def to_input(self, parsing: ParseState) -> GenerateInput:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        items: Any = [self.prompt] if is_one else self.prompt
        return GenerateInput(
            source=Prompts(items=items, add_special_tokens=self.add_special_tokens, echo=self.echo),
            sampling=self.sampling(),
            default_max_tokens=_OPENAI_DEFAULT_MAX_TOKENS,
            n=self.n,
            logit_bias=self.biases(),
            logprobs=self.logprobs,
            include_stop=self.include_stop_str_in_output,
        )

    def writer(self, info: ResponseInfo) -> Writer:
        return _CompletionWriter(self, info)


class _Offsets:
    """Where each token begins in a choice's text, in characters."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def advance(self, spelling: bytes) -> int:
        offset = self._length
        self._length += len(self._decoder.decode(spelling))
        return offset


class _CompletionWriter(ChoicesWriter):
    WHOLE = CHUNK = "text_completion"

    def __init__(self, body: CompletionRequest, info: ResponseInfo) -> None:
        super().__init__(body, info)
        self._echo = body.echo
        self._with_logprobs = body.logprobs is not None
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def _content(self, delta: Delta, *, first: bool, whole: bool) -> Json:
        echoes = first and self._echo
        text = self._info.echoes[delta.choice] if echoes else ""
        text += "".join(part.text for part in delta.parts if isinstance(part, Text))
        logprobs = self._logprobs(delta, echoes=echoes) if self._with_logprobs else None
        return {"text": text, "logprobs": logprobs}

    def _logprobs(self, delta: Delta, *, echoes: bool) -> Json:
        prompt = self._info.prompts[delta.choice] if echoes else ()
        tokens = [*prompt, *delta.tokens]
        # Nothing predicts the first token.
        scores = [None, *delta.prompt_logprobs, *delta.logprobs] if echoes else [*delta.logprobs]
        offsets, tokenizer = self._offsets[delta.choice], self._info.tokenizer

        def offset(index: int, token: int) -> int:
            # The echo shows special tokens, and the continuation does not.
            is_shown = index < len(prompt) or (tokenizer and tokenizer.has_text(token))
            return offsets.advance(self._names.spelling(token) if is_shown else b"")

        return {
            "tokens": mapped(self._names.name, tokens),
            "token_logprobs": mapped(lambda score: score and score.logprob, scores),
            "top_logprobs": mapped(self._top, tokens, scores),
            "text_offset": mapped(offset, range(len(tokens)), tokens),
        }

    def _top(self, token: int, score: Logprobs | None) -> dict[str, float] | None:
        """The best tokens, and the token itself."""
        if score is None:
            return None
        top: dict[str, float] = {}
        for alternative, logprob in [*score.top, (token, score.logprob)]:
            top.setdefault(self._names.name(alternative), logprob)
        return top
