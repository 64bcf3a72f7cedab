"""The checkpoint in tests/data, against the outputs that transformers gave for it."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from accuracy import BF16_LIMIT, W8A8_LIMIT, distance
from make_checkpoint import EXPECTED, FOLDER, GREEDY_TOKENS, SEEDS, write_checkpoint
from sluice import LLM, SamplingParams

SAVED = load_file(FOLDER / EXPECTED)
PROMPTS = [SAVED[f"{length}.prompt"].tolist() for length in SEEDS]
GREEDY = [SAVED[f"{length}.greedy"].tolist() for length in SEEDS]
LOGITS = [SAVED[f"{length}.logits"] for length in SEEDS]


@pytest.mark.parametrize(("quantize", "limit"), [("none", BF16_LIMIT), ("w8a8", W8A8_LIMIT)])
def test_logits(isa, quantize, limit):
    sequences = [prompt + greedy[:-1] for prompt, greedy in zip(PROMPTS, GREEDY, strict=True)]
    with LLM(FOLDER, quantize=quantize) as llm:
        assert distance(list(map(llm.logits, sequences)), LOGITS, sequences).within(limit)


def test_greedy_tokens(isa):
    with LLM(FOLDER) as llm:
        results = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=GREEDY_TOKENS))
    assert [result.outputs[0].token_ids for result in results] == GREEDY


def test_the_generator_reproduces_the_files(tmp_path):
    def model_files(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}

    write_checkpoint(tmp_path)
    assert model_files(tmp_path) == model_files(FOLDER)
    outputs = load_file(tmp_path / EXPECTED)
    assert outputs.keys() == SAVED.keys()
    for name, values in outputs.items():
        # torch orders its float32 sums by the CPU. Token ids must still be equal.
        np.testing.assert_allclose(values, SAVED[name], rtol=0, atol=1e-3, err_msg=name)
