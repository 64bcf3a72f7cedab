"""Checkpoints made elsewhere, in the published Qwen3.5 layouts, with transformers' outputs."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from accuracy import BF16_LIMIT, W8A8_LIMIT, Distance, next_token_logprobs, relative_l2
from sluice import LLM, SamplingParams

LIMITS = {
    "moe-bf16": BF16_LIMIT,
    "dense-bf16-tied": BF16_LIMIT,
    "moe-fp8-block": BF16_LIMIT,
    "moe-w8a8-modelslim": W8A8_LIMIT,
    "moe-w8a8-compressed-tensors": W8A8_LIMIT,
}


@pytest.fixture
def checkpoints(test_data):
    return test_data / "oracle" / "checkpoints"


def cases_of(folder):
    cases = json.loads((folder / "expected.json").read_bytes())["cases"]
    return {case["name"]: case for case in cases}


def distance_from_oracle(llm, folder):
    saved = load_file(folder / "expected_logits.safetensors")
    actual, expected, logprob_errors = [], [], []
    for case_name, case in cases_of(folder).items():
        prompt = case["prompt_ids"]
        logits = llm.logits(prompt + case["greedy_ids"][:-1])
        actual.append(logits[len(prompt) - 1 :])
        expected.append(saved[f"{case_name}.greedy_logits"])
        logprobs = next_token_logprobs(logits[: len(prompt)], prompt)
        logprob_errors.extend(logprobs - case["prompt_logprobs"])

    actual, expected = np.concatenate(actual), np.concatenate(expected)
    agreement = np.mean(actual.argmax(axis=1) == expected.argmax(axis=1))
    return Distance(relative_l2(actual, expected), agreement, np.abs(logprob_errors).mean())


@pytest.mark.parametrize("name", LIMITS)
def test_logits(checkpoints, name, isa):
    with LLM(checkpoints / name) as llm:
        assert distance_from_oracle(llm, checkpoints / name).within(LIMITS[name])


@pytest.mark.parametrize("name", LIMITS)
def test_chat_prompt(checkpoints, name):
    case = cases_of(checkpoints / name)["chat"]
    with LLM(checkpoints / name) as llm:
        [result] = llm.chat(case["messages"], SamplingParams(max_tokens=1))
    assert (result.prompt, result.prompt_token_ids) == (case["prompt_text"], case["prompt_ids"])
