"""The plan follows from the tensors, and refuses what cannot run."""

import json
import re
import shutil

import pytest

from sluice import LLM, PlanError
from sluice.locate import plan_model
from synthetic.configs import tiny_config
from synthetic.storage import COMPRESSED_TENSORS, MODELSLIM, Layout, write_json
from synthetic.weights import random_tensors


def plan_of(folder, **options):
    return plan_model(folder, options)


@pytest.mark.parametrize(
    ("layout", "quantize", "experts", "dispatch"),
    [
        (Layout(), "none", "bf16", "bf16"),
        (Layout(), "w8a8", "w8a8", "int8"),
        (MODELSLIM, "none", "w8a8", "int8"),
        (COMPRESSED_TENSORS, "none", "w8a8", "int8"),
    ],
)
def test_moe_path(make_model, layout, quantize, experts, dispatch):
    plan = plan_of(make_model(layout=layout), quantize=quantize)
    moe = plan["moe"]
    assert (moe["path"], moe["expert_format"]) == ("fused", experts)
    assert moe["dispatch_dtype"] == dispatch
    assert plan["state"]["recurrent_dtype"] == "f32"
    assert plan["reasons"]["moe.path"]


def test_int8_is_found_with_no_metadata_at_all(make_model):
    folder = make_model(layout=MODELSLIM)
    (folder / "quant_model_description.json").unlink()
    assert "quant" not in (folder / "config.json").read_text()
    assert plan_of(folder)["moe"]["expert_format"] == "w8a8"


def test_quantizing_leaves_only_small_matrices_in_float(model):
    plan = plan_of(model, quantize="w8a8")
    in_float = sum(module["bytes"] for module in plan["modules"] if module["computed"] != "int8")
    assert in_float < 0.05 * plan["memory"]["weight_bytes"]


def test_counts_the_parameters_of_the_text_model(llm):
    parameters = sum(tensor.size for tensor in random_tensors(tiny_config()).values())
    assert llm.plan["model"] == {"type": "qwen3_5_moe", "layers": 4, "parameters": parameters}


def test_reports_the_forced_instruction_set(model, isa):
    with LLM(model) as llm:
        assert llm.plan["device"]["isa"] == isa


@pytest.mark.parametrize("layout", [Layout(), MODELSLIM], ids=["bf16", "modelslim"])
def test_estimate_from_the_configs(make_model, tmp_path, layout):
    folder = make_model(layout=layout)
    for config in [folder / "config.json", *folder.glob("quant_model_description.json")]:
        shutil.copy(config, tmp_path)
    estimate, plan = plan_of(tmp_path), plan_of(folder)
    assert (estimate["estimate"], plan["estimate"]) == (True, False)
    assert estimate["memory"]["total_bytes"] == plan["memory"]["total_bytes"]


def test_published_config(test_data, tmp_path):
    config = json.loads((test_data / "published/configs/Qwen3.5-0.8B.json").read_bytes())
    write_json(tmp_path / "config.json", config)
    assert plan_of(tmp_path)["model"]["parameters"] == pytest.approx(0.752e9, rel=0.01)


def test_too_big_for_memory(tmp_path):
    config = tiny_config(hidden_size=65536, moe_intermediate_size=65536, num_experts=1024)
    write_json(tmp_path / "config.json", config)
    plan = plan_of(tmp_path)
    assert not plan["fits"]
    assert plan["memory"]["total_bytes"] > 1 << 40
    assert re.search(r"not enough memory.*[\d.]+ TiB short.*would fit", plan["warnings"][-1])


