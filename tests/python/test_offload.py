"""Routed experts on disk, and on the CPU beside a device."""

import shutil

import pytest

from accuracy import W8A8_LIMIT, distance, random_tokens
from sluice import LLM, PlanError, SamplingParams
from sluice.locate import plan_model
from stand_in import Machine
from synthetic.configs import tiny_config
from synthetic.gguf_models import Type, write_gguf
from synthetic.gguf_models import random_tensors as random_gguf_tensors
from synthetic.storage import COMPRESSED_TENSORS, Layout
from synthetic.weights import draft_head_tensors, random_tensors
from test_ascend_models import PROMPTS, Problem
from test_tensor_parallel import results

GIB = 1 << 30


def memory_for(model, share, **options):
    """That share of a rank's routed experts."""
    plan = plan_model(model, options)
    experts = sum(module["bytes"] for module in plan["modules"] if module["role"] == "experts")
    return str(int(share * experts / plan["device"]["ep_size"]))


@pytest.fixture(scope="module")
def with_head(make_model):
    config = tiny_config()
    tensors = random_tensors(config) | draft_head_tensors(config)
    return make_model(config, Layout(stacked=True), tensors=tensors)


@pytest.mark.parametrize(
    ("share", "options"),
    [
        (0.12, {}),
        (0.6, {"quantize": "w4a8"}),
        (0.4, {"ep_size": 3}),
        (0.4, {"tp_size": 2, "quantize": "w8a8", "num_speculative_tokens": 2}),
    ],
)
def test_the_bits_are_those_of_resident_experts(with_head, share, options):
    size = memory_for(with_head, share, **options)
    assert plan_model(with_head, options | {"expert_memory": size})["experts"]["location"] == "disk"
    assert results(with_head, expert_memory=size, **options) == results(
        with_head, quantize=options.get("quantize")
    )


def test_stored_formats_and_families_too(make_model, tmp_path):
    for model in (
        write_gguf(tmp_path / "tiny.gguf", random_gguf_tensors(Type.Q4_K)),
        make_model(tiny_config(), COMPRESSED_TENSORS),
        make_model(tiny_config("granitemoe")),
        make_model(tiny_config("qwen4_exp")),
    ):
        assert results(model, expert_memory=memory_for(model, 0.5)) == results(model)


def test_experts_that_are_large_enough_to_be_read_ahead(make_model):
    config = tiny_config(
        num_hidden_layers=1, layer_types=["full_attention"], moe_intermediate_size=403
    )
    model = make_model(config, Layout(stacked=True))
    assert results(model, expert_memory=memory_for(model, 0.2)) == results(model)


def test_a_chunk_reads_no_expert_twice_and_the_most_used_stay(model):
    with LLM(model, expert_memory=memory_for(model, 0.6), threads=3) as llm:
        stats = llm._engine.stats
        assert stats().expert_reads == 0
        llm.logits(random_tokens(128))
        assert stats().expert_reads == stats().expert_uses == (llm.expert_load() > 0).sum()
        # The same token, again and again, settles on a few experts.
        repeated = SamplingParams(max_tokens=200, logit_bias={7: 100})
        llm.generate([[7]], repeated)
        before = stats()
        llm.generate([[7]], repeated)
        assert (
            stats().expert_reads - before.expert_reads
            < (stats().expert_uses - before.expert_uses) / 20
        )


@pytest.fixture
def published(test_data, tmp_path):
    shutil.copy(test_data / "published/configs/Qwen3.5-35B-A3B.json", tmp_path / "config.json")
    return tmp_path


