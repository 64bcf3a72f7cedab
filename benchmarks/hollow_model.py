"""Writes a checkpoint of Qwen3.5-35B-A3B's size in any stored format, for `sluice bench`.

    python benchmarks/hollow_model.py gptq /tmp/hollow --layers 8

The embedding and the routers are random, so tokens spread over the experts. Everything else is
zero but for its first byte, since sluice refuses a tensor of zeros as damaged. That takes the same
time and memory to run, and little room in a sparse file. Block FP8 covers every projection and the
4-bit formats only the routed experts, as in the published checkpoints.
"""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

HIDDEN, VOCABULARY, EXPERTS, WIDTH = 2048, 248320, 256, 512
CONFIG = {
    "model_type": "qwen3_5_moe_text",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "max_position_embeddings": 262144,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": WIDTH,
    "shared_expert_intermediate_size": WIDTH,
}
ELEMENT_BYTES = {"U8": 1, "F8_E4M3": 1, "BF16": 2, "F16": 2, "I32": 4}

Shapes = dict[str, tuple[int, ...]]
Tensors = dict[str, tuple[str, tuple[int, ...]]]

# The tensors of a matrix with n outputs and k inputs, by suffix.
FORMATS: dict[str, Callable[[int, int], Tensors]] = {
    "bf16": lambda n, k: {"weight": ("BF16", (n, k))},
    "fp8": lambda n, k: {
        "weight": ("F8_E4M3", (n, k)),
        "weight_scale_inv": ("BF16", (n // 128, k // 128)),
    },
    "gptq": lambda n, k: {"qweight": ("I32", (k // 8, n)), "scales": ("F16", (k // 128, n))},
    "mxfp4": lambda n, k: {
        "weight_packed": ("U8", (n, k // 2)),
        "weight_scale": ("U8", (n, k // 32)),
    },
}

ATTENTION: Shapes = {
    "self_attn.q_proj.weight": (8192, HIDDEN),
    "self_attn.k_proj.weight": (512, HIDDEN),
    "self_attn.v_proj.weight": (512, HIDDEN),
    "self_attn.o_proj.weight": (HIDDEN, 4096),
    "self_attn.q_norm.weight": (256,),
    "self_attn.k_norm.weight": (256,),
}
DELTA_NET: Shapes = {
    "linear_attn.in_proj_qkv.weight": (8192, HIDDEN),
    "linear_attn.in_proj_z.weight": (4096, HIDDEN),
    "linear_attn.in_proj_a.weight": (32, HIDDEN),
    "linear_attn.in_proj_b.weight": (32, HIDDEN),
    "linear_attn.out_proj.weight": (HIDDEN, 4096),
    "linear_attn.conv1d.weight": (8192, 1, 4),
    "linear_attn.A_log": (32,),
    "linear_attn.dt_bias": (32,),
    "linear_attn.norm.weight": (128,),
}
EVERY_LAYER: Shapes = {
    "input_layernorm.weight": (HIDDEN,),
    "post_attention_layernorm.weight": (HIDDEN,),
    "mlp.gate.weight": (EXPERTS, HIDDEN),
    "mlp.shared_expert_gate.weight": (1, HIDDEN),
} | {
    f"mlp.{expert}.{part}_proj.weight": (HIDDEN, WIDTH) if part == "down" else (WIDTH, HIDDEN)
    for expert in ["shared_expert", *(f"experts.{index}" for index in range(EXPERTS))]
    for part in ("gate", "up", "down")
}


def tensors_of(form: str, layers: int) -> Tensors:
    tensors: Tensors = {
        "model.embed_tokens.weight": ("BF16", (VOCABULARY, HIDDEN)),
        "model.norm.weight": ("BF16", (HIDDEN,)),
        "lm_head.weight": ("BF16", (VOCABULARY, HIDDEN)),
    }
    for layer in range(layers):
        for name, shape in ((ATTENTION if layer % 4 == 3 else DELTA_NET) | EVERY_LAYER).items():
            path = f"model.layers.{layer}.{name}"
            if ".experts." in name or (form == "fp8" and "_proj" in name and shape[0] >= 128):
                parts = FORMATS[form](*shape).items()
                tensors |= {path.removesuffix("weight") + suffix: part for suffix, part in parts}
            else:
                tensors[path] = ("BF16", shape)
    return tensors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=FORMATS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, default=40)
    arguments = parser.parse_args()

    header: dict[str, dict[str, Any]] = {}
    random, end = [], 0
    for name, (dtype, shape) in tensors_of(arguments.format, arguments.layers).items():
        start, end = end, end + ELEMENT_BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        if name.endswith(("embed_tokens.weight", "mlp.gate.weight")):
            random.append((start, end))

    arguments.out.mkdir()
    config = CONFIG | {"num_hidden_layers": arguments.layers}
    (arguments.out / "config.json").write_text(json.dumps(config))
    text = json.dumps(header).encode()
    floats = np.random.default_rng(0).standard_normal(4096 * HIDDEN, np.float32) / 32
    noise = (floats.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    with (arguments.out / "model.safetensors").open("wb") as file:
        data = file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(data + end)
        for entry in header.values():
            file.seek(data + entry["data_offsets"][0])
            file.write(b"\x01")
        for start, stop in random:
            file.seek(data + start)
            for offset in range(start, stop, len(noise)):
                file.write(noise[: stop - offset])


if __name__ == "__main__":
    main()
