"""`sluice plan` for a machine that is not this one."""

import random
import re

import pytest

from sluice import PlanError
from sluice.locate import plan_model
from synthetic.configs import tiny_config
from synthetic.storage import write_json

SIZES = {
    "hidden_size": 2048,
    "head_dim": 128,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "max_position_embeddings": 262144,
    "vocab_size": 150_000,
    "intermediate_size": 32768,
    "moe_intermediate_size": 8192,
    "num_experts": 16,
}


@pytest.fixture
def folder(tmp_path):
    write_json(tmp_path / "config.json", tiny_config(**SIZES))
    return tmp_path


def followed(advice, options):
    """The options after one piece of advice, read as a person would."""
    given, _, dropped = advice.partition("without")
    names = [flag.replace("-", "_") for flag in re.findall(r"--(\S+)", dropped)]
    changed = {name: value for name, value in options.items() if name not in names}
    for flag, value in re.findall(r"--(\S+) (\S+)", given):
        changed[flag.replace("-", "_")] = int(value) if value.isdigit() else value
    return changed


def test_every_piece_of_advice_leads_to_a_plan_that_fits(tmp_path):
    draw, flags = random.Random(0), set()
    choices = {
        "quantize": ["w8a8"],
        "cache_memory": ["2GiB", "64GiB"],
        "max_model_len": [4096, 262144],
        "max_num_seqs": [8, 2048],
        "max_num_batched_tokens": [16384],
        "gpu_memory_utilization": [0.3, 0.9],
        "tp_size": [2],
    }
    for _ in range(150):
        family = draw.choice(["qwen3_5_moe", "qwen3_5", "qwen3_moe", "llama"])
        write_json(tmp_path / "config.json", tiny_config(family, **SIZES))
        options = {
            name: draw.choice(values) for name, values in choices.items() if draw.random() < 0.3
        }
        options["device"] = draw.choice(["cpu", "cuda:h200", "ascend:910b"])
        options["device_memory"] = f"{draw.randint(2, 14)}GiB"
        try:
            plan = plan_model(tmp_path, options)
        except PlanError:  # such as a cache that is too small for its sequences
            continue
        _, _, sentence = "".join(plan["warnings"][-1:]).partition("It would fit ")
        for advice in filter(None, sentence.split("; or ")):
            assert plan_model(tmp_path, followed(advice, options))["fits"], (options, advice)
            flags |= set(re.findall(r"--\S+", advice))
    assert flags >= {
        "--quantize",
        "--cache-memory",
        "--max-model-len",
        "--max-num-seqs",
        "--tp-size",
        "--ep-size",
    }


def test_the_ranks_that_are_advised_are_the_fewest(folder):
    options = {"device": "cuda:h100", "device_memory": "6GiB", "expert_device": "same"}
    advice = re.findall(r"--(\w\w)-size (\d+)", plan_model(folder, options)["warnings"][-1])
    assert [kind for kind, _ in advice] == ["tp", "ep"]
    for kind, ranks in advice:
        fits = [
            plan_model(folder, options | {f"{kind}_size": n})["fits"]
            for n in range(1, int(ranks) + 1)
        ]
        assert fits == [False] * (int(ranks) - 1) + [True]


def test_sequences_of_a_stated_length_get_the_memory_that_there_is(folder):
    options = {"device": "cuda:h100", "max_num_seqs": 64, "max_model_len": 32768}
    limits = plan_model(folder, options)["limits"]
    assert (limits["kv_tokens"], limits["full_length_seqs"]) == (64 * 32768, 64)
    tight = plan_model(folder, options | {"device_memory": "15GiB"})
    assert 1 < tight["limits"]["full_length_seqs"] == tight["limits"]["kv_tokens"] // 32768 < 64
    assert tight["memory"]["total_bytes"] > 14 << 30


def test_the_limit_on_decoding_follows_from_the_bandwidth(folder):
    plan = plan_model(folder, {"device": "cuda:H200"})
    sizes = {module["role"]: module["bytes"] for module in plan["modules"]}
    read = sum(sizes.values()) - sizes["embedding"] - sizes["experts"] * (1 - 3 / 16)
    assert plan["speed"]["decode_limit_tok_s"] == pytest.approx(4.8e12 / read, rel=1e-3)
    host = plan_model(folder, {"device_memory": "64GiB", "device_bandwidth": "480GB/s"})
    assert host["speed"]["decode_limit_tok_s"] == pytest.approx(4.8e11 / read, rel=1e-2)
    assert plan_model(folder, {})["speed"]["decode_limit_tok_s"] is None


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--device ascend:910B", None),
        ("--device-memory 1GiB", "not enough memory"),
        ("--device ascend:310p", "sluice cannot run here"),
        ("--device cuda:v100", "sluice cannot run on cuda:v100: its compute capability is 7,"),
        ("--device-memory lots", "expected a size"),
    ],
)
def test_check_fails_unless_it_would_run(cli, folder, flags, cause):
    result = cli("plan", folder, "--check", *flags.split())
    assert result.returncode == (1 if cause else 0)
    assert (cause or "") in result.stderr
