"""Finding an NPU and its operators, planning for them, and `sluice selftest`."""

import re
import shutil

import pytest

from sluice import LLM, DeviceError, Error, PlanError, SamplingParams
from sluice.locate import plan_model
from stand_in import Machine, package
from synthetic.configs import tiny_config
from synthetic.storage import write_json


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


@pytest.fixture
def plan(tmp_path):
    """Of a model with the 35B's experts, and few layers."""

    def make(device="ascend", config=None, **options):
        experts = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
        write_json(
            tmp_path / "config.json",
            tiny_config(**{"hidden_size": 2048} | experts | (config or {})),
        )
        return plan_model(tmp_path, {"device": device} | options)

    return make


@pytest.mark.parametrize(
    ("chip", "vendor"),
    [
        ("a3", True),
        ("a5", False),
        *(
            pytest.param(*other, marks=pytest.mark.ascend_check)
            for other in [("a2", True), ("a2", False), ("a5", True), ("Ascend1000", False)]
        ),
    ],
)
def test_every_op_matches_the_reference(machine, cli, chip, vendor):
    machine.install(chip, vendor)
    result = cli("selftest", "--device", "ascend")
    assert result.returncode == 0, result.stdout
    assert re.search(r"Device: ascend .* \d+ cube and \d+ vector cores", result.stdout)
    assert (str(package(chip)) in result.stdout) == vendor
    events = machine.events()
    assert ("vendor.aclnnCausalConv1d" in events) == vendor
    assert not any(n for event, n in events.items() if event.startswith(("live.", "error")))


@pytest.mark.ascend_check
def test_the_selftest_goes_on_past_a_failing_operator(machine, cli):
    machine.set(CANN_STAND_IN_FAIL="aclnnSoftplus")
    result = cli("selftest", "--device", "ascend")
    assert result.returncode == 1
    assert re.search(r"error: 2 of \d+ checks failed", result.stderr)
    assert re.search(r"gated_delta, .*: aclnnSoftplus\(f32\[76, 4\].*CANN says", result.stdout)


@pytest.mark.parametrize(
    ("failing", "blocking", "message"),
    [
        ("aclnnSwiGlu", 0, r"aclnnSwiGlu\(bf16\[9, 128\], -1, bf16\[9, 64\]\) failed with status"),
        ("aclnnSwiGlu:run", 0, "ASCEND_LAUNCH_BLOCKING=1 names the operator"),
        ("aclnnSwiGlu:run", 1, r"aclnnSwiGlu\(bf16\[9, 128\]"),
    ],
)
def test_an_error_names_the_call_and_quotes_cann(machine, model, failing, blocking, message):
    machine.set(CANN_STAND_IN_FAIL=failing, ASCEND_LAUNCH_BLOCKING=blocking)
    with (
        LLM(model, device="ascend", max_num_seqs=1, max_num_batched_tokens=16) as llm,
        pytest.raises(Error, match=f"{message}.*CANN says: .*stand-in"),
    ):
        llm.logits([1, 2, 3])
    machine.assert_nothing_leaked()


def test_without_cann_one_message_says_what_to_install(cli):
    result = cli("selftest", "--device", "ascend", env={"LD_LIBRARY_PATH": ""})
    [message] = result.stderr.splitlines()
    assert re.search("libascendcl.so.*Install .*CANN.*set_env.sh", message)


@pytest.mark.parametrize(
    ("soc", "failing"),
    [("Ascend1000", ""), ("a3", "aclrtGetSocName"), ("a3", "aclrtGetDeviceInfo")],
)
def test_an_unknown_chip_or_a_failed_query_warns_once(machine, plan, soc, failing):
    machine.install(soc)
    machine.set(CANN_STAND_IN_FAIL=failing)
    planned = plan(ep_size=2)
    assert (planned["device"]["isa"], planned["moe"]["path"]) == ("unknown", "unfused")
    assert len(planned["warnings"]) == 1
    machine.assert_nothing_leaked()


@pytest.mark.parametrize(
    "fault", ["", "aclnnChunkGatedDeltaRule", "aclnnChunkGatedDeltaRule:range"]
)
def test_a5_chunks_the_delta_rule_only_after_a_trial(machine, plan, fault):
    machine.install("a5")
    machine.set(CANN_STAND_IN_FAIL=fault)
    planned = plan()
    assert ("loop the recurrent" in planned["reasons"]["state.recurrent_dtype"]) == bool(fault)
    assert ("failed a trial" in planned["device"]["operators"]) == bool(fault)


def test_ranks_take_the_visible_devices(machine, model, plan):
    machine.set(ASCEND_RT_VISIBLE_DEVICES="2,5")
    with machine.load(model, ep_size=2) as llm:
        llm.generate([[1], [2]], SamplingParams(max_tokens=1))
    assert machine.devices_used() == {2, 5}
    with pytest.raises(PlanError, match="ascend sees 2; see ASCEND_RT_VISIBLE_DEVICES"):
        plan(ep_size=4)


