"""Checkpoints whose tensors and metadata come from the formats' own tools."""

import shutil
import sys
from importlib.util import find_spec, module_from_spec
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


@pytest.mark.parametrize(
    "preset",
    ["FP8_DYNAMIC", "FP8_BLOCK", "W4A16", "W4A16_ASYM", "W8A16", "W4A8", "MXFP4", "MXFP8", "NVFP4"],
)
def test_compressed_tensors(make_model, preset):
    import_transformers()
    ct = pytest.importorskip("compressed_tensors", reason="run `make setup-reference`")
    import torch
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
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
        whole = generate_gparam(weight.min(), weight.max()) if preset == "NVFP4" else None
        extremes = blocks.amin((1, 3)), blocks.amax((1, 3))
        scale, zero = calculate_qparams(*extremes, scheme.weights, global_scale=whole)
        state = {"weight": weight, "weight_scale": scale.bfloat16(), "weight_zero_point": zero}
        if whole is not None:
            state |= {"weight_global_scale": whole, "input_global_scale": torch.ones(1)}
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


def assert_packed_matches(make_model, pack, declared):
    """`pack` turns a weight into its tensors by suffix, and the values that they stand for."""
    import torch
    from safetensors.torch import save_file

    stored = {name: torch.tensor(tensor).half() for name, tensor in TENSORS.items()}
    values = dict(TENSORS)
    for module in MODULES:
        parts, decoded = pack(stored.pop(f"{module}.weight"))
        stored |= {f"{module}.{suffix}": part.contiguous() for suffix, part in parts.items()}
        values[f"{module}.weight"] = decoded.float().numpy()
    folder = make_model(CONFIG)
    save_file(stored, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=declared)
    assert_matches(folder, values, make_model, BF16_LIMIT)


def rounded_linear(weight, bits, symmetric):
    """A layer whose weights are on the grid of its scales and zero points, each [rows, groups]."""
    import torch

    groups, top = weight.float().unflatten(1, (-1, 64)), 2**bits - 1
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    if symmetric:  # as in AutoRound, where a scale may be negative
        scales = (torch.where(high > -low, high, low) / -(2 ** (bits - 1))).half().float()
        zeros = torch.full_like(scales, 2 ** (bits - 1))
    else:
        scales = ((high - low) / top).half().float()
        zeros = (-low / scales).round().clamp(1, top)
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    linear.weight[:] = (
        (((groups / scales).round() + zeros).clamp(0, top) - zeros) * scales
    ).flatten(1)
    return linear, scales[..., 0], zeros[..., 0]


@pytest.mark.optional_package("awq")
def test_autoawq(make_model, monkeypatch):
    import_transformers()
    # Its top-level module imports all its models, which need an older transformers.
    monkeypatch.setitem(sys.modules, "awq", module_from_spec(find_spec("awq")))
    from awq.modules.linear.gemm import WQLinear_GEMM

    def pack(weight):
        linear, scales, zeros = rounded_linear(weight, 4, symmetric=False)
        layer = WQLinear_GEMM.from_linear(linear, 4, 64, scales=scales.T, zeros=zeros.T)
        return layer.state_dict(), linear.weight

    declared = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}
    assert_packed_matches(make_model, pack, declared)


@pytest.mark.optional_package("auto_round")
@pytest.mark.parametrize(
    ("packing", "bits", "symmetric"),
    [
        ("auto_round:auto_gptq", 4, True),
        ("auto_round:auto_gptq", 8, True),
        ("auto_round:auto_gptq", 4, False),
        ("auto_round:gptqmodel", 4, False),
        ("auto_round", 8, False),
        ("auto_round:auto_awq", 4, False),
    ],
)
def test_auto_round(make_model, packing, bits, symmetric):
    import_transformers()
    from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing

    layer_type = dynamic_import_quant_linear_for_packing(packing, bits, 64, symmetric)

    def pack(weight):
        linear, scales, zeros = rounded_linear(weight, bits, symmetric)
        if "awq" in packing:
            layer = layer_type.from_linear(linear, bits, 64, scales=scales.T, zeros=zeros.T)
        else:
            layer = layer_type(bits, 64, *weight.shape[::-1], bias=False)
            layer.device = "cpu"
            layer.pack(linear, scales, zeros, None, device="cpu")
        return layer.state_dict(), linear.weight

    declared = {"quant_method": "auto-round", "packing_format": packing, "data_type": "int"}
    declared |= {"bits": bits, "group_size": 64, "sym": symmetric}
    assert_packed_matches(make_model, pack, declared)


@pytest.mark.optional_package("modelopt")
def test_modelopt_nvfp4(make_model, monkeypatch):
    import_transformers()
    import torch

    # It still uses this decorator, which torch has dropped.
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def pack(weight):
        codes, scales, whole = NVFP4QTensor.quantize(weight.float(), 16)
        parts = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": whole}
        values = codes.dequantize(scale=scales, double_scale=whole, block_sizes={-1: 16})
        return parts | {"input_scale": torch.ones(())}, values

    assert_packed_matches(make_model, pack, {"quant_method": "modelopt", "quant_algo": "NVFP4"})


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
