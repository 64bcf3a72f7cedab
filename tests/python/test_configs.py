"""A setting of config.json or hf_overrides is obeyed or refused, wherever it is written."""

import json
import shutil

import numpy as np
import pytest

from accuracy import random_tokens
from sluice import LLM, CheckpointError
from sluice.locate import plan_model
from synthetic.configs import CONTEXT, tiny_config
from synthetic.storage import Layout, edit_json, write_json

ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.7}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": CONTEXT}
OLDER_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": CONTEXT}


def config_with(**settings):
    small = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return tiny_config(**small | {"num_experts": 5, "rope_parameters": ROPE} | settings)


def logits_of(folder, **options):
    with LLM(folder, **options) as llm:
        return llm.logits(random_tokens(40))


@pytest.fixture(scope="module")
def plain(make_model):
    return {nested: make_model(config_with(), Layout(nested=nested)) for nested in (False, True)}


@pytest.fixture(scope="module")
def with_yarn(make_model, plain):
    logits = logits_of(make_model(config_with(rope_parameters=ROPE | YARN)))
    assert not np.array_equal(logits, logits_of(plain[False]))
    return logits


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "overrides",
    [
        {"text_config": {"rope_parameters": ROPE | YARN | {"mrope_interleaved": True}}},
        {"text_config": {"rope_parameters": YARN}},
        {"text_config": {"rope_scaling": OLDER_YARN}},
        {"rope_scaling": YARN},
        {"rope_parameters": OLDER_YARN},
    ],
    ids=range(5),
)
def test_yarn_from_overrides(plain, with_yarn, nested, overrides):
    with LLM(plain[nested], hf_overrides=overrides, max_model_len=3 * CONTEXT) as llm:
        np.testing.assert_array_equal(llm.logits(random_tokens(40)), with_yarn)


def test_workers_get_the_overrides(plain, with_yarn):
    logits = logits_of(plain[True], hf_overrides={"rope_scaling": YARN}, ep_size=2)
    np.testing.assert_array_equal(logits, with_yarn)


@pytest.mark.parametrize(
    ("overrides", "settings"),
    [
        ({"num_experts_per_tok": 2}, {"num_experts_per_tok": 2}),
        ({"text_config": {"rms_norm_eps": 0.1}}, {"rms_norm_eps": 0.1}),
        ({"rope_theta": 50.0}, {"rope_parameters": ROPE | {"rope_theta": 50.0}}),
    ],
)
def test_an_override_is_the_same_as_an_edit(make_model, plain, overrides, settings):
    expected = logits_of(make_model(config_with(**settings)))
    np.testing.assert_array_equal(logits_of(plain[True], hf_overrides=overrides), expected)


def test_a_bad_override_is_named(plain, cli):
    with pytest.raises(CheckpointError, match=r"hf_overrides.*hidden_act"):
        plan_model(plain[True], {"hf_overrides": {"hidden_act": "gelu"}})
    for source in ([plain[True]], ["--shape", "qwen3.5-35b-a3b"]):
        result = cli("bench", *source, "--hf-overrides", '{"hidden_act": "gelu"}')
        assert (result.returncode, "hidden_act" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": {"full_attention": ROPE | YARN, "linear_attention": None}},
        {"rope_parameters": ROPE | YARN, "rope_scaling": {}},
        {
            "rope_parameters": ROPE | YARN | {"original_max_position_embeddings": 7},
            "original_max_position_embeddings": CONTEXT,
        },
        {"rope_parameters": ROPE | YARN, "layer_types": ["mamba", "attention"]},
    ],
    ids=["by layer type", "empty rope_scaling", "trained context beside it", "older layer types"],
)
def test_other_forms_that_transformers_reads(plain, with_yarn, tmp_path, settings):
    folder = shutil.copytree(plain[False], tmp_path / "model")
    edit_json(folder / "config.json", **settings)
    np.testing.assert_array_equal(logits_of(folder), with_yarn)


@pytest.mark.parametrize(
    "setting",
    [
        {"rope_scaling": YARN},
        {"rope_parameters": ROPE | YARN},
        {"rope_theta": 1e6},
        {"partial_rotary_factor": 1.0},
        {"num_experts_per_tok": 2},
        {"rms_norm_eps": 1e-5},
        {"max_position_embeddings": 4 * CONTEXT},
        {"hidden_act": "gelu"},
        {"use_sliding_window": True},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_beside_text_config_is_refused(plain, tmp_path, setting):
    write_json(tmp_path / "config.json", json.loads((plain[True] / "config.json").read_bytes()))
    edit_json(tmp_path / "config.json", **setting)
    with pytest.raises(CheckpointError, match=f"{next(iter(setting))} is .*belongs in text_config"):
        plan_model(tmp_path, {})


def test_copies_beside_text_config_are_harmless(plain, tmp_path):
    folder = shutil.copytree(plain[True], tmp_path / "model")
    copies = {"hidden_size": 198, "rope_theta": 500.0, "rope_parameters": ROPE}
    edit_json(folder / "config.json", **copies, rope_scaling=None, attention_bias=False)
    np.testing.assert_array_equal(logits_of(folder), logits_of(plain[True]))
    assert plan_model(folder, {"hf_overrides": {"text_config": {"rope_scaling": YARN}}})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rope_parameters": ROPE | {"type": "yarn", "factor": 4.0}}, "rope_type says otherwise"),
        ({"rope_parameters": {"factor": 4.0}}, "needs a rope_type"),
        ({"rope_parameters": ROPE | YARN | {"attn_factor": 0.9}}, "attn_factor"),
        ({"routed_scaling_factor": 2.5}, "routed_scaling_factor"),
        ({"scoring_func": "sigmoid"}, "scoring_func"),
        ({"embedding_multiplier": 12}, "embedding_multiplier"),
        ({"clip_qkv": 8.0}, "clip_qkv"),
    ],
)
def test_a_setting_that_would_be_skipped_is_refused(tmp_path, settings, cause):
    write_json(tmp_path / "config.json", config_with(**settings))
    with pytest.raises(CheckpointError, match=cause):
        plan_model(tmp_path, {})