@pytest.mark.parametrize("name", ["35B-A3B", "122B-A10B", "397B-A17B"])
def test_large_published_configs_on_any_number_of_ranks(test_data, tmp_path, name):
    shutil.copy(test_data / f"published/configs/Qwen3.5-{name}.json", tmp_path / "config.json")
    options = {"num_speculative_tokens": 0, "expert_memory": "all"}
    one, several = (plan_of(tmp_path, ep_size=ranks, **options) for ranks in (1, 7))
    named = float(name.partition("B")[0]) * 1e9
    assert one["memory"]["weight_bytes"] == pytest.approx(2 * named, rel=0.02)
    [experts] = (module["bytes"] for module in one["modules"] if module["role"] == "experts")
    share = several["moe"]["experts_per_rank"] / one["moe"]["experts_per_rank"]
    saved = one["memory"]["weight_bytes"] - several["memory"]["weight_bytes"]
    assert saved == pytest.approx(experts * (1 - share))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "tpu"}, "tpu"),
        ({"threads": 0}, "threads"),
        ({"threads": "2"}, "threads"),
        ({"threads": 2**40}, "threads"),
        ({"quantize": "w2"}, "w2"),
        ({"cache_memory": "lots"}, "lots"),
        ({"cache_memory": "1KiB"}, "cache_memory"),
        ({"cache_memory": "900TiB"}, "short"),
        ({"max_model_len": 510}, "509"),
        ({"max_num_seqs": -1}, "max_num_seqs"),
        ({"max_num_batched_tokens": 0}, "max_num_batched_tokens"),
        ({"gpu_memory_utilization": 0.0}, "gpu_memory_utilization is 0; it must be above 0"),
        ({"gpu_memory_utilization": 90.0}, "gpu_memory_utilization is 90"),
        ({"gpu_memory_utilization": float("nan")}, "gpu_memory_utilization is nan"),
        (
            {"gpu_memory_utilization": 1e-9},
            "gpu_memory_utilization of 1e-09 allows .*would fit without",
        ),
        ({"swap_space": 4}, "swap_space"),
    ],
)
def test_bad_option(model, options, cause):
    with pytest.raises(PlanError, match=cause):
        LLM(model, **options)


@pytest.mark.parametrize("utilization", [0.5, 0.95, 1.0])
def test_a_gpus_utilization_starts_on_the_cpu(model, utilization):
    with LLM(model, gpu_memory_utilization=utilization) as llm:
        memory = llm.plan["memory"]
        assert memory["total_bytes"] < memory["available_bytes"]
        assert "gpu_memory_utilization" in llm.plan["reasons"]["memory.available_bytes"]


def test_unknown_instruction_set(model, monkeypatch):
    monkeypatch.setenv("SLUICE_CPU_ISA", "mmx")
    with pytest.raises(PlanError, match="mmx"):
        LLM(model)


def test_sglangs_flags_are_aliases(cli, model):
    ours = ["--dispatch-mode", "normal", "--dispatch-dtype", "mxfp4"]
    theirs = ["--deepep-mode", "normal", "--deepep-dispatcher-output-dtype", "mxfp4"]
    for flags in (ours, theirs):
        moe = json.loads(cli("plan", model, "--device", "cpu", "--json", *flags).stdout)["moe"]
        assert (moe["dispatch_mode"], moe["dispatch_dtype"]) == ("normal", "mxfp4")
        assert moe["lossy"]


@pytest.mark.parametrize(
    ("mode", "dtypes"),
    [
        ("auto", ["int8", "int8", "int8"]),
        ("normal", ["int8", "int8", None]),
        ("low_latency", ["int8", None, "int8"]),
    ],
)
def test_a5_shows_the_wire_format_of_each_mode(model, mode, dtypes):
    plan = plan_of(model, device="ascend:a5", ep_size=8, quantize="w8a8", dispatch_mode=mode)
    assert [plan["moe"][f"{key}_dtype"] for key in ("dispatch", "normal", "low_latency")] == dtypes


def test_an_unknown_chip_warns_once(cli, model):
    result = cli("plan", model, "--device", "ascend:unknown", "--ep-size", 2)
    assert (result.returncode, result.stdout.count("Warning: the device query failed")) == (0, 1)


@pytest.mark.parametrize("option", [{"ep_size": 2}, {"moe": "fused"}, {"expert_placement": "x"}])
def test_a_dense_model_refuses_what_needs_experts(tmp_path, option):
    write_json(tmp_path / "config.json", tiny_config("qwen3_5"))
    assert set(plan_of(tmp_path)["moe"].values()) == {None}
    with pytest.raises(PlanError, match=f"no routed experts.*; leave {next(iter(option))} unset"):
        plan_of(tmp_path, **option)
