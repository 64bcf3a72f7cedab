"""Ranks that share each sequence give the bits of one rank, each from its own share."""

from dataclasses import replace

import numpy as np
import pytest

from accuracy import random_tokens
from sluice import LLM, PlanError, SamplingParams
from sluice.locate import plan_model
from synthetic.configs import MODEL_TYPES, tiny_config
from synthetic.formats import FORMATS, PROJECTIONS, write_in_format
from synthetic.gguf_models import Type, write_gguf
from synthetic.gguf_models import random_tensors as random_gguf_tensors
from synthetic.weights import random_tensors
from test_ranks import PROMPTS

# Every setting that reads the whole vocabulary.
SAMPLED = [
    SamplingParams(max_tokens=6, ignore_eos=True, logprobs=3, seed=1, **settings)
    for settings in (
        {"temperature": 2.0, "top_p": 0.9},
        {"temperature": 2.0, "top_k": 5, "frequency_penalty": 0.5},
        {"temperature": 0, "prompt_logprobs": 1},
        {"temperature": 1.0, "min_p": 0.01, "logit_bias": {3: 2, 250: 2}},
        {"temperature": 2.0},
    )
]


def results(model, **options):
    with LLM(model, threads=1, max_num_batched_tokens=50, **options) as llm:
        return llm.generate(PROMPTS, SAMPLED), llm.logits(random_tokens(9)).view(np.uint32).tolist()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_model_type(make_model, model_type):
    folder = make_model(tiny_config(model_type))
    expected = results(folder)
    for tp_size in (2, 5):
        assert results(folder, tp_size=tp_size) == expected, tp_size


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
        {"model_type": "qwen3", "tie_word_embeddings": True},
        {"model_type": "granitemoe", "residual_multiplier": 0.22, "embedding_multiplier": 12},
        {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_value_heads": 3},
    ],
    ids=["biases", "tied head", "scaled branches", "ranks with no head"],
)
def test_unusual_layers(make_model, settings):
    folder = make_model(tiny_config(**settings))
    assert results(folder, tp_size=4) == results(folder)


@pytest.mark.parametrize("name", ["block fp8", "awq", "w4a16", "nvfp4"])
def test_a_cut_may_fall_inside_a_block_of_scales(tmp_path, name):
    config = tiny_config(
        hidden_size=256,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        head_dim=128,
        linear_value_head_dim=128,
        linear_key_head_dim=16,
        num_experts=4,
        moe_intermediate_size=128,
        shared_expert_intermediate_size=128,
    )
    form = replace(FORMATS[name], pattern=PROJECTIONS)
    write_in_format(tmp_path, config, random_tensors(config), form)
    assert results(tmp_path, tp_size=3) == results(tmp_path)


def test_a_gguf_file(tmp_path):
    file = write_gguf(tmp_path / "tiny.gguf", random_gguf_tensors(Type.Q4_K))
    assert results(file, tp_size=3) == results(file)


def test_the_ranks_of_the_35b_hold_little_twice(test_data, tmp_path):
    (tmp_path / "config.json").symlink_to(test_data / "published/configs/Qwen3.5-35B-A3B.json")
    limits = {"quantize": "w8a8", "max_model_len": 4096, "max_num_seqs": 8, "device": "ascend:a5"}
    one, two, eight = (plan_model(tmp_path, limits | {"tp_size": n})["memory"] for n in (1, 2, 8))
    assert one["weight_bytes"] < 2 * two["weight_bytes"] < 1.01 * one["weight_bytes"]
    assert 8 * eight["weight_bytes"] < 1.02 * one["weight_bytes"]
    assert one["state_bytes"] == 2 * two["state_bytes"] == 8 * eight["state_bytes"]
    # It has two KV heads.
    assert one["kv_cache_bytes"] == 2 * two["kv_cache_bytes"] == 2 * eight["kv_cache_bytes"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp_size": 0}, "tp_size is 0; on cpu it must be from 1 to 64"),
        ({"tp_size": 2, "ep_size": 3}, "tp_size is 2, and must divide the number of ranks, 3"),
        ({"tp_size": 46}, "a matrix of only 45 outputs"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(PlanError, match=message):
        LLM(model, **options)


def test_the_flag_has_vllms_names_and_sets_the_ranks(cli, model):
    for flag in ("--tensor-parallel-size", "-tp"):
        plan = cli("plan", model, flag, 3, "--json").stdout
        assert '"ep_size": 3' in plan
        assert '"tp_size": 3' in plan
