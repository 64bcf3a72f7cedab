"""Runs a Qwen3.5 MoE model in transformers, with sluice's operator in place of each MoE block.

Usage: python transformers_block.py MODEL [PROMPT]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeSparseMoeBlock

from sluice.moe import Ffn, Group


class SluiceMoeBlock(torch.nn.Module):
    """Keeps the block's router and its shared expert's gate, and hands the experts to sluice."""

    def __init__(self, block, group):
        super().__init__()
        self.gate = block.gate
        self.shared_expert_gate = block.shared_expert_gate
        gate, up = block.experts.gate_up_proj.chunk(2, dim=1)
        shared = block.shared_expert
        self.experts = group.pack(
            Ffn(gate, up, block.experts.down_proj),
            top_k=block.gate.top_k,
            shared=Ffn(shared.gate_proj.weight, shared.up_proj.weight, shared.down_proj.weight),
        )

    def forward(self, hidden):
        tokens = hidden.flatten(0, -2)
        _, weights, expert_ids = self.gate(tokens)
        shared_weights = self.shared_expert_gate(tokens).sigmoid().squeeze(-1)
        result = self.experts(tokens, expert_ids, weights, shared_weights)
        return torch.from_numpy(result).to(hidden.dtype).view_as(hidden)


def replace_moe_blocks(model, group):
    for layer in model.model.layers:
        if isinstance(layer.mlp, Qwen3_5MoeSparseMoeBlock):
            layer.mlp = SluiceMoeBlock(layer.mlp, group)


def main(folder, prompt="A sluice is"):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with Group(quantize="w8a8") as group:
        replace_moe_blocks(model, group)
        tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=20)
    print(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
