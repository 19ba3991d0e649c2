"""A folder that ultralytics trains on as it is."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from constrained.boxes.detections import Detections, class_ids
from constrained.errors import InputError
from constrained.files import replacing
from constrained.pictures import open_picture

_log = logging.getLogger("constrained")


def write_yolo(
    pictures: Sequence[tuple[Any, str, Detections]],
    folder: Path,
    numbers: Mapping[str, int],
    val: float,
    seed: int,
) -> None:
    """Each picture comes as its path, its name in the folder and its boxes."""
    files: dict[str, tuple[Path, PurePosixPath, str]] = {}
    for source, name, found in pictures:
        assert found.size
        # ultralytics finds a label by replacing the last folder that is called images.
        parts = (f"{part}_" if part == "images" else part for part in name.split("/"))
        target = PurePosixPath(*(part.replace("\n", " ").replace("\r", " ") for part in parts))
        if (key := str(target.with_suffix("")).casefold()) in files:
            raise InputError(f"two pictures would share the YOLO file {key}.txt; rename {name}")
        near, far = found.xyxy[:, :2] / found.size, found.xyxy[:, 2:] / found.size
        rows = np.c_[class_ids(found.labels, numbers), (near + far) / 2, far - near].tolist()
        text = "".join("{:.0f} {:f} {:f} {:f} {:f}\n".format(*row) for row in rows)
        files[key] = Path(source), target, text
    lines = []
    for source, target, text in files.values():
        (label := folder / "labels" / target.with_suffix(".txt")).parent.mkdir(0o777, True, True)
        label.write_text(text)
        if source.is_file():
            placed = _place(source, folder / "images" / target)
            lines.append(
                f"./{placed.relative_to(folder).as_posix()}\n".encode(errors="surrogateescape")
            )
    if missing := len(files) - len(lines):
        _log.warning(
            "%s: %s pictures were not found, so only their labels are there", folder, missing
        )
    # By a digest of its name, so that a picture seldom changes sides when others are added.
    lines.sort(key=lambda line: sha256(b"%d %b" % (seed, line)).digest())
    count = min(max(round(val * len(lines)), 1), len(lines) - 1) if val else 0
    names = ", ".join(map(_yaml_string, numbers))
    for name, content in (
        ("train.txt", sorted(lines[count:])),
        ("val.txt", sorted(lines[:count] or lines)),  # ultralytics insists on one
        # Written last, so that its presence says the folder is whole.
        (
            "data.yaml",
            [f"train: train.txt\nval: val.txt\nnc: {len(numbers)}\nnames: [{names}]\n".encode()],
        ),
    ):
        with replacing(folder / name) as file:
            file.writelines(content)


def _place(source: Path, target: Path) -> Path:
    """No link, as ultralytics rewrites some files in place. A PNG if it would see other pixels."""
    from PIL import ExifTags, Image

    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with Image.open(source, formats=["JPEG", "PNG", "BMP", "WEBP"]) as image:
            is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
            is_plain = image.mode in ("RGB", "L") and (image.format == "JPEG" or not is_turned)
    except (OSError, Image.DecompressionBombError):
        is_plain = False
    if is_plain and source.suffix.lower() in (".jpg", ".jpeg", ".png", ".bmp", ".webp"):
        return Path(shutil.copyfile(source, target))
    shown = open_picture(source)
    shown.info.clear()
    shown.save(target := target.with_suffix(".png"), compress_level=1)
    return target


def _yaml_string(text: str) -> str:
    """YAML's double quotes take Python's escapes. JSON's surrogate pairs would not survive."""
    return '"' + text.encode("unicode_escape").decode().replace('"', '\\"') + '"'
