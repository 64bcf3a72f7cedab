"""FP8, 4-bit and static checkpoints: their results, their plans and their faults."""

import json
import re
import shutil
from functools import cache

import numpy as np
import pytest

from accuracy import BF16_LIMIT, W8A8_LIMIT, distance, random_tokens
from reference import reference_logits
from sluice import LLM, CheckpointError, PlanError
from sluice.locate import plan_model
from synthetic.configs import tiny_config
from synthetic.formats import E4M3, EXPERTS, FORMATS, compressed, write_in_format
from synthetic.storage import Layout, edit_json, write_json
from synthetic.weights import random_tensors

# As GPTQ needs, the experts' sides are multiples of 8; but every group and block has a tail.
CONFIG = tiny_config(
    hidden_size=200,
    moe_intermediate_size=136,
    num_experts=5,
    num_hidden_layers=2,
    layer_types=["linear_attention", "full_attention"],
)
TENSORS = random_tensors(CONFIG)
PROMPTS = [random_tokens(1), random_tokens(260)]
EXPERT = "model.language_model.layers.1.mlp.experts.3.up_proj."


def logits_of(folder, **options):
    with LLM(folder, **options) as llm:
        return [llm.logits(prompt) for prompt in PROMPTS]


def plan_of(folder, **options):
    return plan_model(folder, options)


def experts_of(plan):
    [module] = [module for module in plan["modules"] if module["role"] == "experts"]
    return module


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """By format: the folder, and the floats that it stands for."""

    @cache
    def write(name):
        folder = tmp_path_factory.mktemp("format")
        return folder, write_in_format(folder, CONFIG, TENSORS, FORMATS[name])

    return write


@pytest.fixture(scope="module")
def expected(make_model, written):
    return cache(
        lambda name: reference_logits(
            make_model(CONFIG, Layout("f32"), tensors=written(name)[1]), PROMPTS
        )
    )


@pytest.mark.parametrize("name", FORMATS)
def test_matches_transformers(written, expected, name, isa):
    limit = W8A8_LIMIT if FORMATS[name].dtype in ("int8", "w4a8") else BF16_LIMIT
    assert distance(logits_of(written(name)[0]), expected(name), PROMPTS).within(limit)


@pytest.mark.parametrize("name", ["block fp8", "gptq", "awq", "nvfp4", "modelslim w4a8"])
def test_converts_to_w8a8(written, expected, name):
    folder, _ = written(name)
    assert experts_of(plan_of(folder, quantize="w8a8"))["computed"] == "int8"
    assert distance(logits_of(folder, quantize="w8a8"), expected(name), PROMPTS).within(W8A8_LIMIT)


@pytest.mark.parametrize("name", ["block fp8", "gptq", "awq", "nvfp4", "modelslim w4a8"])
def test_same_bits_in_any_chunks_on_any_ranks(written, name):
    folder, _ = written(name)
    alone = np.concatenate(logits_of(folder, threads=1))
    for options in (
        {"max_num_batched_tokens": 1, "threads": 1},
        {"max_num_batched_tokens": 23, "threads": 3},
        {"ep_size": 2, "moe": "fused"},
        {"ep_size": 2, "moe": "unfused", "dispatch_dtype": "bf16"},
    ):
        np.testing.assert_array_equal(np.concatenate(logits_of(folder, **options)), alone)


@pytest.mark.parametrize("name", FORMATS)
def test_plan_and_its_estimate(written, tmp_path, name):
    folder, _ = written(name)
    plan, dtype = plan_of(folder), FORMATS[name].dtype
    experts = experts_of(plan)
    assert (experts["stored"], experts["computed"], plan["moe"]["path"]) == (dtype, dtype, "fused")
    assert plan["moe"]["dispatch_dtype"] == ("int8" if dtype in ("int8", "w4a8") else "bf16")
    assert ("static" in plan["reasons"]["modules.experts"]) == name.startswith("modelslim static")

    for config in [folder / "config.json", *folder.glob("quant_model_description.json")]:
        shutil.copy(config, tmp_path)
    estimate = plan_of(tmp_path)
    kinds = [
        [(m["role"], m["stored"], m["matrices"]) for m in p["modules"]] for p in (plan, estimate)
    ]
    assert kinds[0] == kinds[1]
    if name != "unpacked w4a8":  # whose scales are wider than usual
        assert estimate["memory"]["weight_bytes"] == plan["memory"]["weight_bytes"]


@pytest.mark.parametrize(
    ("name", "quantize", "computed"),
    [("block fp8", "none", "bf16"), ("gptq", "w8a8", "int8"), ("modelslim w4a8", "none", "int8")],
)
@pytest.mark.parametrize("device", ["cuda:sm90", "ascend:a3"])
def test_accelerators_get_a_format_that_they_have(written, device, name, quantize, computed):
    plan = plan_of(written(name)[0], device=device, quantize=quantize)
    assert experts_of(plan)["computed"] == computed
    assert ("has no" in plan["reasons"]["modules.experts"]) == (quantize == "none")
    with pytest.raises(PlanError, match="no 4-bit kernels; use --quantize w8a8"):
        plan_of(written(name)[0], device=device, quantize="w4a8")