def test_a_model_that_does_not_fit_reads_experts_from_disk(published, cli):
    options = {"quantize": "w4a8", "device_memory": "12GiB"}
    plan = plan_model(published, options)
    experts = plan["experts"]
    assert plan["fits"]
    assert 10.5 * GIB < plan["memory"]["total_bytes"] < 11.5 * GIB
    assert plan["limits"]["max_model_len"] >= 32768
    stored = 40 * 3 * 2048 * 512 * 2
    assert experts["read_bytes_per_chunk"] == (256 - experts["cached_per_layer"]) * stored
    assert experts["read_bytes_per_token"] == experts["read_bytes_per_chunk"] * 8 // 256
    assert "are read from disk, up to" in plan["warnings"][-1]
    assert "not enough memory: the model needs" in plan["warnings"][-1]
    assert not plan_model(published, options | {"expert_memory": "all"})["fits"]
    assert (
        plan_model(published, options | {"device_memory": "32GiB"})["experts"]["location"]
        == "memory"
    )
    flags = ("plan", published, "--quantize", "w4a8", "--device-memory", "12GiB", "--check")
    assert cli(*flags).returncode != 0
    assert cli(*flags, "--expert-memory", "4GiB").returncode == 0


def test_the_35b_needs_a_small_gpu_with_its_experts_on_the_cpu(published):
    options = {
        "device": "cuda:rtx3090",
        "quantize": "w4a8",
        "max_model_len": 32768,
        "cache_memory": "2GiB",
    }
    plan = plan_model(published, options | {"expert_device": "cpu", "expert_memory": "2GiB"})
    assert plan["memory"]["total_bytes"] <= 7.5 * GIB
    resident = plan_model(published, options | {"expert_device": "cpu", "expert_memory": "all"})
    assert resident["memory"]["total_bytes"] <= 7.5 * GIB
    assert plan["experts"]["device"] == "cpu"
    assert 2 * GIB < plan["experts"]["host_bytes"] < 2.5 * GIB
    assert plan["moe"]["expert_format"] == "w4a8"
    assert not plan["execution"]["graphs"]


def test_the_plan_moves_the_experts_only_if_the_model_does_not_fit(published):
    def experts_with(**options):
        on_a_gpu = {"device": "cuda:h100", "quantize": "w8a8"}
        return plan_model(published, on_a_gpu | options)["experts"]

    assert experts_with()["device"] == "cuda"
    assert experts_with(device_memory="12GiB")["device"] == "cpu"
    assert experts_with(device_memory="12GiB", expert_device="same")["device"] == "cuda"


@pytest.mark.parametrize(
    ("name", "weights"), [("qwen3_5_moe", "bf16"), ("qwen3_5_moe", "w8a8"), ("qwen3_moe", "bf16")]
)
def test_an_npu_with_host_experts_matches_the_cpu(make_model, monkeypatch, tmp_path, name, weights):
    problem = Problem(make_model, tiny_config(name), weights)
    machine = Machine(monkeypatch, tmp_path)
    with machine.load(problem.folder, expert_device="cpu") as llm:
        problem.check(llm)
        resident = llm.logits(PROMPTS[0])
        assert llm.expert_load().sum() > 0
        assert not any("Moe" in event or "Grouped" in event for event in machine.events())
    with machine.load(problem.folder, expert_memory=memory_for(problem.folder, 0.3)) as llm:
        assert (llm.logits(PROMPTS[0]) == resident).all()


def test_4_bit_experts_run_beside_an_npu(make_model, monkeypatch, tmp_path):
    model = make_model()
    with Machine(monkeypatch, tmp_path).load(model, expert_device="cpu", quantize="w4a8") as llm:
        actual = llm.logits(PROMPTS[0])
    with LLM(model, quantize="w4a8") as llm:
        assert distance([actual], [llm.logits(PROMPTS[0])], PROMPTS[:1]).within(W8A8_LIMIT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expert_device": "gpu"}, "it must be auto, cpu or same"),
        ({"expert_memory": "half"}, "expected a size such as 8GiB, or all"),
        ({"expert_memory": "1KB"}, "one expert of each layer takes"),
        ({"device": "cuda:h100", "expert_device": "cpu", "ep_size": 2}, "need a single rank"),
        ({"device": "cuda:h100", "expert_device": "same", "expert_memory": "1GB"}, "is same"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(PlanError, match=message):
        plan_model(model, options)


def test_unlike_experts_cannot_share_a_cache(make_model):
    model = make_model(tiny_config(), Layout(exporter="modelslim", int8=r"experts\.1\."))
    with pytest.raises(PlanError, match="are in different formats"):
        plan_model(model, {"expert_memory": "1MB"})
