"""A tiny Qwen3.5 checkpoint with a whole vision tower, and pictures for it."""

import io
import math
import zlib

import ml_dtypes
import numpy as np
from PIL import Image

from synthetic.configs import tiny_config
from synthetic.storage import Layout, edit_json, write_json, write_model
from synthetic.text import END_OF_TURN, byte_level_tokenizer, write_text_files
from synthetic.weights import draft_head_tensors, random_tensors

TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
VISION_START, VISION_END, IMAGE_PAD, VIDEO_PAD = range(END_OF_TURN + 1, END_OF_TURN + 5)

# Height and width turn few of the pairs, at angles that a small image makes large.
ROPE = {"rope_type": "default", "rope_theta": 30.0, "partial_rotary_factor": 0.7}
ROPE |= {"mrope_section": [4, 3, 2], "mrope_interleaved": True}
TOWER = {
    "depth": 2,
    "hidden_size": 60,
    "intermediate_size": 53,
    "num_heads": 3,
    "hidden_act": "gelu_pytorch_tanh",
    "in_channels": 3,
    "patch_size": 4,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 25,
}
PROCESSOR = {
    "size": {"shortest_edge": 16 * 16, "longest_edge": 128 * 128},
    "patch_size": 4,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.25, 0.2],
}


def tower_shapes(tower):
    hidden, width, side = tower["hidden_size"], tower["intermediate_size"], tower["patch_size"]
    modules = {
        "patch_embed.proj": (hidden, 3, 2, side, side),
        "merger.norm": (hidden,),
        "merger.linear_fc1": (4 * hidden, 4 * hidden),
        "merger.linear_fc2": (tower["out_hidden_size"], 4 * hidden),
    }
    block = {"norm1": (hidden,), "attn.qkv": (3 * hidden, hidden), "attn.proj": (hidden, hidden)}
    block |= {"norm2": (hidden,), "mlp.linear_fc1": (width, hidden)}
    block |= {"mlp.linear_fc2": (hidden, width)}
    for index in range(tower["depth"]):
        modules |= {f"blocks.{index}.{name}": shape for name, shape in block.items()}
    shapes = {"pos_embed.weight": (tower["num_position_embeddings"], hidden)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {f"model.visual.{name}": shape for name, shape in shapes.items()}


def _draw(name, shape):
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
    if name.endswith("proj.bias"):
        return 0.5 + 0.3 * noise  # a mean for the norms to take out
    if len(shape) == 1:
        return 0.3 * noise + name.endswith("weight")
    gain = 1.4 if "attn" in name else 1
    return noise if "pos_embed" in name else gain * noise / math.sqrt(math.prod(shape[1:]))


def write_vision_model(folder, model_type="qwen3_5_moe", damage=None, **settings):
    config = tiny_config(model_type, rope_parameters=ROPE, mtp_num_hidden_layers=1, **settings)
    tower = TOWER | {"out_hidden_size": config["hidden_size"]}

    def add_parts(stored):
        drawn = {name: _draw(name, shape) for name, shape in tower_shapes(tower).items()}
        drawn |= draft_head_tensors(config)
        stored |= {name: values.astype(ml_dtypes.bfloat16) for name, values in drawn.items()}
        if damage:
            damage(stored)

    write_model(folder, config, random_tensors(config), Layout(nested=True), add_parts)
    edit_json(
        folder / "config.json",
        architectures=["Qwen3_5" + "Moe" * ("moe" in model_type) + "ForConditionalGeneration"],
        vision_config=tower,
        vision_start_token_id=VISION_START,
        vision_end_token_id=VISION_END,
        image_token_id=IMAGE_PAD,
        video_token_id=VIDEO_PAD,
    )
    write_json(folder / "preprocessor_config.json", PROCESSOR)
    write_text_files(folder)
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def picture(width, height, seed=0):
    """Blotches of colour, with some noise."""
    rng = np.random.default_rng([width, height, seed])
    blotches = Image.fromarray(rng.integers(256, size=(5, 7, 3), dtype=np.uint8))
    smooth = np.asarray(blotches.resize((width, height)), np.float32)
    return Image.fromarray((smooth + rng.normal(0, 40, smooth.shape)).clip(0, 255).astype(np.uint8))


def saved(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()
