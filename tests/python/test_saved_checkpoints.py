"""Checkpoints as trainers and converters leave them: other prefixes, and parts in side files."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from accuracy import random_tokens
from sluice import LLM, CheckpointError, _core
from sluice.locate import plan_model
from synthetic.configs import tiny_config
from synthetic.formats import BF16
from synthetic.storage import MODELSLIM, Layout, write_json
from synthetic.weights import draft_head_tensors, random_tensors

CONFIG = tiny_config(
    num_hidden_layers=2, layer_types=["linear_attention", "full_attention"], num_experts=5
)
DRAFT_HEAD = {name: tensor.astype(BF16) for name, tensor in draft_head_tensors(CONFIG).items()}
TRUNK = "model.language_model."
RENAMINGS = {
    "thrice": lambda name: name.replace("language_model.", "language_model." * 3),
    "tower in the decoder": lambda name: name.replace("model.visual.", f"{TRUNK}visual."),
    "tower by another name": lambda name: name.replace("model.visual.", "vision_tower."),
    "model twice": lambda name: f"model.{name}",
    "flat": lambda name: name.replace(TRUNK, "model."),
    "no model": lambda name: name.removeprefix("model."),
    "no prefix": lambda name: name.removeprefix(TRUNK).removeprefix("model.visual."),
    "as vllm": lambda name: "language_model." + name.replace(TRUNK, "model."),
    "peft and ddp": lambda name: f"module.base_model.model.{name}",
    "wrappers": lambda name: (
        "_orig_mod." + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp.")
    ),
}


def logits_of(folder):
    with LLM(folder) as llm:
        return llm.logits(random_tokens(20))


def draft_method(folder):
    return plan_model(folder, {"num_speculative_tokens": 2})["speculation"]["method"]


def tensors_of(folder):
    return {
        name: tensor
        for shard in folder.glob("*model*.safetensors")
        for name, tensor in load_file(shard).items()
    }


def resave(source, folder, rename):
    """A copy in one shard, with every name changed."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    renamed = {rename(name): tensor for name, tensor in tensors_of(source).items()}
    save_file(renamed, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def published(make_model):
    def complete(stored):
        stored |= DRAFT_HEAD | {"model.visual.merger.norm.bias": np.ones(4, BF16)}

    return make_model(CONFIG, Layout(nested=True, stacked=True), damage=complete)


@pytest.mark.parametrize("rename", RENAMINGS.values(), ids=RENAMINGS)
def test_prefixes_change_nothing(published, tmp_path, rename):
    folder = resave(published, tmp_path / "model", rename)
    np.testing.assert_array_equal(logits_of(folder), logits_of(published))
    assert draft_method(folder) == "mtp"


@pytest.mark.parametrize("renaming", ["thrice", "tower in the decoder"])
def test_prefixes_of_the_oracle(test_data, tmp_path, renaming):
    source = test_data / "oracle/checkpoints/moe-bf16"
    folder = resave(source, tmp_path / "model", RENAMINGS[renaming])
    np.testing.assert_array_equal(logits_of(folder), logits_of(source))


def test_prefixes_of_a_quantised_model(make_model, tmp_path):
    source, rename = make_model(CONFIG, MODELSLIM), RENAMINGS["thrice"]
    folder = resave(source, tmp_path / "model", rename)
    description = folder / "quant_model_description.json"
    write_json(description, {rename(k): v for k, v in json.loads(description.read_text()).items()})
    np.testing.assert_array_equal(logits_of(folder), logits_of(source))
    (folder / "model.safetensors").unlink()
    assert plan_model(folder, {})["moe"]["expert_format"] == "w8a8"


def test_converting_restores_the_published_names(published, tmp_path):
    folder = resave(published, tmp_path / "model", RENAMINGS["peft and ddp"])
    for source, out in [(published, "expected"), (folder, "actual")]:
        _core.quantize_checkpoint(source, tmp_path / out, "w8a8", False, lambda *_: None)
    assert set(tensors_of(tmp_path / "actual")) == set(tensors_of(tmp_path / "expected"))


def test_two_tensors_for_one_place_are_refused(make_model):
    twin = {"model.model.norm.weight": np.ones(198, BF16)}
    with pytest.raises(CheckpointError, match=r"model\.model\.norm\.weight.* both stand for"):
        LLM(make_model(CONFIG, damage=lambda stored: stored.update(twin)))


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(
    ("file", "prefix"), [("mtp", "mtp."), ("extra_weights", "model.mtp."), ("mtp", "")]
)
def test_a_draft_head_beside_the_shards(make_model, shards, file, prefix):
    folder = make_model(CONFIG, Layout(shards=shards))
    assert draft_method(folder) == "lookup"
    head = {prefix + name.removeprefix("mtp."): tensor for name, tensor in DRAFT_HEAD.items()}
    save_file(head, folder / f"{file}.safetensors")
    assert draft_method(folder) == "mtp"


def test_only_those_who_speculate_hear_of_a_damaged_side_file(make_model):
    folder = make_model(CONFIG)
    (folder / "mtp.safetensors").write_bytes(bytes(100))
    assert not plan_model(folder, {})["estimate"]
    with pytest.raises(CheckpointError, match=r"mtp\.safetensors"):
        draft_method(folder)


def test_a_head_beside_the_shards(make_model):
    folder = make_model(CONFIG, damage=lambda stored: stored.pop("lm_head.weight"))
    head = random_tensors(CONFIG)["lm_head.weight"].astype(BF16)
    save_file({"lm_head.weight": head}, folder / "lm_head.safetensors")
    np.testing.assert_array_equal(logits_of(folder), logits_of(make_model(CONFIG)))


def test_leftovers_change_nothing(published, tmp_path):
    folder = shutil.copytree(published, tmp_path / "model")
    stale = {name: -tensor for name, tensor in tensors_of(published).items()}
    save_file(stale, folder / "consolidated.safetensors")
    (folder / "optimizer.safetensors").write_bytes(b"unfinished")
    weight_map = dict.fromkeys(stale, "model-00001-of-00002.safetensors")
    write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})
    np.testing.assert_array_equal(logits_of(folder), logits_of(published))
