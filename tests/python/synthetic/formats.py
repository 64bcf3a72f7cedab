"""Writers for the FP8, 4-bit and static formats, from their specifications.

An encoder takes a matrix, and returns its tensors by suffix and the values that they stand for.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np

from synthetic.storage import Layout, edit_json, write_json, write_model

BF16, E4M3, E2M1 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
PROJECTIONS = r"_proj(?!_a|_b)"
EXPERTS = r"mlp\.experts"


def _peaks(weight, rows, cols):
    """The largest magnitude of each block, the last ones being short."""
    peaks = np.maximum.reduceat(np.abs(weight), range(0, weight.shape[0], rows), axis=0)
    return np.maximum.reduceat(peaks, range(0, weight.shape[1], cols), axis=1)


def _spread(scales, weight, rows, cols):
    spread = scales.astype(np.float32).repeat(rows, axis=0).repeat(cols, axis=1)
    return spread[: weight.shape[0], : weight.shape[1]]


def _pack_nibbles(nibbles, multiple=2):
    padded = np.pad(nibbles.astype(np.uint8) & 15, [(0, 0), (0, -nibbles.shape[1] % multiple)])
    return np.ascontiguousarray(padded[:, ::2] | padded[:, 1::2] << 4)


def _int4(weight, group, scale_dtype):
    scales = (_peaks(weight, 1, group) / 7.5).astype(scale_dtype)
    spread = _spread(scales, weight, 1, group)
    codes = np.round(weight / spread).clip(-8, 7).astype(np.int8)
    return codes, scales, codes * spread


def fp8(weight, block=None, suffix="weight_scale", scale_dtype=BF16):
    block = block or (1, weight.shape[1])
    scales = (_peaks(weight, *block) / 448).astype(scale_dtype)
    spread = _spread(scales, weight, *block)
    codes = (weight / spread).clip(-448, 448).astype(E4M3)
    return {"weight": codes, suffix: scales}, codes.astype(np.float32) * spread


def static_fp8(weight):
    tensors, values = fp8(weight, weight.shape, scale_dtype=np.float32)
    one = {"weight_scale": tensors["weight_scale"].ravel(), "input_scale": np.ones(1, np.float32)}
    return tensors | one, values


def mx(weight, element, name="weight"):
    largest = float(ml_dtypes.finfo(element).max)
    exponents = np.floor(np.log2(_peaks(weight, 1, 32))) - np.floor(np.log2(largest))
    spread = _spread(np.exp2(exponents), weight, 1, 32)
    codes = (weight / spread).clip(-largest, largest).astype(element)
    stored = codes if element is E4M3 else _pack_nibbles(codes.view(np.uint8))
    scales = (exponents + 127).astype(np.uint8)
    return {name: stored, "weight_scale": scales}, codes.astype(np.float32) * spread


def packed_int4(weight, group=128):
    codes, scales, values = _int4(weight, group, BF16)
    packed = _pack_nibbles(codes + 8, 8).view(np.int32)
    shape = np.array(weight.shape)
    return {"weight_packed": packed, "weight_scale": scales, "weight_shape": shape}, values


def unpacked_int4(weight):
    codes, scales, values = _int4(weight, 32, np.float32)
    return {"weight": codes, "weight_scale": scales}, values


def gptq(weight, zeros=0x88):
    codes, scales, values = _int4(weight, 128, np.float16)
    tensors = {
        "qweight": _pack_nibbles(codes + 8).view(np.int32).T.copy(),
        "scales": scales.T.copy(),
        "qzeros": np.full((scales.shape[1], len(weight) // 2), zeros, np.uint8).view(np.int32),
        "g_idx": np.arange(weight.shape[1], dtype=np.int32) // 128,
    }
    return tensors, values


def _asymmetric(weight, bits):
    """Unsigned codes, with a scale and a zero point for each 64."""
    low, high = (
        extreme.reduceat(weight, range(0, weight.shape[1], 64), axis=1)
        for extreme in (np.minimum, np.maximum)
    )
    top = 2**bits - 1
    scales = (np.maximum(high - low, 1e-2) / top).astype(np.float16)
    zeros = np.round(-low / scales).clip(0, top).astype(np.uint8)
    spread, shift = _spread(scales, weight, 1, 64), _spread(zeros, weight, 1, 64)
    codes = (np.round(weight / spread) + shift).clip(0, top).astype(np.uint8)
    return codes, scales, zeros, (codes - shift) * spread


def _words(codes, bits=4):
    packed = _pack_nibbles(codes, 8) if bits == 4 else np.ascontiguousarray(codes)
    return packed.view(np.int32)


def asymmetric_gptq(weight, bits=4, shortfall=1):
    codes, scales, zeros, values = _asymmetric(weight, bits)
    qweight = _words(codes, bits).T.copy()
    qzeros = _words(zeros.T, bits) - _words(np.full_like(zeros.T, shortfall), bits)
    return {"qweight": qweight, "scales": scales.T.copy(), "qzeros": qzeros}, values


def awq(weight):
    codes, scales, zeros, values = _asymmetric(weight, 4)
    order = np.arange(len(weight)).reshape(-1, 4, 2).swapaxes(1, 2).ravel()
    qweight, qzeros = _words(codes[order].T), _words(zeros[order].T)
    return {"qweight": qweight, "scales": scales.T.copy(), "qzeros": qzeros}, values


def packed_asymmetric(weight):
    codes, scales, zeros, values = _asymmetric(weight, 4)
    tensors = {"weight_packed": _words(codes), "weight_scale": scales}
    return tensors | {"weight_zero_point": _words(zeros.T).T.copy()}, values


def nvfp4(weight):
    peaks = _peaks(weight, 1, 16)
    whole = np.array(peaks.max() / (6 * 448), np.float32)
    scales = (peaks / (6 * whole)).astype(E4M3)
    spread = _spread(scales, weight, 1, 16) * whole
    codes = (weight / spread).clip(-6, 6).astype(E2M1)
    tensors = {"weight": _pack_nibbles(codes.view(np.uint8)), "weight_scale": scales}
    return tensors | {"weight_scale_2": whole}, codes.astype(np.float32) * spread


def modelslim_w4a8(weight):
    codes, scales, values = _int4(weight, weight.shape[1], np.float32)
    tensors = {
        "weight": _pack_nibbles(codes.T).T.copy().view(np.int8),
        "weight_scale": scales,
        "weight_offset": np.zeros_like(scales),
        "scale_bias": 8 * values.sum(axis=1, keepdims=True),
    }
    return tensors, values


def modelslim_static(weight, as_bits=False):
    scales = np.abs(weight).max(axis=1) / 127
    codes = np.round(weight / scales[:, None]).astype(np.int8)
    input_scale, input_offset = np.float32([0.043]), np.float32([-9])
    product = scales * input_scale
    tensors = {
        "weight": codes,
        "input_scale": input_scale,
        "input_offset": input_offset,
        "deq_scale": product.view(np.uint32).astype(np.int64) if as_bits else product,
        "quant_bias": (-input_offset * codes.sum(axis=1)).astype(np.int32),
    }
    return tensors, codes * scales[:, None]


def compressed(form, bits, kind, strategy, *, int8_inputs=False, **weights):
    weights = {"num_bits": bits, "type": kind, "strategy": strategy, "symmetric": True} | weights
    inputs = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "config_groups": {
            "group_0": group | ({"input_activations": inputs} if int8_inputs else {})
        },
        "ignore": ["lm_head", r"re:.*in_proj_[ab]$", r"re:.*mlp\.gate$"],
    }


@dataclass(frozen=True)
class Format:
    encode: Callable
    dtype: str  # as the plan names it
    declared: dict | str  # a `quantization_config`, or ModelSlim's type
    pattern: str = PROJECTIONS


_BLOCK_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": [
        f"model.language_model.layers.0.linear_attn.in_proj_{gate}" for gate in "ab"
    ],
}
_GPTQ = {
    "quant_method": "gptq",
    "bits": 4,
    "group_size": 128,
    "sym": True,
    "desc_act": False,
    "dynamic": {"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}},
}
_ASYMMETRIC_GPTQ = _GPTQ | {"group_size": 64, "sym": False}
_AWQ = {
    "quant_method": "awq",
    "bits": 4,
    "group_size": 64,
    "version": "gemm",
    "zero_point": True,
    "modules_to_not_convert": ["attn", "shared_expert"],
}
_AUTO_ROUND = {
    "quant_method": "auto-round",
    "packing_format": "auto_round",
    "bits": 4,
    "group_size": 64,
    "sym": False,
    "extra_config": {
        ".*attn.*": {"bits": 16},
        ".*shared_expert.*": {"bits": 16},
        ".*experts.*": {"bits": 8},
    },
}
_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*in_proj_a", "*in_proj_b"]}
FORMATS = {
    "block fp8": Format(
        partial(fp8, block=(128, 128), suffix="weight_scale_inv"), "fp8", _BLOCK_FP8
    ),
    "fp8 by channel": Format(fp8, "fp8", compressed("float-quantized", 8, "float", "channel")),
    "static fp8": Format(static_fp8, "fp8", compressed("float-quantized", 8, "float", "tensor")),
    "w4a16": Format(
        packed_int4, "int4", compressed("pack-quantized", 4, "int", "group", group_size=128)
    ),
    "unpacked w4a8": Format(
        unpacked_int4,
        "w4a8",
        compressed("int-quantized", 4, "int", "group", group_size=32, int8_inputs=True),
    ),
    "mxfp4": Format(
        partial(mx, element=E2M1, name="weight_packed"),
        "fp4",
        compressed("mxfp4-pack-quantized", 4, "float", "group", group_size=32),
    ),
    "gptq": Format(gptq, "int4", _GPTQ, EXPERTS),
    "classic gptq": Format(partial(gptq, zeros=0x77), "int4", _GPTQ, EXPERTS),
    "asymmetric gptq": Format(asymmetric_gptq, "int4", _ASYMMETRIC_GPTQ, EXPERTS),
    "awq": Format(awq, "int4", _AWQ, EXPERTS),
    "auto-round in 8 bits": Format(
        partial(asymmetric_gptq, bits=8, shortfall=0), "grouped_int8", _AUTO_ROUND, EXPERTS
    ),
    "asymmetric w4a16": Format(
        packed_asymmetric,
        "int4",
        compressed("pack-quantized", 4, "int", "group", group_size=64, symmetric=False),
    ),
    "nvfp4": Format(nvfp4, "fp4", _NVFP4),
    "modelslim static": Format(modelslim_static, "int8", "W8A8"),
    "modelslim static f16": Format(partial(modelslim_static, as_bits=True), "int8", "W8A8"),
    "modelslim w4a8": Format(modelslim_w4a8, "w4a8", "W4A8_DYNAMIC", EXPERTS),
    "modelslim mxfp8": Format(partial(mx, element=E4M3), "fp8", "W8A8_MXFP8"),
    "modelslim mxfp4": Format(partial(mx, element=E2M1), "fp4", "W4A4_MXFP4"),
}


def write_in_format(folder, config, tensors, form, damage=None):
    """Writes the model as Qwen3.5 is published, and returns the floats that it stands for."""
    values, types = dict(tensors), {}

    def encode(stored):
        for flat, weight in tensors.items():
            if weight.ndim == 2 and re.search(form.pattern, flat):
                name = flat.replace("model.", "model.language_model.")
                parts, values[flat] = form.encode(weight)
                del stored[name]
                for suffix, part in parts.items():
                    stored[name.removesuffix("weight") + suffix] = part
                    types[name.removesuffix("weight") + suffix] = form.declared
        if damage:
            damage(stored)

    write_model(folder, config, tensors, Layout(nested=True, shards=2), encode)
    if isinstance(form.declared, str):
        write_json(folder / "quant_model_description.json", types | {"version": "1.0.0"})
    else:
        edit_json(folder / "config.json", quantization_config=form.declared)
    return values
