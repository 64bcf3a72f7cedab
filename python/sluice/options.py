"""Engine options and sampling parameters. The C++ core checks their values."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar

from sluice import _core
from sluice.errors import Error, PlanError, RequestError

Struct = TypeVar("Struct")

_MAX_OUTPUTS = 16384


class EngineOptions(TypedDict, total=False):
    """How to run a model. The plan chooses whatever is absent or None, and says why."""

    device: str | None
    threads: int | None
    quantize: str | None
    cache_memory: str | None
    max_model_len: int | None
    max_num_seqs: int | None
    max_num_batched_tokens: int | None
    enable_prefix_caching: bool | None
    inter_token_latency_ms: int | None
    max_queued_requests: int | None
    num_speculative_tokens: int | None
    ep_size: int | None
    tp_size: int | None
    moe: str | None
    dispatch_mode: str | None
    dispatch_dtype: str | None
    expert_placement: str | os.PathLike[str] | None
    hf_overrides: Mapping[str, Any] | None
    gpu_memory_utilization: float | None
    enforce_eager: bool | None
    overlap_launches: bool | None
    async_scheduling: bool | None
    custom_kernels: bool | None
    language_model_only: bool | None
    max_image_pixels: int | None
    cache_dir: str | os.PathLike[str] | None
    cache_dir_size: str | None
    expert_device: str | None
    expert_memory: str | None
    ngram_table: str | None
    device_memory: str | None
    device_bandwidth: str | None
    revision: str | None
    hub: str | None


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """What the answer must match. Set one field."""

    json: Mapping[str, Any] | str | None = None
    """A JSON schema."""
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In Lark or GBNF."""


@dataclass(kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop. None means the checkpoint's default."""

    temperature: float | None = None
    """0 is greedy."""
    top_k: int | None = None
    """0 or -1 keeps every token."""
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    """None draws a random seed."""
    max_tokens: int | None = None
    """None generates until the context is full."""
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    """Besides the checkpoint's end-of-sequence tokens."""
    ignore_eos: bool = False
    logit_bias: dict[int, float] | None = None
    """Added to the logits of these token ids: -100 to 100."""
    logprobs: int | None = None
    """Reports each output token's log-probability, and those of this many of the likeliest."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens. With it, `max_tokens` may be 0."""
    n: int = 1
    """Outputs for each prompt."""
    min_tokens: int = 0
    """No stop ends the output before it has this many."""
    thinking_token_budget: int | None = None
    """In a chat, thinking is closed after this many tokens."""
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None


def fill(struct: Struct, values: Mapping[str, object], error: type[Error]) -> Struct:
    """Sets the fields of a C++ struct. None keeps a field's default."""
    for name, value in values.items():
        if value is not None:
            try:
                setattr(struct, name, value)
            except TypeError:
                raise error(f"{name} has the wrong type or is out of range: {value!r}") from None
    return struct


def core_options(options: EngineOptions) -> _core.EngineOptions:
    known = EngineOptions.__annotations__
    for name in options:
        if name not in known:
            raise PlanError(f"unknown option {name!r}; the options are {', '.join(known)}")
    values = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
    values["revision"] = values["hub"] = None  # they choose what to download
    if isinstance(folder := values.get("cache_dir"), str):
        values["cache_dir"] = os.path.expanduser(folder)
    if (overrides := options.get("hf_overrides")) is not None:
        try:
            values["hf_overrides"] = json.dumps({**overrides}, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise PlanError(f"hf_overrides must be a dict of JSON data: {error}") from None
    return fill(_core.EngineOptions(), values, PlanError)


def core_params(params: SamplingParams) -> _core.SamplingParams:
    """Of one output, and without what concerns text."""
    if not isinstance(params, SamplingParams):
        raise RequestError(f"expected SamplingParams, not {type(params).__name__}")
    if params.max_tokens == 0 and params.prompt_logprobs is None:
        raise RequestError("max_tokens is 0; it must be at least 1, unless with prompt_logprobs")
    if not isinstance(params.n, int) or not 1 <= params.n <= _MAX_OUTPUTS:
        raise RequestError(f"n is {params.n!r}; it must be from 1 to {_MAX_OUTPUTS}")
    budget = params.thinking_token_budget
    if budget is not None and not (isinstance(budget, int) and 0 <= budget < 1 << 31):
        raise RequestError(f"thinking_token_budget is {budget!r}; it must be a count or None")
    not_its_own = dict.fromkeys(("stop", "n", "thinking_token_budget", "structured_outputs"))
    return fill(_core.SamplingParams(), vars(params) | not_its_own, RequestError)


def choice_seed(seed: int | None, index: int) -> int | None:
    """The first choice does not depend on n, and the others share no draws with nearby seeds."""
    if seed is None:
        return None
    if index == 0:
        return seed % (1 << 64)
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest())


def stop_strings(params: SamplingParams) -> tuple[str, ...]:
    stops = [params.stop] if isinstance(params.stop, str) else params.stop or []
    if not isinstance(stops, Sequence) or not all(isinstance(s, str) and s for s in stops):
        raise RequestError(f"stop must be a non-empty string or a list of them: {params.stop!r}")
    return tuple(stops)
