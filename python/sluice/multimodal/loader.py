"""Opens the images of prompts, and decodes those that it has not seen lately."""

import hashlib
import math
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from PIL import Image

from sluice import _core
from sluice.errors import RequestError
from sluice.multimodal.decoding import Sizing, decode, open_image
from sluice.multimodal.sources import MediaAccess

_VIDEO_PIXELS = 4096, 25_165_824  # in all frames together, as Qwen3.5's video processor has it
_CACHE_BYTES = 256 << 20
_DECODING_THREADS = 2  # each may hold a gigabyte


@dataclass(frozen=True)
class Frame:
    """A picture of which only the header has been read."""

    field: str  # where the request has it, for errors
    content: bytes | Image.Image
    pixels: int
    sizing: Sizing
    tokens: int

    def decode(self) -> Image.Image:
        with _blame(self.field):
            return decode(_opened(self.content), self.sizing)


class ImageLoader:
    """Any thread may call it."""

    def __init__(self, vision: Mapping[str, Any], access: MediaAccess) -> None:
        """`vision` is that section of the plan."""
        self._vision = vision
        self._access = access
        self._cache: OrderedDict[bytes, _core.Image] = OrderedDict()
        self._cache_lock = threading.Lock()
        self._decoding = threading.Semaphore(_DECODING_THREADS)

    def open(self, source: object, field: str, video_frames: int = 0) -> Frame:
        with _blame(field):
            if isinstance(source, str | os.PathLike):
                source = self._access.read(source)
            if not isinstance(source, bytes | Image.Image):
                raise ValueError("an image must be a URL, a path, bytes or a PIL image")
            size, sizing = _opened(source).size, self._sizing(video_frames)
            tokens = math.prod(sizing.fit(size)) // sizing.factor**2
            return Frame(field, source, math.prod(size), sizing, tokens)

    def load(self, frames: Sequence[Frame], salt: int = 0) -> _core.Image:
        """Of a picture, or two frames of a video. Only loads with equal salts share the cache."""
        key = _cache_key(frames, salt)
        with self._cache_lock:
            if key is not None and key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        with self._decoding:
            decoded = [frame.decode() for frame in frames]
        if decoded[0].size != decoded[-1].size:
            raise RequestError(f"{frames[-1].field}: the frames of a video must have one size")
        image = _core.Image(*decoded[0].size, b"".join(frame.tobytes() for frame in decoded))
        if key is not None and len(frames) == 1:
            self._keep(key, image)
        return image

    def _keep(self, key: bytes, image: _core.Image) -> None:
        with self._cache_lock:
            self._cache[key] = image
            while sum(3 * kept.width * kept.height for kept in self._cache.values()) > _CACHE_BYTES:
                self._cache.popitem(last=False)

    def _sizing(self, video_frames: int) -> Sizing:
        factor, most = self._vision["pixels_per_side"], self._vision["max_pixels"]
        if not video_frames:
            return Sizing(factor, self._vision["min_pixels"], most)
        least, budget = (pixels // (video_frames + video_frames % 2) for pixels in _VIDEO_PIXELS)
        return Sizing(factor, max(least, 1), min(budget, most))


def _opened(content: bytes | Image.Image) -> Image.Image:
    return open_image(content) if isinstance(content, bytes) else content


def _cache_key(frames: Sequence[Frame], salt: int) -> bytes | None:
    """None for a PIL image, which its owner may have changed."""
    digest = hashlib.sha256(repr((salt, len(frames), frames[0].sizing)).encode())
    for frame in frames:
        if not isinstance(frame.content, bytes):
            return None
        digest.update(frame.content)
    return digest.digest()


@contextmanager
def _blame(field: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise RequestError(f"{field}: {error}") from None
