"""Conversion to W8A8 and W4A8: on loading, and by `sluice quantize`."""

import itertools
import json
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from functools import cache

import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import load_file, save_file

from accuracy import W8A8_LIMIT, distance, random_tokens
from reference import import_transformers, reference_logits
from sluice import LLM, CheckpointError, Error, PlanError, _core
from sluice.locate import plan_model
from synthetic.configs import tiny_config
from synthetic.formats import BF16, FORMATS, fp8, write_in_format
from synthetic.storage import Layout, edit_json, write_hollow_model, write_json
from synthetic.weights import random_tensors

# Every matrix has a multiple of 32 inputs, and so can be rotated.
SIZES = {"hidden_size": 256, "head_dim": 32, "num_hidden_layers": 2, "intermediate_size": 96}
CONFIG = tiny_config(
    **SIZES,
    layer_types=["linear_attention", "full_attention"],
    linear_value_head_dim=32,
    moe_intermediate_size=64,
    shared_expert_intermediate_size=96,
    num_experts=5,
    rope_parameters={"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
)
GRANITE = tiny_config(
    "granitemoe", **SIZES | {"intermediate_size": 128}, num_attention_heads=4, num_key_value_heads=2
)
PROMPTS = [random_tokens(300)]
PUBLISHED = Layout(stacked=True, nested=True, shards=2)


def convert(source, out, to="w8a8", *, rotate=False, progress=lambda _done, _total: None):
    _core.quantize_checkpoint(source, out, to, rotate, progress)
    return out


def logits_of(folder, **options):
    with LLM(folder, **options) as llm:
        return [llm.logits(prompt) for prompt in PROMPTS]


def tensors_of(folder):
    return {
        name: tensor
        for shard in folder.glob("*.safetensors")
        for name, tensor in deserialize(shard.read_bytes())
    }


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def source(make_model):
    return make_model(CONFIG, PUBLISHED)


@pytest.fixture(scope="module")
def converted(source, tmp_path_factory):
    return cache(
        lambda to, rotate: convert(source, tmp_path_factory.mktemp("out"), to, rotate=rotate)
    )


@pytest.mark.parametrize("name", ["qwen3_5_moe", "granitemoe"])
def test_rotation_saves_a_model_with_outliers(make_model, tmp_path, name):
    """One channel of each norm is 24 times as large, and the matrices that read it undo that."""
    granite = SIZES | {"num_attention_heads": 8, "num_key_value_heads": 2}
    config = (
        CONFIG if name == "qwen3_5_moe" else tiny_config(name, **granite, tie_word_embeddings=True)
    )
    tensors, centre = random_tensors(config), float(name == "qwen3_5_moe")
    for key, tensor in tensors.items():
        if key.endswith("layernorm.weight"):
            tensor[7] = 24 * (tensor[7] + centre) - centre
        elif re.search(r"([qkv]|gate|up)_proj|in_proj|gate\.weight", key):
            tensor[:, 7] /= 24
    folder = make_model(config, tensors=tensors)
    expected = reference_logits(folder, PROMPTS)
    plain = distance(logits_of(convert(folder, tmp_path / "plain")), expected, PROMPTS)
    rotated = distance(logits_of(folder, quantize="w8a8"), expected, PROMPTS)
    assert rotated.relative_l2 < 0.7 * plain.relative_l2


def test_rotated_w8a8_matches_transformers(source, converted, isa):
    expected = reference_logits(source, PROMPTS)
    assert distance(logits_of(source, quantize="w8a8"), expected, PROMPTS).within(W8A8_LIMIT)
    assert distance(logits_of(converted("w8a8", True)), expected, PROMPTS).within(W8A8_LIMIT)


def test_plan_says_what_is_rotated_and_why(source, converted):
    def experts(folder, **options):
        plan = plan_model(folder, options)
        [module] = [module for module in plan["modules"] if module["role"] == "experts"]
        return module["computed"], module["rotation"], plan["reasons"]["modules.experts"]

    for arguments, options, expected in [
        (source, {"quantize": "w4a8"}, ("w4a8", 128, "Hadamard")),
        (source, {"quantize": "w8a8", "device": "cuda:sm90"}, ("int8", 0, "cannot rotate")),
        (converted("w4a8", False), {"quantize": "w4a8"}, ("w4a8", 0, "stores 4-bit")),
        (converted("w8a8", True), {}, ("int8", 32, "Hadamard")),
        (converted("w8a8", True), {"device": "cuda:sm90"}, ("int8", 0, "undone")),
    ]:
        computed, rotation, reason = experts(arguments, **options)
        assert (computed, rotation) == expected[:2]
        assert expected[2] in reason


@pytest.mark.parametrize("quantize", ["w8a8", "w4a8"])
def test_same_bits_with_rotation(source, quantize):
    [alone] = logits_of(source, quantize=quantize, threads=1)
    for options in (
        {"max_num_batched_tokens": 1, "threads": 1},
        {"max_num_batched_tokens": 23, "threads": 3},
        {"ep_size": 2, "moe": "fused", "dispatch_dtype": "int8"},
        {"ep_size": 3, "moe": "unfused", "dispatch_dtype": "bf16"},
    ):
        np.testing.assert_array_equal(logits_of(source, quantize=quantize, **options)[0], alone)


@pytest.mark.parametrize("to", ["w8a8", "w4a8"])
def test_a_rotated_file_is_what_loading_makes(make_model, tmp_path, to):
    """Every matrix here has 128 or 256 inputs, so both use blocks of 128."""
    source = make_model(GRANITE)
    saved = convert(source, tmp_path / "out", to, rotate=True)
    np.testing.assert_array_equal(logits_of(saved, quantize=to), logits_of(source, quantize=to))


@pytest.mark.parametrize("to", ["w8a8", "w4a8"])
def test_compressed_tensors_reads_it(make_model, converted, to):
    """Its own matching picks each module's scheme, and its own code decodes the tensors."""
    import_transformers()
    ct = pytest.importorskip("compressed_tensors", reason="run `make setup-reference`")
    import torch
    from compressed_tensors.utils.match import is_match, match_targets
    from safetensors.torch import load_file as load_with_torch

    folder = converted(to, False)
    declared = json.loads((folder / "config.json").read_bytes())["quantization_config"]
    config = ct.quantization.QuantizationConfig.model_validate(declared)
    schemes = {t: scheme for scheme in config.config_groups.values() for t in scheme.targets}
    stored, linear = load_with_torch(folder / "model.safetensors"), torch.nn.Linear(1, 1)
    values = {}
    for flat, original in random_tensors(CONFIG).items():
        name = flat.replace("model.", "model.language_model.")
        module = name.removesuffix(".weight")
        if (
            original.ndim == 2
            and "embed" not in name
            and not is_match(module, linear, config.ignore)
        ):
            scheme = schemes[match_targets(module, linear, list(schemes))[0]]
            compressor = ct.compressors.BaseCompressor.get_value_from_registry(scheme.format)
            parts = {
                key: stored[f"{module}.{key}"] for key in compressor.compression_param_names(scheme)
            }
            parts["weight_scale"] = parts["weight_scale"].float()
            values[flat] = compressor.decompress(parts, scheme)["weight"].numpy()
            # On normal values, the error is about 0.7% in 8 bits and 9% in 4.
            error = np.linalg.norm(values[flat] - original) / np.linalg.norm(original)
            assert error < (0.095 if to == "w4a8" and ".experts." in name else 0.01), name
        else:
            values[flat] = stored[name].float().numpy()
            np.testing.assert_array_equal(values[flat], original)
    expected = reference_logits(make_model(CONFIG, Layout("f32"), tensors=values), PROMPTS)
    assert distance(logits_of(folder), expected, PROMPTS).within(W8A8_LIMIT)


def declared_in(folder):
    return json.loads((folder / "config.json").read_bytes())["quantization_config"]


@pytest.mark.parametrize("to", ["w8a8", "w4a8"])
@pytest.mark.parametrize("config", [CONFIG, GRANITE], ids=["qwen", "granite"])
def test_it_keeps_to_what_vllm_loads(make_model, tmp_path, config, to):
    """Packed weights are weight-only there, and each expert's matrices are modules of their own."""
    folder = convert(make_model(config, Layout(stacked=True)), tmp_path / "out", to)
    int8, *packed = declared_in(folder)["config_groups"].values()
    assert (int8["format"], int8["input_activations"]["strategy"]) == ("int-quantized", "token")
    experts = {
        name.rpartition(".")[0]
        for name in tensors_of(folder)
        if re.search(r"\.experts\.|put_linear", name)
    }
    assert len(experts) == 2 * 3 * config.get("num_experts", config.get("num_local_experts"))
    for group in packed:
        assert (group["format"], group["input_activations"]) == ("pack-quantized", None)
        [target] = group["targets"]
        # It asks about this name, whatever the model calls its experts.
        for module in [*experts, "model.layers.0.block_sparse_moe.experts.0.gate_proj"]:
            assert re.match(target.removeprefix("re:"), module)
    assert plan_model(folder, {})["moe"]["expert_format"] == to


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("config", [CONFIG, GRANITE], ids=["qwen", "granite"])
def test_the_earlier_form_of_w4a8_means_the_same(make_model, tmp_path, config, rotate):
    """It declared the experts' INT8 inputs in their group, and left Granite's experts stacked."""
    folder = convert(make_model(config), tmp_path / "out", "w4a8", rotate=rotate)
    expected = logits_of(folder)

    declared = declared_in(folder)
    del declared["sluice_int8_inputs"]
    int8, packed = declared["config_groups"].values()
    packed["input_activations"] = int8["input_activations"]
    packed["targets"] = [
        r"re:.*\.(experts\.\d+\.(gate|up|down)_proj|block_sparse_moe\.(input|output)_linear)$"
    ]
    edit_json(folder / "config.json", quantization_config=declared)
    if config is GRANITE:
        stack_granite_experts(folder / "model.safetensors")
    assert plan_model(folder, {})["moe"]["expert_format"] == "w4a8"
    np.testing.assert_array_equal(logits_of(folder), expected)


def stack_granite_experts(shard):
    stored = load_file(shard)
    stacked = {name: tensor for name, tensor in stored.items() if ".experts." not in name}
    for layer, (stack, parts), suffix in itertools.product(
        range(GRANITE["num_hidden_layers"]),
        [("input_linear", ["w1", "w3"]), ("output_linear", ["w2"])],
        ["weight_packed", "weight_scale"],
    ):
        block = f"model.layers.{layer}.block_sparse_moe"
        experts = [
            np.concatenate([stored[f"{block}.experts.{expert}.{part}.{suffix}"] for part in parts])
            for expert in range(GRANITE["num_local_experts"])
        ]
        stacked[f"{block}.{stack}.{suffix}"] = np.stack(experts)
    save_file(stacked, shard)


def test_the_sources_own_scheme_is_left_behind(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "source")
    write_json(folder / "hf_quant_config.json", {"quantization": {"kv_cache_quant_algo": "FP8"}})
    edit_json(folder / "config.json", compression_config={"quant_method": "compressed-tensors"})
    files = files_of(convert(folder, tmp_path / "out"))
    assert "hf_quant_config.json" not in files
    assert "compression_config" not in json.loads(files["config.json"])


@pytest.mark.parametrize("name", [".", "../link"])
def test_an_empty_folder_is_filled_and_not_replaced(cli, source, tmp_path, monkeypatch, name):
    (out := tmp_path / "out").mkdir(mode=0o700)
    (tmp_path / "link").symlink_to(out)
    before = out.stat()
    monkeypatch.chdir(out)
    result = cli("quantize", source, name, "--to", "w8a8")
    assert re.search(r"with [1-9][\d.]* [KM]iB of weights", result.stdout)
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert not list(out.glob(".*"))
    assert not plan_model(out, {})["estimate"]


def test_a_failure_leaves_an_empty_folder_as_it_was(source, tmp_path):
    def interrupt(_done, _total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, tmp_path, progress=interrupt)
    assert not list(tmp_path.iterdir())


def test_the_source_is_not_taken_for_an_unfinished_run(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / ".out.partial")
    with pytest.raises(PlanError, match="holds the source model"):
        convert(folder, tmp_path / "out")
    assert files_of(folder) == files_of(source)


def test_command_carries_everything_else_over(cli, source, tmp_path):
    before, out = files_of(source), tmp_path / "out"
    result = cli("quantize", source, out, "--to", "w4a8")
    assert (result.returncode, files_of(source)) == (0, before)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (out / name).read_bytes() == before[name]
    old, new = tensors_of(source), tensors_of(out)
    for name in ("mtp.fc.weight", "model.visual.pos_embed.weight", "lm_head.weight"):
        assert new[name] == old[name]


def test_an_fp8_draft_head_becomes_bf16(tmp_path):
    draft = "mtp.layers.0.self_attn.o_proj."
    weight = np.random.default_rng(0).standard_normal((130, 256), np.float32)
    parts, values = fp8(weight, (128, 128), "weight_scale_inv")
    (source := tmp_path / "fp8").mkdir()
    extra = {draft + suffix: part for suffix, part in parts.items()}
    write_in_format(
        source, CONFIG, random_tensors(CONFIG), FORMATS["block fp8"], lambda t: t.update(extra)
    )
    written = tensors_of(convert(source, tmp_path / "out"))
    assert [name for name in written if name.startswith(draft)] == [draft + "weight"]
    assert written[draft + "weight"]["data"] == values.astype(BF16).tobytes()
    assert distance(logits_of(tmp_path / "out"), logits_of(source), PROMPTS).within(W8A8_LIMIT)


def test_refusals_leave_nothing(source, converted, model, make_model, tmp_path):
    def spoil(tensors):
        tensors["model.layers.1.mlp.experts.4.down_proj.weight"][-1, -1] = np.inf

    out = tmp_path / "out"
    for folder, arguments, error, cause in [
        (source, {"out": source}, PlanError, "inside the source"),
        (source, {"out": source / "out"}, PlanError, "inside the source"),
        (source, {"out": model}, Error, "exists already"),
        (source, {"out": tmp_path / "no" / "out"}, Error, "No such file"),
        (converted("w4a8", False), {"out": out}, PlanError, "already in 4 bits"),
        (model, {"out": out, "to": "w4a8"}, PlanError, "multiple of 32"),
        (model, {"out": out, "rotate": True}, PlanError, "multiple of 32"),
        (make_model(CONFIG, damage=spoil), {"out": out, "to": "w4a8"}, CheckpointError, "4.down"),
    ]:
        with pytest.raises(error, match=cause):
            convert(folder, **arguments)
        assert not list(tmp_path.iterdir())


def test_one_writer_at_a_time(source, tmp_path):
    def compete(_done, _total):
        with pytest.raises(Error, match="another process is writing"):
            convert(source, tmp_path / "out")

    LLM(convert(source, tmp_path / "out", progress=compete)).close()


def test_a_failed_write_leaves_nothing(source, tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "sluice", "quantize", source, tmp_path / "out", "--to", "w8a8"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert re.fullmatch(r"error: cannot write .*model.safetensors: File too large\n", result.stderr)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_interruption_leaves_no_output(source, tmp_path, number):
    (large := tmp_path / "large").mkdir()
    write_hollow_model(large, tiny_config("llama", hidden_size=4608, intermediate_size=16384))
    (parent := tmp_path / "parent").mkdir()
    command = [sys.executable, "-m", "sluice", "quantize", large, parent / "out", "--to", "w8a8"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not list(parent.glob(".*/*.safetensors")):
            time.sleep(0.01)
        process.send_signal(number)
    assert process.returncode != 0
    left = [path.name for path in parent.iterdir()]
    assert left == ([".out.partial"] if number == signal.SIGKILL else [])
    convert(source, parent / "out")
    assert [path.name for path in parent.iterdir()] == ["out"]
