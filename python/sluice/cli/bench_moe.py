"""`sluice bench-moe`: the operator alone, fused against unfused."""

import itertools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from sluice import _core
from sluice.cli.flags import FlagGroup, JsonFlag
from sluice.cli.terminal import Result, die_on_interrupt, print_result, print_table
from sluice.errors import PlanError
from sluice.options import fill
from sluice.units import format_bytes

Item = TypeVar("Item")

_DEFAULTS = _core.MoeBenchmarkOptions()
_SWEEP_DEFAULTS = {
    "tokens": ",".join(map(str, _DEFAULTS.tokens)),
    "ranks": ",".join(map(str, _DEFAULTS.ranks)),
    "quantize": "none,w8a8",
    "dispatch_dtype": "auto",
    "skew": "0",
}
SWEEP_FLAGS = FlagGroup(
    "Sweep (each takes a list, with commas)",
    {
        name: (str, f"{text} Default: {_SWEEP_DEFAULTS[name]}.")
        for name, text in {
            "tokens": "Tokens in a call, on all ranks together.",
            "ranks": "Numbers of ranks.",
            "quantize": "none for BF16 experts, or w8a8.",
            "dispatch_dtype": "Wire formats: auto, bf16, int8, fp8, mxfp8, mxfp4.",
            "skew": "Expert e is chosen in proportion to (e + 1)^-skew.",
        }.items()
    },
)
LAYER_FLAGS = FlagGroup(
    "Layer (by default, that of Qwen3.5-35B-A3B)",
    {
        "hidden_size": (int, "The width of a token."),
        "width": (int, "The width of an expert."),
        "shared_width": (int, "The width of the shared expert; 0 leaves it out."),
        "experts": (int, "Routed experts."),
        "top_k": (int, "Experts for each token."),
    },
)


@LAYER_FLAGS.passed_as("layer")
@SWEEP_FLAGS.passed_as("sweep")
def bench_moe(
    *,
    threads: Annotated[
        int | None, typer.Option(help="Threads per rank. By default, the ranks share the cores.")
    ] = None,
    dispatch_mode: Annotated[str, typer.Option(help="auto, normal or low_latency.")] = "auto",
    link: Annotated[
        float, typer.Option(help="Slow the link until transfers take this many times the compute.")
    ] = 0,
    repeat: Annotated[
        int, typer.Option(help="Runs, of which the median is reported.")
    ] = _DEFAULTS.repeat,
    trace: Annotated[
        Path | None, typer.Option(help="Write one call of each case here, for ui.perfetto.dev.")
    ] = None,
    as_json: JsonFlag = False,
    sweep: dict[str, str],
    layer: dict[str, int],
) -> None:
    """Time dispatch_ffn_combine alone, fused against unfused, and count the bytes that it moves."""
    if trace is not None and (trace.is_dir() or not os.access(trace.parent, os.W_OK)):
        raise PlanError(f"cannot write the trace to {trace}")
    sweep = _SWEEP_DEFAULTS | sweep
    workload = {
        "tokens": _items(sweep, "tokens", int),
        "ranks": _items(sweep, "ranks", int),
        "skew": _items(sweep, "skew", float),
        "link": link,
        "repeat": repeat,
        "trace": trace is not None,
    }
    benchmark = fill(_core.MoeBenchmarkOptions(), layer | workload, PlanError)
    common = {"threads": threads, "dispatch_mode": dispatch_mode}
    formats = [
        fill(_core.MoeOptions(), common | {"quantize": weights, "dispatch_dtype": wire}, PlanError)
        for weights in _items(sweep, "quantize", str)
        for wire in _items(sweep, "dispatch_dtype", str)
    ]
    for options in formats:
        _core.MoeGroup(options)  # refuses a bad option before any case has taken its time

    die_on_interrupt()
    results: list[Result] = []
    for options in formats:
        results += json.loads(_core.run_moe_benchmark(benchmark, options))
    events = _take_trace_events(results) if trace is not None else []
    print_result({"results": results}, _print_results, as_json=as_json)
    if trace is not None:
        _core.replace_file(trace, json.dumps({"traceEvents": events}))


def _items(sweep: dict[str, str], name: str, kind: Callable[[str], Item]) -> list[Item]:
    try:
        return [kind(item.strip()) for item in sweep[name].split(",")]
    except ValueError:
        raise PlanError(f"--{name} takes numbers with commas, not {sweep[name]!r}") from None


def _take_trace_events(results: list[Result]) -> list[dict[str, Any]]:
    """In Chrome's trace format: a process for each case and path, and a thread for each track."""
    events: list[dict[str, Any]] = []
    track_ids = itertools.count(1)
    for process, (result, path) in enumerate(itertools.product(results, ("fused", "unfused")), 1):
        title = (
            "{path}: {tokens} tokens, {ranks} ranks, {expert_format} experts, "
            "{dispatch_dtype} wire, skew {skew:g}"
        ).format(path=path, **result)
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}})
        spans = sorted(result.pop(f"{path}_events"), key=lambda span: (span[0], span[2], -span[3]))
        for track, on_track in itertools.groupby(spans, key=lambda span: span[0]):
            place = {"pid": process, "tid": next(track_ids)}
            events.append({"ph": "M", "name": "thread_name", "args": {"name": track}, **place})
            events += (
                {"ph": "X", "name": name, "ts": start, "dur": duration, **place}
                for _, name, start, duration in on_track
            )
    return events


def _print_results(report: Result) -> None:
    results = report["results"]
    columns: dict[str, Callable[[Result], object]] = {
        "Experts": lambda result: result["expert_format"],
        "Wire": lambda result: result["dispatch_dtype"],
        "Ranks": lambda result: f"{result['ranks']} x {result['threads']}",
        "Tokens": lambda result: result["tokens"],
        "Skew": lambda result: f"{result['skew']:g}",
        "Fused ms": lambda result: f"{result['fused_ms']:.2f}",
        "Unfused ms": lambda result: f"{result['unfused_ms']:.2f}",
        "Ratio": lambda result: f"{result['fused_over_unfused']:.2f}",
        "Speed": lambda result: f"{result['speed']:.0%}",
        "Sent": lambda result: format_bytes(round(result["dispatched_bytes"])),
        "Returned": lambda result: format_bytes(round(result["returned_bytes"])),
    }
    if any(result["link_gb_s"] for result in results):
        columns["Link MB/s"] = lambda result: (
            f"{1e3 * result['link_gb_s']:.1f}" if result["link_gb_s"] else "-"
        )
    print_table(([cell(result) for cell in columns.values()] for result in results), list(columns))
