"""`sluice.moe`: the operator on its own."""

import runpy
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from moe_layer import (
    EXPERTS,
    ROUTED,
    SHARED,
    TOP_K,
    exact_result,
    random_tokens,
    relative_error,
    result_of_one_rank,
)
from reference import import_transformers
from sluice import DeviceError, Error, PlanError, RequestError
from sluice.moe import Ffn, Group, Int8
from wire_formats import decoded

# Each rounding to BF16 adds an error of about 2^-9; each to INT8, about 1% of a normal row.
BF16_ERROR, W8A8_ERROR = 0.006, 0.03
TOKENS = random_tokens(50)
EXAMPLE = Path(__file__).parents[2] / "examples/operator/transformers_block.py"


def on_ranks(size, work, **options):
    """What `work(group)` returns on each rank, the ranks being threads."""
    name = uuid.uuid4().hex

    def run(rank):
        with Group(name, rank, size, threads=1, **options) as group:
            return work(group)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def pack_own_experts(group):
    own = Ffn(*(stack[group.local_experts(EXPERTS)] for stack in ROUTED))
    return group.pack(own, top_k=TOP_K, shared=SHARED, experts=EXPERTS)


def result_of_ranks(tokens, cuts, **options):
    def work(group):
        return pack_own_experts(group)(*tokens[cuts[group.rank] : cuts[group.rank + 1]])

    return np.concatenate(on_ranks(len(cuts) - 1, work, **options))


@pytest.mark.parametrize("shared", [SHARED, None], ids=["shared", "routed_only"])
@pytest.mark.parametrize(("quantize", "limit"), [("none", BF16_ERROR), ("w8a8", W8A8_ERROR)])
def test_result_is_the_weighted_sum(quantize, limit, shared, isa):
    result = result_of_one_rank(TOKENS, shared=shared, quantize=quantize)
    assert relative_error(result, exact_result(TOKENS, shared)) < limit


@pytest.mark.parametrize("quantize", ["none", "w8a8", "w4a8"])
@pytest.mark.parametrize("moe", ["fused", "unfused"])
@pytest.mark.parametrize("mode", ["normal", "low_latency"])
def test_ranks_change_no_bit(quantize, moe, mode):
    """With idle ranks, ranks that hold no expert, and calls of several passes."""
    expected = result_of_one_rank(TOKENS, quantize=quantize)
    options = {"quantize": quantize, "moe": moe, "dispatch_mode": mode}
    for cuts in ([0, 25, 50], [0, 0, 3, 50], [0, 1, 2, 9, 9, 20, 30, 49, 50]):
        result = result_of_ranks(TOKENS, cuts, max_num_batched_tokens=16, **options)
        assert_array_equal(result, expected)


def test_every_slot_may_name_one_expert():
    tokens = random_tokens(3000)
    tokens.expert_ids[:] = EXPERTS - 1
    expected = result_of_one_rank(tokens)
    assert relative_error(expected, exact_result(tokens)) < BF16_ERROR
    assert_array_equal(result_of_ranks(tokens, [0, 1500, 2900, 3000]), expected)


@pytest.mark.parametrize("wire", ["int8", "fp8", "mxfp8", "mxfp4"])
def test_lossy_wire_gives_the_result_of_the_decoded_rows(wire):
    result = result_of_one_rank(TOKENS, shared=None, dispatch_dtype=wire)
    hidden = np.array([decoded(wire, row) for row in TOKENS.hidden])
    assert relative_error(result, exact_result(replace(TOKENS, hidden=hidden), None)) < BF16_ERROR
    assert_array_equal(
        result_of_ranks(TOKENS, [0, 20, 50], dispatch_dtype=wire),
        result_of_one_rank(TOKENS, dispatch_dtype=wire),
    )


