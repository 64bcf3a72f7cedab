"""The names, shapes and values of a model's tensors, with one tensor per expert projection."""

import itertools
import math
import re
import zlib

import ml_dtypes
import numpy as np

from synthetic.configs import EOS

# The RMS of a matrix's output for an input of RMS 1, by the first pattern that matches; otherwise
# 1. They give every block a visible share of the residual, and attention and routing clear choices.
_HEAD_GAIN = 2.5
_GAINS = {
    r"lm_head": _HEAD_GAIN,
    r"mlp\.gate\.": 2.0,
    r"down_proj": 0.45,
    r"q_proj": 1.3,
    r"o_proj": 1.3,
    r"out_proj": 0.4,
}
# Mixing halves a block's input. Attention needs a larger share for its choice of keys to show.
_QWEN4_GAINS = {
    r"o_proj": 5.0,
    r"input_mix": 2.0,
    r"block_inject": 6.0,
    r"value_proj|ple\.conv1d": 0.6,
}


def tensor_shapes(config):
    hidden, vocab = config["hidden_size"], config["vocab_size"]
    shapes = {"model.embed_tokens.weight": (vocab, hidden)} | _prefixed(
        "model.", _last_norm(config)
    )
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (vocab, hidden)
    for index in range(config["num_hidden_layers"]):
        shapes |= _prefixed(f"model.layers.{index}.", _layer(config, index))
    return shapes


def random_tensors(config):
    """Float32 arrays that BF16 holds exactly. A tensor's values depend on its name and shape."""
    tensors = _draw_each(tensor_shapes(config), config)
    head = "model.embed_tokens.weight" if config["tie_word_embeddings"] else "lm_head.weight"
    tensors[head][EOS - 1 :] *= 0.25  # keeps special tokens out of greedy output
    return tensors


def draft_head_tensors(config):
    """An MTP head, for a model whose last layer has attention."""
    hidden = config["hidden_size"]
    shapes = _last_norm(config) | {
        "pre_fc_norm_embedding.weight": (hidden,),
        "pre_fc_norm_hidden.weight": (hidden * config.get("hc_count", 1),),
    }
    if "hc_count" in config:
        shapes |= _linear("fc_embedding", hidden, hidden) | _linear("fc_hidden", hidden, hidden)
    else:
        shapes |= _linear("fc", hidden, 2 * hidden)
    shapes |= _prefixed("layers.0.", _layer(config, config["num_hidden_layers"] - 1))
    return _draw_each(_prefixed("mtp.", shapes), config)


def _draw_each(shapes, config):
    tensors = {}
    for name, shape in shapes.items():
        values = _draw(name, shape, config, np.random.default_rng(zlib.crc32(name.encode())))
        tensors[name] = values.astype(ml_dtypes.bfloat16).astype(np.float32)
    return tensors


