"""Checkpoints whose tensors and metadata come from the formats' own tools."""

import shutil
from types import SimpleNamespace

import pytest

from accuracy import BF16_LIMIT, W8A8_LIMIT, distance, random_tokens
from reference import import_transformers, reference_logits
from sluice import LLM
from synthetic.configs import tiny_config
from synthetic.storage import Layout, edit_json
from synthetic.weights import random_tensors

# The tools want whole groups.
CONFIG = tiny_config(
    "qwen3_moe",
    hidden_size=256,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    moe_intermediate_size=128,
    num_experts=4,
    num_hidden_layers=2,
    attention_bias=True,
)
TENSORS = random_tensors(CONFIG)
MODULES = [name.removesuffix(".weight") for name in TENSORS if name.endswith("_proj.weight")]
PROMPTS = [random_tokens(260)]


def assert_matches(folder, values, make_model, limit):
    expected = reference_logits(make_model(CONFIG, Layout("f32"), tensors=values), PROMPTS)
    with LLM(folder) as llm:
        assert distance([llm.logits(PROMPTS[0])], expected, PROMPTS).within(limit)


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "FP8_BLOCK", "W4A16", "W4A8", "MXFP4", "MXFP8"])
def test_compressed_tensors(make_model, preset):
    import_transformers()
    ct = pytest.importorskip("compressed_tensors", reason="run `make setup-reference`")
    import torch
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization.utils import calculate_qparams
    from safetensors.torch import save_file

    scheme = ct.quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.format = infer_module_format(torch.nn.Linear, scheme)
    compressor = ct.compressors.BaseCompressor.get_value_from_registry(scheme.format.value)
    stored = {name: torch.tensor(tensor).bfloat16() for name, tensor in TENSORS.items()}
    values = dict(TENSORS)
    for module in MODULES:
        weight = stored.pop(f"{module}.weight")
        rows, cols = scheme.weights.block_structure or (1, scheme.weights.group_size)
        rows, cols = min(rows, len(weight)), cols or weight.shape[1]
        blocks = weight.view(len(weight) // rows, rows, -1, cols)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
        state = {"weight": weight, "weight_scale": scale.bfloat16(), "weight_zero_point": zero}
        parts = compressor.compress(state, scheme)
        stored |= {f"{module}.{suffix}": part.contiguous() for suffix, part in parts.items()}
        values[f"{module}.weight"] = compressor.decompress(parts, scheme)["weight"].float().numpy()

    folder = make_model(CONFIG)
    save_file(stored, folder / "model.safetensors")
    declared = ct.quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, format=scheme.format.value, ignore=["lm_head"]
    )
    edit_json(folder / "config.json", quantization_config=declared.model_dump(mode="json"))
    assert_matches(folder, values, make_model, W8A8_LIMIT if preset == "W4A8" else BF16_LIMIT)


def quantizer(dtype, scope, symmetric=True):
    return {"dtype": dtype, "scope": scope, "symmetric": symmetric, "method": "minmax"}


MODELSLIM_RECIPES = {
    "W8A8": (quantizer("int8", "per_tensor", False), quantizer("int8", "per_channel")),
    "W4A8_DYNAMIC": (quantizer("int8", "per_token"), quantizer("int4", "per_channel")),
    "W8A8_MXFP8": (quantizer("mxfp8", "per_block"), quantizer("mxfp8", "per_block")),
    "W4A4_MXFP4": (quantizer("mxfp4", "per_block"), quantizer("mxfp4", "per_block")),
}


@pytest.mark.optional_package("msmodelslim")
@pytest.mark.parametrize("kind", MODELSLIM_RECIPES)
def test_modelslim(make_model, tmp_path, kind):
    import_transformers()
    import torch
    from msmodelslim.core.quant_service.modelslim_v1.save import ascendv1
    from msmodelslim.core.quantizer.linear import LinearQConfig, LinearQuantizer

    inputs, weights = MODELSLIM_RECIPES[kind]
    settings = ascendv1.AscendV1Config(save_directory=str(tmp_path))
    saver = ascendv1.AscendV1Saver(torch.nn.Module(), settings, SimpleNamespace())
    floats, values = dict(TENSORS), dict(TENSORS)
    for module in MODULES:
        linear = torch.nn.Linear(
            *floats[f"{module}.weight"].shape[::-1], f"{module}.bias" in floats
        )
        linear.load_state_dict(
            {key: torch.tensor(floats.pop(f"{module}.{key}")) for key in linear.state_dict()}
        )
        calibrated = LinearQuantizer(LinearQConfig(act=inputs, weight=weights))
        calibrated.setup(linear)
        with torch.no_grad():
            calibrated(torch.linspace(-4, 5, linear.in_features)[None])
            values[f"{module}.weight"] = calibrated.weight_quantizer(None).float().numpy()
        saver._process_module(module, calibrated.deploy())
    for name, tensor in floats.items():
        saver.write_tensor(name, "FLOAT", torch.tensor(tensor))
    saver.json_writer.close()
    saver.safetensors_writer.close()
    assert kind in (tmp_path / "quant_model_description.json").read_text()

    shutil.copy(make_model(CONFIG) / "config.json", tmp_path)
    assert_matches(tmp_path, values, make_model, BF16_LIMIT if "MX" in kind else W8A8_LIMIT)