def test_skipped_slots_and_bad_rows_touch_nothing_else():
    tokens = random_tokens(50)
    tokens.expert_ids[:, 0] = 0
    with Group() as group:
        experts = group.pack(ROUTED, top_k=TOP_K)
        expected = experts(tokens.hidden, tokens.expert_ids, tokens.weights)
        tokens.hidden[[3, 4]] = np.nan
        experts(tokens.hidden, tokens.expert_ids, tokens.weights)
        tokens.expert_ids[4] = -1
        tokens.weights[tokens.expert_ids == -1] = np.nan
        expected[3], expected[4] = np.nan, 0
        assert_array_equal(experts(tokens.hidden, tokens.expert_ids, tokens.weights), expected)


def test_layers_keep_their_own_weights():
    other = Ffn(*(stack[::-1] for stack in ROUTED))
    with Group() as group:
        first = group.pack(ROUTED, top_k=TOP_K, shared=SHARED)
        before = first(*TOKENS)
        second = group.pack(other, top_k=TOP_K, shared=SHARED)
        assert_array_equal(second(*TOKENS), result_of_one_rank(TOKENS, other))
        assert_array_equal(first(*TOKENS), before)
        with pytest.raises(RequestError, match="a group's layers must have one shape"):
            group.pack(ROUTED, top_k=TOP_K)
    with pytest.raises(Error, match="the group has been closed"):
        first(*TOKENS)


def test_dtypes_and_strides_change_no_bit():
    routed = Ffn(*(stack.astype(ml_dtypes.bfloat16) for stack in ROUTED))
    hidden = TOKENS.hidden.astype(ml_dtypes.bfloat16)
    hidden.flags.writeable = False
    tokens = replace(TOKENS, hidden=hidden, expert_ids=TOKENS.expert_ids.astype(np.int32))
    result = result_of_one_rank(
        map(np.asfortranarray, tokens), Ffn(*map(np.asfortranarray, routed))
    )
    assert_array_equal(result, result_of_one_rank(TOKENS, routed))


def test_int8_weights_are_used_as_given():
    def quantised(matrix):
        peaks = np.abs(matrix).max(axis=-1)
        codes = np.rint(matrix * (np.float32(127) / peaks[..., None]))
        return Int8(codes.astype(np.int8), peaks / np.float32(127))

    routed, shared = Ffn(*map(quantised, ROUTED)), Ffn(*map(quantised, SHARED))
    expected = result_of_one_rank(TOKENS, quantize="w8a8")
    assert_array_equal(result_of_one_rank(TOKENS, routed, shared), expected)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("expert_ids", np.full((50, TOP_K), EXPERTS), r"expert_ids\[0, 0\] is 7; .* -1 to 6"),
        ("expert_ids", np.full((50, TOP_K), 1 << 32), "is 4294967296"),
        ("expert_ids", np.full((50, TOP_K), -2), "is -2"),
        ("expert_ids", TOKENS.weights, "expert_ids must be int32 or int64"),
        ("hidden", TOKENS.hidden[:, 1:], r"hidden has the shape \[50, 71\], not \[50, 72\]"),
        ("hidden", TOKENS.hidden[0], r"not \[tokens, hidden size\]"),
        ("hidden", TOKENS.hidden.astype(np.float64), "hidden has a dtype other than"),
        ("weights", TOKENS.weights[1:], r"weights has the shape \[49, 3\], not \[50, 3\]"),
        ("weights", [1, 2], "weights, a list, cannot be read"),
        ("shared_weights", TOKENS.weights, r"shared_weights has the shape \[50, 3\], not \[50\]"),
    ],
)
def test_bad_tokens_on_one_rank_are_an_error_on_all(field, value, message):
    def work(group):
        experts = pack_own_experts(group)
        with pytest.raises(RequestError, match=f"rank 1: .*{message}"):
            experts(*(replace(TOKENS, **{field: value}) if group.rank == 1 else TOKENS))
        return experts(*TOKENS)

    for result in on_ranks(3, work):
        assert_array_equal(result, result_of_one_rank(TOKENS))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": 2}, "rank 0 packs .* top_k 3 .*, but rank 1 packs .* top_k 2"),
        ({"top_k": 8}, "rank 1: top_k is 8; it must be from 1 to 7"),
        ({"top_k": "3"}, "rank 1: top_k has the wrong type"),
        ({"experts": 9}, "gate holds 7 experts, which is neither all 9 nor this rank's"),
        ({"routed": ROUTED._replace(down=ROUTED.up)}, r"down has the shape \[7, 40, 72\]"),
        ({"routed": ROUTED._replace(up=ROUTED.up.astype(np.int8))}, "up is int8, so it needs"),
        ({"routed": ROUTED._replace(up=ROUTED.up * np.nan)}, "rank 1: .* is not finite"),
        ({"routed": ROUTED.gate}, "expected an Ffn, not ndarray"),
    ],
)
def test_bad_weights_on_one_rank_are_an_error_on_all(change, message):
    def work(group):
        arguments = {"routed": ROUTED, "top_k": TOP_K, "shared": SHARED}
        with pytest.raises(RequestError, match=message):
            group.pack(**arguments | (change if group.rank == 1 else {}))
        return group.pack(**arguments)(*TOKENS)

    for result in on_ranks(2, work, quantize="w8a8"):
        assert_array_equal(result, result_of_one_rank(TOKENS, quantize="w8a8"))


