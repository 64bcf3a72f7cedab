"""Times transformers' MoE block at Qwen3.5-35B-A3B's sizes, and the same block on `sluice.moe`.

The variants run by turns on the same weights and tokens, and every time includes the router.
sluice's variants use the FP32 block's router, since torch's BF16 product is slow on many CPUs.
Speed-ups are over transformers' fastest variant. It needs about 10 GiB of memory.
"""

import argparse
import copy
import runpy
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import Qwen3_5MoeTextConfig
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeSparseMoeBlock

from sluice.moe import Group

EXAMPLE = Path(__file__).parents[1] / "examples/operator/transformers_block.py"


def random_block() -> Any:
    config = Qwen3_5MoeTextConfig(
        hidden_size=2048,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
        num_experts=256,
        num_experts_per_tok=8,
    )
    make_block: Any = Qwen3_5MoeSparseMoeBlock  # which has no types
    block = make_block(config).bfloat16().requires_grad_(False)
    for weight in block.parameters():
        # Experts that repeat one random matrix cost as much to run, and far less to make.
        weight.copy_(torch.randn(weight.shape[-2:]) / weight.shape[-1] ** 0.5)
    return block


def variants(block: Any, threads: int) -> Iterator[tuple[str, Any, torch.dtype]]:
    in_f32 = copy.deepcopy(block).float()
    for weights, dtype, name in ((block, torch.bfloat16, "bf16"), (in_f32, torch.float32, "f32")):
        for implementation in ("eager", "grouped_mm"):

            def run(hidden: Any, weights: Any = weights, chosen: str = implementation) -> Any:
                weights.experts.config._experts_implementation = chosen
                return weights(hidden)

            yield f"transformers {name} {implementation}", run, dtype
    replacement = runpy.run_path(str(EXAMPLE))["SluiceMoeBlock"]
    for quantize, name in (("none", "bf16"), ("w8a8", "w8a8")):
        group = Group(threads=threads, quantize=quantize)
        replaced = replacement(block, group)
        replaced.gate, replaced.shared_expert_gate = in_f32.gate, in_f32.shared_expert_gate
        yield f"sluice {name}", replaced, torch.float32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeat", type=int, default=5)
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.threads, arguments.repeat) < 1:
        parser.error("--tokens, --threads and --repeat must be at least 1")
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)

    blocks = list(variants(random_block(), arguments.threads))
    hidden = torch.randn(1, arguments.tokens, 2048).bfloat16()
    seconds: dict[str, list[float]] = {name: [] for name, _, _ in blocks}
    results = {}
    with torch.inference_mode():
        for _ in range(1 + arguments.repeat):
            for name, run, dtype in blocks:
                tokens = hidden.to(dtype)
                start = time.perf_counter()
                results[name] = run(tokens)
                seconds[name].append(time.perf_counter() - start)

    medians = {name: median(times[1:]) for name, times in seconds.items()}
    baseline = min(taken for name, taken in medians.items() if name.startswith("transformers"))
    exact = results["transformers f32 eager"]
    print(f"{'variant':30}{'ms':>10}{'speed-up':>10}{'error':>10}")
    for name, taken in medians.items():
        error = (results[name] - exact).norm() / exact.norm()
        print(f"{name:30}{1e3 * taken:10.1f}{baseline / taken:10.2f}{error:10.4f}")


if __name__ == "__main__":
    main()
