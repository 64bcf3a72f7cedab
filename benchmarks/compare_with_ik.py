"""Times sluice and ik_llama.cpp in turn, and prints the ratio of each pair of runs.

Arguments after `--` go to `sluice bench`, and must describe the model that the GGUF file holds:

    compare_with_ik.py bin/llama-bench q8_0.gguf -- \\
        --shape qwen3.5-35b-a3b --layers 8 --quantize w8a8
"""

import argparse
import json
import subprocess
import sys
from statistics import median
from typing import Any

REPEAT = 3
# The peer's fastest: weights in memory and repacked, fused attention and MoE, one batch.
PEER_SETTINGS = {"-mmp": 0, "-rtr": 1, "-fa": 1, "-fmoe": 1, "-b": 2048, "-ub": 2048}

Speeds = dict[str, float]  # tokens per second, by phase


def run_for_json(command: list[str], flags: dict[str, Any]) -> Any:
    command = command + [str(word) for flag in flags.items() for word in flag]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    return json.loads(result.stdout)


def time_peer(args: argparse.Namespace) -> Speeds:
    work = {"-t": args.threads, "-p": args.prefill, "-n": args.decode, "-r": REPEAT}
    tests = run_for_json([args.llama_bench, "-m", args.gguf, "-o", "json"], PEER_SETTINGS | work)
    return {"decode" if test["n_gen"] else "prefill": median(test["samples_ts"]) for test in tests}


def time_sluice(args: argparse.Namespace) -> Speeds:
    command = [sys.executable, "-m", "sluice", "bench", "--json", "--device", "cpu", *args.model]
    work = {"--threads": args.threads, "--prefill": args.prefill, "--decode": args.decode}
    report = run_for_json(command, work | {"--repeat": REPEAT})
    return {phase: report[f"{phase}_tok_s"] for phase in ("prefill", "decode")}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("llama_bench", help="ik_llama.cpp's llama-bench program")
    parser.add_argument("gguf", help="the model for the peer")
    parser.add_argument("model", nargs="+", help="the same model, as arguments of `sluice bench`")
    for name, default in {"pairs": 5, "threads": 2, "prefill": 512, "decode": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    ratios: dict[str, list[float]] = {}
    for pair in range(1, args.pairs + 1):
        peer, ours = time_peer(args), time_sluice(args)
        for phase, theirs in peer.items():
            ratio = ours[phase] / theirs
            ratios.setdefault(phase, []).append(ratio)
            speeds = f"sluice {ours[phase]:.1f}, peer {theirs:.1f} tokens/s"
            print(f"pair {pair} {phase}: {speeds}, ratio {ratio:.2f}", flush=True)
    for phase, values in ratios.items():
        print(f"median {phase} ratio: {median(values):.2f}")


if __name__ == "__main__":
    main()
