"""Zeros that a failed download left are refused, and those that a model has are not."""

import json
import os
import re
import shutil

import numpy as np
import pytest

from sluice import LLM, CheckpointError
from sluice.locate import plan_model
from synthetic.configs import tiny_config
from synthetic.storage import COMPRESSED_TENSORS, MODELSLIM, Layout
from synthetic.weights import random_tensors

LAYOUTS = {
    "as published": Layout(nested=True, stacked=True, shards=2),
    "f32": Layout("f32", shards=2),
    "modelslim": MODELSLIM,
    "compressed-tensors": COMPRESSED_TENSORS,
}


def zero_part(shard, begin, end):
    """From and to these shares of its data."""
    content = bytearray(shard.read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    first, last = (start + int(share * (len(content) - start)) for share in (begin, end))
    content[first:last] = bytes(last - first)
    shard.write_bytes(content)


def assert_refused(shard):
    for attempt in (LLM, lambda folder: plan_model(folder, {})):
        with pytest.raises(CheckpointError, match=f"{re.escape(shard.name)} is damaged"):
            attempt(shard.parent)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_zeroed_part_is_refused(make_model, layout):
    shard = max(make_model(layout=layout).glob("*.safetensors"))
    whole = shard.read_bytes()
    tails = [(begin, 1) for begin in (0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)]
    for part in [*tails, (0, 0.5), (0.25, 0.5), (0.4, 0.6), (0.7, 0.72)]:
        zero_part(shard, *part)
        assert_refused(shard)
        shard.write_bytes(whole)


def test_the_oracle_with_a_zeroed_shard(test_data, tmp_path):
    source = test_data / "oracle/checkpoints/moe-bf16"
    folder = shutil.copytree(source, tmp_path / "model", copy_function=shutil.copyfile)
    for shard in folder.glob("model*.safetensors"):
        for begin in (0.5, 0):
            zero_part(shard, begin, 1)
            assert_refused(shard)
        shutil.copyfile(source / shard.name, shard)


def test_a_tail_of_whole_rows(make_model):
    shard = max(make_model(layout=Layout(shards=3)).glob("*.safetensors"))
    content = shard.read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    matrices = [entry for entry in header.values() if len(entry.get("shape", [])) == 2]
    last = max(matrices, key=lambda entry: entry["data_offsets"])
    data_bytes = max(entry.get("data_offsets", [0, 0])[1] for entry in header.values())
    lost = data_bytes - last["data_offsets"][1] + 4 * 2 * last["shape"][1]
    shard.write_bytes(content[:-lost] + bytes(lost))
    assert_refused(shard)


@pytest.mark.parametrize("kept", [0, 0.3])
def test_space_that_was_only_reserved(make_model, kept):
    shard = make_model() / "model.safetensors"
    size = shard.stat().st_size
    os.truncate(shard, int(kept * size))
    os.truncate(shard, size)
    assert_refused(shard)


@pytest.mark.parametrize("layout", [Layout(), Layout(stacked=True, shards=2), Layout(shards=40)])
@pytest.mark.parametrize(
    ("pattern", "part"),
    [
        (r"norm\.weight|dt_bias", np.s_[:]),
        (r"o_proj|out_proj|shared_expert\.down_proj|gate\.weight", np.s_[:]),
        (r"experts\.(0|7|18)\.", np.s_[:]),
        (r"embed_tokens|lm_head", np.s_[280:]),
        (r"(gate|up)_proj", np.s_[30:]),
        (r"down_proj", np.s_[:, 20:]),
    ],
    ids=["norms", "new layers", "pruned experts", "padded vocabulary", "padded rows", "columns"],
)
def test_a_models_own_zeros_are_accepted(make_model, layout, pattern, part):
    tensors = random_tensors(tiny_config())
    for name, tensor in tensors.items():
        if re.search(pattern, name):
            tensor[part] = 0
    assert not plan_model(make_model(layout=layout, tensors=tensors), {})["estimate"]
