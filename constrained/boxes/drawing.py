"""Draws detections on their picture."""

from __future__ import annotations

import colorsys
import math
import os
import zlib
from collections.abc import Sequence
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from constrained.errors import InputError
from constrained.files import check_writable, relative_names, replacing
from constrained.pictures import SUFFIXES, Picture, open_picture

if TYPE_CHECKING:
    from constrained.boxes.detections import Detections

LONGEST_CAPTION = 48  # characters
_SIGNATURE = b"drawn by constrained"
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}


def draw(found: Detections, picture: Picture, font: str | PathLike[str] | None) -> Image.Image:
    image = open_picture(picture).copy()
    if found.size is None:
        raise InputError("drawing needs pixels: pass the picture's size to parse_boxes")
    if tuple(found.size) != image.size:
        raise InputError(f"these detections are for a picture of {found.size}, not {image.size}")
    pen, line = ImageDraw.Draw(image), max(round(max(image.size) / 320), 1)
    face = _font(str(font) if font else None, max(6 * line, 11))
    dots = [[x - 2 * line, y - 2 * line, x + 2 * line, y + 2 * line] for x, y in found.points]
    shapes = [*found.xyxy.tolist(), *dots]
    labels, scores = found.labels + found.point_labels, [*found.scores, *found.point_scores]
    for i, (shape, label) in enumerate(zip(shapes, labels, strict=True)):
        if i < len(found):
            pen.rectangle(shape, outline=_colour(label), width=line)
        else:
            pen.ellipse(shape, fill=_colour(label), outline="white")
    for (x, y, *_), label, score in zip(shapes, labels, scores, strict=True):
        if caption := _caption(label, score):
            width, height = face.getlength(caption) + 2 * line, 1.25 * face.size
            x, y = max(min(x, image.width - width), 0), max(y - height if y >= height else y, 0)
            pen.rectangle((x, y, x + width, y + height), fill=_colour(label))
            pen.text((x + line, y + height / 2), caption, "white", face, anchor="lm")
    return image


def is_drawing(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _SIGNATURE in file.read(256)
    except OSError:
        return False


class Gallery:
    """Where drawings go: a file for one picture, or a folder laid out as the pictures are.

    A drawing may replace an earlier drawing, and no other file. That is checked for all at once.
    """

    def __init__(
        self, path: Path, images: Sequence[str], font: str | None = None, root: str | None = None
    ) -> None:
        self._font, images = font, list(dict.fromkeys(images))
        _font(font, 11)
        if path.suffix.lower() in SUFFIXES and not path.is_dir():
            if len(images) > 1 or path.suffix.lower() not in _FORMATS:
                raise InputError(f"cannot draw to {path}: name a folder, or one .png or .jpg file")
            targets = [path]
        else:  # the whole name stays, so that a.png and a.jpg get a drawing each
            targets = [path / f"{name}.jpg" for name in relative_names(images, root)]
        self._targets, inputs = dict(zip(images, targets, strict=True)), set(images)
        check_writable(targets[0])
        for target in filter(Path.exists, targets):
            if not is_drawing(target) or os.path.abspath(target) in inputs:
                raise InputError(f"{target} is not a drawing of ours; choose another place")

    def lacks(self, image: str) -> bool:
        return image in self._targets and not self._targets[image].exists()

    def add(self, image: str, found: Detections) -> None:
        drawing, target = draw(found, image, self._font), self._targets[image]
        drawing.info.clear()  # the source's profile and tags no longer describe these pixels
        notes = PngImagePlugin.PngInfo()
        notes.add_text("Comment", _SIGNATURE)
        options = {"pnginfo": notes, "comment": _SIGNATURE, "quality": 90, "compress_level": 1}
        with replacing(target) as file:
            drawing.save(file, _FORMATS[target.suffix.lower()], **options)


def _caption(label: str | None, score: float) -> str:
    text = " ".join("".join(c if c.isprintable() else " " for c in label or "").split())
    text = text if len(text) <= LONGEST_CAPTION else text[: LONGEST_CAPTION - 3] + "..."
    return text if math.isnan(score) else f"{text} {score:.2f}".lstrip()


def _colour(label: str | None) -> tuple[int, ...]:
    """The same for a label in every picture, and dark enough for white text."""
    hue = zlib.crc32(ascii(label).encode()) / 2**32
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.9, 0.68))


@lru_cache(maxsize=16)
def _font(path: str | None, size: int) -> ImageFont.FreeTypeFont:
    font: object
    try:
        font = ImageFont.truetype(path or "DejaVuSans.ttf", size)
    except OSError as error:
        if path:
            raise InputError(f"cannot read the font {path}: {error}") from None
        font = ImageFont.load_default(size)
    assert isinstance(font, ImageFont.FreeTypeFont)
    return font
