"""Draws detections on their picture."""

from __future__ import annotations

import colorsys
import math
import zlib
from collections.abc import Sequence
from functools import lru_cache
from os import PathLike
from typing import TYPE_CHECKING

from constrained.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFont import FreeTypeFont

LONGEST_CAPTION = 48  # characters
Mark = tuple[Sequence[float], str | None, float]  # a box or a point, its label and its score


def draw(image: Image, marks: Sequence[Mark], font: str | PathLike[str] | None) -> None:
    from PIL import ImageDraw

    pen, line = ImageDraw.Draw(image), max(round(max(image.size) / 320), 1)
    face = load_font(str(font) if font else None, max(6 * line, 11))
    for place, label, _ in marks:
        if len(place) == 4:
            pen.rectangle(place, outline=_colour(label), width=line)
        else:
            dot = [value + reach for reach in (-2 * line, 2 * line) for value in place]
            pen.ellipse(dot, fill=_colour(label), outline="white")
    for (x, y, *_), label, score in marks:
        if caption := _caption(label, score):
            width, height = face.getlength(caption) + 2 * line, 1.25 * face.size
            x, y = max(min(x, image.width - width), 0), max(y - height if y >= height else y, 0)
            pen.rectangle((x, y, x + width, y + height), fill=_colour(label))
            pen.text((x + line, y + height / 2), caption, "white", face, anchor="lm")


def _caption(label: str | None, score: float) -> str:
    text = " ".join("".join(c if c.isprintable() else " " for c in label or "").split())
    text = text if len(text) <= LONGEST_CAPTION else text[: LONGEST_CAPTION - 3] + "..."
    return text if math.isnan(score) else f"{text} {score:.2f}".lstrip()


def _colour(label: str | None) -> tuple[int, ...]:
    """The same for a label in every picture, and dark enough for white text."""
    hue = zlib.crc32(ascii(label).encode()) / 2**32
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.9, 0.68))


@lru_cache(maxsize=16)
def load_font(path: str | None, size: int) -> FreeTypeFont:
    from PIL import ImageFont

    font: object
    try:
        font = ImageFont.truetype(path or "DejaVuSans.ttf", size)
    except OSError as error:
        if path:
            raise InputError(f"cannot read the font {path}: {error}") from None
        font = ImageFont.load_default(size)
    assert isinstance(font, ImageFont.FreeTypeFont)
    return font
