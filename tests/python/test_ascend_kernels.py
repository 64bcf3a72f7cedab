"""Whole models through sluice's own Ascend kernels, on PTO's simulator under the stand-in."""

import itertools
import os
import signal

import numpy as np
import pytest

from accuracy import random_tokens
from sluice import LLM, DeviceError, SamplingParams
from stand_in import SOC_NAMES, Machine
from synthetic.storage import write_hollow_model
from synthetic.weights import random_tensors
from test_ascend_models import (
    EXCHANGES,
    FORMATS,
    SIZES_OF_THE_35B,
    WIDE,
    Problem,
    check_generation,
)
from test_oracle import LIMITS, distance_from_oracle
from test_ranks import worker_of_rank

NARROW = WIDE | {"hidden_size": 96}
ORACLES = {"bf16": "moe-bf16", "w8a8": "moe-w8a8-modelslim"}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    machine = Machine(monkeypatch, tmp_path)
    machine.install("a3", "9.1", kernels=True)
    return machine


SETTINGS = list(itertools.product(SOC_NAMES, ORACLES, (1, 2, 4), (False, True)))
# Every pair of a chip and a format, or a chip and a rank count, occurs in these.
SAMPLED = [
    ("a2", "bf16", 1, False),
    ("a2", "w8a8", 2, True),
    ("a2", "w8a8", 4, False),
    ("a3", "w8a8", 1, True),
    ("a3", "bf16", 2, False),
    ("a3", "bf16", 4, True),
    ("a5", "bf16", 1, True),
    ("a5", "w8a8", 2, False),
    ("a5", "w8a8", 4, True),
]


@pytest.mark.ascend_check
@pytest.mark.parametrize(
    ("chip", "weights", "ranks", "graphs"),
    SETTINGS if os.environ.get("SLUICE_ASCEND_CHECK") == "all" else SAMPLED,
)
def test_the_oracle(machine, test_data, chip, weights, ranks, graphs):
    name = ORACLES[weights]
    folder = test_data / "oracle" / "checkpoints" / name
    machine.install(chip, "9.1", kernels=True)
    options = {"ep_size": ranks, "enforce_eager": not graphs}
    with machine.load(folder, **options) as llm, LLM(folder, threads=1) as cpu:
        assert distance_from_oracle(llm, folder).within(LIMITS[name])
        check_generation(llm, cpu, LIMITS[name])
    events = machine.events()
    assert EXCHANGES & events.keys() == {"sluice_moe"}
    assert ("replayed.sluice_delta" in events) == graphs


def test_each_flag_and_barrier_is_needed_and_none_is_missing(machine, make_model):
    """Every launch is checked for races. Here it is checked again without each flag in turn. The
    sizes are such that every buffer is used more than once."""
    config = NARROW | {"hidden_size": 1056, "linear_key_head_dim": 128, "num_experts": 4}
    problem = Problem(make_model, config, "bf16")
    with machine.load(problem.folder) as llm:
        machine.set(CANN_STAND_IN_DROP_FLAGS=1)
        problem.check(llm)
    needed = {event: n for event, n in machine.events().items() if event.startswith("needed.")}
    assert len(needed) > 40
    assert [event for event, n in needed.items() if n == 0] == []


@pytest.mark.parametrize("weights", FORMATS)
def test_the_fused_operator_drops_nothing_at_the_worst_skew(machine, make_model, weights):
    """Every token of both ranks goes to rank 0, in one launch a layer."""
    tensors = random_tensors(NARROW)
    for name in tensors:
        if name.endswith("mlp.gate.weight"):
            tensors[name] = np.zeros_like(tensors[name])
    problem = Problem(make_model, NARROW, weights, tensors)
    machine.install("a2", kernels=True)
    with machine.load(problem.folder, ep_size=2) as llm:
        assert llm.plan["moe"]["path"] == "fused"
        prompts = [random_tokens(130, seed) for seed in (1, 2)]
        results = llm.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0))
        assert not llm.expert_load()[:, NARROW["num_experts_per_tok"] :].any()
    expected = problem.reference.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0))
    errors = [
        ours[token].logprob - theirs[token].logprob
        for result, other in zip(results, expected, strict=True)
        for token, ours, theirs in zip(
            result.prompt_token_ids, result.prompt_logprobs, other.prompt_logprobs, strict=True
        )
        if ours
    ]
    assert np.abs(errors).mean() <= problem.limit.logprob_error


@pytest.mark.parametrize("ranks", [1, 2])
def test_graphs_give_the_same_bits_as_single_launches(machine, make_model, ranks):
    """The sequences grow past a page, end one by one, and draw their tokens."""
    folder = make_model(NARROW)
    prompts = [random_tokens(length) for length in (122, 3, 20)]
    params = [
        SamplingParams(temperature=1, top_p=0.9, seed=count, max_tokens=count, ignore_eos=True)
        for count in (14, 9, 5)
    ]
    runs = []
    for enforce_eager in (True, False):
        with machine.load(folder, ep_size=ranks, enforce_eager=enforce_eager) as llm:
            tokens = [result.outputs[0].token_ids for result in llm.generate(prompts, params)]
            runs.append((tokens, llm.expert_load().tolist()))
        assert (machine.events()["graph"] == 0) == enforce_eager
    assert runs[0] == runs[1]


def test_the_launches_of_a_prompt_and_of_a_decode_step(machine, make_model):
    with machine.load(make_model(NARROW), ep_size=2, quantize="w8a8") as llm:

        def cost(prompt, tokens):
            machine.forget_events()
            llm.generate(
                [prompt], SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
            )
            return machine.events(os.getpid())

        prefill = cost(random_tokens(256), 1)
        cost([1], 4)
        step = cost([2], 5) - cost([3], 4)
    assert (prefill["sluice_moe"], prefill["sluice_delta"]) == (2, 5)
    assert step["patch"] == 1
    assert step["launch"] + step["synchronize"] - step["patch"] <= 10


@pytest.mark.ascend_check
def test_a_rank_that_never_comes_ends_the_kernel_at_its_deadline(machine, make_model):
    machine.set(HCCL_EXEC_TIMEOUT=2)
    with LLM(make_model(NARROW), device="ascend", ep_size=2, max_num_seqs=2) as llm:
        worker = worker_of_rank(1)
        os.kill(worker, signal.SIGSTOP)
        try:
            with pytest.raises(DeviceError, match="waited 2 s for rank 1"):
                llm.logits([1, 2, 3])
        finally:
            os.kill(worker, signal.SIGCONT)


@pytest.mark.ascend_check
@pytest.mark.parametrize("quantize", ["none", "w8a8"])
def test_the_sizes_of_the_35b_fit_the_chip(machine, tmp_path, quantize):
    """A layer of each kind. Its weights are zero, so this shows shapes and limits, not values."""
    write_hollow_model(tmp_path, SIZES_OF_THE_35B | {"vocab_size": 1024, "num_experts": 16})
    with machine.load(tmp_path, quantize=quantize, ep_size=2) as llm:
        [result] = llm.generate([random_tokens(33)], SamplingParams(max_tokens=2, ignore_eos=True))
    assert result.outputs[0].finish_reason == "length"
