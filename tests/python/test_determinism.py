"""Same request, same bits."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from accuracy import random_tokens
from sluice import LLM, SamplingParams
from synthetic.configs import tiny_config
from synthetic.storage import COMPRESSED_TENSORS, MODELSLIM, Layout

MODELS = {
    "bf16": ("qwen3_5_moe", Layout()),
    "f32": ("qwen3_5_moe", Layout("f32")),
    "modelslim": ("qwen3_5_moe", MODELSLIM),
    "compressed-tensors": ("qwen3_5_moe", COMPRESSED_TENSORS),
    "dense": ("llama", Layout("f16")),
}
PROMPT = random_tokens(149)
BATCH = [random_tokens(length) for length in (1, 2, 3, 5, 31, 64, 65, 130, 7, 1, 90)]
# Flat enough that the last bits of the logits decide some of the draws.
SAMPLED = [
    SamplingParams(temperature=2.0, seed=seed, max_tokens=9 + 3 * seed, ignore_eos=True)
    for seed in range(len(BATCH))
]


@pytest.fixture(scope="module", params=MODELS)
def folder(request, make_model):
    model_type, layout = MODELS[request.param]
    return make_model(tiny_config(model_type), layout)


def logit_bits(llm, prompt=PROMPT):
    logits = llm.logits(prompt)
    assert np.isfinite(logits).all()
    return logits.view(np.uint32)


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]


def test_chunking_and_threads(folder, isa):
    with LLM(folder, threads=1) as llm:
        expected = logit_bits(llm)
    for threads, chunk in [(1, 1), (2, 2), (1, 7), (3, 17), (2, 512), (5, 64)]:
        with LLM(folder, threads=threads, max_num_batched_tokens=chunk) as llm:
            np.testing.assert_array_equal(logit_bits(llm), expected, f"{threads=} {chunk=}")


def test_a_prefix_does_not_see_what_follows(folder, isa):
    with LLM(folder) as llm:
        whole = logit_bits(llm)
        for length in (1, 3, 64, 100):
            np.testing.assert_array_equal(logit_bits(llm, PROMPT[:length]), whole[:length])


def test_a_used_slot_is_as_good_as_new(folder, isa):
    with LLM(folder, max_num_seqs=1) as llm:
        fresh = logit_bits(llm, PROMPT[:1])
        for later in (PROMPT[:1], PROMPT[:2]):
            llm.generate(random_tokens(200), SamplingParams(max_tokens=5))
            np.testing.assert_array_equal(logit_bits(llm, later)[:1], fresh)


def test_logits_among_other_requests(folder, isa):
    with LLM(folder, max_num_batched_tokens=37) as llm:
        alone = logit_bits(llm)
        long = SamplingParams(max_tokens=300, ignore_eos=True)
        others = [llm.stream(prompt, long) for prompt in BATCH[:5]]
        for stream in others:
            next(stream)
        with ThreadPoolExecutor(3) as pool:
            for bits in pool.map(logit_bits, [llm] * 3):
                np.testing.assert_array_equal(bits, alone)


def test_tokens_in_any_batch(folder, isa):
    with LLM(folder) as llm:
        alone = [
            tokens_of(llm.generate(p, params))[0] for p, params in zip(BATCH, SAMPLED, strict=True)
        ]
        assert tokens_of(llm.generate(BATCH, SAMPLED)) == alone
        assert tokens_of(llm.generate(BATCH[::-1], SAMPLED[::-1])) == alone[::-1]
    with LLM(folder, max_num_seqs=3, max_num_batched_tokens=11) as llm:
        assert tokens_of(llm.generate(BATCH, SAMPLED)) == alone


def test_tokens_when_the_cache_is_short(folder):
    """Room for little more than one sequence, so that the others must wait or give way."""
    params = SamplingParams(temperature=2.0, seed=1, max_tokens=100, ignore_eos=True)
    with LLM(folder, max_num_seqs=4, max_model_len=256) as llm:
        expected, memory = tokens_of(llm.generate(BATCH, params)), llm.plan["memory"]
    budget = memory["state_bytes"] + memory["kv_cache_bytes"] // 3
    with LLM(folder, max_num_seqs=4, max_model_len=256, cache_memory=f"{budget}B") as llm:
        assert tokens_of(llm.generate(BATCH, params)) == expected


def test_decoding_agrees_with_scoring(folder, isa):
    with LLM(folder) as llm:
        params = SamplingParams(temperature=0, max_tokens=70, ignore_eos=True)
        [generated] = tokens_of(llm.generate(PROMPT[:9], params))
        assert llm.logits(PROMPT[:9] + generated[:-1])[8:].argmax(axis=1).tolist() == generated
