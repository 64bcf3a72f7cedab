"""From counts of load to a placement file, and back into a plan."""

import json

import numpy as np
import pytest

from sluice import Error, PlanError, write_placement
from sluice.locate import plan_model
from sluice.options import core_options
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

    plan = plan_model(model, core_options({"ep_size": 2, "expert_placement": file}))
    assert plan["moe"]["experts_per_rank"] == EXPERTS // 2 + 1
    with pytest.raises(PlanError, match="has 2 ranks, but ep_size is 1"):
        plan_model(model, core_options({"expert_placement": file}))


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
