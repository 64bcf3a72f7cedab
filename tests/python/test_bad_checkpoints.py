"""Each fault of a checkpoint gets one message that names its cause."""

import json
import os

import numpy as np
import pytest

from sluice import LLM, CheckpointError
from sluice.locate import plan_model
from synthetic.configs import tiny_config
from synthetic.storage import (
    COMPRESSED_TENSORS,
    MODELSLIM,
    Layout,
    compressed_tensors_config,
    edit_json,
    pack_header,
    write_json,
)

SHARD = "model-00002-of-00002.safetensors"
ROUTER = "model.layers.1.mlp.gate.weight"
EXPERT = "model.language_model.layers.2.mlp.experts.5.up_proj.weight"


def assert_not_loaded(folder, *causes):
    with pytest.raises(CheckpointError) as refusal:
        LLM(folder)
    for cause in causes:
        assert cause in str(refusal.value)
    assert "\n" not in str(refusal.value)
    return str(refusal.value)


def assert_refused(folder, *causes):
    """By loading and by planning, in the same words."""
    message = assert_not_loaded(folder, *causes)
    with pytest.raises(CheckpointError) as refusal:
        plan_model(folder, {})
    assert str(refusal.value) == message


def edit_header(path, edit):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    edit(header)
    path.write_bytes(pack_header(header) + data[end:])


def test_missing_shard(make_model):
    folder = make_model(layout=Layout(shards=2))
    (folder / SHARD).unlink()
    assert_refused(folder, SHARD, "missing")


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_truncated_shard(make_model, keep):
    folder = make_model(layout=Layout(shards=2))
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:keep])
    assert_refused(folder, SHARD, "truncated")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<html>403 Forbidden</html>", "not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (b"\xff" * 16, "not a safetensors file"),
        (b"\4\0\0\0\0\0\0\0{\xff\xfe}", "not valid JSON"),
        (pack_header([]), "not a JSON object"),
    ],
)
def test_malformed_shard(make_model, content, cause):
    folder = make_model(layout=Layout(shards=2))
    (folder / SHARD).write_bytes(content)
    assert_refused(folder, SHARD, cause)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"data_offsets": [2**40, 2**40 + 7524]}, "outside the file"),
        ({"data_offsets": [0, 2**64 - 1]}, "data_offsets"),
        ({"data_offsets": [-7524, 0]}, "data_offsets"),
        ({"data_offsets": [0, 7524]}, "overlap"),
        ({"shape": [2**62, 4]}, "shape"),
        ({"shape": [198, 19]}, "[19, 198]"),
        ({"dtype": "I16"}, "I16"),
        ({"dtype": "F32"}, "F32"),
    ],
)
def test_wrong_header_entry(make_model, fields, cause):
    folder = make_model()
    edit_header(folder / "model.safetensors", lambda header: header[ROUTER].update(fields))
    assert_refused(folder, ROUTER, cause)


def test_missing_tensor(make_model):
    assert_refused(make_model(damage=lambda tensors: tensors.pop(ROUTER)), ROUTER, "missing")


def test_a_tensor_is_never_left_unloaded(make_model):
    bias = "model.layers.1.self_attn.q_proj.bias"
    folder = make_model(damage=lambda tensors: tensors.update({bias: np.ones(468, np.float32)}))
    assert_refused(folder, bias)


def test_config_with_fewer_layers_than_the_weights(make_model):
    folder = make_model(tiny_config("llama"))
    edit_json(folder / "config.json", num_hidden_layers=3)
    assert_refused(folder, "model.layers.3.")


@pytest.mark.parametrize("layout", [MODELSLIM, COMPRESSED_TENSORS], ids=lambda x: x.exporter)
class TestScales:
    SCALE = f"{EXPERT}_scale"

    def test_missing(self, make_model, layout):
        folder = make_model(layout=layout, damage=lambda tensors: tensors.pop(self.SCALE))
        assert_refused(folder, self.SCALE, "missing")

    @pytest.mark.parametrize("value", [np.nan, np.inf])
    def test_not_finite(self, make_model, layout, value):
        folder = make_model(
            layout=layout, damage=lambda tensors: tensors[self.SCALE].put(36, value)
        )
        assert_refused(folder, self.SCALE, "not finite")

    def test_wrong_shape(self, make_model, layout):
        per_group = {self.SCALE: np.ones((37, 2), np.float32)}
        folder = make_model(layout=layout, damage=lambda tensors: tensors.update(per_group))
        assert_refused(folder, self.SCALE, "[37, 2]")


def test_asymmetric_weights(make_model):
    folder = make_model(layout=MODELSLIM, damage=lambda t: t[f"{EXPERT}_offset"].put(3, 1.0))
    assert_refused(folder, f"{EXPERT}_offset", "symmetric")


def test_unknown_modelslim_type(make_model):
    folder = make_model(layout=MODELSLIM)
    edit_json(folder / "quant_model_description.json", **{EXPERT: "W4A4_FLATQUANT"})
    assert_refused(folder, EXPERT, "W4A4_FLATQUANT")


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("llama", {"model_type": "mamba"}, "mamba"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("qwen3_5_moe", {"hidden_act": "relu"}, "relu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("qwen3", {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ("llama", {"rope_parameters": None, "rope_scaling": {"type": "su"}}, '"su"'),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 16}, "sliding"),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 16}, "sliding"),
        ("llama", {"sliding_window": 16}, "sliding"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ("llama", {"quantization_config": compressed_tensors_config(num_bits=2)}, "num_bits"),
        ("llama", {"quantization_config": compressed_tensors_config(strategy="group")}, "group"),
        ("llama", {"hidden_size": "198"}, "hidden_size"),
        ("llama", {"vocab_size": None}, "vocab_size"),
        ("llama", {"num_key_value_heads": 2}, "num_key_value_heads"),
        ("olmoe", {"num_experts_per_tok": 20}, "num_experts_per_tok"),
    ],
)
def test_setting_is_refused_by_name(make_model, model_type, settings, cause):
    folder = make_model(tiny_config(model_type))
    edit_json(folder / "config.json", **settings)
    assert_refused(folder, cause)


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "model.safetensors.index.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ],
)
@pytest.mark.parametrize(
    "content",
    [b"", b'{"a": 1,}', b"[]", b"\xff\xfe{\0}\0", b"[" * 100_000],
    ids=lambda x: repr(x[:9]),
)
def test_malformed_json(make_model, name, content):
    folder = make_model(layout=Layout(shards=2))
    (folder / name).write_bytes(content)
    assert_refused(folder, name)


def test_an_adapter(tmp_path, make_model):
    write_json(tmp_path / "adapter_config.json", {})
    assert_refused(tmp_path, "LoRA", "merge")
    lora = {"model.layers.1.self_attn.q_proj.lora_A.weight": np.ones((2, 198), np.float32)}
    assert_refused(make_model(damage=lambda tensors: tensors.update(lora)), "LoRA", "merge")


def test_no_model(tmp_path):
    assert_refused(tmp_path / "absent", "absent", "neither a folder, a GGUF file nor a hub id")
    assert_refused(tmp_path, "config.json")
    write_json(tmp_path / "config.json", tiny_config())
    assert_not_loaded(tmp_path, "safetensors")  # the plan is an estimate


def test_a_path_that_is_not_utf8_is_quoted(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    assert_refused(folder, r"caf\xe9", "config.json")
