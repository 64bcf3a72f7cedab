"""A config for each model type. No size is a multiple of 4, so every kernel meets its tail."""

VOCAB_SIZE = 311
EOS = 301  # what the configs name; the tokenizer has another
CONTEXT = 509

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 198,
    "intermediate_size": 107,
    "num_hidden_layers": 4,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": CONTEXT,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS,
}
_QWEN = _COMMON | {"head_dim": 26}
_QWEN_EXPERTS = {"num_experts": 19, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 45}
# Key and value heads differ in number and in size, which shows a wrong order or a transposed state.
_HYBRID = _QWEN | {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 9,
    "linear_key_head_dim": 19,
    "linear_value_head_dim": 13,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": _COMMON["rope_parameters"] | {"partial_rotary_factor": 0.25},
}
_QWEN3_5 = _HYBRID | {
    "rope_parameters": _HYBRID["rope_parameters"]
    | {"mrope_section": [1, 1, 1], "mrope_interleaved": True}
}

_FIELDS = {
    "qwen3_5_moe": _QWEN3_5 | _QWEN_EXPERTS | _SHARED_EXPERT,
    "qwen3_5": _QWEN3_5,
    "qwen3_next": _HYBRID | _QWEN_EXPERTS | _SHARED_EXPERT,
    "qwen3_moe": _QWEN | _QWEN_EXPERTS,
    "qwen3": _QWEN,
    "granitemoe": _COMMON
    | {"num_local_experts": 19, "num_experts_per_tok": 3, "attention_multiplier": 0.2},
    "olmoe": _COMMON | {"num_experts": 19, "num_experts_per_tok": 3},
    "llama": _COMMON,
}
MODEL_TYPES = list(_FIELDS)

_QWEN4 = _QWEN3_5 | {
    "output_gate_type": "sigmoid",
    "hc_count": 3,
    "hc_lowrank": 21,
    "indexer_n_heads": 3,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 22,
    "indexer_budget": 80,
    "indexer_compress_ratio": 4,
}
_QWEN4_MOE = (_QWEN4 | _QWEN_EXPERTS | _SHARED_EXPERT) | {
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 42,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 500,
    "split_ngram_parts": 3,
}
# Only the CPU runs these.
QWEN4_TYPES = ["qwen4_exp", "qwen4_moe", "qwen4"]
_FIELDS |= {"qwen4_exp": _QWEN4_MOE, "qwen4_moe": _QWEN4_MOE, "qwen4": _QWEN4}


def tiny_config(model_type="qwen3_5_moe", **settings):
    """A flat config.json. A setting of None leaves its field out."""
    flat_type = f"{model_type}_text" if model_type.startswith(("qwen3_5", "qwen4")) else model_type
    config = {"model_type": flat_type} | _FIELDS[model_type] | settings
    return {name: value for name, value in config.items() if settings.get(name, 0) is not None}
