"""Whole models on CANN's stock operators, against the stand-in."""

import os
import signal
from functools import cache

import numpy as np
import pytest

from accuracy import BF16_LIMIT, W8A8_LIMIT, distance, random_tokens
from sluice import LLM, SamplingParams, write_placement
from stand_in import SOC_NAMES, Machine
from synthetic.configs import MODEL_TYPES, tiny_config
from synthetic.storage import MODELSLIM, Layout, dequantized, write_hollow_model
from synthetic.weights import random_tensors
from test_oracle import LIMITS, distance_from_oracle
from test_ranks import worker_of_rank

# Dispatch V2 takes no smaller hidden size on A3 and A5.
WIDE = tiny_config(
    hidden_size=1024,
    num_hidden_layers=2,
    layer_types=["linear_attention", "full_attention"],
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=32,
    linear_value_head_dim=16,
    num_experts=8,
    moe_intermediate_size=32,
)
SIZES_OF_THE_35B = WIDE | {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "rope_parameters": WIDE["rope_parameters"] | {"mrope_section": [11, 11, 10]},
}
FORMATS = {"bf16": (Layout(nested=True), BF16_LIMIT), "w8a8": (MODELSLIM, W8A8_LIMIT)}
PROMPTS = [random_tokens(length) for length in (200, 1, 2, 35)]
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=5)

PATHS = {
    "alone": {},
    "dispatch": {"moe": "unfused", "dispatch_mode": "low_latency"},
    "all-to-all": {"moe": "unfused", "dispatch_mode": "normal"},
}
EXCHANGES = {"aclnnMoeDistributeDispatchV2", "HcclAlltoAllV", "sluice_moe"}

# Every chip, format, rank count and path occurs in these.
QUICK = {
    ("a2", "bf16", 1, "alone"),
    ("a5", "w8a8", 1, "alone"),
    ("a2", "w8a8", 2, "dispatch"),
    ("a3", "w8a8", 2, "dispatch"),
    ("a3", "bf16", 4, "all-to-all"),
}


def settings(quick):
    return [
        pytest.param(*setting, marks=() if setting in quick else pytest.mark.ascend_check)
        for chip in SOC_NAMES
        for weights in FORMATS
        for ranks in (1, 2, 4)
        for path in PATHS
        if (path == "alone") == (ranks == 1)
        for setting in [(chip, weights, ranks, path)]
    ]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


class Problem:
    """A checkpoint, and the CPU's answers for the values that it stores, in float32."""

    def __init__(self, make_model, config, weights, tensors=None):
        layout, self.limit = FORMATS[weights]
        tensors = tensors or random_tensors(config)
        self.folder = make_model(config, layout, tensors=tensors)
        exact = make_model(config, Layout(dtype="f32"), tensors=dequantized(tensors, layout))
        self.reference = LLM(exact, device="cpu", threads=1)

    def check(self, llm):
        expected = self.reference.logits(PROMPTS[0])
        assert distance([llm.logits(PROMPTS[0])], [expected], PROMPTS[:1]).within(self.limit)
        check_generation(llm, self.reference, self.limit)


def check_generation(llm, reference, limit):
    """A batch that decodes, and then a turn that goes on from the prefix cache."""
    first = llm.generate(PROMPTS, GREEDY)
    [turn] = llm.generate([PROMPTS[0] + first[0].outputs[0].token_ids + [5, 6, 7]], GREEDY)
    assert turn.num_cached_tokens >= len(PROMPTS[0])
    for results in (first, [turn]):
        errors = []
        for result in results:
            [output] = result.outputs
            logits = reference.logits(result.prompt_token_ids + output.token_ids[:-1])
            rows = logits[-GREEDY.max_tokens :].astype(np.float64)
            for row, reported in zip(rows, output.logprobs, strict=True):
                logprobs = row - np.logaddexp.reduce(row)
                errors += [entry.logprob - logprobs[token] for token, entry in reported.items()]
        assert np.abs(errors).mean() <= limit.logprob_error