def test_ranks_must_call_the_same_layer():
    def work(group):
        layers = [pack_own_experts(group), pack_own_experts(group)]
        with pytest.raises(RequestError, match="rank 0 calls layer 0, but rank 1 calls layer 1"):
            layers[group.rank](*TOKENS)

    on_ranks(2, work)


def test_ranks_must_have_the_same_options():
    name = uuid.uuid4().hex

    def join(rank):
        with pytest.raises(PlanError, match=r"quantize=none.*, but rank 1 .*quantize=w8a8"):
            Group(name, rank, 2, quantize=["none", "w8a8"][rank])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(join, range(2)))


def test_a_rank_that_leaves_is_an_error_from_then_on():
    def work(group):
        experts = pack_own_experts(group)
        for _ in range(2 if group.rank == 0 else 0):
            with pytest.raises(DeviceError, match="rank 1"):
                experts(*TOKENS)

    on_ranks(2, work)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"size": 2}, PlanError, "ranks need a name"),
        ({"name": "g", "rank": 2, "size": 2}, PlanError, "rank is 2"),
        ({"name": "g", "rank": "0"}, PlanError, "rank and size integers"),
        ({"name": uuid.uuid4().hex, "size": 2, "timeout": 0.1}, DeviceError, "rank 1 did not join"),
        ({"communicator": 0}, PlanError, "communicator must be mpi4py's"),
        ({"quantize": "w4"}, PlanError, "it must be none, w8a8 or w4a8"),
        ({"ep_size": 2}, PlanError, "unknown option 'ep_size'"),
    ],
)
def test_bad_group_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Group(**arguments)


@pytest.mark.parametrize(("dtype", "limit"), [("float32", BF16_ERROR), ("bfloat16", 0.02)])
def test_example_replaces_a_transformers_block(model, dtype, limit):
    transformers = import_transformers()
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    example = runpy.run_path(str(EXAMPLE))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, experts_implementation="eager"
    )
    layer = loaded.model.layers[0]
    hidden = torch.randn(2, 9, loaded.config.hidden_size, dtype=loaded.dtype)
    with Group() as group, torch.inference_mode():
        expected = layer.mlp(hidden)
        example["replace_moe_blocks"](loaded, group)
        assert isinstance(layer.mlp, example["SluiceMoeBlock"])
        result = layer.mlp(hidden)
    assert result.dtype == expected.dtype
    assert relative_error(result.float().numpy(), expected.float().numpy()) < limit


def test_example_generates(model, capsys):
    import_transformers()
    runpy.run_path(str(EXAMPLE))["main"](model, "hello")
    text = capsys.readouterr().out.strip()
    assert text.startswith("hello")
    assert text != "hello"