def test_gptq_zero_points_of_0_leave_their_neighbours_alone(tmp_path):
    """AWQ holds the same values with nothing taken from its zero points."""
    tensors = {name: tensor.copy() for name, tensor in TENSORS.items()}
    for name in filter(re.compile(EXPERTS).search, tensors):
        tensors[name][::3] = abs(tensors[name][::3])
    for name in ("asymmetric gptq", "awq"):
        (tmp_path / name).mkdir()
        write_in_format(tmp_path / name, CONFIG, tensors, FORMATS[name])
    np.testing.assert_array_equal(*(logits_of(folder)[1] for folder in tmp_path.iterdir()))


def test_w4a8_never_rounds_4_bits_again(written):
    assert experts_of(plan_of(written("mxfp4")[0], quantize="w4a8"))["computed"] == "fp4"


def assert_refused(folder, *causes):
    for attempt in (LLM, plan_of):
        with pytest.raises(CheckpointError) as refusal:
            attempt(folder)
        assert all(cause in str(refusal.value) for cause in causes), refusal.value


def assert_damage_is_named(folder, name, suffix, damage, *causes):
    """`damage` turns the expert's tensor of that suffix into another, or into None."""

    def spoil(stored):
        if (spoilt := damage(stored.pop(EXPERT + suffix, None))) is not None:
            stored[EXPERT + suffix] = spoilt

    write_in_format(folder, CONFIG, TENSORS, FORMATS[name], spoil)
    assert_refused(folder, EXPERT + suffix, *causes)


def with_last(value):
    def damage(tensor):
        tensor.flat[-1] = value
        return tensor

    return damage


@pytest.mark.parametrize("name", FORMATS)
def test_damaged_codes_and_scales(tmp_path, name):
    parts, _ = FORMATS[name].encode(np.ones((8, 8), np.float32))
    codes, *others = parts
    scales = next(suffix for suffix in others if "scale" in suffix and "input" not in suffix)
    nan = {"uint8": 255, "int64": 0x7FC00000}.get(parts[scales].dtype.name, np.nan)
    for suffix, damage, cause in [
        (codes, lambda tensor: tensor[:-1], "shape"),
        (codes, lambda tensor: tensor.astype(np.int16), "I16"),
        (scales, lambda tensor: np.concatenate([tensor] * 3), "shape"),
        (scales, with_last(nan), "not finite"),
        (scales, lambda _: None, "missing"),
    ]:
        assert_damage_is_named(tmp_path, name, suffix, damage, cause)


@pytest.mark.parametrize(
    ("name", "suffix", "damage", "cause"),
    [
        ("block fp8", "weight", with_last(E4M3("nan")), "not finite"),
        ("unpacked w4a8", "weight", with_last(8), "4 bits"),
        ("gptq", "qzeros", with_last(0x78787878), "symmetric"),
        ("gptq", "g_idx", lambda groups: groups[::-1].copy(), "desc_act"),
        ("w4a16", "weight_zero_point", lambda _: np.ones((17, 2), np.int32), "symmetric"),
        ("w4a16", "weight_g_idx", lambda _: np.zeros(200, np.int32), "actorder"),
        ("mxfp4", "weight_global_scale", lambda _: np.ones(1, np.float32), "no place"),
        ("nvfp4", "weight_scale_2", lambda _: None, "missing"),
        ("nvfp4", "weight_scale_2", with_last(np.inf), "not finite"),
        ("awq", "qzeros", lambda zeros: zeros.T.copy(), "shape"),
        ("asymmetric w4a16", "weight_zero_point", lambda _: None, "missing"),
        ("modelslim static", "input_scale", with_last(0), "zero"),
        ("modelslim static", "div.mul_scale", lambda _: np.ones(200, np.float32), "smoothing"),
        ("modelslim w4a8", "weight_offset", with_last(1), "symmetric"),
    ],
)
def test_variant_in_the_tensors_is_refused(tmp_path, name, suffix, damage, cause):
    assert_damage_is_named(tmp_path, name, suffix, damage, cause)


