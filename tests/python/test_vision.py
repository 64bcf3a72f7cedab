"""The vision tower and the positions of images, against transformers and against themselves."""

import shutil
from contextlib import closing

import numpy as np
import pytest

import llama_cpp
from accuracy import BF16_LIMIT, W8A8_LIMIT, distance, relative_l2
from reference import import_transformers, load_reference
from sluice import LLM, PlanError, RequestError, SamplingParams, _core
from sluice.locate import plan_model
from stand_in import Machine
from synthetic.vision import IMAGE_PAD, PROCESSOR, VIDEO_PAD, picture, write_vision_model

WIDE, TALL, TINY, HUGE = picture(150, 61), picture(37, 90), picture(9, 5), picture(300, 200)
FRAMES = [picture(80, 56, seed) for seed in range(3)]
SAMPLED = SamplingParams(
    temperature=1, seed=1, max_tokens=12, ignore_eos=True, logprobs=3, repetition_penalty=1.3
)


def user(*items):
    def part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        kind = "video" if isinstance(item, list) else "image"
        return {"type": kind, kind: item}

    return [{"role": "user", "content": list(map(part, items))}]


CHATS = [
    user(HUGE),
    user("compare ", WIDE, TINY, " with ", TALL, " and tell me at length what all of them show"),
    user(FRAMES, "and then", TINY, "what happens?"),
]


def logits_of(llm, chat):
    prompt = llm._text.chat_prompt(chat)
    return llm._engine.logits(prompt.token_ids, llm._text.load_images(prompt))


def tokens_of(llm, chat):
    return llm._text.chat_prompt(chat).token_ids


@pytest.fixture(scope="module")
def llm(vision_model):
    with LLM(vision_model, num_speculative_tokens=0) as llm:
        yield llm


class Reference:
    def __init__(self, folder):
        self.model = load_reference(folder, "AutoModelForImageTextToText")
        self.tower = self.model.model.visual
        self.processor = import_transformers().Qwen2VLImageProcessorPil(**PROCESSOR)

    def logits(self, chat, tokens, **inputs):
        import torch

        parts = chat[0]["content"]
        images = [part["image"] for part in parts if "image" in part]
        inputs |= self.processor(images, return_tensors="pt")
        for frames in (part["video"] for part in parts if "video" in part):
            # Its video processor needs torchvision. These frames need no resizing.
            each = self.processor([*frames, frames[-1]], return_tensors="pt")
            patches = each["pixel_values"].view(2, 2, -1, 3, 2, 16)[:, :, :, :, 0]
            inputs["pixel_values_videos"] = patches.permute(0, 2, 3, 1, 4).reshape(-1, 96)
            inputs["video_grid_thw"] = torch.tensor([[2, *each["image_grid_thw"][0, 1:]]])
        ids = torch.tensor([tokens])
        kinds = (ids == IMAGE_PAD) * 1 + (ids == VIDEO_PAD) * 2
        with torch.inference_mode():
            output = self.model(ids, mm_token_type_ids=kinds, use_cache=False, **inputs)
        return output.logits[0].numpy()


def distance_from(reference, llm, chats=CHATS):
    prompts = [tokens_of(llm, chat) for chat in chats]
    expected = list(map(reference.logits, chats, prompts))
    return distance([logits_of(llm, chat) for chat in chats], expected, prompts)


def test_logits_match_transformers(vision_model, isa):
    with LLM(vision_model) as llm:
        assert distance_from(Reference(vision_model), llm).within(BF16_LIMIT)


def test_a_quantised_tower_stays_near(vision_model):
    with LLM(vision_model, quantize="w8a8") as llm:
        assert "makes it w8a8" in llm.plan["reasons"]["vision.enabled"]
        assert distance_from(Reference(vision_model), llm).within(W8A8_LIMIT)


def zero(pattern):
    def change(reference, _monkeypatch):
        for name, parameter in reference.tower.named_parameters():
            if pattern in name:
                parameter.data.zero_()

    return change


def no_tower_rope(reference, _monkeypatch):
    for name, buffer in reference.tower.named_buffers():
        if "inv_freq" in name:
            buffer.zero_()


def no_centring(reference, _monkeypatch):
    from torch.nn.functional import rms_norm

    for name, norm in reference.tower.named_modules():
        if "norm" in name:
            norm.forward = lambda x, norm=norm: rms_norm(x, [60], norm.weight) + norm.bias


def no_activation(reference, _monkeypatch):
    reference.tower.blocks[0].mlp.act_fn.forward = lambda x: x


