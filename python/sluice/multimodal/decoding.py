"""From an image's file to the RGB pixels that the vision tower takes. Problems are ValueErrors."""

import io
import math
from dataclasses import dataclass

from PIL import Image, ImageOps, UnidentifiedImageError

MAX_FILE_PIXELS = 1 << 27
_MAX_ASPECT_RATIO = 200
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
# What Pillow's decoders raise for a damaged file.
_DAMAGE = (OSError, SyntaxError, EOFError, Image.DecompressionBombError)

Size = tuple[int, int]  # width and height


@dataclass(frozen=True)
class Sizing:
    factor: int  # sides are multiples of this
    min_pixels: int
    max_pixels: int

    def fit(self, size: Size) -> Size:
        """The size that transformers' `smart_resize` gives, but never above `max_pixels`."""
        if max(size) > _MAX_ASPECT_RATIO * min(size) or min(size) == 0:
            raise ValueError(
                f"the image has {size[0]} x {size[1]} pixels; one side may be at most "
                f"{_MAX_ASPECT_RATIO} times the other"
            )
        area, factor = math.prod(size), self.factor
        sides = [round(side / factor) for side in size]
        if math.prod(sides) * factor**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / area)
            sides = [math.ceil(side * growth / factor) for side in size]
        if math.prod(sides) * factor**2 > self.max_pixels:
            excess = math.sqrt(area / self.max_pixels)
            sides = [max(1, math.floor(side / excess / factor)) for side in size]
        width, height = (min(side, max(1, self.max_pixels // factor**2)) * factor for side in sides)
        return width, height


def open_image(data: bytes) -> Image.Image:
    """Reads only the header."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError("it is not a PNG, JPEG, WebP, GIF or BMP image") from None
    except _DAMAGE as error:
        raise ValueError(f"the image cannot be read: {error}") from None
    if math.prod(image.size) > MAX_FILE_PIXELS:
        raise ValueError(
            f"the image has {image.width} x {image.height} pixels; the most is {MAX_FILE_PIXELS}"
        )
    return image


def decode(image: Image.Image, sizing: Sizing) -> Image.Image:
    """As a viewer would show it: upright, and on white. Of an animation, the present frame."""
    try:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16-bit grey, which converting would clip
            image = image.convert("I").point(lambda level: level / 256).convert("L")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB").resize(sizing.fit(image.size), Image.Resampling.BICUBIC)
    except _DAMAGE as error:
        raise ValueError(f"the image cannot be read: {error}") from None
