"""Tiny GGUF files with random weights of any type, written and dequantised by the gguf package."""

import json
import math
import zlib
from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from synthetic.text import CHAT_TEMPLATE, END_OF_TURN, byte_level_tokenizer

QUANTIZED_TYPES = [kind for kind in gguf.quants._type_traits if gguf.GGML_QUANT_SIZES[kind][0] > 1]
VOCAB_SIZE, HIDDEN, EXPERTS = 1024, 256, 3

SETTINGS = {
    "block_count": 2,
    "context_length": 2048,
    "embedding_length": HIDDEN,
    "attention.head_count": 4,
    "attention.head_count_kv": 1,
    "attention.key_length": 64,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.dimension_count": 16,
    "rope.freq_base": 1e4,
    "expert_count": EXPERTS,
    "expert_used_count": EXPERTS,  # so that no rounding changes a route
    "expert_feed_forward_length": HIDDEN,
    "expert_shared_feed_forward_length": HIDDEN,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 16,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 512,
}
_MOE = {
    "attn_norm.weight": (HIDDEN,),
    "post_attention_norm.weight": (HIDDEN,),
    "ffn_gate_inp.weight": (EXPERTS, HIDDEN),
    "ffn_gate_inp_shexp.weight": (HIDDEN,),
    **{f"ffn_{part}_exps.weight": (EXPERTS, HIDDEN, HIDDEN) for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp.weight": (HIDDEN, HIDDEN) for part in ("gate", "up", "down")},
}
_DELTA_NET = {
    "attn_qkv.weight": (576, HIDDEN),
    "attn_gate.weight": (512, HIDDEN),
    "ssm_conv1d.weight": (576, 4),
    "ssm_dt.bias": (4,),
    "ssm_a": (4,),
    "ssm_beta.weight": (4, HIDDEN),
    "ssm_alpha.weight": (4, HIDDEN),
    "ssm_norm.weight": (128,),
    "ssm_out.weight": (HIDDEN, 512),
}
_ATTENTION = {
    "attn_q.weight": (512, HIDDEN),
    "attn_k.weight": (64, HIDDEN),
    "attn_v.weight": (64, HIDDEN),
    "attn_output.weight": (HIDDEN, 256),
    "attn_q_norm.weight": (64,),
    "attn_k_norm.weight": (64,),
}
SHAPES = {
    "token_embd.weight": (VOCAB_SIZE, HIDDEN),
    **{f"blk.0.{name}": shape for name, shape in (_DELTA_NET | _MOE).items()},
    **{f"blk.1.{name}": shape for name, shape in (_ATTENTION | _MOE).items()},
    "output_norm.weight": (HIDDEN,),
    "output.weight": (VOCAB_SIZE, HIDDEN),
}
MATRICES = [n for n, s in SHAPES.items() if len(s) > 1 and "conv" not in n and "_inp" not in n]


@cache
def _usable_blocks(kind):
    """Random bytes, of which those blocks are kept whose values are of a weight's size."""
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.random.default_rng(kind).integers(256, size=(30000, size), dtype=np.uint8)
    if kind == Type.NVFP4:  # too few would have four small scales
        blocks[:, :4] %= 16
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, kind)
        rms = np.sqrt(np.mean(values**2, axis=1))
        return blocks[(rms > 0.02) & (rms < 0.09)]


def random_tensors(kind=Type.F32, quantized=MATRICES):
    """By name: the array to store, and its type."""
    tensors = {}
    for name, shape in SHAPES.items():
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        if kind != Type.F32 and name in quantized:
            count = math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0]
            tensors[name] = rng.choice(_usable_blocks(kind), count).reshape(*shape[:-1], -1), kind
            continue
        values = rng.standard_normal(shape, np.float32) / math.sqrt(shape[-1])
        mean = 1 if "norm" in name else 0
        tensors[name] = -abs(values) if name.endswith("ssm_a") else values + mean, Type.F32
    return tensors


def dequantized(tensors):
    return {name: (gguf.dequantize(*tensor), Type.F32) for name, tensor in tensors.items()}


def tokenizer_metadata():
    saved = json.loads(byte_level_tokenizer().to_str())
    tokens = [f"[PAD{index}]" for index in range(VOCAB_SIZE)]
    types = [gguf.TokenType.UNUSED] * VOCAB_SIZE
    for token, index in saved["model"]["vocab"].items():
        tokens[index], types[index] = token, gguf.TokenType.NORMAL
    for added in saved["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = gguf.TokenType["CONTROL" if added["special"] else "USER_DEFINED"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": list(map(int, types)),
        "tokenizer.ggml.merges": list(map(" ".join, saved["model"]["merges"])),
        "tokenizer.ggml.eos_token_id": END_OF_TURN,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def write_gguf(path, tensors=None, changes=None, *, architecture="qwen35moe", **writer_options):
    """A change of None leaves its key out. Returns the path of the first part."""
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    metadata = {f"{architecture}.{key}": value for key, value in SETTINGS.items()}
    for key, value in (metadata | tokenizer_metadata() | (changes or {})).items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (array, kind) in (tensors or random_tensors()).items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
