"""Detections in the files that other tools read."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from constrained.boxes.detections import UNLABELLED, Detections, class_ids
from constrained.boxes.records import to_line, to_record
from constrained.errors import InputError
from constrained.files import check_new, relative_names, replacing

FORMATS = "jsonl", "coco", "yolo"
Named = Mapping[str, Detections]


def export(
    results: Mapping[Any, Detections],
    path: str | PathLike[str],
    format: str = "jsonl",
    *,
    classes: Sequence[str] | None = None,
    root: str | PathLike[str] | None = None,
) -> None:
    """Write detections, keyed by their pictures' paths, to a new file or for "yolo" a new folder.

    "coco" and "yolo" hold the boxes alone. They number the `classes`, by default all labels in
    sorted order, and name each picture from `root`, by default the folder that holds them all.
    """
    if format not in FORMATS:
        raise InputError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
    check_new(path := Path(path))
    if format == "jsonl":
        _write(path, (to_line(to_record(str(name), found)) for name, found in results.items()))
        return
    named = dict(zip(relative_names(results, root), results.values(), strict=True))
    if unsized := [name for name, found in named.items() if found.size is None]:
        raise InputError(f"{format} needs pixels, and {unsized[0]} was parsed without its size")
    if classes is None:
        everything = (label for found in named.values() for label in found.labels + found.absent)
        classes = sorted({label for label in everything if label})
        if UNLABELLED not in classes and any(None in found.labels for found in named.values()):
            classes = [*classes, UNLABELLED]
    (_coco if format == "coco" else _yolo)(named, path, classes)


def _write(path: Path, pieces: Iterable[bytes]) -> None:
    with replacing(path) as file:
        file.writelines(pieces)


def _coco(named: Named, path: Path, classes: Sequence[str]) -> None:
    images, annotations, numbers = [], list[dict[str, Any]](), _numbered(classes)
    for image_id, (name, found) in enumerate(named.items(), 1):
        assert found.size
        width, height = map(int, found.size)
        images.append({"id": image_id, "file_name": name, "width": width, "height": height})
        columns = found.xyxy.tolist(), class_ids(found.labels, numbers), found.scores.tolist()
        for (x1, y1, x2, y2), category, score in zip(*columns, strict=True):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": category + 1,
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    "iscrowd": 0,
                    **({"score": score} if score == score else {}),
                }
            )
    categories = [{"id": number + 1, "name": name} for name, number in numbers.items()]
    document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    _write(path, [json.dumps(document).encode()])  # ASCII, as pycocotools names no encoding


def _yolo(named: Named, folder: Path, classes: Sequence[str]) -> None:
    files: dict[str, tuple[Path, str]] = {}
    numbers = _numbered(classes)
    for name, found in named.items():
        assert found.size
        target = Path(name).with_suffix(".txt")
        if (key := str(target).casefold()) in files:
            raise InputError(f"two pictures would share the YOLO file {target}; rename {name}")
        near, far = found.xyxy[:, :2] / found.size, found.xyxy[:, 2:] / found.size
        rows = np.c_[class_ids(found.labels, numbers), (near + far) / 2, far - near].tolist()
        files[key] = target, "".join("{:.0f} {:f} {:f} {:f} {:f}\n".format(*row) for row in rows)
    for target, text in files.values():
        (path := folder / "labels" / target).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    # Written last, so that its presence says the folder is whole.
    names = ", ".join(map(_yaml_string, numbers))
    _write(folder / "data.yaml", [f"nc: {len(numbers)}\nnames: [{names}]\n".encode()])


def _numbered(classes: Sequence[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(dict.fromkeys(classes))}


def _yaml_string(text: str) -> str:
    """YAML's double quotes take Python's escapes. JSON's surrogate pairs would not survive."""
    return '"' + text.encode("unicode_escape").decode().replace('"', '\\"') + '"'
