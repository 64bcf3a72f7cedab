"""Speculation from the outside. Its corners are in tests/cpp/speculation_test.cc."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from accuracy import BF16_LIMIT, random_tokens, relative_l2
from server.harness import serve
from sluice import LLM, CheckpointError, PlanError, SamplingParams, _core
from sluice.options import core_options
from stand_in import Machine, thorough
from synthetic.configs import tiny_config
from synthetic.weights import draft_head_tensors, random_tensors
from test_oracle import LIMITS, cases_of

CONFIG = tiny_config(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
PROMPTS = [random_tokens(length) for length in (61, 2, 35)]
# A random head is right often enough only if there are few tokens to choose from.
NARROW = {"logit_bias": {1: 30, 2: 30}, "max_tokens": 40, "logprobs": 2}


@pytest.fixture(autouse=True)
def whatever_the_clock_says(monkeypatch):
    monkeypatch.setenv("SLUICE_ALWAYS_DRAFT", "1")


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


def assert_drafted(llm):
    stats = llm._engine.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


@pytest.mark.parametrize(
    ("method", "options"),
    [("mtp", {}), ("mtp", {"ep_size": 2, "quantize": "w8a8"}), ("lookup", {"ep_size": 2})],
)
def test_the_output_is_that_of_plain_decoding(with_head, without_head, method, options):
    folder = with_head if method == "mtp" else without_head
    with LLM(folder, quantize=options.get("quantize")) as plain:
        expected = [turn.outputs for turn in two_turns(plain)]
    with LLM(folder, num_speculative_tokens=3, **options) as llm:
        assert llm.plan["speculation"] == {"method": method, "num_speculative_tokens": 3}
        assert [turn.outputs for turn in two_turns(llm)] == expected
        assert_drafted(llm)


@pytest.mark.parametrize("name", LIMITS)
def test_the_head_matches_the_oracle(test_data, name):
    folder = test_data / "oracle" / "checkpoints" / name
    saved = load_file(folder / "expected_logits.safetensors")
    options = core_options({"num_speculative_tokens": 1})
    actual, expected = [], []
    for case_name, case in cases_of(folder).items():
        actual += _core.draft_logits(folder, options, case["prompt_ids"] + case["greedy_ids"][:1])
        expected.extend(saved[f"{case_name}.mtp_logits"])
    assert relative_l2(np.array(actual), np.array(expected)) <= LIMITS[name].relative_l2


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

    def replies(*flags):
        with serve(with_head, "--threads", 1, "--thinking-budget", 20, *flags) as server:
            answers = [server.post("/v1/chat/completions", request | v) for v in variants]
            metrics = server.metrics()
        return [answer.json["choices"] for answer in answers], metrics["accepted_tokens_total"] > 0

    expected, _ = replies()
    config = '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'
    assert replies("--speculative-config", config) == (expected, True)


@pytest.mark.parametrize(
    ("chip", "options"),
    [
        ("a3", {"ep_size": 2}),
        pytest.param("a2", {}, marks=thorough),
        pytest.param("a5", {"ep_size": 2, "quantize": "w8a8"}, marks=thorough),
    ],
)
def test_on_ascend(monkeypatch, tmp_path, with_head, chip, options):
    """Bits are not promised there, so the CPU scores the tokens that it chose."""
    machine = Machine(monkeypatch, tmp_path)
    machine.install(chip)
    with machine.load(with_head, num_speculative_tokens=3, **options) as llm:
        turns = two_turns(llm)
        assert_drafted(llm)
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

    tokens = PROMPTS[0]
    ours, cpus = (
        _core.draft_logits(
            with_head, core_options({"num_speculative_tokens": 1, "device": device}), tokens
        )
        for device in ("ascend", "cpu")
    )
    assert relative_l2(np.array(ours), np.array(cpus)) <= BF16_LIMIT.relative_l2


def test_a_damaged_head_stops_only_those_who_speculate(model):
    """The shared model's `mtp.fc` has the wrong shape, and every other test loads it."""
    with pytest.raises(CheckpointError, match=r"needs the MTP head.*mtp\.fc\.weight"):
        LLM(model, num_speculative_tokens=1)


@pytest.mark.parametrize("tokens", [-1, 17])
def test_the_length_has_limits(with_head, tokens):
    with pytest.raises(PlanError, match=r"num_speculative_tokens.*from 0 to 16"):
        LLM(with_head, num_speculative_tokens=tokens)
