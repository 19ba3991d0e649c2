"""Opens users' pictures as a viewer would show them."""

from __future__ import annotations

import warnings
from os import PathLike
from typing import TypeAlias

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from constrained.automaton.arrays import Array
from constrained.errors import InputError

Picture: TypeAlias = "str | PathLike[str] | Image.Image | Array"

MAX_PIXELS = 150_000_000
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".webp"}
    | {".pbm", ".pgm", ".ppm", ".tif", ".tiff"}
)
# Pillow goes by content, and would hand an EPS file of any name to Ghostscript.
_FORMATS = sorted({name for s, name in Image.registered_extensions().items() if s in SUFFIXES})


def open_picture(source: Picture) -> Image.Image:
    """Upright by its EXIF tag, in 8-bit RGB, with white behind what is transparent."""
    name = str(source) if isinstance(source, str | PathLike) else "the picture"
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            if isinstance(source, str | PathLike):
                with Image.open(source, formats=_FORMATS) as image:
                    return _as_shown(image)
            return _as_shown(source if isinstance(source, Image.Image) else Image.fromarray(source))
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        cause = getattr(error, "strerror", None) or str(error)
        if isinstance(error, UnidentifiedImageError):
            cause = f"it is not a picture in one of the formats {', '.join(_FORMATS)}"
        raise InputError(f"cannot read {name}: {cause}") from None


def _as_shown(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # or it would copy for nothing
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255, not scale them
        values = np.nan_to_num(np.asarray(image, np.float32)).clip(0)
        # Cameras store 10, 12 or 14 bits in 16, so white is the top of the bits in use.
        top = int(values.max())
        white = 1 if image.mode == "F" and top <= 1 else max(255, (1 << top.bit_length()) - 1)
        values[values == image.info.get("transparency", -1)] = white
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