class TestPackages:
    def test_the_plan_names_the_package(self, machine, plan):
        planned = plan(ep_size=2)
        assert f"{package('a3')}: CausalConv1d, " in planned["device"]["operators"]
        assert planned["moe"]["path"] == "fused"

    def test_a3_without_it_says_what_would_fuse(self, machine, plan):
        machine.install("a3", vendor=False)
        assert "is not installed" in plan(ep_size=2)["reasons"]["moe.path"]
        with pytest.raises(PlanError, match="ASCEND_CUSTOM_OPP_PATH"):
            plan(ep_size=2, moe="fused")

    def test_equal_names_from_another_maker_are_not_bound(self, machine, plan, tmp_path):
        other = shutil.copytree(package("a3"), tmp_path / "vendors" / "xllm")
        machine.set(ASCEND_CUSTOM_OPP_PATH="", ASCEND_OPP_PATH=tmp_path)
        with pytest.raises(DeviceError, match=f"{other} replaces CANN's RecurrentGatedDeltaRule"):
            plan(ep_size=2)
        machine.set(ASCEND_CUSTOM_OPP_PATH=package("a2"))  # which comes first, and cannot fuse
        planned = plan(ep_size=2)
        assert f"nothing from {other}" in planned["device"]["operators"]
        assert planned["moe"]["path"] == "unfused"

    def test_a_release_with_other_parameters_is_not_bound(self, machine, plan, tmp_path):
        older = shutil.copytree(package("a3"), tmp_path / "vllm_ascend")
        for header in older.rglob("*.h"):
            header.write_text(re.sub(r"double \w+,", "", header.read_text()))
        machine.set(ASCEND_CUSTOM_OPP_PATH=older)
        planned = plan(ep_size=2, quantize="w8a8")
        assert "not DispatchFFNCombine (its header" in planned["device"]["operators"]
        assert planned["moe"]["path"] == "unfused"
        assert plan(ep_size=2)["moe"]["path"] == "fused"


class TestWindow:
    @pytest.mark.parametrize(
        ("options", "field"),
        [({}, "moe.path"), ({"moe": "unfused"}, "moe.dispatch_mode")],
    )
    def test_the_size_that_the_plan_advises_is_the_least(self, monkeypatch, plan, options, field):
        def advice(mebibytes):
            monkeypatch.setenv("HCCL_BUFFSIZE", str(mebibytes))
            reason = plan("ascend:a3", ep_size=2, **options)["reasons"][field]
            return re.findall(r"holds no more, and (\d+) would", reason)

        [enough] = advice(200)
        assert (advice(int(enough) - 1), advice(enough)) == ([enough], [])

    def test_one_too_small_to_fuse(self, monkeypatch, plan):
        monkeypatch.setenv("HCCL_BUFFSIZE", "10")
        assert plan("ascend:a3", ep_size=2)["moe"]["path"] == "unfused"
        with pytest.raises(PlanError, match="HCCL_BUFFSIZE=10 is too small"):
            plan("ascend:a3", ep_size=2, moe="fused")

    @pytest.mark.parametrize("value", ["0", "200MB", "-1", "65536"])
    def test_a_bad_value(self, monkeypatch, plan, value):
        monkeypatch.setenv("HCCL_BUFFSIZE", value)
        with pytest.raises(PlanError, match=f'HCCL_BUFFSIZE is "{value}"'):
            plan("ascend:a3")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ep_size": 1}, "needs 2 ranks"),
        ({"ep_size": 2, "config": {"hidden_size": 512}}, "up to half the hidden size"),
    ],
)
def test_what_the_fused_operator_cannot_take(plan, options, cause):
    assert cause in plan("ascend:a3", quantize="w8a8", **options)["reasons"]["moe.path"]
    with pytest.raises(PlanError, match=cause):
        plan("ascend:a3", quantize="w8a8", moe="fused", **options)


@pytest.mark.parametrize(
    ("soc", "ranks", "gathers"),
    [("a2", 8, False), ("a2", 12, True), ("a5", 2, False), ("Ascend950PR_9599", 2, True)],
)
def test_small_steps_are_gathered_where_dispatch_cannot_run(machine, plan, soc, ranks, gathers):
    machine.install(soc)
    machine.set(CANN_STAND_IN_DEVICES=16)
    assert ("all-gather" in plan(ep_size=ranks)["reasons"]["moe.dispatch_mode"]) == gathers


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"linear_value_head_dim": 513}, "DeltaNet value size is 513"),
        ({"num_attention_heads": 65, "num_key_value_heads": 1}, "heads per KV head is 65"),
        ({"num_experts_per_tok": 17}, "experts per token is 17"),
    ],
)
def test_a_model_past_the_operators_limits_is_refused_by_name(plan, config, cause):
    with pytest.raises(PlanError, match=cause):
        plan("ascend:a2", config)
