"""Speculation from the outside. Its corners are in tests/cpp/speculation_test.cc."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from accuracy import BF16_LIMIT, random_tokens, relative_l2
from server.harness import eventually, serve
from sluice import LLM, CheckpointError, PlanError, SamplingParams
from sluice.locate import plan_model
from stand_in import Machine
from synthetic.configs import tiny_config
from synthetic.weights import draft_head_tensors, random_tensors
from test_oracle import LIMITS, cases_of

CONFIG = tiny_config(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
PROMPTS = [random_tokens(length) for length in (61, 2, 35)]
# A random head is right often enough only if there are few tokens to choose from.
NARROW = {"logit_bias": {1: 30, 2: 30}, "max_tokens": 40, "logprobs": 2}


@pytest.fixture(scope="module")
def with_head(make_model):
    return make_model(CONFIG, tensors=random_tensors(CONFIG) | draft_head_tensors(CONFIG))


@pytest.fixture(scope="module")
def without_head(make_model):
    return make_model(CONFIG)


def two_turns(llm):
    params = [SamplingParams(temperature=t, seed=1, **NARROW) for t in (0, 1, 4)]
    first = llm.generate(PROMPTS, params)
    history = [[*turn.prompt_token_ids, *turn.outputs[0].token_ids, 7] for turn in first]
    second = llm.generate(history, params)
    assert second[0].num_cached_tokens > len(PROMPTS[0])
    return first + second


def runs_until_drafted(llm, run=two_turns):
    """Until drafts were both kept and rejected. Those that lose time stop for a while."""
    runs = []

    def has_drafted():
        runs.append(run(llm))
        stats = llm._engine.stats()
        return 0 < stats.accepted_tokens < stats.drafted_tokens

    def counts():
        stats = llm._engine.stats()
        return f"{len(runs)} runs kept {stats.accepted_tokens} of {stats.drafted_tokens} drafts"

    eventually(has_drafted, counts)
    return runs


def draft_logits(folder, device, tokens):
    """What the MTP head predicts for the token after these. The engine never shows a draft."""
    program = Path(os.environ.get("SLUICE_BUILD_DIR", "build/release"), "sluice_draft_logits")
    if not program.exists():
        pytest.skip(f"needs {program}: run `make test`")
    output = subprocess.check_output([program, folder, device, *map(str, tokens)], text=True)
    return np.array(output.split(), np.float32)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("mtp", {}),
        ("mtp", {"ep_size": 2, "quantize": "w8a8"}),
        ("mtp", {"ep_size": 4, "tp_size": 2}),
        ("mtp", {"tp_size": 5, "quantize": "w4a8"}),
        ("lookup", {"ep_size": 2}),
        ("lookup", {"tp_size": 3}),
    ],
)
def test_the_output_is_that_of_plain_decoding(with_head, without_head, method, options):
    folder = with_head if method == "mtp" else without_head
    with LLM(folder, quantize=options.get("quantize"), num_speculative_tokens=0) as plain:
        expected = [turn.outputs for turn in two_turns(plain)]
    with LLM(folder, num_speculative_tokens=3, **options) as llm:
        assert llm.plan["speculation"] == {"method": method, "num_speculative_tokens": 3}
        for turns in runs_until_drafted(llm):
            assert [turn.outputs for turn in turns] == expected


@pytest.mark.parametrize("name", LIMITS)
def test_the_head_matches_the_oracle(test_data, name):
    folder = test_data / "oracle" / "checkpoints" / name
    saved = load_file(folder / "expected_logits.safetensors")
    actual, expected = [], []
    for case_name, case in cases_of(folder).items():
        actual.extend(draft_logits(folder, "cpu", case["prompt_ids"] + case["greedy_ids"][:1]))
        expected.extend(saved[f"{case_name}.mtp_logits"])
    assert relative_l2(np.array(actual), np.array(expected)) <= LIMITS[name].relative_l2


def test_the_4_bit_copy_of_the_output_head_drafts_much_as_the_true_one(with_head, monkeypatch):
    exact = draft_logits(with_head, "cpu", PROMPTS[0])
    monkeypatch.setenv("WITH_4_BIT_HEAD", "1")
    # Sixteen levels over normal values leave an error of about a tenth.
    assert 0.02 < relative_l2(draft_logits(with_head, "cpu", PROMPTS[0]), exact) < 0.12


def test_it_is_on_wherever_there_is_a_head_that_fits(with_head, without_head, model):
    def method(folder, **options):
        return plan_model(folder, options)["speculation"]["method"]

    assert method(with_head) == "mtp"
    assert method(with_head, num_speculative_tokens=0) == "none"
    assert method(without_head) == "none"
    assert method(model) == "none"  # its head is damaged
    limits = {"max_num_seqs": 1, "enable_prefix_caching": False}
    memory = plan_model(with_head, limits | {"num_speculative_tokens": 0})["memory"]
    just_enough = str(memory["kv_cache_bytes"] + memory["state_bytes"])
    assert method(with_head, cache_memory=just_enough, **limits) == "none"


@pytest.mark.parametrize("has_head", [False, True])
def test_a_grammar_takes_few_steps_for_what_it_forces(make_model, with_head, has_head):
    folder = with_head if has_head else make_model(tiny_config("qwen3"))
    properties = {name * 8: {"type": "boolean"} for name in ("XQ", "ZJ")}  # a token a letter
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    blanks = [token for token in range(290) if tokenizer.decode([token]).isspace()]
    request = {
        "messages": [{"role": "user", "content": "the gate"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        "chat_template_kwargs": {"enable_thinking": False},
        "temperature": 0,
        "logit_bias": {str(token): -100 for token in blanks},
        "logprobs": True,
    }

    def reply_and_steps(*flags):
        with serve(folder, "--threads", 1, *flags) as server:
            reply = server.post("/v1/chat/completions", request).json["choices"]
            return reply, server.metrics()["steps_total"]

    expected, plain_steps = reply_and_steps("--num-speculative-tokens", 0)
    reply, steps = reply_and_steps()
    assert (reply, reply[0]["finish_reason"]) == (expected, "stop")
    assert steps < plain_steps / 2


def test_served_replies_do_not_change(with_head):
    request = {
        "messages": [{"role": "user", "content": "the gate holds"}],
        "seed": 3,
        "max_tokens": 60,
        "logit_bias": {"65": 12, "66": 12},
        "chat_template_kwargs": {"enable_thinking": True},
    }
    schema = {"name": "flags", "schema": {"type": "array", "items": {"type": "boolean"}}}
    variants = [
        {"stop": "aaa"},
        {"response_format": {"type": "json_schema", "json_schema": schema}},
    ]

    def replies(server):
        return [server.post("/v1/chat/completions", request | v).json["choices"] for v in variants]

    flags = ["--threads", 1, "--thinking-budget", 20]
    with serve(with_head, *flags, "--num-speculative-tokens", 0) as server:
        expected = replies(server)
    config = '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'
    with serve(with_head, *flags, "--speculative-config", config) as server:

        def has_kept_drafts():
            assert replies(server) == expected
            return server.metrics()["accepted_tokens_total"] > 0

        eventually(has_kept_drafts)


@pytest.mark.parametrize(
    ("chip", "options"),
    [
        ("a3", {"ep_size": 2}),
        pytest.param("a2", {}, marks=pytest.mark.ascend_check),
        pytest.param("a5", {"ep_size": 2, "quantize": "w8a8"}, marks=pytest.mark.ascend_check),
    ],
)
def test_on_ascend(monkeypatch, tmp_path, with_head, chip, options):
    """Bits are not promised there, so the CPU scores the tokens that it chose."""
    machine = Machine(monkeypatch, tmp_path)
    machine.install(chip, kernels=chip == "a2")
    with machine.load(with_head, num_speculative_tokens=3, **options) as llm:
        turns = [turn for run in runs_until_drafted(llm) for turn in run]
    errors = []
    with LLM(with_head) as cpu:
        for turn in turns:
            [output] = turn.outputs
            rows = cpu.logits(turn.prompt_token_ids + output.token_ids[:-1])[
                -NARROW["max_tokens"] :
            ]
            for row, token, reported in zip(rows, output.token_ids, output.logprobs, strict=True):
                errors.append(reported[token].logprob - row[token] + np.logaddexp.reduce(row))
    limit = LIMITS["moe-w8a8-modelslim"] if "quantize" in options else BF16_LIMIT
    assert np.abs(errors).mean() <= limit.logprob_error


@pytest.mark.parametrize(
    "chip", ["a3", *(pytest.param(chip, marks=pytest.mark.ascend_check) for chip in ("a2", "a5"))]
)
def test_the_head_on_ascend_matches_the_cpus(monkeypatch, tmp_path, with_head, chip):
    Machine(monkeypatch, tmp_path).install(chip)
    ours, cpus = (draft_logits(with_head, device, PROMPTS[0]) for device in ("ascend", "cpu"))
    assert relative_l2(ours, cpus) <= BF16_LIMIT.relative_l2


def test_a_damaged_head_stops_only_those_who_speculate(model):
    """The shared model's `mtp.fc` has the wrong shape, and every other test loads it."""
    with pytest.raises(CheckpointError, match=r"needs the MTP head.*mtp\.fc\.weight"):
        LLM(model, num_speculative_tokens=1)


@pytest.mark.parametrize("tokens", [-1, 17])
def test_the_length_has_limits(with_head, tokens):
    with pytest.raises(PlanError, match=r"num_speculative_tokens.*from 0 to 16"):
        LLM(with_head, num_speculative_tokens=tokens)
