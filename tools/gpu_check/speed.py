"""The benchmarks, and their targets for one H100."""

import sys

from stages import KIT, PACKAGE, Record, Row, Runner, StageError

LEAST_MOE_SPEEDUP = 1.5
LEAST_SHARE_OF_BANDWIDTH = 0.7
MOST_BANDWIDTH_BOUND_TOKENS = 512

# Each has a name, a phase, the least tokens/s, and its settings. One load serves them all.
WORKLOADS = [
    ("prefill, 8192 tokens", "prefill", 45_000, "prefill=8192 decode=0"),
    ("decode, 1 stream", "decode", 350, "prefill=0 decode=128 depth=128 batch=1"),
    ("decode, 99 streams", "decode", 5000, "prefill=0 decode=64 depth=128 batch=99"),
    ("decode at 8192 tokens, 1 stream", "decode", None, "prefill=0 decode=64 depth=8192 batch=1"),
]
EMULATED_WORKLOADS = [
    ("prefill, tiny model", "prefill", None, "prefill=16 decode=0 repeat=1"),
    ("decode, tiny model", "decode", None, "prefill=0 decode=2 depth=4 batch=2"),
]


def against_target(name: str, result: str, value: float, least: float | None, style: str) -> Row:
    if least is None:
        return Row(name, result)
    return Row(name, result, style.format(least), "met" if value >= least else "MISSED")


def time_model(runner: Runner, title: str) -> list[Row]:
    workloads = EMULATED_WORKLOADS if runner.emulated else WORKLOADS
    model = [f"model={KIT / 'model'}"] if runner.emulated else []
    settings = " then ".join(settings for *_, settings in workloads).split()
    runner.run([PACKAGE / "sluice_gpu_check", "bench", "quantize=w8a8", *model, *settings])
    reports = runner.records()
    rows = [Row("Device", f"{reports[0]['isa']}, {reports[0]['bandwidth_gb_s']:,.0f} GB/s")]
    for (name, phase, least, _), report in zip(workloads, reports, strict=True):
        rate = report[f"{phase}_tok_s"]
        result = f"{rate:,.0f} tokens/s, {report[f'{phase}_share_of_limit']:.0%} of the limit"
        rows.append(against_target(f"{title} {name}", result, rate, least, "{:,}"))
    return rows


def speedup_row(name: str, ours: Record, baselines: list[Record]) -> Row:
    own_time = f"{ours['microseconds']:.1f} us"
    rivals = [
        record
        for record in baselines
        if (record["format"], record["tokens"]) == (ours["format"], ours["tokens"])
    ]
    timed = [record for record in rivals if "microseconds" in record]
    if not timed:
        return Row(name, f"{own_time}; no baseline ran", verdict="UNKNOWN")
    best = min(timed, key=lambda record: record["microseconds"])
    speedup = best["microseconds"] / ours["microseconds"]
    result = f"{own_time}, {speedup:.2f}x {best['variant']} ({best['microseconds']:.1f} us)"
    result += "".join(f"; {record['variant']} failed" for record in rivals if record not in timed)
    return against_target(name, result, speedup, LEAST_MOE_SPEEDUP, "{}x")


def time_moe_layer(runner: Runner, title: str) -> list[Row]:
    runner.run([PACKAGE / "sluice_cuda_moe_bench"])
    rows = []
    try:
        runner.run([sys.executable, KIT / "baseline/moe_baseline.py"])
    except StageError as error:
        rows.append(Row("PyTorch and Triton baselines", str(error), verdict="UNKNOWN"))
    own_report, *baselines = runner.records()
    for ours in own_report["results"]:
        name = f"{title}, {ours['format']}, {ours['tokens']} tokens"
        rows.append(speedup_row(name, ours, baselines))
        if ours["tokens"] <= MOST_BANDWIDTH_BOUND_TOKENS:
            share = ours["share_of_limit"]
            name = "  share of the bandwidth limit"
            rows.append(
                against_target(name, f"{share:.0%}", share, LEAST_SHARE_OF_BANDWIDTH, "{:.0%}")
            )
    return rows