@pytest.fixture(scope="module")
def wide(make_model):
    return cache(lambda weights: Problem(make_model, WIDE, weights))


def open_requests(machine):
    return EXCHANGES & machine.events().keys()


@pytest.mark.parametrize(("chip", "weights", "ranks", "path"), settings(QUICK))
def test_each_path(machine, wide, chip, weights, ranks, path):
    machine.install(chip)
    with machine.load(wide(weights).folder, ep_size=ranks, **PATHS[path]) as llm:
        wide(weights).check(llm)
    expected = {
        "alone": set(),
        "dispatch": {"aclnnMoeDistributeDispatchV2"},
        "all-to-all": {"HcclAlltoAllV"},
    }
    assert open_requests(machine) == expected[path]
    assert ("aclnnChunkGatedDeltaRule" in machine.events()) == (chip == "a5")


@pytest.mark.parametrize(("weights", "ranks", "tp_size"), [("w8a8", 4, 2), ("bf16", 3, 3)])
def test_tensor_parallel_ranks(machine, wide, weights, ranks, tp_size):
    with machine.load(wide(weights).folder, ep_size=ranks, tp_size=tp_size) as llm:
        wide(weights).check(llm)


@pytest.mark.parametrize(
    ("chip", "weights", "ranks", "path"), settings({("a3", "w8a8", 2, "dispatch")})
)
def test_the_oracle(machine, test_data, chip, weights, ranks, path):
    """Its hidden size is 256, so on A3 and A5 small steps go by all-gather."""
    name = {"bf16": "moe-bf16", "w8a8": "moe-w8a8-modelslim"}[weights]
    folder = test_data / "oracle" / "checkpoints" / name
    machine.install(chip)
    with machine.load(folder, ep_size=ranks, **PATHS[path]) as llm, LLM(folder, threads=1) as cpu:
        assert distance_from_oracle(llm, folder).within(LIMITS[name])
        check_generation(llm, cpu, LIMITS[name])


@pytest.mark.ascend_check
@pytest.mark.parametrize("chip", SOC_NAMES)
@pytest.mark.parametrize("name", ["dense-bf16-tied", "moe-w8a8-compressed-tensors"])
def test_the_other_oracles_on_cann_9_1(machine, test_data, chip, name):
    folder = test_data / "oracle" / "checkpoints" / name
    machine.install(chip, "9.1")
    with machine.load(folder) as llm:
        assert distance_from_oracle(llm, folder).within(LIMITS[name])


@pytest.mark.ascend_check
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_each_family(machine, make_model, model_type):
    problem = Problem(make_model, tiny_config(model_type, num_hidden_layers=4), "bf16")
    with machine.load(problem.folder) as llm:
        problem.check(llm)


@pytest.mark.parametrize("mode", ["normal", "low_latency"])
def test_int8_experts_on_a5_get_int8_rows(machine, wide, mode):
    machine.install("a5")
    with machine.load(wide("w8a8").folder, ep_size=2, dispatch_mode=mode) as llm:
        check_generation(llm, wide("w8a8").reference, W8A8_LIMIT)
    sent = {event for event in machine.events() if event.startswith("dispatched.")}
    assert "dispatched.int8" in sent


@pytest.mark.parametrize(
    "setup", [("a3", "9.1", True), ("a2", "9.1", False), ("a5", "9.2", False)], ids=str
)
def test_a_reused_state_slot_starts_from_zero(machine, wide, setup):
    machine.install(*setup)
    with machine.load(wide("bf16").folder, max_num_seqs=1, enable_prefix_caching=False) as llm:
        for prompt in PROMPTS[1:]:
            fresh = llm.logits(prompt)
            llm.logits(random_tokens(9))
            assert np.isfinite(fresh).all()
            np.testing.assert_array_equal(llm.logits(prompt), fresh)


