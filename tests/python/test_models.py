"""Every model type, setting and storage format, against transformers."""

from functools import cache

import numpy as np
import pytest

from accuracy import BF16_LIMIT, PROMPTS, W8A8_LIMIT, distance
from reference import reference_logits
from sluice import LLM
from synthetic.configs import MODEL_TYPES, tiny_config
from synthetic.storage import COMPRESSED_TENSORS, MODELSLIM, Layout, dequantized
from synthetic.weights import random_tensors


def rope(rope_type, **fields):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 10000.0} | fields}


LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}

SETTINGS = {
    "qwen3_5_moe tied": {"tie_word_embeddings": True},
    "qwen3_5_moe attention_bias": {"attention_bias": True},
    "qwen3_5_moe interval": {"layer_types": None, "full_attention_interval": 3},
    "qwen3_5_moe yarn": rope("yarn", partial_rotary_factor=0.7, mrope_section=[3, 3, 3], **YARN),
    "qwen3_5 tied": {"tie_word_embeddings": True},
    "qwen3_5 conv_kernel": {"linear_conv_kernel_dim": 3},
    "qwen3_5 eps": {"rms_norm_eps": 0.01},
    "qwen3_next norm_topk_prob": {"norm_topk_prob": False},
    "qwen3_next mlp_only_layers": {"mlp_only_layers": [0, 3]},
    "qwen3_next decoder_sparse_step": {"decoder_sparse_step": 2},
    "qwen3_moe norm_topk_prob": {"norm_topk_prob": True},
    "qwen3_moe mlp_only_layers": {"mlp_only_layers": [1]},
    "qwen3_moe decoder_sparse_step": {"decoder_sparse_step": 3},
    "qwen3_moe one_expert": {"num_experts_per_tok": 1},
    "qwen3 tied": {"tie_word_embeddings": True},
    "qwen3 attention_bias": {"attention_bias": True},
    "qwen3 yarn": rope("yarn", **YARN),
    "granitemoe tied": {"tie_word_embeddings": True},
    "granitemoe attention_bias": {"attention_bias": True},
    "granitemoe attention_multiplier": {"attention_multiplier": 0.07},
    "granitemoe embedding_multiplier": {"embedding_multiplier": 3.0},
    "granitemoe residual_multiplier": {"residual_multiplier": 0.4},
    "granitemoe logits_scaling": {"logits_scaling": 1.7},
    "olmoe clip_qkv": {"clip_qkv": 0.9},
    "olmoe norm_topk_prob": {"norm_topk_prob": True},
    "olmoe attention_bias": {"attention_bias": True},
    "llama tied": {"tie_word_embeddings": True},
    "llama attention_bias": {"attention_bias": True},
    "llama mlp_bias": {"mlp_bias": True},
    "llama head_dim": {"head_dim": 34},
    "llama one_kv_head": {"num_key_value_heads": 1},
    "llama theta": rope("default", rope_theta=50.0),
    "llama linear": rope("linear", factor=3.0),
    "llama llama3": rope("llama3", **LLAMA3),
    "llama yarn_tuned": rope("yarn", beta_fast=8, beta_slow=2, truncate=False, **YARN),
    "llama yarn_attention_factor": rope("yarn", attention_factor=0.8, **YARN),
    "llama yarn_mscale": rope("yarn", mscale=1.0, mscale_all_dim=3.0, **YARN),
    "llama rope_scaling": {
        "rope_parameters": None,
        "rope_theta": 500.0,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
}

LAYOUTS = {
    "f16": Layout("f16", shards=2),
    "f32": Layout("f32", stacked=True),
    "as published": Layout(stacked=True, nested=True, shards=3),
    "modelslim": MODELSLIM,
    "compressed-tensors": COMPRESSED_TENSORS,
    "int8 head and embedding": Layout(exporter="modelslim", int8=r"lm_head|embed_tokens"),
    "int8 and float within one fused matrix": Layout(
        exporter="compressed-tensors", int8=r"k_proj|in_proj_z|in_proj_a|shared_expert\.up_proj"
    ),
    "int8 and float within one layer's experts": Layout(
        exporter="modelslim", int8=r"layers\.0.*experts|experts\.[12]\.|experts\.4\.(gate|down)"
    ),
}
# What quantize="w8a8" converts.
LARGE_MATRICES = Layout(exporter="modelslim", int8=r"_proj(?!_a|_b)|lm_head|embed_tokens")


def logits_of(folder, **options):
    with LLM(folder, **options) as llm:
        return [llm.logits(prompt) for prompt in PROMPTS]


def config_of(name):
    """By model type, or by a key of SETTINGS."""
    return tiny_config(name.split()[0], **SETTINGS.get(name, {}))


@pytest.fixture(scope="module")
def stored(make_model):
    return cache(lambda name, layout=None: make_model(config_of(name), layout))


@pytest.fixture(scope="module")
def expected(make_model, stored):
    """transformers' logits. It is given INT8 weights as the floats that they stand for."""

    @cache
    def compute(name, layout=None):
        if not (layout and layout.exporter):
            return reference_logits(stored(name, layout))
        tensors = dequantized(random_tensors(config_of(name)), layout)
        return reference_logits(make_model(config_of(name), Layout("f32"), tensors=tensors))

    return compute


# These change only the rotary frequencies or which layer is of which kind, and so reach no kernel
# in a way that the other cases do not.
SAME_KERNELS = [
    name
    for name, settings in SETTINGS.items()
    if (name.startswith("llama") and "rope_parameters" in settings)
    or settings.keys() & {"mlp_only_layers", "decoder_sparse_step", "full_attention_interval"}
]


@pytest.mark.parametrize("name", [n for n in [*MODEL_TYPES, *SETTINGS] if n not in SAME_KERNELS])
def test_matches_transformers(stored, expected, name, isa):
    assert distance(logits_of(stored(name)), expected(name)).within(BF16_LIMIT)


@pytest.mark.parametrize("name", SAME_KERNELS)
def test_matches_transformers_on_one_instruction_set(stored, expected, name):
    assert distance(logits_of(stored(name)), expected(name)).within(BF16_LIMIT)


@pytest.mark.parametrize("name", SETTINGS)
def test_ignoring_the_setting_would_be_noticed(expected, name):
    without = expected(name.split()[0])
    assert distance(without, expected(name)).relative_l2 > 2 * BF16_LIMIT.relative_l2


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_storage_format_matches_transformers(stored, expected, layout, isa):
    actual = logits_of(stored("qwen3_5_moe", layout))
    limit = W8A8_LIMIT if layout.exporter else BF16_LIMIT
    assert distance(actual, expected("qwen3_5_moe", layout)).within(limit)


@pytest.mark.parametrize("name", ["qwen3_next", "olmoe attention_bias", "llama mlp_bias"])
def test_int8_relatives_match_transformers(stored, expected, name, isa):
    layout = Layout(exporter="compressed-tensors", int8="_proj")
    assert distance(logits_of(stored(name, layout)), expected(name, layout)).within(W8A8_LIMIT)


@pytest.mark.parametrize("name", [*MODEL_TYPES, "qwen3_5 tied", "llama mlp_bias"])
def test_quantizing_on_load_matches_transformers(stored, expected, name, isa):
    actual = logits_of(stored(name), quantize="w8a8")
    assert distance(actual, expected(name, LARGE_MATRICES)).within(W8A8_LIMIT)


def test_quantizing_on_load_equals_an_int8_export(stored):
    converted = logits_of(stored("qwen3_5_moe"), quantize="w8a8")
    exported = logits_of(stored("qwen3_5_moe", LARGE_MATRICES))
    np.testing.assert_array_equal(np.concatenate(converted), np.concatenate(exported))


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_5 tied"])
def test_names_and_shards_do_not_change_a_bit(stored, name):
    plain = logits_of(stored(name))
    published = logits_of(stored(name, LAYOUTS["as published"]))
    np.testing.assert_array_equal(np.concatenate(published), np.concatenate(plain))
