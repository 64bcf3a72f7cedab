"""Times sluice and ik_llama.cpp in turn on five workloads, and writes a table and a plot.

    compare_with_ik.py bin/llama-batched-bench --gguf q4_k_m.gguf
    compare_with_ik.py bin/llama-batched-bench --w8a8 q8_0.gguf --bf16 bf16.gguf --w4a8 q4_0.gguf

With --gguf, both engines run that file. With the others, sluice runs its own format on random
weights, and each file must hold the shapes of Qwen3.5-35B-A3B with 8 layers.
docs/internals/performance.md says how the peer has to be changed. The plot needs matplotlib.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

from sluice import _core
from sluice.errors import PlanError
from sluice.options import core_options, fill

STEPS = 24
PEER_FORMATS = {"gguf": "the same file", "w8a8": "Q8_0", "bf16": "BF16", "w4a8": "Q4_0"}
# The peer's fastest: weights in memory and repacked, fused attention and MoE, one batch.
PEER_SETTINGS = "--no-mmap -rtr -fa on -b 2048 -ub 2048"


@dataclass(frozen=True)
class Workload:
    name: str
    phase: str
    prompt: int
    batch: int = 1
    repeat: int = 1


WORKLOADS = [
    Workload("Prefill 512", "prefill", 512, repeat=3),
    Workload("Prefill 2048", "prefill", 2048),
    Workload("Decode at depth 4096", "decode", 4096),
    Workload("Decode", "decode", 1),
    Workload("16 sequences", "decode", 1, batch=16),
]


class Pair(NamedTuple):
    ours: float
    peer: float
    share_of_limit: float


Results = dict[tuple[str, str], list[Pair]]  # by format and workload


def time_peer(program: str, gguf: str, threads: int, workloads: list[Workload]) -> list[float]:
    """It tries every prompt with every batch, but skips those that overflow its context."""
    lengths = [w.prompt for w in workloads if w.batch == 1 for _ in range(w.repeat)] or [1]
    prompts = map(str, sorted(lengths, reverse=True))  # the longest warms its buffers up
    batches = sorted({str(w.batch) for w in workloads})
    command = [program, "-m", gguf, "-t", str(threads), *PEER_SETTINGS.split(), "-c", "4224"]
    command += ["-npp", ",".join(prompts), "-ntg", str(STEPS), "-npl", ",".join(batches)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")

    speeds = defaultdict(list)
    for line in (result.stdout + result.stderr).splitlines():
        cells = line.replace("|", " ").split()
        if line.startswith("|") and cells[0].isdigit():
            for phase, column in (("prefill", 5), ("decode", 7)):
                speeds[phase, int(cells[0]), int(cells[2])].append(float(cells[column]))
    return [median(speeds[w.phase, w.prompt, w.batch]) for w in workloads]


def time_sluice(
    form: str, gguf: str, threads: int, workloads: list[Workload]
) -> list[tuple[float, float]]:
    benchmarks = []
    for w in workloads:
        settings: dict[str, object] = {"batch": w.batch, "repeat": w.repeat}
        settings |= {"model": gguf} if form == "gguf" else {"shape": "qwen3.5-35b-a3b", "layers": 8}
        if w.phase == "prefill":
            settings |= {"prefill": w.prompt, "decode": 0}
        else:
            settings |= {"prefill": 0, "decode": STEPS, "depth": w.prompt}
        benchmarks.append(fill(_core.BenchmarkOptions(), settings, PlanError))
    quantize = "none" if form in ("bf16", "gguf") else form
    options = core_options(
        {"threads": threads, "quantize": quantize, "max_num_batched_tokens": 2048}
    )
    reports = map(json.loads, _core.run_benchmarks(benchmarks, options, lambda _done, _total: None))
    return [
        (report[f"{w.phase}_tok_s"], report[f"{w.phase}_share_of_limit"])
        for w, report in zip(workloads, reports, strict=True)
    ]


def ratios(pairs: list[Pair]) -> list[float]:
    return [pair.ours / pair.peer for pair in pairs]


def print_table(results: Results) -> None:
    print(
        "| Format | Workload | sluice | Peer | Ratio | Range | Of the limit |\n" + "|---" * 7 + "|"
    )
    for (form, name), pairs in results.items():
        ours, peer, share = (median(column) for column in zip(*pairs, strict=True))
        each = ratios(pairs)
        print(
            f"| {form.upper()} | {name} | {ours:.1f} | {peer:.1f} | **{median(each):.2f}**"
            f" | {min(each):.2f} to {max(each):.2f} | {share:.0%} |"
        )


def draw_plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    forms = list(dict.fromkeys(form for form, _ in results))
    names = list(dict.fromkeys(name for _, name in results))
    width = 0.8 / len(forms)
    for index, form in enumerate(forms):
        places = [column + index * width for column in range(len(names))]
        each = [ratios(results[form, name]) for name in names]
        label = f"{form.upper()} against {PEER_FORMATS[form]}"
        axes.bar(places, list(map(median, each)), width, label=label)
        for place, values in zip(places, each, strict=True):
            axes.plot([place] * len(values), values, "k.", markersize=3)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks([column + 0.4 - width / 2 for column in range(len(names))], names)
    axes.set_ylabel("Speed over ik_llama.cpp")
    axes.set_title("Bars are medians; dots are pairs of runs", fontsize=9)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("peer", help="ik_llama.cpp's llama-batched-bench program")
    for form, theirs in PEER_FORMATS.items():
        parser.add_argument(f"--{form}", metavar="GGUF", help=f"the peer runs {theirs}")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the workloads to run")
    parser.add_argument("--pairs", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, help="an image file to write")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    workloads = [workload for workload in WORKLOADS if not args.only or workload.name in args.only]
    results: Results = defaultdict(list)
    for form in PEER_FORMATS:
        gguf = getattr(args, form)
        for _ in range(args.pairs if gguf else 0):
            peer = time_peer(args.peer, gguf, args.threads, workloads)
            ours = time_sluice(form, gguf, args.threads, workloads)
            for workload, theirs, (speed, share) in zip(workloads, peer, ours, strict=True):
                results[form, workload.name].append(Pair(speed, theirs, share))
                print(form, workload.name, results[form, workload.name][-1], file=sys.stderr)
    print_table(results)
    if args.plot:
        draw_plot(results, args.plot)


if __name__ == "__main__":
    main()
