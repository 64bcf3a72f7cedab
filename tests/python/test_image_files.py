"""Pictures as people save them, and their places in a prompt."""

import base64
import struct
import zlib

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from reference import import_transformers
from sluice import LLM, RequestError, SamplingParams
from sluice.multimodal.decoding import Sizing, decode, open_image
from sluice.multimodal.sources import MediaAccess
from sluice.text.processor import TextProcessor
from synthetic.vision import IMAGE_PAD, PROCESSOR, TOKENS, VIDEO_PAD, picture, saved
from test_vision import user

SIZING = Sizing(8, 16 * 16, 128 * 128)
SMOOTH = picture(7, 5).resize((64, 40))
SHORT = SamplingParams(temperature=0, max_tokens=3, logprobs=1)


def pixels(data):
    return np.asarray(decode(open_image(data), SIZING), np.float32)


@pytest.fixture(scope="module")
def llm(vision_model):
    with LLM(vision_model) as llm:
        yield llm


@given(st.integers(1, 6000), st.integers(1, 6000))
def test_sizes_are_the_reference_processors(width, height):
    import_transformers()
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    assume(max(width, height) <= 200 * min(width, height))
    expected = smart_resize(height, width, 32, 1 << 16, 1 << 24)
    assert Sizing(32, 1 << 16, 1 << 24).fit((width, height)) == expected[::-1]


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(1, 300))
def test_no_size_exceeds_the_limit(width, height, tokens):
    assume(max(width, height) <= 200 * min(width, height))
    fitted = Sizing(32, min(64, tokens) * 1024, tokens * 1024).fit((width, height))
    assert 0 < fitted[0] * fitted[1] <= tokens * 1024


@pytest.mark.parametrize("size", [(150, 61), (9, 5), (300, 200)])
def test_pixels_are_the_reference_processors(size):
    processor = import_transformers().Qwen2VLImageProcessorPil(**PROCESSOR)
    image = picture(*size)
    ours = processor([decode(open_image(saved(image)), SIZING)], do_resize=False)
    np.testing.assert_array_equal(ours["pixel_values"], processor([image])["pixel_values"])


def rotated(form):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(SMOOTH.transpose(Image.Transpose.ROTATE_90), form, exif=exif, quality=95)


FILES = {
    "JPEG": lambda: saved(SMOOTH, "JPEG", quality=95),
    "progressive JPEG": lambda: saved(SMOOTH, "JPEG", quality=95, progressive=True),
    "CMYK JPEG": lambda: saved(SMOOTH.convert("CMYK"), "JPEG", quality=95),
    "a phone's MPO": lambda: saved(
        SMOOTH, "MPO", save_all=True, append_images=[picture(8, 8)], quality=95
    ),
    "WebP": lambda: saved(SMOOTH, "WEBP", lossless=True),
    "BMP": lambda: saved(SMOOTH, "BMP"),
    "opaque RGBA": lambda: saved(SMOOTH.convert("RGBA")),
    **{f"rotated {form}": lambda form=form: rotated(form) for form in ("JPEG", "PNG", "WEBP")},
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_shows_its_picture(name):
    assert np.abs(pixels(FILES[name]()) - np.asarray(SMOOTH)).mean() < 6


@pytest.mark.parametrize("form", ["PNG", "GIF"])
def test_an_animation_with_a_palette_shows_its_first_frame(form):
    first, second = SMOOTH.quantize(), SMOOTH.quantize().rotate(180)
    data = saved(first, form, save_all=True, append_images=[second])
    np.testing.assert_array_equal(pixels(data), first.convert("RGB"))


def test_16_bits_keep_their_levels():
    grey = np.asarray(SMOOTH.convert("L"))
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    np.testing.assert_array_equal(pixels(saved(deep))[..., 1], grey)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_on_nothing_becomes_black_on_white(mode):
    image = Image.new("RGBA", (32, 32), (0, 0, 0, 0))
    image.paste("black", (0, 0, 16, 32))
    shown = pixels(saved(image.convert(mode)))
    assert (shown[:, :16].max(), shown[:, 16:].min()) == (0, 255)


def png_header(width, height):
    """It claims a size, and holds a few pixels."""
    data = bytearray(saved(SMOOTH))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (b"%PDF-1.7", "not a PNG, JPEG"),
        (saved(SMOOTH)[:600], "cannot be read"),
        (png_header(12_000, 12_000), "12000 x 12000 pixels; the most is"),
        (png_header(100_000, 100_000), "exceeds limit"),
        (picture(402, 2), "at most 200 times"),
        (3, "must be a URL, a path"),
        ([SMOOTH, picture(128, 16)], "must have one size"),
        ([SMOOTH] * 1025, "1024 images and frames"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named(llm, item, cause):
    with pytest.raises(RequestError, match=rf"messages\[0\].content\[1\].*{cause}"):
        llm.chat(user("see", item))


def test_every_way_to_give_an_image(llm, tmp_path):
    file = tmp_path / "a picture.png"
    file.write_bytes(saved(SMOOTH))
    url = "data:image/png;base64," + base64.encodebytes(file.read_bytes()).decode().rstrip("=\n")
    parts = [
        *({"type": "image", "image": item} for item in (file, str(file), file.read_bytes(), url)),
        {"type": "image", "path": str(file)},
        {"type": "image_pil", "image_pil": SMOOTH},
        {"type": "image_url", "image_url": {"url": file.as_uri()}},
    ]
    results = llm.chat([[{"role": "user", "content": [part]}] for part in parts], SHORT)
    assert results == llm.chat(user(SMOOTH), SHORT) * len(parts)
    assert results[0].prompt_token_ids.count(IMAGE_PAD) == 8 * 5
    with pytest.raises(RequestError, match="a video file is not supported"):
        llm.chat([{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}])


def test_text_that_spells_an_image_token_stays_text(llm):
    [result] = llm.chat(user("".join(TOKENS), SMOOTH), SHORT)
    assert result.prompt_token_ids.count(IMAGE_PAD) == 8 * 5
    assert VIDEO_PAD not in result.prompt_token_ids


def test_a_video_is_pairs_of_frames_with_their_times(llm):
    [result] = llm.chat(user([SMOOTH] * 3), SHORT)
    pair = "<|vision_start|><|video_pad|><|vision_end|>"
    assert f"<|vision_start|><0.2 seconds>{pair}<1.0 seconds>{pair}<|vision_end|>" in result.prompt
    assert result.prompt_token_ids.count(VIDEO_PAD) == 2 * 8 * 5


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_6", "qwen3_8"])
@pytest.mark.parametrize("numbered", [False, True])
def test_the_published_templates_place_images_alike(llm, vision_model, test_data, name, numbered):
    source = (test_data / "published" / "chat_templates" / f"{name}.jinja").read_text()
    text = TextProcessor(vision_model, source)
    text.accept_images(llm.plan, MediaAccess())
    call = {"type": "function", "function": {"name": "shot", "arguments": {}}}
    chat = [
        *user(" look ", SMOOTH, SMOOTH, "here"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        user(SMOOTH, " done")[0] | {"role": "tool"},
    ]
    variables = {"add_vision_id": numbered}
    assert text.chat_prompt(chat, None, variables).text == text._template.render(
        chat, None, variables
    )