def no_merger_activation(reference, _monkeypatch):
    reference.tower.merger.act_fn.forward = lambda x: x


def swapped_frames(reference, _monkeypatch):
    weight = reference.tower.patch_embed.proj.weight
    weight.data = weight.data.flip(2)


def causal_attention(reference, monkeypatch):
    import sys

    import torch

    module = sys.modules[type(reference.tower).__module__]
    attend = module.eager_attention_forward

    def masked(layer, query, key, value, attention_mask, **options):
        mask = torch.full((query.shape[2],) * 2, -1e9).triu(1)
        return attend(layer, query, key, value, mask, **options)

    monkeypatch.setattr(module, "eager_attention_forward", masked)


def one_axis(reference, _monkeypatch):
    reference.model.model.language_model.rotary_emb.mrope_section = [9, 0, 0]


def other_mean(reference, _monkeypatch):
    reference.processor.image_mean = [0.5] * 3


REMOVALS = {
    **{name: zero(name) for name in ("pos_embed", "qkv.bias", "norm1.bias", "norm2.bias")},
    **{name: zero(name) for name in ("patch_embed.proj.bias", "merger.norm.bias", "fc2.bias")},
    **{change.__name__: change for change in (no_tower_rope, no_centring, no_activation)},
    **{change.__name__: change for change in (no_merger_activation, swapped_frames)},
    **{change.__name__: change for change in (causal_attention, one_axis, other_mean)},
}


@pytest.mark.parametrize("name", REMOVALS)
def test_the_comparison_notices_each_mechanism(vision_model, llm, monkeypatch, name):
    reference = Reference(vision_model)
    REMOVALS[name](reference, monkeypatch)
    assert not distance_from(reference, llm).within(BF16_LIMIT)


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 23, "threads": 1},
        {"enable_prefix_caching": False, "inter_token_latency_ms": 1},
        {"ep_size": 2, "threads": 1},
        {"tp_size": 3, "threads": 1},
    ],
    ids=str,
)
def test_the_bits_are_the_same(vision_model, llm, options):
    expected = [llm.chat(chat, SAMPLED)[0] for chat in CHATS]
    with LLM(vision_model, **options) as other:
        assert other.plan["speculation"]["method"] == "mtp"
        for _ in range(2):
            assert other.chat(CHATS, SAMPLED) == expected
        assert other._engine.stats().encoded_images >= 6
        np.testing.assert_array_equal(logits_of(other, CHATS[1]), logits_of(llm, CHATS[1]))


def test_a_preempted_sequence_gets_its_images_again(vision_model, llm):
    chats = [user(picture(80, 80, seed), "go on") for seed in range(4)]
    params = SamplingParams(temperature=0, max_tokens=150, ignore_eos=True)
    options = {"max_num_seqs": 4, "num_speculative_tokens": 0, "enable_prefix_caching": False}
    memory = plan_model(vision_model, options)["memory"]
    size = memory["state_bytes"] + memory["kv_cache_bytes"] * 3 // 10
    with LLM(vision_model, cache_memory=str(size), **options) as small:
        assert small.chat(chats, params) == llm.chat(chats, params)
        assert small._engine.stats().preemptions > 0


def test_the_prefix_cache_knows_images_by_their_pixels(vision_model):
    other = WIDE.copy()
    other.putpixel((149, 60), (1, 2, 3))
    with LLM(vision_model) as llm:
        [first] = llm.chat(user("see", WIDE), SAMPLED)
        [again] = llm.chat(user("see", WIDE.copy()), SAMPLED)
        assert again.num_cached_tokens >= len(first.prompt_token_ids) - 10
        [reworded] = llm.chat(user("look", WIDE), SAMPLED)
        assert llm._engine.stats().encoded_images == 1
        [changed] = llm.chat(user("see", other), SAMPLED)
        assert changed.prompt_token_ids == first.prompt_token_ids
        assert changed.num_cached_tokens == reworded.num_cached_tokens == 0
        assert changed.outputs[0].logprobs != first.outputs[0].logprobs


def test_a_stream_goes_on_while_an_image_is_encoded(tmp_path):
    folder = write_vision_model(tmp_path, max_position_embeddings=1 << 16)
    with LLM(folder, inter_token_latency_ms=1, max_image_pixels=1 << 16) as llm:
        image = _core.PromptImage(0, _core.Image(256, 256, picture(256, 256).tobytes()))
        request = _core.Request([IMAGE_PAD] * 1024, _core.SamplingParams())
        request.images = [image]
        with closing(llm.stream([1], SamplingParams(ignore_eos=True))) as pieces:
            next(pieces)
            _running = llm._engine.submit([request])
            seen = set()
            while not (stats := llm._engine.stats()).encoded_images:
                seen.add(stats.generated_tokens)
                next(pieces)
        assert len(seen) > 3