def _prefixed(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def _linear(name, rows, columns, bias=False):
    return {f"{name}.weight": (rows, columns)} | ({f"{name}.bias": (rows,)} if bias else {})


def ngram_heads(config, layer_id):
    """The rows of each head of a layer's table: consecutive primes, over all the layers."""
    heads = (config["ngram_size"] - 1) * config["heads_per_ngram"]
    first = config["ple_layer_ids"].index(layer_id) * heads
    numbers = itertools.count(config["ngram_vocab_size_base"])
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return list(itertools.islice(primes, first, first + heads))


def _ple(config, layer_id):
    hidden, embedded = config["hidden_size"], config["ple_embed_dim"]
    width, heads = hidden * config["hc_count"], ngram_heads(config, layer_id)
    rows = -(-sum(heads) // 128) * 128
    shapes = _linear("key_proj", width, embedded) | _linear("value_proj", hidden, embedded)
    shapes |= {f"norm_{name}.weight": (width,) for name in ("key", "query", "conv")}
    shapes["conv1d.weight"] = (width, 1, config["ple_conv_kernel_size"])
    per_shard = -(-rows // config["split_ngram_parts"])
    for shard, first in enumerate(range(0, rows, per_shard)):
        name = f"ple_embedding.ngram_embedding.shard_{shard}"
        shapes |= _linear(name, min(per_shard, rows - first), embedded // len(heads))
    return _prefixed("ple.", shapes)


def _hyper_connection(config, name, injects=True):
    streams, rank = config["hc_count"], config["hc_lowrank"]
    width = streams * config["hidden_size"]
    shapes = {"hc_norm.weight": (width,)} | _linear("input_mix_weight_down", rank, width)
    shapes |= _linear("input_mix_weight_up", width, rank)
    if injects:
        shapes |= _linear("block_inject_weight", streams, width)
    return _prefixed(f"{name}.", shapes)


def _last_norm(config):
    if "hc_count" in config:
        return _hyper_connection(config, "hyper_connection_mixer", injects=False)
    return {"norm.weight": (config["hidden_size"],)}


def _block_inputs(config, index):
    if "hc_count" not in config:
        norm = (config["hidden_size"],)
        return {"input_layernorm.weight": norm, "post_attention_layernorm.weight": norm}
    shapes = _ple(config, index + 1) if index + 1 in config.get("ple_layer_ids", []) else {}
    for block in ("attn", "mlp"):
        shapes |= _hyper_connection(config, f"{block}_hyper_connection")
    return shapes


def _layer(config, index):
    if "layer_types" in config:
        recurrent = config["layer_types"][index] == "linear_attention"
    else:
        recurrent = (index + 1) % config.get("full_attention_interval", 1) != 0
    return (
        _block_inputs(config, index)
        | (_delta_net(config) if recurrent else _attention(config))
        | _prefixed("mlp.", _feed_forward(config, index))
    )


def _is_hybrid(config):
    return "linear_key_head_dim" in config


def _attention(config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_dim, bias = config.get("head_dim", hidden // heads), config.get("attention_bias")
    query, key = heads * head_dim, config["num_key_value_heads"] * head_dim
    shapes = (
        _linear("q_proj", 2 * query if _is_hybrid(config) else query, hidden, bias)
        | _linear("k_proj", key, hidden, bias)
        | _linear("v_proj", key, hidden, bias)
        | _linear("o_proj", hidden, query, bias)
    )
    if config["model_type"] == "olmoe":
        shapes |= {"q_norm.weight": (query,), "k_norm.weight": (key,)}
    elif config["model_type"].startswith("qwen"):
        shapes |= {"q_norm.weight": (head_dim,), "k_norm.weight": (head_dim,)}
    if dim := config.get("indexer_head_dim"):
        shapes |= _linear("indexer.index_qk_proj", (config["indexer_n_heads"] + 1) * dim, hidden)
        shapes |= {f"indexer.{name}_layernorm.weight": (dim,) for name in "qk"}
    return _prefixed("self_attn.", shapes)


def _delta_net(config):
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    value = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + value
    if config["model_type"] == "qwen3_next":
        inputs = {"qkvz": channels + value, "ba": 2 * heads}
    else:
        inputs = {"qkv": channels, "z": value, "a": heads, "b": heads}
    shapes = {f"in_proj_{name}.weight": (rows, hidden) for name, rows in inputs.items()} | {
        "conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (config["linear_value_head_dim"],),
        "out_proj.weight": (hidden, value),
    }
    return _prefixed("linear_attn.", shapes)


def _swiglu(hidden, width, bias=False):
    return (
        _linear("gate_proj", width, hidden, bias)
        | _linear("up_proj", width, hidden, bias)
        | _linear("down_proj", hidden, width, bias)
    )


def _feed_forward(config, index):
    hidden = config["hidden_size"]
    experts = config.get("num_experts", config.get("num_local_experts"))
    if (
        not experts
        or index in config.get("mlp_only_layers", [])
        or (index + 1) % config.get("decoder_sparse_step", 1) != 0
    ):
        return _swiglu(hidden, config["intermediate_size"], config.get("mlp_bias"))
    shapes = _linear("gate", experts, hidden)
    width = config.get("moe_intermediate_size", config["intermediate_size"])
    for expert in range(experts):
        shapes |= _prefixed(f"experts.{expert}.", _swiglu(hidden, width))
    if shared_width := config.get("shared_expert_intermediate_size"):
        shapes |= _prefixed("shared_expert.", _swiglu(hidden, shared_width))
        shapes |= _linear("shared_expert_gate", 1, hidden)
    return shapes


def _draw(name, shape, config, rng):
    noise = rng.standard_normal(shape)
    if name.endswith("A_log"):  # with dt_bias: memories from a few tokens to a few hundred
        return rng.permutation(np.linspace(math.log(0.03), math.log(2.0), shape[0]))
    if name.endswith("dt_bias"):
        return rng.uniform(-3.0, -1.0, shape)
    if name.endswith(".bias"):
        return 0.3 * noise
    if ".indexer." in name and name.endswith("norm.weight"):
        return 0.7 * noise
    if name.endswith("norm.weight"):
        scale = 1.0 + 0.25 * noise
        if name == "model.norm.weight" and config["tie_word_embeddings"]:
            # Mixed signs, or each token would predict itself.
            scale *= rng.choice([-1.0, 1.0], shape) * _HEAD_GAIN / math.sqrt(shape[0])
        zero_centred = _is_hybrid(config) and "linear_attn" not in name
        return scale - 1.0 if zero_centred else scale
    if "ple.norm_" in name:
        return 0.25 * noise
    if name.endswith("embed_tokens.weight") or "ngram_embedding" in name:
        return noise
    gains = _GAINS | _QWEN4_GAINS if "hc_count" in config else _GAINS
    gain = next((gain for pattern, gain in gains.items() if re.search(pattern, name)), 1.0)
    # Uneven rows make a misplaced scale visible.
    rows = np.exp(0.2 * rng.standard_normal(shape[:1] + (1,) * (len(shape) - 1)))
    return noise * rows * gain / math.sqrt(math.prod(shape[1:]))
