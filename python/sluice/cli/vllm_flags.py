"""Turns the flags that only vLLM has into sluice's options, notes for the log, or a refusal."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from sluice.cli.argument_parser import Flag
from sluice.cli.values import parse_count, parse_member, parse_object
from sluice.cli.vllm_catalog import IGNORED, REFUSED, RESTRICTED
from sluice.errors import PlanError
from sluice.files import read_json_object
from sluice.options import EngineOptions

T = TypeVar("T")

_NEUTRAL_SAMPLING = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_LOOKUP_METHODS = ("ngram", "[ngram]", "ngram_gpu", "suffix")
_SPECULATION_KEYS = {
    "--spec-method": "method",
    "--spec-model": "model",
    "--spec-tokens": "num_speculative_tokens",
}
_HUB_VARIABLES = {"--download-dir": "HF_HUB_CACHE", "--hf-token": "HF_TOKEN"}


@dataclass
class Translation:
    engine: EngineOptions
    sampling: dict[str, Any] = field(default_factory=dict)
    max_tokens_cap: int | None = None
    checkpoint_limits_tokens: bool = True
    media_limits: dict[str, int] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def translate(flags: Sequence[Flag], model: str, engine: EngineOptions) -> Translation:
    """`engine` has what sluice's own flags set. The error names every flag that is refused."""
    latest = {flag.name: flag for flag in flags}
    if refusals := list(filter(None, map(_refusal, latest.values()))):
        raise PlanError("\n".join(refusals))

    result = Translation(engine.copy())
    for name, flag in latest.items():
        if name in IGNORED:
            result.notes.append(f"{flag.word} has no meaning here: {IGNORED[name]}")
    values = {name: flag.values[0] for name, flag in latest.items() if flag.values}
    _check_sources(values, model, engine.get("revision"))
    result.environment = {v: values[name] for name, v in _HUB_VARIABLES.items() if name in values}
    if (size := _parsed(values, "--kv-cache-memory-bytes", parse_count)) is not None:
        _agree(result.engine.setdefault("cache_memory", str(size)), str(size), "--cache-memory")
    _translate_ranks(values, result)
    _translate_rope(values, result)
    _translate_speculation(values, model, result)
    _translate_generation(values, result)
    _translate_media(values, result)
    return result


def _refusal(flag: Flag) -> str | None:
    if flag.name in REFUSED and flag.on:
        return f"{flag.name} is not supported: {REFUSED[flag.name]}"
    if (only := RESTRICTED.get(flag.name)) and (value := flag.values[0]) not in only.values:
        return f"{flag.name} {value} is not supported: {only.reason.format(value)}"
    return None


def _parsed(values: dict[str, str], name: str, parse: Callable[[str], T]) -> T | None:
    try:
        return parse(values[name]) if name in values else None
    except ValueError as error:
        raise PlanError(f"{name}: {error}") from None


def _agree(own: object, translated: object, flag: str) -> None:
    if own != translated:
        raise PlanError(f"{flag} is {own}, and vLLM's flag for it is {translated}; they disagree")


