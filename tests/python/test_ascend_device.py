"""Finding an NPU and its operators, planning for them, and `sluice selftest`."""

import re

import pytest

from sluice import LLM, Error, PlanError, SamplingParams
from sluice.locate import plan_model
from stand_in import Machine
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
    ("chip", "release", "kernels"),
    [
        ("a3", "9.1", True),
        ("a2", "9.1", False),
        ("a5", "9.2", False),
        *(
            pytest.param(*other, marks=pytest.mark.ascend_check)
            for other in [("a3", "9.2", False), ("a5", "9.1", True), ("Ascend1000", "9.2", False)]
        ),
    ],
)
def test_every_op_matches_the_reference(machine, cli, chip, release, kernels):
    machine.install(chip, release, kernels)
    result = cli("selftest", "--device", "ascend")
    assert result.returncode == 0, result.stdout
    assert re.search(rf"Device: .* \d+ cube and \d+ vector cores; CANN {release}", result.stdout)
    assert ("; sluice's DeltaNet kernels" in result.stdout) == kernels
    assert not any(n for event, n in machine.events().items() if event.startswith("live."))


@pytest.mark.ascend_check
def test_the_selftest_checks_and_times_both_paths_between_ranks(machine, cli, make_model, tmp_path):
    machine.install("a2", kernels=True)
    model = make_model(
        tiny_config(
            num_hidden_layers=1, layer_types=["linear_attention"], max_position_embeddings=1024
        )
    )
    options = ["--ep-size", 2, "--model", model, "--report", tmp_path / "report.txt"]
    result = cli("selftest", "--device", "ascend", *options)
    assert result.returncode == 0, result.stdout
    report = (tmp_path / "report.txt").read_text()
    assert result.stdout.startswith(report)
    assert len(re.findall(r"model on 2 ranks, (un)?fused .* ok", report)) == 4
    assert re.search(r"\nfused +[\d.]+ +[\d.]+ *\nunfused, stock operators +[\d.]+", report)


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
    assert re.search("libacl_rt.so.*Install .*CANN.*set_env.sh", message)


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


class TestTrials:
    @pytest.mark.parametrize(
        ("chip", "release", "fault", "rules"),
        [
            ("a2", "9.1", "", []),
            ("a5", "9.1", "", []),
            ("a3", "9.2", "", ["Recurrent"]),
            ("a5", "9.2", "", ["Recurrent", "Chunk"]),
            ("a5", "9.2", "aclnnChunkGatedDeltaRule:range", ["Recurrent"]),
            ("a5", "9.2", "aclnnRecurrentGatedDeltaRule:run", ["Chunk"]),
        ],
    )
    def test_a_delta_rule_is_used_only_if_it_passes(
        self, machine, plan, chip, release, fault, rules
    ):
        machine.install(chip, release)
        machine.set(CANN_STAND_IN_FAIL=fault)
        planned = plan()
        assert re.findall(r"; (\w+)GatedDeltaRule with", planned["device"]["operators"]) == rules
        assert ("very slow" in str(planned["warnings"])) == ("Recurrent" not in rules)

    def test_attention_that_fails_refuses_the_device(self, machine, model):
        machine.set(CANN_STAND_IN_FAIL="aclnnFusedInferAttentionScoreV4")
        with pytest.raises(PlanError, match=r"attention failed its trial.*V4.*CANN says"):
            LLM(model, device="ascend")

    def test_a_package_that_replaces_the_delta_rule_rules_it_out(self, machine, plan, tmp_path):
        package = tmp_path / "vendors" / "other"
        kernel = package / "op_impl/ai_core/tbe/kernel/ascend910b/recurrent_gated_delta_rule"
        kernel.mkdir(parents=True)
        machine.set(ASCEND_OPP_PATH=tmp_path)
        assert f"the package {package} replaces" in plan()["device"]["operators"]

    @pytest.mark.parametrize("chip", ["a2", "a3", "a5"])
    def test_every_chip_fuses(self, machine, plan, chip):
        assert plan(f"ascend:{chip}", ep_size=2)["moe"]["path"] == "fused"
        machine.install(chip, kernels=True)
        machine.set(HCCL_EXEC_TIMEOUT={"a2": 0, "a3": 30.5, "a5": 2**31 - 1}[chip])
        planned = plan(ep_size=2)
        assert planned["moe"]["path"] == "fused"
        assert "; sluice's fused MoE kernel; " in planned["device"]["operators"]

    def test_without_the_kernels_the_plan_says_why(self, machine, plan):
        assert "for lack of CANN's compiler" in plan(ep_size=2)["device"]["operators"]
        with pytest.raises(PlanError, match="not installed, or failed its trial"):
            plan(ep_size=2, moe="fused")

    def test_a_kernel_that_is_wrong_or_switched_off_is_not_taken(self, machine, plan):
        machine.install("a2", kernels=True)
        assert plan(custom_kernels=False)["moe"]["path"] == "unfused"
        machine.set(CANN_STAND_IN_FAIL="sluice_moe:wrong")
        planned = plan()
        assert planned["moe"]["path"] == "unfused"
        assert "MoE kernel (its results are wrong)" in planned["device"]["operators"]

    @pytest.mark.ascend_check
    def test_a_kernel_that_hangs_is_an_error_at_the_deadline(self, machine, cli, model):
        machine.install("a2", kernels=True)
        machine.set(CANN_STAND_IN_FAIL="sluice_delta:hang", HCCL_EXEC_TIMEOUT=2)
        result = cli("plan", model, "--device", "ascend")
        assert result.returncode == 1
        assert "did not end in 4 s; use --no-custom-kernels" in result.stderr

    def test_ranks_that_cannot_reach_each_other_do_not_fuse(self, machine, model):
        machine.install("a2", kernels=True)
        machine.set(CANN_STAND_IN_FAIL="aclrtIpcMemImportByKey")
        with machine.load(model, ep_size=2) as llm:
            assert llm.plan["moe"]["path"] == "unfused"
            assert "opening another rank's window" in llm.plan["device"]["operators"]
            llm.logits([1, 2, 3])


def test_ranks_take_the_visible_devices(machine, model, plan):
    machine.set(ASCEND_RT_VISIBLE_DEVICES="2,5")
    with machine.load(model, ep_size=2) as llm:
        llm.generate([[1], [2]], SamplingParams(max_tokens=1))
    assert machine.devices_used() == {2, 5}
    with pytest.raises(PlanError, match="ascend sees 2; see ASCEND_RT_VISIBLE_DEVICES"):
        plan(ep_size=4)


class TestWindow:
    def test_the_size_that_the_plan_advises_is_the_least(self, monkeypatch, plan):
        def advice(mebibytes):
            monkeypatch.setenv("HCCL_BUFFSIZE", str(mebibytes))
            reason = plan("ascend:a3", ep_size=2, moe="unfused")["reasons"]["moe.dispatch_mode"]
            return re.findall(r"holds no more, and (\d+) would", reason)

        [enough] = advice(200)
        assert (advice(int(enough) - 1), advice(enough)) == ([enough], [])

    @pytest.mark.parametrize("value", ["0", "200MB", "-1", "65536"])
    def test_a_bad_value(self, monkeypatch, plan, value):
        monkeypatch.setenv("HCCL_BUFFSIZE", value)
        with pytest.raises(PlanError, match=f'HCCL_BUFFSIZE is "{value}"'):
            plan("ascend:a3")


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
