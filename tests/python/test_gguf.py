"""GGUF files: every type's values, the ways to name a file, and damage."""

import json
import os
import re
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from accuracy import W8A8_LIMIT, random_tokens, relative_l2
from sluice import LLM, CheckpointError, Error, SamplingParams, _core
from sluice.locate import locate_model, plan_model
from synthetic.configs import EOS
from synthetic.gguf_models import (
    QUANTIZED_TYPES,
    VOCAB_SIZE,
    dequantized,
    random_tensors,
    write_gguf,
)
from synthetic.text import END_OF_TURN
from test_formats import assert_refused

PROMPT = random_tokens(70)
EXPERTS = "blk.1.ffn_up_exps.weight"
UNWIDENED = ["Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]
each_type = pytest.mark.parametrize("kind", QUANTIZED_TYPES, ids=lambda kind: kind.name)


def logits_of(file, prompt=PROMPT, **options):
    with LLM(file, **options) as llm:
        return llm.logits(prompt)


@pytest.fixture(scope="module")
def mixed():
    """Tensors whose types differ from one to the next, as in published files."""
    each = [random_tensors(Type[name]) for name in UNWIDENED]
    return {name: each[index % len(each)][name] for index, name in enumerate(each[0])}


@pytest.fixture(scope="module")
def file(tmp_path_factory, mixed):
    return write_gguf(tmp_path_factory.mktemp("gguf") / "tiny-Q4_K_M.gguf", mixed)


@pytest.fixture
def with_floats(tmp_path):
    """Writes the tensors, and their values according to the gguf package."""
    return lambda tensors: (
        write_gguf(tmp_path / "codes.gguf", tensors),
        write_gguf(tmp_path / "floats.gguf", dequantized(tensors)),
    )


@each_type
def test_values_equal_the_gguf_packages(with_floats, kind):
    """Rows of the embedding are only looked up, so any other value would change the logits."""
    files = with_floats(random_tensors(kind, ["token_embd.weight"]))
    np.testing.assert_array_equal(*(logits_of(file, range(VOCAB_SIZE)) for file in files))


@each_type
def test_products(with_floats, kind, isa):
    codes, floats = with_floats(random_tensors(kind))
    assert relative_l2(logits_of(codes), logits_of(floats)) < W8A8_LIMIT.relative_l2


@each_type
def test_the_plan_says_what_is_widened(tmp_path, kind):
    tensors = random_tensors(kind)
    plan = plan_model(write_gguf(tmp_path / "m.gguf", tensors), {})
    stored = sum(array.nbytes for array, own in tensors.values() if own == kind)
    resident = sum(module["bytes"] for module in plan["modules"] if module["stored"] == kind.name)
    assert ("widened" in plan["reasons"]["modules.experts"]) == (resident > 1.1 * stored)
    assert stored <= resident
    assert kind.name not in UNWIDENED or resident <= 1.1 * stored


def test_same_bits_in_any_chunks_on_any_ranks(file):
    alone = logits_of(file, threads=1)
    for options in (
        {"max_num_batched_tokens": 1, "threads": 1},
        {"max_num_batched_tokens": 23, "threads": 3},
        {"ep_size": 2, "moe": "fused"},
        {"ep_size": 3, "moe": "unfused"},
    ):
        np.testing.assert_array_equal(logits_of(file, **options), alone)


def test_w8a8_starts_from_the_stored_values(with_floats, mixed):
    gates = {
        name: tensor for name, tensor in random_tensors().items() if re.search("alpha|beta", name)
    }
    files = with_floats(mixed | gates)  # the gates are never converted
    np.testing.assert_array_equal(*(logits_of(file, quantize="w8a8") for file in files))


def test_accelerators_get_floats(file):
    for device in ("cuda:sm90", "ascend:a3"):
        plan = plan_model(file, {"device": device})
        assert {m["computed"] for m in plan["modules"] if m["role"] == "experts"} == {"bf16"}
        assert re.search("has no .*Q.* kernels", plan["reasons"]["modules.experts"])


def test_nvfp4_with_a_scale_for_each_expert(tmp_path):
    tensors = random_tensors(Type.NVFP4, [EXPERTS])
    scales = np.float32([4, 0.25, -2])
    floats = dequantized(tensors)
    floats[EXPERTS][0][:] *= scales[:, None, None]
    tensors[EXPERTS.replace("weight", "scale")] = scales, Type.F32
    files = write_gguf(tmp_path / "a.gguf", tensors), write_gguf(tmp_path / "b.gguf", floats)
    assert relative_l2(*map(logits_of, files)) < W8A8_LIMIT.relative_l2


def test_parts_alignment_and_names_change_no_bit(tmp_path, file, mixed):
    expected = logits_of(file)
    first = write_gguf(tmp_path / "m.gguf", mixed, split_max_tensors=15, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) > 2
    for model in (first, parts[-1], tmp_path):
        np.testing.assert_array_equal(logits_of(model), expected)
    parts[1].unlink()
    assert_refused(first, parts[1].name, "missing")
    assert_refused(first.rename(tmp_path / "renamed.gguf"), "must end in -00001-of-")

    blob = write_gguf(tmp_path / "sha256-0123", mixed, {"general.alignment": 4096})
    np.testing.assert_array_equal(logits_of(blob), expected)


def test_choosing_in_a_folder(tmp_path):
    names = ["m-Q4_K_M", "m-UD-Q4_K_XL", "m.Q8_0", "BF16/m-BF16-00001-of-00002", "m-Q4_0-imatrix"]
    aside = ["BF16/m-BF16-00002-of-00002", "mmproj-F16", "imatrix", "._m-Q4_K_M", "mtp-m-Q8_0"]
    (tmp_path / "BF16").mkdir()
    for name in names + aside:
        (tmp_path / f"{name}.gguf").write_bytes(bytes(1024))
    os.truncate(tmp_path / "m.Q8_0.gguf", 1 << 42)
    for choice, name in zip(
        ["q4_k_m", "Q4_K_XL", "m.Q8_0.gguf", "BF16", "Q4_0"], names, strict=True
    ):
        assert locate_model(f"{tmp_path}:{choice}", {}) == tmp_path / f"{name}.gguf"

    with pytest.raises(CheckpointError) as refusal:
        LLM(tmp_path)
    listed = re.findall(r":(\S+) +([\d.]+ \w+) +(\w+)", str(refusal.value))
    assert len(listed) == len(names)
    assert listed[-2:] == [("BF16", "2.0 KiB", "fits"), ("Q8_0", "4.0 TiB", "needs")]
    assert_refused(f"{tmp_path}:Q4_K", "has no Q4_K", ":Q4_K_M")


def test_text_and_sampling_come_from_the_file(tmp_path, llm):
    sampling = {"general.sampling.temp": 0.5, "general.sampling.top_k": 7}
    messages = [{"role": "user", "content": "hello <think>中文字"}]
    params = SamplingParams(max_tokens=1)
    with LLM(write_gguf(tmp_path / "m.gguf", changes=sampling)) as own:
        prompts = [each.chat(messages, params)[0].prompt_token_ids for each in (own, llm)]
        assert prompts[0] == prompts[1]
        assert (own.plan["sampling"]["temperature"], own.plan["sampling"]["top_k"]) == (0.5, 7)
        for token in (EOS, END_OF_TURN):
            [result] = own.generate("a", SamplingParams(logit_bias={token: 100}, max_tokens=5))
            assert result.outputs[0].finish_reason == "stop"


def test_commands(cli, tmp_path, file):
    (tmp_path / "text").write_text("hello world and the rest")
    assert cli("run", file, "hi", "--max-tokens", "3").returncode == 0
    scores = cli("eval", file, "--text", tmp_path / "text", "--against", file, "--json")
    assert json.loads(scores.stdout)["mean_kl"] == 0
    assert "runs as it is" in cli("quantize", file, tmp_path / "out", "--to", "w8a8").stderr
    balanced = cli("balance", file, "--text", tmp_path / "text", "--ep-size", "2", "--out", file)
    assert "overwrite" in balanced.stderr

    bare = write_gguf(tmp_path / "bare.gguf", changes={"tokenizer.ggml.model": "none"})
    assert cli("bench", bare, "--prefill", "4", "--decode", "1", "--repeat", "1").returncode == 0
    assert "has no tokenizer" in cli("run", bare, "hi").stderr


def test_hf_overrides(file):
    plan = plan_model(file, {"hf_overrides": {"max_position_embeddings": 100}})
    assert plan["limits"]["max_model_len"] == 100


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("qwen35moe.block_count", None, "block_count is missing"),
        ("qwen35moe.block_count", 1, "has no place"),
        ("qwen35moe.block_count", 3, "blk.2.attn_norm.weight is missing"),
        ("qwen35moe.embedding_length", "wide", "embedding_length"),
        ("qwen35moe.embedding_length", 512, "token_embd.weight"),
        ("qwen35moe.attention.value_length", 32, "value_length"),
        ("qwen35moe.attention.causal", False, "causal"),
        ("qwen35moe.expert_gating_func", 2, "expert_gating_func"),
        ("qwen35moe.expert_weights_scale", 2.5, "routed_scaling_factor"),
        ("qwen35moe.final_logit_softcapping", 30.0, "final_logit_softcapping"),
        ("qwen35moe.rope.scaling.type", "longrope", "longrope"),
        ("qwen35moe.rope.freq_base", float("nan"), "rope_theta"),
        ("prism.hadamard.version", 1, "rotated"),
        ("general.type", "adapter", "merge"),
        ("general.sampling.temp", -1.0, "temperature"),
        ("tokenizer.ggml.model", "bert", "tokenizer.ggml.model"),
        ("tokenizer.ggml.pre", "unheard-of", "tokenizer.ggml.pre"),
        ("tokenizer.ggml.merges", ["x y"], "tokenizer.ggml.merges"),
        ("tokenizer.ggml.token_type", [1], "tokenizer.ggml.token_type"),
        ("tokenizer.ggml.tokens", [1], "tokenizer.ggml.tokens"),
    ],
)
def test_bad_metadata(tmp_path, key, value, cause):
    assert_refused(write_gguf(tmp_path / "m.gguf", changes={key: value}), "m.gguf", cause)


