"""Writes qwen3_5_moe/: a random checkpoint in the published layout, with transformers' outputs.

make setup setup-reference
PYTHONPATH=tests/python .venv/bin/python tests/data/make_checkpoint.py
"""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from accuracy import random_tokens
from reference import reference_model
from synthetic.configs import tiny_config
from synthetic.storage import Layout, write_model
from synthetic.weights import random_tensors

FOLDER = Path(__file__).parent / "qwen3_5_moe"
EXPECTED = "expected/outputs.safetensors"

CONFIG = tiny_config(
    hidden_size=62,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=24,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    num_experts=5,
    moe_intermediate_size=13,
    shared_expert_intermediate_size=17,
)
# The seed of each prompt, by its length: the first whose greedy choices are all clear.
SEEDS = {2: 8, 35: 2, 99: 7}
GREEDY_TOKENS = 12
MIN_MARGIN = 0.25  # between the two best logits, so that rounding to BF16 changes no choice


def greedy_outputs(forward, prompt):
    """The greedy tokens, and the logits after every token but the last of them."""
    tokens = list(prompt)
    for _ in range(GREEDY_TOKENS):
        logits = forward(tokens)
        second, best = np.sort(logits[-1])[-2:]
        assert best - second >= MIN_MARGIN, "a near tie; choose another seed"
        tokens.append(int(logits[-1].argmax()))
    return {"prompt": np.array(prompt), "greedy": np.array(tokens[len(prompt) :]), "logits": logits}


def write_checkpoint(folder):
    (folder / EXPECTED).parent.mkdir(parents=True, exist_ok=True)
    write_model(folder, CONFIG, random_tensors(CONFIG), Layout(nested=True, stacked=True, shards=2))
    forward, outputs = reference_model(folder), {}
    for length, seed in SEEDS.items():
        case = greedy_outputs(forward, random_tokens(length, seed))
        outputs |= {f"{length}.{name}": values for name, values in case.items()}
    save_file(outputs, folder / EXPECTED)


if __name__ == "__main__":
    write_checkpoint(FOLDER)
