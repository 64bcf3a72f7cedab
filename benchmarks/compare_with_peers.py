"""Times sluice and its peers in turn on five workloads, and writes the manual's table and plot.

    compare_with_peers.py bin/llama-batched-bench --gguf q4_k_m.gguf
    compare_with_peers.py bin/llama-batched-bench --w8a8 q8_0.gguf --bf16 bf16.gguf --w4a8 q4_0.gguf

With --gguf, both engines run that file. With the others, sluice runs its own format on random
weights, and each file must hold the shapes of Qwen3.5-35B-A3B with 8 layers.
docs/internals/performance.md says how a peer has to be changed. --write-docs needs matplotlib.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from os.path import abspath
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from sluice import _core
from sluice.errors import PlanError
from sluice.options import core_options, fill

STEPS = 24
PEER_FORMATS = {"gguf": "the same file", "w8a8": "Q8_0", "bf16": "BF16", "w4a8": "Q4_0"}
# A peer's fastest: repacked weights in memory, fused attention and MoE, one batch.
PEER_SETTINGS = "-fa on -b 2048 -ub 2048"
IK_SETTINGS = "--no-mmap -rtr"
LLAMA_CPP_SETTINGS = "--load-mode none --kv-unified"
ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "docs/internals/results"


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


def time_peer(
    program: list[str], gguf: str, threads: int, workloads: list[Workload]
) -> list[float]:
    """It tries every prompt with every batch, but skips those that overflow its context."""
    lengths = [w.prompt for w in workloads if w.batch == 1 for _ in range(w.repeat)] or [1]
    prompts = map(str, sorted(lengths, reverse=True))  # the longest warms its buffers up
    batches = sorted({str(w.batch) for w in workloads})
    command = [*program, "-m", gguf, "-t", str(threads), *PEER_SETTINGS.split(), "-c", "4224"]
    command += ["-npp", ",".join(prompts), "-ntg", str(STEPS), "-npl", ",".join(batches)]
    with TemporaryDirectory() as folder:  # it leaves a log
        result = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, errors="replace"
        )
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


def table(results: Results) -> str:
    lines = [
        "| Format | Workload | sluice | Peer | Ratio | Range | Of the limit |",
        "|---" * 7 + "|",
    ]
    for (form, name), pairs in results.items():
        ours, peer, share = (median(column) for column in zip(*pairs, strict=True))
        each = ratios(pairs)
        lines.append(
            f"| {form.upper()} | {name} | {ours:.1f} | {peer:.1f} | **{median(each):.2f}**"
            f" | {min(each):.2f} to {max(each):.2f} | {share:.0%} |"
        )
    return "\n".join(lines)


def committed_revision() -> str:
    revision = subprocess.check_output(
        ["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True
    )
    if "dirty" in revision:
        sys.exit("the figures in the manual must come from a commit; commit your changes first")
    return revision.strip()


def write_docs(results: Results, args: argparse.Namespace, revision: str) -> None:
    """A page and a plot for this CPU, which replace the earlier ones."""
    page = RESULTS / f"{args.write_docs.lower().replace(' ', '-')}.md"
    plot = page.with_suffix(".png")
    peers = "the faster of ik_llama.cpp and llama.cpp" if args.llama_cpp else "ik_llama.cpp"
    RESULTS.mkdir(exist_ok=True)
    draw_plot(results, plot)
    page.write_text(
        f"# Speed on {args.write_docs}\n\n"
        f"These are tokens per second at commit `{revision}`, with {args.threads} threads, as "
        f"medians of {args.pairs} [interleaved pairs](../performance.md#method).\n"
        f"The peer is {peers}. It runs Q8_0 beside W8A8 and Q4_0 beside W4A8, and otherwise the "
        f"same format.\n\n{table(results)}\n\n"
        f"![The ratios, with a dot for each pair]({plot.name})\n"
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
    axes.set_ylabel("Speed over the peer")
    axes.set_title("Bars are medians; dots are pairs of runs", fontsize=9)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("peer", type=abspath, help="ik_llama.cpp's llama-batched-bench program")
    parser.add_argument(
        "--llama-cpp", type=abspath, metavar="PROGRAM", help="llama.cpp's; the faster peer counts"
    )
    for form, theirs in PEER_FORMATS.items():
        parser.add_argument(
            f"--{form}", type=abspath, metavar="GGUF", help=f"the peer runs {theirs}"
        )
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the workloads to run")
    parser.add_argument("--pairs", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--write-docs", metavar="CPU", help="write the manual's page for this CPU")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    workloads = [workload for workload in WORKLOADS if not args.only or workload.name in args.only]
    revision = committed_revision() if args.write_docs else ""
    peers = [[args.peer, *IK_SETTINGS.split()]]
    if args.llama_cpp:
        peers.append([args.llama_cpp, *LLAMA_CPP_SETTINGS.split()])
    results: Results = defaultdict(list)
    for form in PEER_FORMATS:
        gguf = getattr(args, form)
        for _ in range(args.pairs if gguf else 0):
            speeds = [time_peer(peer, gguf, args.threads, workloads) for peer in peers]
            peer = list(map(max, zip(*speeds, strict=True)))
            ours = time_sluice(form, gguf, args.threads, workloads)
            for workload, theirs, (speed, share) in zip(workloads, peer, ours, strict=True):
                results[form, workload.name].append(Pair(speed, theirs, share))
                print(form, workload.name, results[form, workload.name][-1], file=sys.stderr)
    print(table(results))
    if args.write_docs:
        write_docs(results, args, revision)


if __name__ == "__main__":
    main()