def test_what_is_not_this_model(tmp_path):
    file = tmp_path / "m.gguf"
    assert_refused(write_gguf(file, architecture="gemma3"), "gemma3", "qwen35moe")
    assert_refused(write_gguf(file, architecture="clip"), "vision tower")
    assert_refused(write_gguf(file, endianess=gguf.GGUFEndian.BIG), "big-endian")
    for name, tensor, cause in [
        ("blk.0.attn_sinks.weight", (np.ones(4, np.float32), Type.F32), "has no place"),
        (EXPERTS, (np.ones((3, 256, 256), np.int8), Type.I8), "ggml type 24"),
        (EXPERTS, (np.full((3, 256, 144), 0xFF, np.uint8), Type.Q4_K), "not finite"),
    ]:
        assert_refused(write_gguf(file, random_tensors() | {name: tensor}), name, cause)
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(file, "git lfs pull")
    file.write_text("<html>Not found</html>")
    assert_refused(file, "not a GGUF")


def test_unfinished_downloads(tmp_path, file):
    content, copy = file.read_bytes(), tmp_path / "m.gguf"
    header = _core.gguf_header_bytes(file)
    for length in (0, 3, 10, header // 2, header - 1, header + 100, len(content) - 40):
        copy.write_bytes(content[:length])
        assert_refused(copy, "m.gguf", "truncated")
    for length in (0, header + 100, len(content) // 2):
        copy.write_bytes(content[:length].ljust(len(content), b"\0"))
        assert_refused(copy, "m.gguf", "zeros")

    copy.write_bytes(content[:header])
    plan = plan_model(copy, {})
    assert (plan["estimate"], plan["modules"]) == (True, plan_model(file, {})["modules"])
    with pytest.raises(CheckpointError, match="truncated"):
        LLM(copy)


@pytest.mark.parametrize(
    ("counts", "rest"),
    [
        ((1 << 62, 0), b""),
        ((0, 1 << 20), b""),
        ((0, 1), struct.pack("<Q", 1 << 30)),
        ((0, 1), struct.pack("<Q1sIQ", 1, b"k", 8, 1 << 30)),
        ((0, 1), struct.pack("<Q1sIIQ", 1, b"k", 9, 0, 1 << 30)),
        ((1, 0), struct.pack("<Q1sI", 1, b"t", 1 << 30)),
    ],
)
def test_an_oversized_header_is_refused_unread(tmp_path, counts, rest):
    file = tmp_path / "m.gguf"
    file.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, *counts) + rest)
    os.truncate(file, 1 << 36)
    assert_refused(file, "m.gguf", "the limit is")


def test_a_damaged_tokenizer_is_refused_or_usable(tmp_path, file):
    """tests/cpp/gguf_test.cc fuzzes the reader itself, under the sanitizers."""
    content, copy = file.read_bytes(), tmp_path / "m.gguf"
    copy.write_bytes(content)
    start, end = content.index(b"tokenizer.ggml.model"), content.index(b"token_embd.weight")
    rng, refused = np.random.default_rng(0), 0
    with copy.open("r+b", buffering=0) as damaged:
        for place in rng.integers(start, end, 150):
            os.pwrite(damaged.fileno(), rng.bytes(1), place)
            try:
                assert plan_model(copy, {})["model"]["layers"] == 2
            except Error:
                refused += 1
            os.pwrite(damaged.fileno(), content[place : place + 1], place)
    assert 0 < refused < 150