def test_prompt_logprobs_score_the_placeholders(llm):
    [result] = llm.chat(CHATS[1], SamplingParams(max_tokens=0, prompt_logprobs=0))
    logits, tokens = logits_of(llm, CHATS[1]), result.prompt_token_ids
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    actual = [
        entry[token].logprob
        for entry, token in zip(result.prompt_logprobs[1:], tokens[1:], strict=True)
    ]
    np.testing.assert_allclose(actual, expected[np.arange(len(actual)), tokens[1:]], atol=1e-4)


@pytest.mark.parametrize(
    ("offsets", "size", "cause"),
    [
        ([0], (12, 8), "multiples of 8"),
        ([0], (256, 128), "max_image_pixels is 16384"),
        ([7], (16, 16), "4 tokens of its own at offset 7"),
        ([-1], (8, 8), "at offset -1"),
        ([0, 3], (16, 16), "image 1, "),
    ],
)
def test_the_core_checks_pixels_that_it_is_given(llm, offsets, size, cause):
    image = _core.Image(*size, picture(*size).tobytes())
    with pytest.raises(RequestError, match=cause):
        llm._engine.logits([1] * 10, [_core.PromptImage(offset, image) for offset in offsets])
    with pytest.raises(RequestError, match="not one or two RGB frames"):
        _core.Image(*size, b"abc")


def test_the_plan_shows_the_tower_or_why_not(vision_model, tmp_path):
    plan = plan_model(vision_model, {})
    assert plan["vision"] == {
        "enabled": True,
        "pixels_per_side": 8,
        "min_pixels": 256,
        "max_pixels": 16384,
    }
    without = plan_model(vision_model, {"language_model_only": True})
    assert (
        plan["memory"]["total_bytes"] - without["memory"]["total_bytes"]
        == plan["memory"]["vision_bytes"]
        > 0
    )
    assert plan_model(vision_model, {"max_image_pixels": 640})["vision"]["max_pixels"] == 640
    with pytest.raises(PlanError, match="max_image_pixels is 1;"):
        plan_model(vision_model, {"max_image_pixels": 1})

    name = "model.visual.blocks.1.attn.qkv.bias"
    with LLM(write_vision_model(tmp_path, damage=lambda stored: stored.pop(name))) as damaged:
        assert damaged.chat(user("text works"), SAMPLED)[0].outputs[0].token_ids
        with pytest.raises(RequestError, match=rf"content\[0\].*{name} is missing"):
            damaged.chat(user(TINY))


@pytest.mark.parametrize("chip", ["a2", "a5"])
def test_on_ascend(vision_model, llm, monkeypatch, tmp_path, chip):
    Machine(monkeypatch, tmp_path).install(chip)
    prompts = [tokens_of(llm, chat) for chat in CHATS]
    with LLM(vision_model, device="ascend") as npu:
        actual = [logits_of(npu, chat) for chat in CHATS]
    assert distance(actual, [logits_of(llm, chat) for chat in CHATS], prompts).within(BF16_LIMIT)


def test_a_gguf_finds_its_own_mmproj(vision_model, llm, tmp_path):
    import_transformers()
    if not llama_cpp.FOLDER.exists():
        pytest.skip("needs llama.cpp's converter: run tests/python/llama_cpp.py")
    model, tower = tmp_path / "model.gguf", tmp_path / "mmproj-F32.gguf"
    usual = [vision_model, "--outtype", "f32", "--outfile"]
    llama_cpp.convert(
        [
            [*usual, model, "--model-name", "Mine"],
            [*usual, tower, "--model-name", "Base", "--mmproj"],
            [*usual, tmp_path / "base", "--model-name", "Base"],
        ]
    )
    chat = user("see", picture(128, 128), "well")  # an mmproj file states no range of sizes
    with LLM(tmp_path, max_image_pixels=16384) as converted:
        assert (
            relative_l2(logits_of(converted, chat), logits_of(llm, chat)) < BF16_LIMIT.relative_l2
        )

    shutil.move(tmp_path / "base", tmp_path / "base.gguf")
    assert plan_model(tmp_path / "base.gguf", {})["vision"]["enabled"]
    assert "call it mmproj-model.gguf" in plan_model(model, {})["reasons"]["vision.enabled"]
    shutil.move(tower, tmp_path / "mmproj-model.gguf")
    assert plan_model(model, {})["vision"]["enabled"]