@pytest.mark.parametrize("moe", [pytest.param("fused", marks=pytest.mark.ascend_check), "unfused"])
def test_odd_sizes_and_uneven_ranks_with_copied_experts(machine, make_model, tmp_path, moe):
    config = tiny_config(num_hidden_layers=2, layer_types=WIDE["layer_types"])
    problem = Problem(make_model, config, "w8a8")
    machine.install("a3", kernels=moe == "fused")
    load = np.arange(2 * config["num_experts"]).reshape(2, -1) ** 3
    write_placement(tmp_path / "placement.json", load, ep_size=3, redundant=3)
    options = {"ep_size": 3, "expert_placement": tmp_path / "placement.json", "moe": moe}
    with machine.load(problem.folder, **options) as llm:
        problem.check(llm)


def test_an_unknown_chip_runs_in_f16(machine, wide):
    machine.install("Ascend1000")
    with machine.load(wide("w8a8").folder, ep_size=2) as llm:
        assert llm.plan["state"]["kv_dtype"] == "f16"
        wide("w8a8").check(llm)


def test_sequences_that_share_more_pages_than_the_cache_has(machine, wide):
    prompts = [[*PROMPTS[0], token] for token in range(4)]
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
    with machine.load(wide("bf16").folder, cache_memory="400KiB") as llm:
        assert llm.plan["limits"]["kv_pages"] < 4 * 2
        results = llm.generate(prompts, params)
    assert [result.outputs[0].finish_reason for result in results] == ["length"] * 4


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kernels", [False, True])
def test_decoding_waits_once_a_step_and_allocates_nothing(machine, wide, ranks, kernels):
    machine.install("a3", kernels=kernels)
    params = SamplingParams(temperature=1, top_k=20, top_p=0.9, ignore_eos=True)
    with machine.load(wide("w8a8").folder, enable_prefix_caching=False, ep_size=ranks) as llm:

        def cost(tokens):
            params.max_tokens = tokens
            before = machine.events(os.getpid())
            llm.generate([[1, 2]], params)
            return machine.events(os.getpid()) - before

        cost(3)
        events = cost(7)
    assert events["synchronize"] == 7
    assert events["allocated"] == 0


@pytest.mark.ascend_check
@pytest.mark.parametrize("kernels", [False, True])
def test_a_lost_rank_is_replaced(machine, wide, kernels):
    machine.install("a3", kernels=kernels)
    machine.set(HCCL_EXEC_TIMEOUT=10)
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    with LLM(wide("bf16").folder, device="ascend", tp_size=2, max_num_seqs=2) as llm:
        expected = llm.generate([1, 2, 3], params)
        os.kill(worker_of_rank(1), signal.SIGKILL)
        assert llm.generate([1, 2, 3], params) == expected
        assert llm._engine.stats().rank_restarts == 1
    machine.assert_nothing_leaked()


@pytest.mark.ascend_check
@pytest.mark.parametrize(
    ("chip", "quantize", "ranks"),
    [("a2", "none", 1), ("a2", "w8a8", 2), ("a3", "none", 2), ("a3", "w8a8", 2), ("a5", "w8a8", 2)],
)
def test_the_sizes_of_the_35b_break_no_limit(machine, tmp_path, chip, quantize, ranks):
    """A layer of each kind. Its weights are zero, so this shows shapes and limits, not values."""
    write_hollow_model(tmp_path, SIZES_OF_THE_35B)
    machine.install(chip)
    with machine.load(tmp_path, quantize=quantize, ep_size=ranks) as llm:
        params = SamplingParams(temperature=1, top_k=20, max_tokens=2, ignore_eos=True)
        [first] = llm.generate([PROMPTS[0]], params)
        [turn] = llm.generate([PROMPTS[0] + first.outputs[0].token_ids + [5]], params)
    assert turn.num_cached_tokens >= len(PROMPTS[0])
    assert turn.outputs[0].finish_reason == "length"
