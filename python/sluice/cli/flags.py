"""The groups of flags that commands share."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from sluice.cli.values import parse_count, parse_length, parse_object

Command = Callable[..., None]

MODEL_HELP = "A checkpoint folder, a GGUF file, or a hub id such as owner/name[:Q4_K_M]."
ModelArgument = Annotated[str, typer.Argument(help=MODEL_HELP)]
JsonFlag = Annotated[bool, typer.Option("--json/--no-json", help="Print one JSON object.")]
ServedModelFlag = Annotated[str | None, typer.Option(help="By default, the first that it lists.")]
ApiKeyFlag = Annotated[str | None, typer.Option(help="By default, SLUICE_API_KEY.")]

# SGLang's and vLLM's names for the same choices.
ALIASES = {
    "tp_size": ("--tp-size", "--tensor-parallel-size", "-tp"),
    "dispatch_mode": ("--dispatch-mode", "--deepep-mode"),
    "dispatch_dtype": ("--dispatch-dtype", "--deepep-dispatcher-output-dtype"),
    "gpu_memory_utilization": ("--gpu-memory-utilization", "--device-memory-utilization"),
}


@dataclass(frozen=True)
class Format:
    """The type of a flag whose text Typer cannot convert."""

    metavar: str
    parse: Callable[[str], object]


COUNT = Format("<count>", parse_count)
LENGTH = Format("<count|auto>", parse_length)
JSON_OBJECT = Format("<json>", parse_object)


@dataclass(frozen=True)
class FlagGroup:
    title: str
    flags: Mapping[str, tuple[Any, str]]  # the type or Format, and the help, by name

    def passed_as(self, argument: str) -> Callable[[Command], Command]:
        """Gives a command these flags. Those that the user sets arrive in `argument`, as a dict."""

        def decorate(command: Command) -> Command:
            @functools.wraps(command)
            def gather(**values: Any) -> None:
                parsed = {name: self._parse(name, values.pop(name)) for name in self.flags}
                given = {name: value for name, value in parsed.items() if value is not None}
                command(**values, **{argument: given})

            own = inspect.signature(command).parameters.values()
            parameters = [p for p in own if p.name != argument] + self._parameters()
            gather.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
            gather.__annotations__ = {p.name: p.annotation for p in parameters}
            return gather

        return decorate

    def _parse(self, name: str, value: Any) -> object:
        kind, _ = self.flags[name]
        try:
            return kind.parse(value) if isinstance(kind, Format) and value is not None else value
        except ValueError as error:
            raise typer.BadParameter(str(error), param_hint="--" + name.replace("_", "-")) from None

    def _parameters(self) -> list[inspect.Parameter]:
        return [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[
                    (str if isinstance(kind, Format) else kind) | None,
                    typer.Option(
                        *ALIASES.get(name, ()),
                        help=text,
                        metavar=kind.metavar if isinstance(kind, Format) else None,
                        rich_help_panel=self.title,
                    ),
                ],
            )
            for name, (kind, text) in self.flags.items()
        ]


DEVICE_FLAGS = FlagGroup(
    "Engine",
    {
        "device": (str, "Where to run: cpu, cuda, ascend, or auto, which takes the CPU."),
        "threads": (int, "CPU threads per rank. By default, the ranks share the usable cores."),
        "custom_kernels": (bool, "On Ascend, use sluice's kernels beside CANN's. On by default."),
    },
)

HUB_FLAGS = FlagGroup(
    "Hub",
    {
        "revision": (str, "The branch, tag or commit of a hub model."),
        "hub": (str, "huggingface, or modelscope, which VLLM_USE_MODELSCOPE=true also chooses."),
    },
)

ENGINE_FLAGS = FlagGroup(
    "Engine",
    {
        **DEVICE_FLAGS.flags,
        **HUB_FLAGS.flags,
        "hf_overrides": (JSON_OBJECT, "Settings that replace those of config.json."),
        "quantize": (str, "none runs the weights as stored; w8a8 and w4a8 convert on loading."),
        "cache_memory": (str, "Memory for KV pages, states and the prefix cache, such as 8GiB."),
        "gpu_memory_utilization": (float, "The share of the device's memory to fill, up to 1."),
        "max_model_len": (LENGTH, "The longest prompt plus output, in tokens, such as 32K."),
        "max_num_seqs": (int, "Sequences that run at once."),
        "max_num_batched_tokens": (COUNT, "Tokens in one step."),
        "enable_prefix_caching": (bool, "Reuse what earlier prompts computed. On by default."),
        "inter_token_latency_ms": (int, "Cut prompts so streams get tokens this often; 0 is off."),
        "num_speculative_tokens": (
            int,
            "Draft up to this many tokens ahead: by default 4 with an MTP head, and 0 is off.",
        ),
        "language_model_only": (bool, "Leave the vision tower out, and refuse images."),
        "cache_dir": (str, "Keep cached prefixes in this folder, across restarts."),
        "cache_dir_size": (str, "The most that --cache-dir holds. 20GiB by default."),
        "expert_device": (str, "Where routed experts run: cpu, same as --device, or auto."),
        "expert_memory": (
            str,
            "Memory for routed experts, such as 8GiB, or all. The rest stay on disk.",
        ),
        "ngram_table": (str, "Where Qwen4's n-gram table is kept: disk, memory or auto."),
        "max_image_pixels": (COUNT, "Scale larger images down to this many pixels, such as 1M."),
        "ep_size": (int, "Ranks in all, over which the experts are spread."),
        "tp_size": (int, "Ranks that share each sequence. Alone, it sets --ep-size too."),
        "moe": (str, "auto, fused or unfused. fused fails if the device cannot fuse."),
        "dispatch_mode": (str, "normal, low_latency, or auto, which chooses for each step."),
        "dispatch_dtype": (str, "auto, which is never lossy, bf16, int8, fp8, mxfp8 or mxfp4."),
        "expert_placement": (str, "A file that says which rank holds which experts."),
        "enforce_eager": (bool, "Launch each kernel singly, and replay no graphs."),
        "overlap_launches": (bool, "Start a kernel before the last has ended. On by default."),
        "async_scheduling": (bool, "Queue the next step while one runs. On by default."),
    },
)

PLAN_FLAGS = FlagGroup(
    "Engine",
    {
        "device_memory": (str, "Plan for a device, or a host, with this memory, such as 256GiB."),
        "device_bandwidth": (str, "Its memory bandwidth in a second, such as 400GB."),
        **ENGINE_FLAGS.flags,
    },
)

SAMPLING_FLAGS = FlagGroup(
    "Sampling (by default, as the checkpoint advises)",
    {
        "temperature": (float, "0 is greedy."),
        "top_k": (int, "Keep this many of the likeliest tokens; 0 keeps all."),
        "top_p": (float, "Keep the likeliest tokens up to this total probability."),
        "min_p": (float, "Drop tokens below this share of the best one's probability."),
        "repetition_penalty": (float, "Above 1, discourages tokens of the prompt and the output."),
        "presence_penalty": (float, "Subtracted from the logit of each token in the output."),
        "frequency_penalty": (float, "The same, once for each time that it occurs."),
        "seed": (int, "Makes sampling repeatable."),
        "max_tokens": (int, "The longest answer. By default, until the context is full."),
        "min_tokens": (int, "No stop ends the answer before it has this many tokens."),
        "stop": (list[str], "End the answer at this text. Can be repeated."),
        "stop_token_ids": (list[int], "End the answer at this token. Can be repeated."),
        "ignore_eos": (bool, "Go on past the end-of-sequence token."),
    },
)
