"""GGUF files from llama.cpp's own converter, against the checkpoints that they were made from."""

import unicodedata
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file

import llama_cpp
from accuracy import BF16_LIMIT, PROMPTS, W8A8_LIMIT, relative_l2
from real_models import REAL_MODELS
from reference import import_transformers
from sluice import LLM, SamplingParams
from sluice.text.processor import TextProcessor
from synthetic.storage import Layout
from synthetic.weights import draft_head_tensors, random_tensors
from test_models import config_of
from test_oracle import cases_of, distance_from_oracle
from test_real_models import CONVERSATION, QUESTION, TEXT, TOOLS
from test_speculation import draft_logits

CLASSES = {
    "qwen3_5_moe": "Qwen3_5Moe",
    "qwen3_5": "Qwen3_5",
    "qwen3_next": "Qwen3Next",
    "qwen3_moe": "Qwen3Moe",
    "qwen3": "Qwen3",
    "granitemoe": "GraniteMoe",
    "olmoe": "Olmoe",
    "llama": "Llama",
}
# The format has no key for what Qwen3 MoE's own releases set.
SETTINGS = [
    *(name for name in CLASSES if name != "qwen3_moe"),
    "qwen3_moe norm_topk_prob",
    "qwen3_5_moe yarn",
    "qwen3_5_moe interval",
    "qwen3_5 tied",
    "granitemoe embedding_multiplier",
    "granitemoe residual_multiplier",
    "granitemoe logits_scaling",
    "llama mlp_bias",
    "llama attention_bias",
    "llama linear",
    "llama llama3",
    "llama yarn_tuned",
]
JOINED = ["qwen3_5_moe", "llama attention_bias"]
ORACLES = {
    ("moe-bf16", "bf16"): BF16_LIMIT,
    ("dense-bf16-tied", "f16"): BF16_LIMIT,
    ("moe-bf16", "q8_0"): W8A8_LIMIT,
    ("dense-bf16-tied", "q8_0"): W8A8_LIMIT,
}


@pytest.fixture(scope="module", autouse=True)
def _converter():
    import_transformers()
    if not llama_cpp.FOLDER.exists():
        pytest.skip("needs llama.cpp's converter: run tests/python/llama_cpp.py")


def logits_of(model):
    with LLM(model) as llm:
        return llm.logits(PROMPTS[2])


def test_every_architecture_and_setting(make_model, tmp_path):
    sources, command_lines = {}, []
    for name, joins in [(name, False) for name in SETTINGS] + [(name, True) for name in JOINED]:
        config = config_of(name) | {"architectures": [CLASSES[name.split()[0]] + "ForCausalLM"]}
        tensors = random_tensors(config)
        if "linear_key_head_dim" in config:
            tensors |= draft_head_tensors(config_of(name.split()[0]))
            config["mtp_num_hidden_layers"] = 1
        file = tmp_path / f"{name}{', joined' * joins}.gguf"
        sources[file] = make_model(config, Layout("f32"), tensors=tensors)
        flags = ["--fuse-gate-up-exps", "--fuse-qkv"] * joins
        command_lines.append([sources[file], "--outtype", "f32", "--outfile", file, *flags])
    llama_cpp.convert(command_lines)

    # A change in a weight's last bit can change the rounding of a key or of an expert's row.
    errors = {file.name: relative_l2(logits_of(file), logits_of(s)) for file, s in sources.items()}
    assert max(errors.values()) < BF16_LIMIT.relative_l2, errors


def test_the_oracles_checkpoints(test_data, tmp_path):
    folders = {name: test_data / "oracle" / "checkpoints" / name for name, _ in ORACLES}
    files = {(name, kind): tmp_path / f"{name}-{kind}.gguf" for name, kind in ORACLES}
    llama_cpp.convert(
        [folders[name], "--outtype", kind, "--outfile", file]
        for (name, kind), file in files.items()
    )
    for (name, kind), limit in ORACLES.items():
        file, cases = files[name, kind], cases_of(folders[name])
        with LLM(file) as llm, LLM(folders[name]) as original:
            assert distance_from_oracle(llm, folders[name]).within(limit), file
            [result] = llm.chat(cases["chat"]["messages"], SamplingParams(max_tokens=1))
            assert result.prompt_token_ids == cases["chat"]["prompt_ids"]
            assert llm.plan["sampling"] == pytest.approx(original.plan["sampling"])

        drafted = draft_logits(
            file, "cpu", cases["len70"]["prompt_ids"] + cases["len70"]["greedy_ids"][:1]
        )
        expected = load_file(folders[name] / "expected_logits.safetensors")["len70.mtp_logits"]
        assert relative_l2(drafted, expected) < limit.relative_l2, file


def test_real_tokenizers_give_the_originals_prompts(tmp_path):
    weights = [huggingface_hub.try_to_load_from_cache(m, "model.safetensors") for m in REAL_MODELS]
    if not all(isinstance(file, str) for file in weights):
        pytest.skip("needs real models: run tests/python/real_models.py")
    folders = {tmp_path / f"{i}.gguf": Path(file).parent for i, file in enumerate(weights)}
    llama_cpp.convert([folder, "--vocab-only", "--outfile", f] for f, folder in folders.items())

    pieces = [" ", "  ", "\n", "\t", "1", "23", "a", "The", "'s", ".", "é", "e\u0301", "中", "🦀"]
    text = TEXT + "".join(np.random.default_rng(0).choice(pieces, 5000))
    for file, folder in folders.items():
        ours, original = TextProcessor(file), TextProcessor(folder)
        ids = [p.tokenizer.encode(text, add_special_tokens=True) for p in (ours, original)]
        assert ids[0] == ids[1]
        assert ours.tokenizer.decode(ids[0]) == original.tokenizer.decode(ids[0])
        assert set(ours.eos_token_ids) >= set(original.eos_token_ids)
        tools = TOOLS if "granite" in str(folder) else None
        for arguments in [(CONVERSATION,), (QUESTION, tools)]:
            assert ours.chat_prompt(*arguments) == original.chat_prompt(*arguments)


@pytest.mark.parametrize(
    "name", ["qwen35", "qwen2", "llama-bpe", "llama-spm", "refact", "starcoder", "gpt-2"]
)
def test_published_vocabularies_give_their_recorded_ids(name):
    file = llama_cpp.FOLDER / "models" / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, ids.split())) for ids in Path(f"{file}.out").read_text().splitlines()]
    tokenizer = TextProcessor(file).tokenizer
    for text, ids in zip(texts, expected, strict=True):
        if unicodedata.is_normalized("NFC", text):  # llama.cpp leaves out Qwen's normaliser
            assert tokenizer.encode(text, add_special_tokens=False) == ids, text
