"""What drafting costs on random weights, whose drafts are as good as always wrong.

python benchmarks/draft_cost.py --layers 40 --quantize w4a8
"""

import argparse
import json
from statistics import median

from sluice import _core
from sluice.errors import PlanError
from sluice.options import core_options, fill


def step_ms(args: argparse.Namespace, fixed: list[int | None]) -> list[float]:
    """From one load, the time of a step with each number of drafts. None lets the engine choose."""
    workload = {"shape": "qwen3.5-35b-a3b", "layers": args.layers, "prefill": 0, "repeat": 1}
    workload["decode"] = args.steps
    benchmarks = [
        fill(_core.BenchmarkOptions(), workload | {"fixed_drafts": drafts}, PlanError)
        for drafts in fixed
    ]
    options = core_options({"quantize": args.quantize, "num_speculative_tokens": 4})
    reports = _core.run_benchmarks(benchmarks, options, lambda _done, _total: None)
    return [json.loads(report)["decode_step_ms"] for report in reports]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=40)
    parser.add_argument("--quantize", default="w4a8")
    parser.add_argument("--drafts", type=int, default=3)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    times = step_ms(args, [0, args.drafts, None] * args.rounds)
    plain = times[::3]
    print(f"A step with no draft: {median(plain):.1f} ms")
    for name, others in ((f"{args.drafts} drafts", times[1::3]), ("the default", times[2::3])):
        ratios = [other / base for other, base in zip(others, plain, strict=True)]
        print(f"With {name}: {median(ratios):.3f}x, from {min(ratios):.3f} to {max(ratios):.3f}")


if __name__ == "__main__":
    main()
