"""The flags of a usual `vllm serve` line: each is translated, or refused with its equivalent."""

import json
from collections.abc import Mapping
from typing import Any

from sluice.cli.flags import FlagGroup
from sluice.errors import PlanError
from sluice.options import EngineOptions

_REFUSED = {
    "gpu_memory_utilization": "give the cache's size instead, as in --cache-memory 8GiB",
    "limit_mm_per_prompt": "only text is read; see --images",
    "mm_encoder_tp_mode": "only text is read; see --images",
    "mm_processor_cache_type": "only text is read; see --images",
    "override_generation_config": "set defaults with flags such as --temperature and --top-p",
    "compilation_config": "nothing is compiled at run time; leave it out",
    "additional_config": "`sluice plan` shows what is chosen, and --help how to change it",
    "block_size": "a sequence can resume in the middle of a page, so their size is fixed",
    "mamba_cache_mode": "the prefix cache always holds the recurrent state; leave it out",
}

_SPREAD = "use --ep-size {}, which spreads the experts and the sequences over the ranks"

# The values that mean what sluice does anyway, and what to say to any other.
_ACCEPTED: Mapping[str, tuple[tuple[str, ...], str]] = {
    "tensor_parallel_size": (("1",), f"tensors are not split; {_SPREAD}"),
    "pipeline_parallel_size": (("1",), f"layers are not split; {_SPREAD}"),
    "reasoning_parser": (("qwen3", "deepseek_r1"), "only <think> tags are read, as by qwen3"),
    "tool_call_parser": (
        ("qwen3_coder", "qwen3_xml", "hermes"),
        "the format follows from the chat template: that of qwen3_coder, or of hermes",
    ),
    "quantization": (
        ("compressed-tensors", "ascend"),
        "a checkpoint's own format is detected, and --quantize w8a8 converts while loading",
    ),
    "dtype": (("auto", "bfloat16"), "weights run as they are stored; see --quantize"),
    "kv_cache_dtype": (("auto", "bfloat16"), "keys and values are kept in bfloat16"),
    "generation_config": (("auto",), "the checkpoint's is used; override it as in --temperature"),
}

# These ask for what is always so, or for what cannot matter.
_SWITCHES = (
    "enable_expert_parallel",
    "enable_auto_tool_choice",
    "enable_chunked_prefill",
    "enable_prompt_tokens_details",
    "language_model_only",
    "trust_remote_code",
    "enforce_eager",
    "async_scheduling",
    "disable_log_requests",
)

VLLM_FLAGS = FlagGroup(
    "From vLLM",
    {
        "data_parallel_size": (int, "With --enable-expert-parallel, the same as --ep-size."),
        "default_chat_template_kwargs": (str, "Variables for the template, as a JSON object."),
        "speculative_config": (str, "With an MTP method, the same as --num-speculative-tokens."),
        **dict.fromkeys(_SWITCHES, (bool, "Changes nothing.")),
        **{name: (str, f"Only {' or '.join(ok)}.") for name, (ok, _) in _ACCEPTED.items()},
        **{name: (str, f"Refused: {advice}.") for name, advice in _REFUSED.items()},
    },
)


def translate(flags: Mapping[str, Any], engine: EngineOptions) -> dict[str, Any]:
    """Adds to `engine`, and returns the default variables of the chat template."""
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if name in _REFUSED:
            raise PlanError(f"{flag} is not supported: {_REFUSED[name]}")
        if name in _ACCEPTED and value not in _ACCEPTED[name][0]:
            raise PlanError(f"{flag} {value} is not supported: {_ACCEPTED[name][1].format(value)}")

    ranks = flags.get("data_parallel_size", 1)
    if ranks != 1:
        if not flags.get("enable_expert_parallel"):
            raise PlanError(
                f"--data-parallel-size {ranks} without --enable-expert-parallel is not supported: "
                + _SPREAD.format(ranks)
            )
        if engine.setdefault("ep_size", ranks) != ranks:
            raise PlanError("--data-parallel-size and --ep-size mean the same, and disagree")

    if "speculative_config" in flags:
        _translate_speculation(_json_object(flags, "speculative_config"), engine)
    return _json_object(flags, "default_chat_template_kwargs")


def _json_object(flags: Mapping[str, Any], name: str) -> dict[str, Any]:
    try:
        value = json.loads(flags.get(name, "{}"))
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise PlanError(f"--{name.replace('_', '-')} must be a JSON object")
    return value


def _translate_speculation(config: dict[str, Any], engine: EngineOptions) -> None:
    config.pop("enforce_eager", None)
    tokens = config.pop("num_speculative_tokens", 1)
    if not str(config.pop("method", "")).endswith("mtp") or config:
        raise PlanError(
            "--speculative-config takes only an MTP method and num_speculative_tokens: use "
            f"--num-speculative-tokens {tokens}, which drafts with the checkpoint's MTP head, "
            "or by prompt lookup if it has none"
        )
    if engine.setdefault("num_speculative_tokens", tokens) != tokens:
        raise PlanError("--speculative-config and --num-speculative-tokens disagree")
