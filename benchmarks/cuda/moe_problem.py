"""The MoE layer that the baselines compute: random weights and inputs, and the plain answer."""

from dataclasses import dataclass

import torch
from torch import Tensor

ACTIVATIONS = torch.bfloat16


@dataclass(frozen=True)
class Shape:
    """By default, that of Qwen3.5-35B-A3B. The shared expert is one more, in the last slot."""

    hidden: int = 2048
    routed_experts: int = 256
    width: int = 512
    top_k: int = 8

    @property
    def experts(self) -> int:
        return self.routed_experts + 1

    @property
    def slots(self) -> int:
        return self.top_k + 1


@dataclass(frozen=True)
class Matrices:
    values: Tensor  # [experts, outputs, inputs]
    scales: Tensor | None  # [experts, outputs], for INT8 values

    def dequantized(self, expert: int) -> Tensor:
        matrix = self.values[expert].float()
        return matrix if self.scales is None else matrix * self.scales[expert, :, None]


@dataclass(frozen=True)
class Call:
    rows: Tensor  # [tokens, hidden]
    expert_ids: Tensor  # [tokens, slots], INT32
    expert_weights: Tensor  # [tokens, slots], FP32
    gate_up: Matrices  # the outputs alternate: gate, up, gate, ...
    down: Matrices


def random_matrices(experts: int, outputs: int, inputs: int, int8: bool) -> Matrices:
    size = (experts, outputs, inputs)
    deviation = inputs**-0.5
    if not int8:
        return Matrices(torch.empty(size, dtype=ACTIVATIONS).normal_(std=deviation), None)
    code_deviation = 127 / 3**0.5
    scales = torch.empty(experts, outputs).uniform_(0.5, 1.5) * (deviation / code_deviation)
    return Matrices(torch.randint(-127, 128, size, dtype=torch.int8), scales)


def random_layer(shape: Shape, int8: bool) -> tuple[Matrices, Matrices]:
    return (
        random_matrices(shape.experts, 2 * shape.width, shape.hidden, int8),
        random_matrices(shape.experts, shape.hidden, shape.width, int8),
    )


def random_routing(shape: Shape, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token takes distinct experts, all equally likely."""
    logits, ids = torch.randn(tokens, shape.routed_experts).topk(shape.top_k)
    shared_id = torch.full((tokens, 1), shape.routed_experts)
    shared_weight = torch.randn(tokens, 1).sigmoid()
    return torch.cat([ids, shared_id], 1).int(), torch.cat([logits.softmax(1), shared_weight], 1)


def weighted_sum(call: Call) -> Tensor:
    """One expert at a time, in FP32, with no activation rounded."""
    total = torch.zeros(call.rows.shape)
    for expert in sorted(set(call.expert_ids.flatten().tolist())):
        tokens, slots = torch.where(call.expert_ids == expert)
        projected = call.rows[tokens].float() @ call.gate_up.dequantized(expert).T
        activated = torch.nn.functional.silu(projected[:, 0::2]) * projected[:, 1::2]
        results = activated @ call.down.dequantized(expert).T
        total[tokens] += call.expert_weights[tokens, slots, None] * results
    return total