def _is_same_model(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _check_sources(values: dict[str, str], model: str, revision: str | None) -> None:
    for name in ("--tokenizer", "--hf-config-path"):
        if not _is_same_model(values.get(name, model), model):
            raise PlanError(
                f"{name} {values[name]} is not supported: every file is read from MODEL, so put "
                "the ones that differ in its folder"
            )
    if values.get("--tokenizer-revision") not in (None, revision or "main"):
        raise PlanError("--tokenizer-revision is not supported: every file is from --revision")


def _translate_ranks(values: dict[str, str], result: Translation) -> None:
    ranks = _parsed(values, "--data-parallel-size", parse_count)
    if _parsed(values, "--data-parallel-size-local", parse_count) not in (None, ranks or 1):
        raise PlanError(
            "--data-parallel-size-local is not supported unless it is all of the ranks: "
            + RESTRICTED["--nnodes"].reason
        )
    if ranks is not None and ranks != 1:
        ranks *= result.engine.get("tp_size") or 1
        _agree(result.engine.setdefault("ep_size", ranks), ranks, "--ep-size")


def _translate_rope(values: dict[str, str], result: Translation) -> None:
    rope = {
        "rope_scaling": _parsed(values, "--rope-scaling", parse_object),
        "rope_theta": _parsed(values, "--rope-theta", float),
    }
    if given := {key: value for key, value in rope.items() if value is not None}:
        result.engine["hf_overrides"] = {**(result.engine.get("hf_overrides") or {}), **given}


def _translate_speculation(values: dict[str, str], model: str, result: Translation) -> None:
    config = _parsed(values, "--speculative-config", parse_object) or {}
    config |= {key: parse_member(values[f]) for f, key in _SPECULATION_KEYS.items() if f in values}
    config = {key: value for key, value in config.items() if value is not None}
    if not config:
        return

    drafter = str(config.pop("model", model))
    is_own = drafter in _LOOKUP_METHODS or _is_same_model(drafter, model)
    method = str(config.pop("method", drafter if drafter in _LOOKUP_METHODS else "mtp"))
    tokens = config.pop("num_speculative_tokens", 1)
    if type(tokens) is not int:
        raise PlanError(f"--speculative-config: num_speculative_tokens is {tokens!r}, no integer")
    if not is_own or not (method.endswith("mtp") or method in _LOOKUP_METHODS):
        raise PlanError(
            "--speculative-config is supported only with the MTP and ngram methods, since no "
            f"second model is loaded: use --num-speculative-tokens {tokens}, which drafts with the "
            "checkpoint's MTP head, or by prompt lookup if it has none"
        )
    own = result.engine.setdefault("num_speculative_tokens", tokens)
    _agree(own, tokens, "--num-speculative-tokens")
    if unread := [f"method {method}"] * (method in _LOOKUP_METHODS) + list(config):
        result.notes.append(
            f"In --speculative-config, {', '.join(unread)} has no meaning here: the plan drafts "
            "with the checkpoint's MTP head, or by prompt lookup if it has none"
        )


def _translate_generation(values: dict[str, str], result: Translation) -> None:
    source, config = values.get("--generation-config", "auto"), {}
    if source != "auto":
        result.sampling |= _NEUTRAL_SAMPLING
        result.checkpoint_limits_tokens = False
        if source != "vllm":
            config = read_json_object(Path(source, "generation_config.json"))
    overrides = _parsed(values, "--override-generation-config", parse_object) or {}
    config = {key: value for key, value in (config | overrides).items() if value is not None}

    if not config.get("skip_special_tokens", True):
        raise PlanError(
            "skip_special_tokens is not supported in a generation config: a request can see every "
            "token with return_token_ids"
        )
    result.sampling |= {key: config[key] for key in _NEUTRAL_SAMPLING if key in config}
    if "max_new_tokens" in config:
        result.max_tokens_cap = result.sampling["max_tokens"] = config["max_new_tokens"]
    read = {*_NEUTRAL_SAMPLING, "max_new_tokens", "skip_special_tokens"}
    if unread := [key for key in overrides if key not in read]:
        result.notes.append(
            f"In --override-generation-config, {', '.join(unread)} has no meaning here: as in "
            "vLLM, only the settings of sampling and max_new_tokens are read"
        )


def _translate_media(values: dict[str, str], result: Translation) -> None:
    for kind, limit in (_parsed(values, "--limit-mm-per-prompt", parse_object) or {}).items():
        count = limit.get("count") if isinstance(limit, dict) else limit
        if type(count) is not int or count < 0:
            raise PlanError(f"--limit-mm-per-prompt: {kind} must have a count, not {limit!r}")
        result.media_limits[kind] = count
    if result.media_limits.get("image") == result.media_limits.get("video") == 0:
        result.engine.setdefault("language_model_only", True)

    settings = _parsed(values, "--mm-processor-kwargs", parse_object) or {}
    if (pixels := settings.pop("max_pixels", None)) is not None:
        _agree(result.engine.setdefault("max_image_pixels", pixels), pixels, "--max-image-pixels")
    if settings:
        result.notes.append(
            f"In --mm-processor-kwargs, {', '.join(settings)} has no meaning here: only "
            "max_pixels is read"
        )