SPINQUANT = {"config_groups": {"R4": {"type": "random-hadamard", "head_dim": 64, "apply": []}}}


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gptq", {"bits": 3}, "bits"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("auto-round in 8 bits", {"extra_config": {"lm_head": {"bits": 2}}}, "lm_head.bits"),
        ("auto-round in 8 bits", {"act_bits": 4}, "act_bits"),
        ("auto-round in 8 bits", {"rotation_config": {"block_size": 32}}, "rotation"),
        ("gptq", {"desc_act": True}, "desc_act"),
        ("gptq", {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "bits"),
        ("w4a16", compressed("pack-quantized", 4, "int", "group", actorder="group"), "actorder"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        ("gptq", {"group_size": 96}, "group_size"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("block fp8", {"weight_block_size": [64, 64]}, "weight_block_size"),
        ("w4a16", {"transform_config": SPINQUANT}, "transform_config"),
        ("w4a16", compressed("int-quantized", 8, "int", "channel"), "input_activations"),
        ("w4a16", compressed("int-quantized", 4, "int", "group", symmetric=False), "symmetric"),
    ],
)
def test_variant_in_the_config_is_refused(tmp_path, name, changes, cause):
    write_json(tmp_path / "config.json", CONFIG)
    edit_json(tmp_path / "config.json", quantization_config=FORMATS[name].declared | changes)
    assert_refused(tmp_path, cause)


@pytest.mark.parametrize("field", [{"is_rot_used": True}, {"optional": {"quarot": {"a": 1}}}])
def test_quarot_is_refused(tmp_path, field):
    write_json(tmp_path / "config.json", CONFIG)
    write_json(tmp_path / "quant_model_description.json", field)
    assert_refused(tmp_path, "QuaRot")


def modelopt(algorithm, **settings):
    settings |= {
        "quant_algo": algorithm,
        "exclude_modules": ["lm_head", "*in_proj_a", "*in_proj_b"],
    }
    return {"producer": {"name": "modelopt"}, "quantization": settings}


@pytest.mark.parametrize(
    ("file", "declared", "cause"),
    [
        ("hf_quant_config.json", modelopt("NVFP4", group_size=32), "group_size"),
        ("hf_quant_config.json", modelopt("W4A16_AWQ"), "W4A16_AWQ"),
        (
            "hf_quant_config.json",
            modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "NVFP4_AWQ"}}),
            "NVFP4_AWQ",
        ),
        ("quantize_config.json", FORMATS["gptq"].declared | {"desc_act": True}, "desc_act"),
    ],
)
def test_variant_in_a_side_file_is_refused(tmp_path, file, declared, cause):
    write_json(tmp_path / "config.json", CONFIG)
    write_json(tmp_path / file, declared)
    assert_refused(tmp_path, file, cause)


@pytest.mark.parametrize(
    ("name", "file", "declared"),
    [
        ("static fp8", "hf_quant_config.json", modelopt("FP8", kv_cache_quant_algo="FP8")),
        ("modelslim mxfp8", "hf_quant_config.json", modelopt("MXFP8")),
        ("gptq", "quantize_config.json", FORMATS["gptq"].declared),
    ],
)
def test_a_format_that_only_a_side_file_declares(written, tmp_path, name, file, declared):
    source, _ = written(name)
    folder = shutil.copytree(source, tmp_path / "model", ignore=shutil.ignore_patterns("quant*"))
    edit_json(folder / "config.json", quantization_config=None)
    write_json(folder / file, declared)
    np.testing.assert_array_equal(logits_of(folder)[1], logits_of(source)[1])

    expected = [(module["role"], module["stored"]) for module in plan_of(folder)["modules"]]
    for weights in folder.glob("*.safetensors*"):
        weights.unlink()
    assert [(module["role"], module["stored"]) for module in plan_of(folder)["modules"]] == expected


@pytest.mark.parametrize(
    ("name", "scales"),
    [
        ("fp8 by channel", ["k_scale", "v_scale", "q_scale"]),
        ("static fp8", ["k_proj.k_scale", "v_proj.v_scale"]),
        ("modelslim static", ["k_proj.kv_cache_scale", "k_proj.kv_cache_offset"]),
    ],
)
def test_scales_for_a_quantised_cache_go_unused(written, tmp_path, name, scales):
    names = [f"model.language_model.layers.1.self_attn.{scale}" for scale in scales]
    extra = dict.fromkeys(names, np.float32([0.02]))
    write_in_format(tmp_path, CONFIG, TENSORS, FORMATS[name], lambda stored: stored.update(extra))
    if name.startswith("modelslim"):
        types = dict.fromkeys([*names, "kv_cache_type"], "C8")
        edit_json(tmp_path / "quant_model_description.json", **types)
    else:
        declared = json.loads((tmp_path / "config.json").read_bytes())["quantization_config"]
        fp8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
        declared["kv_cache_scheme"] = fp8
        declared["config_groups"]["queries"] = {"targets": ["Attention"], "input_activations": fp8}
        edit_json(tmp_path / "config.json", quantization_config=declared)
    np.testing.assert_array_equal(logits_of(tmp_path)[1], logits_of(written(name)[0])[1])
    plan = plan_of(tmp_path)
    assert f"cache is kept in {plan['state']['kv_dtype']}" in plan["reasons"]["state.kv_dtype"]
