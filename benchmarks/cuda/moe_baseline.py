"""Times the 35B MoE layer in PyTorch and Triton under CUDA graphs, and prints JSON lines.

A call goes from BF16 rows and their routing to the weighted sum, added to an FP32 residual.
Each line has `variant`, `format` and `tokens`, and then `microseconds` or `failure`.
"""

import itertools
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import torch
from moe_problem import ACTIVATIONS, Call, Shape, random_layer, random_routing, weighted_sum
from moe_variants import FusedTriton, GroupedMatmul, Variant, candidate_tiles
from torch import Tensor

TOKENS = (1, 16, 512, 8192)
# Calls take the layers in turn. The smallest reads 28 MB, so L2 keeps nothing until its next turn.
LAYERS = 8
CALLS_PER_GRAPH = 16
REPLAYS = 5
# On any row's relative L2 error. Each of four roundings to BF16 costs under 0.002. INT8 codes lose
# about 0.051 of a row of 512 values at worst, which is when one value holds nearly all its norm.
ERROR_LIMITS = {"bf16": 0.01, "w8a8": 0.06}

Record = dict[str, Any]


def median_microseconds(variant: Variant, calls: list[Call], residual: Tensor) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            variant(call, residual)
    events = [
        torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        for _ in range(REPLAYS + 1)
    ]
    # The first replay warms up, and the others queue behind it with no gap.
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds = [float(start.elapsed_time(end)) for start, end in itertools.pairwise(events)]
    return 1000 * statistics.median(milliseconds) / len(calls)


class Workload:
    def __init__(self, shape: Shape, calls: list[Call], error_limit: float) -> None:
        self.shape = shape
        self.calls = calls
        self.tokens = len(calls[0].rows)
        self.error_limit = error_limit
        self.expected = weighted_sum(calls[0])

    def measure(self, variant: Variant) -> Record:
        """The check also compiles the kernels, which a capture must not do."""
        before = 0.1 * torch.randn(self.expected.shape)
        residual = before.clone()
        variant(self.calls[0], residual)
        distance = torch.linalg.vector_norm(residual - before - self.expected, dim=1)
        error = float((distance / torch.linalg.vector_norm(self.expected, dim=1)).max())
        if not error <= self.error_limit:
            raise ArithmeticError(f"a row is off by {error:.3g}, over {self.error_limit}")
        return {"microseconds": median_microseconds(variant, self.calls, residual), "error": error}

    def grouped_matmul(self) -> Record:
        return self.measure(GroupedMatmul(self.shape, self.tokens))

    def fused_triton(self) -> Record:
        """The best of every pair of tiles. One that this GPU cannot run is passed over."""
        records = []
        for tiles in itertools.product(candidate_tiles(self.shape, self.tokens), repeat=2):
            record = attempt(self.measure, FusedTriton(self.shape, self.tokens, *tiles))
            records.append(record | {"tiles": [asdict(tile) for tile in tiles]})
        best = min(records, key=lambda record: record.get("microseconds", float("inf")))
        return best | {"failed_tile_pairs": sum("failure" in record for record in records)}


def attempt(measure: Callable[..., Record], *arguments: Variant) -> Record:
    try:
        return measure(*arguments)
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
        print(failure, file=sys.stderr)
        return {"failure": failure}


def measure_format(shape: Shape, weight_format: str) -> Iterator[Record]:
    layers = [random_layer(shape, int8=weight_format == "w8a8") for _ in range(LAYERS)]
    for tokens in TOKENS:
        rows = torch.randn(tokens, shape.hidden, dtype=ACTIVATIONS)
        calls = [
            Call(rows, *random_routing(shape, tokens), *layers[index % LAYERS])
            for index in range(CALLS_PER_GRAPH)
        ]
        workload = Workload(shape, calls, ERROR_LIMITS[weight_format])
        case = {"format": weight_format, "tokens": tokens}
        yield {"variant": "triton", **case, **attempt(workload.fused_triton)}
        if weight_format == "bf16":
            yield {"variant": "grouped_mm", **case, **attempt(workload.grouped_matmul)}


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device")
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    for weight_format in ERROR_LIMITS:
        for record in measure_format(Shape(), weight_format):
            print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
