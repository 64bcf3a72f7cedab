"""Writes a model to disk in each of the ways that checkpoints are published."""

import json
import math
import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from synthetic.weights import tensor_shapes

_DTYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32}
_GRANITE_NAMES = {
    "mlp.gate.weight": "block_sparse_moe.router.layer.weight",
    "mlp.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "mlp.experts.down_proj": "block_sparse_moe.output_linear.weight",
}


@dataclass(frozen=True)
class Layout:
    dtype: str = "bf16"
    stacked: bool = False  # a layer's experts in two tensors
    nested: bool = False  # as Qwen3.5 is published: text_config, a vision tower and a draft head
    shards: int = 1
    exporter: str | None = None  # "modelslim" or "compressed-tensors"
    int8: str = ""  # a pattern for the matrices that the exporter quantises


MODELSLIM = Layout(
    nested=True, shards=3, exporter="modelslim", int8=r"self_attn\.[qkv]_proj|mlp\.experts"
)
COMPRESSED_TENSORS = Layout(nested=True, shards=3, exporter="compressed-tensors", int8=r"_proj")


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1), encoding="utf-8")


def edit_json(path, **fields):
    write_json(path, json.loads(path.read_bytes()) | fields)


def dequantized(tensors, layout):
    """The values that the layout's INT8 codes and scales stand for."""
    values = dict(tensors)
    for name in _int8_names(tensors, layout):
        codes, scales = _quantize(tensors[name], layout.exporter)
        values[name] = codes * scales.astype(np.float32)
    return values


def write_model(folder, config, tensors, layout, damage=None):
    """Writes the configs and shards. `damage` may change the tensors as they will be stored."""
    stored = _encode(tensors, layout)
    if layout.stacked or config["model_type"] == "granitemoe":
        stored = _stack_experts(stored)
    if config["model_type"] == "granitemoe":
        stored = _renamed(stored, _GRANITE_NAMES)
    if layout.nested:
        config, stored = _nest(config, stored)

    if layout.exporter == "modelslim":
        write_json(folder / "quant_model_description.json", _modelslim_description(stored))
    elif layout.exporter:
        config = config | {"quantization_config": compressed_tensors_config()}
    _write_configs(folder, config)
    if damage:
        damage(stored)
    stem = "quant_model_weights" if layout.exporter == "modelslim" else "model"
    _write_shards(folder, stored, stem, layout.shards)


def write_hollow_model(folder, config):
    """A BF16 model of any size in a sparse file. Each tensor is zero but for its first value."""
    header, end = {}, 0
    for name, shape in tensor_shapes(config).items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    _write_configs(folder, config)
    with open(folder / "model.safetensors", "wb") as file:
        file.write(pack_header(header))
        data_start = file.tell()
        file.truncate(data_start + end)
        for entry in header.values():
            file.seek(data_start + entry["data_offsets"][0])
            file.write(ml_dtypes.bfloat16(0.001).tobytes())


def pack_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


def compressed_tensors_config(**weights):
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel", "dynamic": False} | weights,
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*mlp.gate$", "re:.*shared_expert_gate"],
    }


def _write_configs(folder, config):
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"do_sample": False})


def _int8_names(tensors, layout):
    matrices = [name for name, tensor in tensors.items() if tensor.ndim == 2]
    return [name for name in matrices if layout.exporter and re.search(layout.int8, name)]


def _quantize(weight, exporter):
    peaks = np.abs(weight).max(axis=1, keepdims=True)
    if exporter == "modelslim":
        # As sluice rounds: dividing by the scale would send some exact halves the other way.
        return np.round(weight * (127 / peaks)).astype(np.int8), peaks / 127
    scales = (peaks / 127.5).astype(ml_dtypes.bfloat16)
    return np.round(weight / scales.astype(np.float32)).clip(-128, 127).astype(np.int8), scales


def _encode(tensors, layout):
    stored = {name: tensor.astype(_DTYPES[layout.dtype]) for name, tensor in tensors.items()}
    for name in _int8_names(tensors, layout):
        stored[name], stored[f"{name}_scale"] = _quantize(tensors[name], layout.exporter)
        if layout.exporter == "modelslim":
            stored[f"{name}_offset"] = np.zeros_like(stored[f"{name}_scale"])
    return stored


def _stack_experts(tensors):
    stacked, parts = {}, {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*\.experts)\.\d+\.(\w+)\.weight", name):
            parts.setdefault(match[1], {}).setdefault(match[2], []).append(tensor)
        else:
            stacked[name] = tensor
    for block, part in parts.items():
        gate, up, down = (np.stack(part[f"{kind}_proj"]) for kind in ("gate", "up", "down"))
        stacked[f"{block}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        stacked[f"{block}.down_proj"] = down
    return stacked


def _renamed(tensors, replacements):
    for old, new in replacements.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def _nest(config, tensors):
    outer = {
        "model_type": config["model_type"].removesuffix("_text"),
        "tie_word_embeddings": config["tie_word_embeddings"],
        "text_config": config,
        "vision_config": {"depth": 1},
    }
    filler = np.ones((3, 5), ml_dtypes.bfloat16)
    unused = {"model.visual.pos_embed.weight": filler, "mtp.fc.weight": filler}
    return outer, _renamed(tensors, {"model.": "model.language_model."}) | unused


def _modelslim_description(tensors):
    types = {
        name: "W8A8_DYNAMIC"
        if tensor.dtype == np.int8 or name.endswith(("_scale", "_offset"))
        else "FLOAT"
        for name, tensor in tensors.items()
    }
    return types | {"version": "1.0.0", "model_quant_type": "W8A8_DYNAMIC", "group_size": 0}


def _write_shards(folder, tensors, stem, count):
    """Deals the tensors round-robin: as in real checkpoints, a scale can be in another file."""
    if count == 1:
        save_file(tensors, folder / f"{stem}.safetensors", metadata={"format": "pt"})
        return
    weight_map = {}
    for shard in range(count):
        file = f"{stem}-{shard + 1:05}-of-{count:05}.safetensors"
        part = {name: tensors[name] for name in sorted(tensors)[shard::count]}
        save_file(part, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(part, file)
    write_json(
        folder / f"{stem}.safetensors.index.json", {"metadata": {}, "weight_map": weight_map}
    )
