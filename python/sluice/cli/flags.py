"""The groups of flags that commands share."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import typer

Command = Callable[..., None]

MODEL_HELP = "A checkpoint folder or a hub id."
JsonFlag = Annotated[bool, typer.Option("--json/--no-json", help="Print one JSON object.")]

# SGLang's and vLLM's names for the same choices.
ALIASES = {
    "dispatch_mode": ("--dispatch-mode", "--deepep-mode"),
    "dispatch_dtype": ("--dispatch-dtype", "--deepep-dispatcher-output-dtype"),
    "data_parallel_size": ("--data-parallel-size", "-dp"),
    "tensor_parallel_size": ("--tensor-parallel-size", "-tp"),
    "pipeline_parallel_size": ("--pipeline-parallel-size", "-pp"),
    "quantization": ("--quantization", "-q"),
}


@dataclass(frozen=True)
class FlagGroup:
    title: str
    flags: Mapping[str, tuple[Any, str]]  # the type and the help, by name

    def passed_as(self, argument: str) -> Callable[[Command], Command]:
        """Gives a command these flags. Those that the user sets arrive in `argument`, as a dict."""

        def decorate(command: Command) -> Command:
            @functools.wraps(command)
            def gather(**values: Any) -> None:
                given = {name: v for name in self.flags if (v := values.pop(name)) is not None}
                command(**values, **{argument: given})

            own = inspect.signature(command).parameters.values()
            parameters = [p for p in own if p.name != argument] + self._parameters()
            gather.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
            gather.__annotations__ = {p.name: p.annotation for p in parameters}
            return gather

        return decorate

    def _parameters(self) -> list[inspect.Parameter]:
        return [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[
                    kind | None,
                    typer.Option(*ALIASES.get(name, ()), help=text, rich_help_panel=self.title),
                ],
            )
            for name, (kind, text) in self.flags.items()
        ]


DEVICE_FLAGS = FlagGroup(
    "Engine",
    {
        "device": (str, "Where to run: cpu, cuda, ascend, or auto, which takes the CPU."),
        "threads": (int, "CPU threads per rank. By default, the ranks share the usable cores."),
    },
)

ENGINE_FLAGS = FlagGroup(
    "Engine",
    {
        **DEVICE_FLAGS.flags,
        "quantize": (str, "none runs the weights as stored; w8a8 and w4a8 convert on loading."),
        "cache_memory": (str, "Memory for KV pages, states and the prefix cache, such as 8GiB."),
        "max_model_len": (int, "The longest prompt plus output, in tokens."),
        "max_num_seqs": (int, "Sequences that run at once."),
        "max_num_batched_tokens": (int, "Tokens in one step."),
        "enable_prefix_caching": (bool, "Reuse what earlier prompts computed. On by default."),
        "inter_token_latency_ms": (int, "Cut prompts so streams get tokens this often; 0 is off."),
        "num_speculative_tokens": (
            int,
            "Draft up to this many tokens ahead. The output is the same.",
        ),
        "ep_size": (int, "Ranks to spread the experts over. The limits above are each rank's."),
        "moe": (str, "auto, fused or unfused. fused fails if the device cannot fuse."),
        "dispatch_mode": (str, "normal, low_latency, or auto, which chooses for each step."),
        "dispatch_dtype": (str, "auto, which is never lossy, bf16, int8, fp8, mxfp8 or mxfp4."),
        "expert_placement": (str, "A file that says which rank holds which experts."),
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
        "stop": (list[str], "End the answer at this text. Can be repeated."),
        "stop_token_ids": (list[int], "End the answer at this token. Can be repeated."),
        "ignore_eos": (bool, "Go on past the end-of-sequence token."),
    },
)
