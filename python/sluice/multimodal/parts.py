"""Carries the images of a conversation past the chat template, and gives them their tokens."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sluice.errors import RequestError
from sluice.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from sluice.multimodal.loader import Frame

Frames = Sequence["Frame"]  # one picture, or two frames of a video

IMAGE_PARTS = ("image", "image_url", "input_image", "image_pil")
VIDEO_PARTS = ("video", "video_url")

MAX_FRAMES = 1024  # these three for all the files of a conversation
_MAX_PIXELS = 1 << 31
_MAX_BYTES = 512 << 20
_DEFAULT_FPS = 2
_FRAME_LIST = "data:video/jpeg;base64,"  # vLLM's form, with commas between the frames
_START, _END = "<|vision_start|>", "<|vision_end|>"
_IMAGE_PAD, _VIDEO_PAD = "<|image_pad|>", "<|video_pad|>"


class MediaParts:
    """For one conversation. In the template, each part is text that holds a random mark."""

    def __init__(
        self, open_image: "Callable[[object, str, int], Frame]", tokenizer: Tokenizer
    ) -> None:
        self._open_image = open_image
        self._tokens = tokenizer.control_tokens
        self._mark = secrets.token_hex(8)
        self._parts: list[tuple[str, str, list[Frames]]] = []  # its kind, its text, its frames
        self._shown: list[Frames] = []
        self._frames = self._pixels = self._bytes = 0

    def take_from(self, messages: Any) -> Any:
        """A copy with only text parts. What is malformed is left for `read_messages`."""
        if not isinstance(messages, list | tuple):
            return messages
        return [self._plain(message, f"messages[{i}]") for i, message in enumerate(messages)]

    def spell(self, text: str, *, numbered: bool) -> str:
        """The rendered text, with one pad token for each picture or pair of frames."""
        counts = {"Picture": 0, "Video": 0}

        def replace(mark: re.Match[str]) -> str:
            kind, tokens, groups = self._parts[int(mark[1])]
            self._shown += groups
            counts[kind] += 1
            return f"{kind} {counts[kind]}: " * numbered + _START + tokens + _END

        text = re.sub(rf"{self._mark}(\d+);", replace, text)
        if sum(counts.values()) < len(self._parts):
            raise RequestError("the chat template leaves out a message that has an image")
        return text

    def expand(self, token_ids: list[int]) -> tuple[list[int], list[tuple[int, Frames]]]:
        """Repeats each pad token as often as its image needs, and gives the images' offsets."""
        if not self._parts:
            return token_ids, []
        pads = self._tokens[_IMAGE_PAD], self._tokens[_VIDEO_PAD]
        if sum(map(token_ids.count, pads)) != len(self._shown):
            raise RequestError("the chat template writes an image's token where there is no image")
        expanded: list[int] = []
        images: list[tuple[int, Frames]] = []
        for token in token_ids:
            if token in pads:
                images.append((len(expanded), self._shown[len(images)]))
            expanded += [token] * (images[-1][1][0].tokens if token in pads else 1)
        return expanded, images

    def _plain(self, message: Any, where: str) -> Any:
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), list | tuple):
            return message
        parts = list(message["content"])
        for index, part in enumerate(parts):
            if isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS + VIDEO_PARTS:
                parts[index] = {"type": "text", "text": f"{self._mark}{len(self._parts)};"}
                field = part.get("field", f"{where}.content[{index}]")
                if part["type"] in IMAGE_PARTS:
                    self._parts.append(
                        ("Picture", _IMAGE_PAD, [[self._open(_source(part), field)]])
                    )
                else:
                    self._add_video(_source(part), part.get("fps", _DEFAULT_FPS), field)
        return {**message, "content": parts}

    def _add_video(self, sources: object, fps: object, field: str) -> None:
        if isinstance(sources, str) and sources.startswith(_FRAME_LIST):
            texts = sources.removeprefix(_FRAME_LIST).split(",")
            sources = [f"data:image/jpeg;base64,{text}" for text in texts]
        if not isinstance(sources, list | tuple) or not sources:
            raise RequestError(
                f"{field}: a video file is not supported; send its frames as "
                '{"type": "video", "video": [IMAGE, ...], "fps": 2}'
            )
        if not isinstance(fps, int | float) or not 1e-3 <= fps <= 1e3:
            raise RequestError(f"{field}.fps must be a number from 0.001 to 1000")
        frames = [self._open(s, f"{field}.video[{i}]", len(sources)) for i, s in enumerate(sources)]
        groups: list[Frames] = [frames[first : first + 2] for first in range(0, len(frames), 2)]
        times = [(4 * index + len(group) - 1) / 2 / fps for index, group in enumerate(groups)]
        text = "".join(f"<{time:.1f} seconds>{_START}{_VIDEO_PAD}{_END}" for time in times)
        self._parts.append(("Video", text, groups))

    def _open(self, source: object, field: str, video_frames: int = 0) -> "Frame":
        frame = self._open_image(source, field, video_frames)
        if missing := {_START, _END, _IMAGE_PAD, _VIDEO_PAD} - self._tokens.keys():
            raise RequestError(f"{field}: the model's tokenizer lacks {min(missing)}")
        self._frames += 1
        self._pixels += frame.pixels
        self._bytes += len(frame.content) if isinstance(frame.content, bytes) else 0
        if self._frames > MAX_FRAMES or self._pixels > _MAX_PIXELS or self._bytes > _MAX_BYTES:
            raise RequestError(
                f"{field}: a conversation may have {MAX_FRAMES} images and frames, with "
                f"{_MAX_PIXELS} pixels and {_MAX_BYTES} bytes in all"
            )
        return frame


def _source(part: Mapping[str, Any]) -> object:
    """Under any of the keys that OpenAI, vLLM and transformers use."""
    keys = (part["type"], "image_url", "url", "path")
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    return source.get("url") if isinstance(source, Mapping) else source
