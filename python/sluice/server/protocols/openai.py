"""What OpenAI's routes share: errors, logprobs, and the chunks of the two completion routes."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import groupby
from typing import Annotated, ClassVar

from pydantic import Field

from sluice._core import Logprobs
from sluice.output_processor import Delta
from sluice.server import limits
from sluice.server.errors import ApiError, invalid
from sluice.server.inputs import Json
from sluice.server.protocols.base import GenerationRequest, ResponseInfo, Writer
from sluice.server.protocols.encoding import LazyList, json_pieces, to_json
from sluice.server.protocols.fields import Options
from sluice.text.events import joined
from sluice.text.tokenizer import Tokenizer

NO_OP_FIELDS = frozenset(
    {
        "metadata",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "user",
    }
)

_REMEMBERED_TOKENS = 1024
_USE_STRUCTURED_OUTPUTS = (None, "use structured_outputs")

# Mostly vLLM's.
UNSUPPORTED_FIELDS: dict[str, tuple[object, str]] = {
    "allowed_token_ids": (None, "logit_bias can favour tokens"),
    "bad_words": ([], "logit_bias can ban tokens"),
    "best_of": (1, "ask for n choices with logprobs"),
    "chat_template": (None, "start the server with --chat-template"),
    "grammar": _USE_STRUCTURED_OUTPUTS,
    "guided_choice": _USE_STRUCTURED_OUTPUTS,
    "guided_grammar": _USE_STRUCTURED_OUTPUTS,
    "guided_json": _USE_STRUCTURED_OUTPUTS,
    "guided_regex": _USE_STRUCTURED_OUTPUTS,
    "json_schema": _USE_STRUCTURED_OUTPUTS,
    "length_penalty": (1, "there is no beam search"),
    "logits_processors": ([], ""),
    "moderation": (None, ""),
    "prompt_embeds": (None, ""),
    "prompt_logprobs": (None, "use echo and logprobs on /v1/completions"),
    "skip_special_tokens": (True, "return_token_ids shows every token"),
    "use_beam_search": (False, ""),
}


def error_body(error: ApiError) -> Json:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = kinds.get(error.status, usual)
    return {
        "error": {"message": error.message, "type": kind, "param": error.field, "code": error.code}
    }


def _spelling(tokenizer: Tokenizer | None, token: int) -> bytes:
    return tokenizer.token_bytes(token) if tokenizer else b""


class TokenNames:
    """How tokens appear in logprobs."""

    def __init__(self, tokenizer: Tokenizer | None, *, as_ids: bool = False) -> None:
        self._as_ids = as_ids
        self.spelling = lru_cache(_REMEMBERED_TOKENS)(partial(_spelling, tokenizer))

    def name(self, token: int) -> str:
        spelling = self.spelling(token)
        if self._as_ids or not spelling:
            return f"token_id:{token}"
        try:
            return spelling.decode()
        except UnicodeDecodeError:  # a part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def entry(self, token: int, scores: Logprobs) -> Json:
        """In the form of the chat and responses routes."""
        top = [self._entry(*alternative) for alternative in scores.top]
        return self._entry(token, scores.logprob) | {"top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self.name(token), "logprob": logprob, "bytes": list(self.spelling(token))}


class StreamOptions(Options):
    NO_OP = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesRequest(GenerationRequest):
    """The fields of both completion routes."""

    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    logit_bias: Json = Field(default_factory=dict)
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def biases(self) -> dict[int, float]:
        for token, bias in self.logit_bias.items():
            if not (token.isascii() and token.isdigit() and len(token) < 10):
                raise invalid("logit_bias", f"the key {token!r} is not a token id")
            if type(bias) not in (int, float) or not -100 <= bias <= 100:
                raise invalid("logit_bias", f"the bias of {token} must be from -100 to 100")
        return {int(token): float(bias) for token, bias in self.logit_bias.items()}


class ChoicesWriter(Writer):
    WHOLE: ClassVar[str]  # the values of `object`
    CHUNK: ClassVar[str]

    def __init__(self, body: ChoicesRequest, info: ResponseInfo) -> None:
        self._info = info
        self._names = TokenNames(info.tokenizer, as_ids=body.return_tokens_as_token_ids)
        self._options = body.stream_options
        self._with_token_ids = body.return_token_ids
        self._begun: set[int] = set()
        self._head = {"id": info.id, "created": info.created, "model": info.model}
        # What all chunks begin with is encoded once.
        self._chunk_head = to_json(self._head | {"object": self.CHUNK}).removesuffix("}")

    @abstractmethod
    def _content(self, delta: Delta, *, first: bool, whole: bool) -> Json:
        """The route's own fields of a choice."""

    def whole(self, deltas: Iterable[Delta]) -> Json:
        choices = LazyList(lambda: map(partial(self._choice, whole=True), _whole_choices(deltas)))
        return self._head | {"object": self.WHOLE, "choices": choices, "usage": self._usage()}

    def start(self) -> Iterable[str]:
        return []

    def write(self, delta: Delta) -> Iterator[str]:
        has_content = delta.parts or delta.finish or delta.logprobs or self._with_token_ids
        if has_content or delta.choice not in self._begun:
            choice = self._choice(delta, whole=False)
            yield from self._chunk([choice], with_usage=self._options.continuous_usage_stats)

    def keep_alive(self) -> Iterator[str]:
        yield ": keep-alive\n\n"

    def end(self) -> Iterator[str]:
        if self._options.include_usage:
            yield from self._chunk([], with_usage=True)
        yield "data: [DONE]\n\n"

    def fail(self, error: ApiError) -> Iterator[str]:
        yield f"data: {to_json(error_body(error))}\n\ndata: [DONE]\n\n"

    def _choice(self, delta: Delta, *, whole: bool) -> Json:
        first = delta.choice not in self._begun
        self._begun.add(delta.choice)
        choice = {"index": delta.choice, **self._content(delta, first=first, whole=whole)}
        choice["finish_reason"] = delta.finish
        if delta.finish:
            choice["stop_reason"] = delta.stop
        if self._with_token_ids:
            choice["token_ids"] = delta.tokens
            if first:
                choice["prompt_token_ids"] = self._info.prompts[delta.choice]
        return choice

    def _chunk(self, choices: list[Json], *, with_usage: bool) -> Iterator[str]:
        usage = f',"usage":{to_json(self._usage())}' if with_usage else ""
        yield f'data: {self._chunk_head},"choices":'
        yield from json_pieces(choices)
        yield f"{usage}}}\n\n"

    def _usage(self) -> Json:
        usage = self._info.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


def _whole_choices(deltas: Iterable[Delta]) -> Iterator[Delta]:
    """One Delta for each choice, from deltas that are in order of choice."""
    for choice, run in groupby(deltas, lambda delta: delta.choice):
        whole = Delta(choice)
        for delta in run:
            whole.extend(delta)
        whole.parts = joined(whole.parts)
        yield whole
