"""From counts of load to a placement file, and back into a plan."""

import json
import re
import shutil

import numpy as np
import pytest

from sluice import LLM, Error, PlanError, write_placement
from sluice.locate import plan_model
from synthetic.configs import tiny_config

LAYERS, EXPERTS = tiny_config()["num_hidden_layers"], tiny_config()["num_experts"]


def test_a_written_placement_is_planned(model, tmp_path):
    load = np.ones((LAYERS, EXPERTS), np.int32)
    load[:, 0] = 100
    file = tmp_path / "placement.json"
    before, after = write_placement(file, load, ep_size=2, redundant=1)
    assert before > 1.5
    assert after == pytest.approx(1)
    assert all(0 in rank for layer in json.loads(file.read_text())["layers"] for rank in layer)

    plan = plan_model(model, {"ep_size": 2, "expert_placement": file})
    assert plan["moe"]["experts_per_rank"] == EXPERTS // 2 + 1
    with pytest.raises(PlanError, match="has 2 ranks, but ep_size is 1"):
        plan_model(model, {"expert_placement": file})


@pytest.mark.parametrize("load", [[1, 2], [[0.5, 1]], [[1 << 70]], None, np.ones((2, 2, 2), int)])
def test_a_load_of_the_wrong_kind(tmp_path, load):
    with pytest.raises(PlanError, match=r"integers \[MoE layers, experts\]"):
        write_placement(tmp_path / "placement.json", load, ep_size=2)


def test_writing_follows_a_link_and_needs_a_folder(tmp_path):
    link, target = tmp_path / "current.json", tmp_path / "monday.json"
    target.write_text("old")
    link.symlink_to(target)
    write_placement(link, [[1, 2]], ep_size=2)
    assert link.is_symlink()
    assert json.loads(target.read_text())["version"] == 1
    with pytest.raises(Error, match=r"cannot write .*No such file"):
        write_placement(tmp_path / "missing" / "placement.json", [[1, 2]], ep_size=2)


def test_the_load_counts_every_choice_of_every_token(model):
    with LLM(model, device="cpu") as llm:
        assert not llm.expert_load().any()
        llm.logits(list(range(50)))
        load = llm.expert_load()
    assert (load.shape, load.dtype) == ((LAYERS, EXPERTS), np.int64)
    assert (load.sum(axis=1) == 50 * tiny_config()["num_experts_per_tok"]).all()


class TestBalanceCommand:
    def test_its_file_changes_no_logit(self, cli, model, tmp_path):
        text, out = tmp_path / "sample.txt", tmp_path / "placement.json"
        text.write_text("A sample that is longer than the context. " * 60, encoding="utf-8-sig")
        flags = ["--text", text, "--out", out, "--ep-size", 3, "--redundant", 4]
        result = cli("balance", model, "--device", "cpu", *flags)
        after, before = map(float, re.findall(r"\d\.\d\d", result.stdout.splitlines()[-1]))
        assert 1 <= after < before

        tokens = list(range(40))
        with LLM(model, device="cpu") as alone:
            expected = alone.logits(tokens)
        with LLM(model, device="cpu", ep_size=3, expert_placement=out) as placed:
            np.testing.assert_array_equal(placed.logits(tokens), expected)

    @pytest.mark.parametrize(
        ("content", "out", "cause"),
        [
            (b" \n", "placement.json", "holds no text"),
            (b"caf\xe9", "placement.json", "is not UTF-8"),
            (b"text", "missing/placement.json", "its folder is missing"),
        ],
    )
    def test_bad_input_writes_nothing(self, cli, model, tmp_path, content, out, cause):
        text = tmp_path / "sample.txt"
        text.write_bytes(content)
        result = cli("balance", model, "--text", text, "--out", tmp_path / out, "--ep-size", 2)
        assert (result.returncode, cause in result.stderr) == (1, True)
        assert list(tmp_path.iterdir()) == [text]

    @pytest.mark.parametrize(
        "out",
        ["sample.txt", "link", "hard", "~/model/../sample.txt", "model/config.json", "weights"],
    )
    def test_it_overwrites_no_input(self, cli, model, tmp_path, monkeypatch, out):
        monkeypatch.chdir(tmp_path)
        folder, text = shutil.copytree(model, tmp_path / "model"), tmp_path / "sample.txt"
        text.write_text("A sample.")
        (tmp_path / "link").symlink_to(text)
        (tmp_path / "hard").hardlink_to(text)
        (tmp_path / "weights").symlink_to(min(folder.glob("*.safetensors")))
        before = {path: path.read_bytes() for path in [text, *folder.iterdir()]}
        flags = ["--text", text, "--out", out, "--ep-size", 2]
        result = cli("balance", folder, *flags, env={"HOME": str(tmp_path)})
        assert (result.returncode, "would overwrite the input" in result.stderr) == (1, True)
        assert {path: path.read_bytes() for path in before} == before

    def test_it_replaces_a_placement_that_is_kept_with_the_model(self, cli, model, tmp_path):
        folder, text = shutil.copytree(model, tmp_path / "model"), tmp_path / "sample.txt"
        text.write_text("A sample.")
        write_placement(out := folder / "placement.json", [[1, 2]], ep_size=2)
        assert cli("balance", folder, "--text", text, "--out", out, "--ep-size", 2).returncode == 0
        assert len(json.loads(out.read_text())["layers"]) == LAYERS
