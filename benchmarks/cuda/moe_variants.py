"""Two ways to compute the MoE layer: PyTorch's grouped matmul, and a fused Triton kernel."""

from dataclasses import dataclass

import moe_kernels as kernels
import torch
from moe_problem import ACTIVATIONS, Call, Matrices, Shape
from torch import Tensor


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


class Variant:
    """Holds the buffers for one number of tokens. Calling it adds the layer to `residual`."""

    def __init__(self, shape: Shape, tokens: int) -> None:
        self.shape = shape
        self.tokens = tokens
        self.pairs = tokens * shape.slots
        self.padded_experts = 1 << shape.experts.bit_length()
        self.counts = torch.zeros(self.padded_experts, dtype=torch.int32)
        self.members = torch.empty(shape.experts, tokens, dtype=torch.int32)
        self.ranks = torch.empty(self.pairs, dtype=torch.int32)
        self.activated = torch.zeros(self.pairs, shape.width, dtype=ACTIVATIONS)

    def __call__(self, call: Call, residual: Tensor) -> None:
        raise NotImplementedError

    def group(self, call: Call) -> None:
        block = 128
        kernels.group_pairs[(ceil_div(self.pairs, block),)](
            call.expert_ids,
            self.counts,
            self.members,
            self.ranks,
            self.tokens,
            slots=self.shape.slots,
            experts=self.shape.experts,
            block=block,
        )

    def combine(self, call: Call, results: Tensor, places: Tensor | None, residual: Tensor) -> None:
        block = min(1024, self.shape.hidden)
        kernels.combine[(self.tokens, self.shape.hidden // block)](
            results,
            places,
            call.expert_weights,
            residual,
            self.counts,
            slots=self.shape.slots,
            hidden=self.shape.hidden,
            padded_experts=self.padded_experts,
            block=block,
        )


class GroupedMatmul(Variant):
    """The steps around the two matmuls are single Triton kernels, where eager PyTorch has many."""

    def __init__(self, shape: Shape, tokens: int) -> None:
        super().__init__(shape, tokens)
        self.sorted_rows = torch.empty(self.pairs, shape.hidden, dtype=ACTIVATIONS)
        self.places = torch.empty(self.pairs, dtype=torch.int32)
        self.group_ends = torch.empty(self.padded_experts, dtype=torch.int32)

    def __call__(self, call: Call, residual: Tensor) -> None:
        self.group(call)
        kernels.sort_rows[(self.pairs,)](
            call.rows,
            call.expert_ids,
            self.counts,
            self.ranks,
            self.sorted_rows,
            self.places,
            self.group_ends,
            slots=self.shape.slots,
            hidden=self.shape.hidden,
            padded_experts=self.padded_experts,
        )
        projected = self.multiply(self.sorted_rows, call.gate_up)
        kernels.swiglu_rows[(self.pairs,)](projected, self.activated, width=self.shape.width)
        self.combine(call, self.multiply(self.activated, call.down), self.places, residual)

    def multiply(self, rows: Tensor, matrices: Matrices) -> Tensor:
        ends = self.group_ends[: self.shape.experts]
        return torch.nn.functional.grouped_mm(rows, matrices.values.mT, offs=ends)


@dataclass(frozen=True)
class Tile:
    rows: int
    outputs: int
    input_bytes: int
    warps: int
    stages: int


def candidate_tiles(shape: Shape, tokens: int) -> list[Tile]:
    rows_per_expert = tokens * shape.top_k / shape.routed_experts
    if rows_per_expert < 4:
        return [Tile(16, 32, 512, 4, 4), Tile(16, 64, 256, 4, 5), Tile(16, 128, 256, 4, 3)]
    if rows_per_expert < 64:
        return [Tile(16, 128, 256, 4, 3), Tile(32, 128, 128, 4, 4), Tile(64, 128, 128, 4, 4)]
    return [Tile(64, 128, 128, 4, 4), Tile(128, 128, 128, 4, 3), Tile(128, 256, 128, 8, 4)]


class FusedTriton(Variant):
    """The matmuls gather their rows, and the first applies SwiGLU. Each has a tile of its own."""

    def __init__(self, shape: Shape, tokens: int, first_tile: Tile, second_tile: Tile) -> None:
        super().__init__(shape, tokens)
        self.first_tile = first_tile
        self.second_tile = second_tile
        self.results = torch.empty(self.pairs, shape.hidden, dtype=ACTIVATIONS)

    def __call__(self, call: Call, residual: Tensor) -> None:
        self.group(call)
        self.multiply(call.rows, call.gate_up, self.activated, self.first_tile, first=True)
        self.multiply(self.activated, call.down, self.results, self.second_tile, first=False)
        self.combine(call, self.results, None, residual)

    def multiply(
        self, rows: Tensor, matrices: Matrices, results: Tensor, tile: Tile, first: bool
    ) -> None:
        _, outputs, inputs = matrices.values.shape
        row_scales = None
        if matrices.scales is not None:
            codes = torch.empty_like(rows, dtype=torch.int8)
            row_scales = torch.empty(len(rows))
            kernels.quantize_rows[(len(rows),)](
                rows, codes, row_scales, width=inputs, num_warps=ceil_div(inputs, 512)
            )
            rows = codes
        most_row_tiles = min(self.pairs, self.pairs // tile.rows + self.shape.experts)
        kernels.expert_matmul[(outputs // tile.outputs, most_row_tiles)](
            rows,
            row_scales,
            matrices.values,
            matrices.scales,
            results,
            self.counts,
            self.members,
            self.tokens,
            pairs_per_row=self.shape.slots if first else 1,
            inputs=inputs,
            outputs=outputs,
            padded_experts=self.padded_experts,
            int8=row_scales is not None,
            swiglu=first,
            tile_rows=tile.rows,
            tile_outputs=tile.outputs,
            tile_inputs=tile.input_bytes // rows.element_size(),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
