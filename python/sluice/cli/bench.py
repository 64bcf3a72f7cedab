"""`sluice bench`: speed, as a share of what the hardware allows."""

import json
from typing import Annotated, Any

import typer

from sluice import _core
from sluice.cli.flags import ENGINE_FLAGS, MODEL_HELP, FlagGroup, JsonFlag
from sluice.cli.terminal import die_on_interrupt, print_result, print_table
from sluice.errors import PlanError
from sluice.locate import locate_model
from sluice.options import EngineOptions, core_options, fill
from sluice.progress import loading_bar
from sluice.units import format_bytes

_DEFAULTS = _core.BenchmarkOptions()
WORKLOAD_FLAGS = FlagGroup(
    "Workload",
    {
        "shape": (str, "Instead of MODEL, random weights: qwen3.5-35b-a3b or qwen3.8-flash-next."),
        "layers": (int, "Build only this many layers of the shape."),
        "prefill": (int, f"Tokens of the timed prompt; 0 skips it. Default: {_DEFAULTS.prefill}."),
        "decode": (int, f"Timed decode steps; 0 skips them. Default: {_DEFAULTS.decode}."),
        "depth": (int, f"Tokens of context before decoding. Default: {_DEFAULTS.depth}."),
        "batch": (int, f"Sequences that decode together. Default: {_DEFAULTS.batch}."),
        "repeat": (int, f"Runs, of which the median is reported. Default: {_DEFAULTS.repeat}."),
        "fixed_drafts": (int, "Draft this many tokens in every step, to time what that costs."),
        "profile": (bool, "Show each op's share of the time, and of its own limit."),
        "predict": (bool, "Decode on one core, and predict a step's time on --threads cores."),
    },
)


@ENGINE_FLAGS.passed_as("engine")
@WORKLOAD_FLAGS.passed_as("workload")
def bench(
    model: Annotated[str | None, typer.Argument(help=MODEL_HELP)] = None,
    *,
    as_json: JsonFlag = False,
    workload: dict[str, Any],
    engine: EngineOptions,
) -> None:
    """Time prefill and decode, and compare them with this machine's limits."""
    if (model is None) == ("shape" not in workload):
        raise PlanError("give either MODEL or --shape")
    if model is not None and "layers" in workload:
        raise PlanError("--layers goes with --shape, not with MODEL")
    options = core_options(engine)
    benchmark = fill(_core.BenchmarkOptions(), workload, PlanError)
    if model is not None:
        benchmark.model = locate_model(model, engine)

    die_on_interrupt()
    with loading_bar() as progress:
        result = json.loads(_core.run_benchmarks([benchmark], options, progress)[0])
    print_result(result, _print_tables, as_json=as_json)


def _print_tables(result: dict[str, Any]) -> None:
    model = f"{result['layers']} layers"
    if result["experts"]:
        model += f", {result['experts']} {result['expert_format']} experts"
    print_table(
        [
            ("Device", f"{result['device']} ({result['isa']}), {result['threads']} threads"),
            ("Model", f"{model}, loaded in {result['load_s']:.1f} s"),
            ("Weights", format_bytes(result["weight_bytes"])),
            ("Peak memory", format_bytes(result["peak_rss_bytes"])),
            ("Bandwidth", f"{result['bandwidth_gb_s']:.1f} GB/s"),
            ("INT8 rate", f"{result['int8_gop_s']:.0f} GOP/s"),
            ("Float rate", f"{result['float_gflop_s']:.0f} GFLOP/s"),
        ]
    )
    work = {
        "prefill": f"{result['prefill']} tokens",
        "decode": f"{result['decode']} steps x {result['batch']} at depth {result['depth']}",
    }
    print()
    print_table(
        (
            (
                phase,
                work[phase],
                f"{result[f'{phase}_tok_s']:.1f}",
                f"{result[f'{phase}_limit_tok_s']:.1f}",
                f"{result[f'{phase}_share_of_limit']:.0%}",
                "-" if (hit := result[f"{phase}_experts_hit"]) is None else f"{hit:.1f}",
            )
            for phase in work
            if result[f"{phase}_tok_s"] is not None
        ),
        header=("Phase", "Work", "Tokens/s", "Limit", "Share", "Experts hit"),
    )
    for phase in work:
        if profile := result.get(f"{phase}_profile"):
            print()
            _print_profile(phase, profile)
    if predicted := result.get("decode_prediction"):
        print(
            f"\nDecode ran on one core. A step has {predicted['barriers_per_step']:.0f} barriers. "
            f"On {result['threads']} cores it is predicted to take {predicted['step_ms']:.1f} ms, "
            f"a speed-up of {predicted['speed_up']:.1f}, if memory keeps up."
        )


def _print_profile(phase: str, profile: dict[str, dict[str, Any]]) -> None:
    print_table(
        (
            (
                op,
                f"{times['seconds'] * 1000:.1f}",
                f"{times['share_of_time']:.1%}",
                "-" if times["share_of_limit"] is None else f"{times['share_of_limit']:.0%}",
            )
            for op, times in sorted(profile.items(), key=lambda item: -item[1]["seconds"])
        ),
        header=(f"Op in {phase}", "ms", "Of the time", "Of its limit"),
    )
