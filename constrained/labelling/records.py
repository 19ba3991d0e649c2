"""Results as JSON Lines: one record a picture. docs/command-line.md describes the fields."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from constrained.arrays import Array
from constrained.boxes.detections import Detections, Problem
from constrained.errors import InputError
from constrained.labelling.moving import Moves

VERSION = 1
Record = dict[str, Any]

_OPENING = b'{"version":%d,"image":' % VERSION


def to_record(image: str, outcome: Detections | Exception, **fields: Any) -> Record:
    record = {"version": VERSION, "image": image}
    if isinstance(outcome, Exception):
        return record | {"error": str(outcome) or repr(outcome)} | fields
    found = outcome
    boxes = _rows("xyxy", found.xyxy, found.labels, found.scores, found.overruled)
    for box, text in zip(boxes, found.texts, strict=False):
        if text is not None:
            box["text"] = text
    return record | {
        "size": found.size,
        "boxes": boxes,
        "points": _rows(
            "xy", found.points, found.point_labels, found.point_scores, found.point_overruled
        ),
        "absent": found.absent,
        "asked": found.asked,
        "problems": [problem._asdict() for problem in found.problems],
        "finish_reason": found.finish_reason,
        "text": found.text,
        **fields,
    }


def _rows(
    name: str, places: Array, labels: list[str | None], scores: Array, overruled: Array
) -> list[Record]:
    columns = places.tolist(), labels, scores.tolist(), overruled.tolist()
    return [
        {name: place, "label": label, "score": None if math.isnan(p) else p, "overruled": forced}
        for place, label, p, forced in zip(*columns, strict=True)
    ]


def _columns(rows: list[Record], name: str, width: int) -> tuple[Array, list[Any], Array, Array]:
    return (
        np.array([row[name] for row in rows], float).reshape(len(rows), width),
        [row["label"] for row in rows],
        np.array([row["score"] for row in rows], float),
        np.array([row["overruled"] for row in rows], bool),
    )


def to_detections(record: Record) -> Detections:
    damaged = f"the record of {record['image']} is damaged"
    try:
        problems = [Problem(**problem) for problem in record["problems"]]
        found = Detections(
            *_columns(record["boxes"], "xyxy", 4),
            *_columns(record["points"], "xy", 2),
            absent=list(record["absent"]),
            problems=[p._replace(coordinates=p[-1] and tuple(p[-1])) for p in problems],
            size=record["size"] and (int(record["size"][0]), int(record["size"][1])),
            text=record["text"],
            finish_reason=record["finish_reason"],
            texts=[box.get("text") for box in record["boxes"]],
            asked=list(record["asked"] if "asked" in record else _asked_in_settings(record)),
        )
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{damaged}: {error!r}") from None
    optional = [*found.labels, *found.point_labels, *found.absent, *found.texts]
    texts = [
        found.text,
        *found.asked,
        *(p.kind for p in problems),
        *(x for x in optional if x is not None),
    ]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{damaged}: a label or a text is not a string")
    if not all(isinstance(problem.position, int) for problem in problems):
        raise InputError(f"{damaged}: a problem has no position")
    if found.size is not None and not (
        found.size and 0 < min(found.size) <= max(found.size) < 2**31
    ):
        raise InputError(f"{damaged}: its size is {record['size']}")
    sides = found.xyxy[:, 2:] - found.xyxy[:, :2]
    if not ((sides > 0) & np.isfinite(sides)).all() or not np.isfinite(found.points).all():
        raise InputError(f"{damaged}: a box is inverted, or a coordinate is missing")
    return found


def _asked_in_settings(record: Record) -> list[str]:
    """The first records had the labels only there, and a long list only as a digest."""
    labels = record.get("entry", {}).get("labels") or record.get("settings", {}).get("labels")
    return labels if isinstance(labels, list) else []


def to_line(record: Record) -> bytes:
    # Unlike orjson, json takes the lone surrogates of a file name that is not UTF-8.
    text = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace") + b"\n"


def read_records(path: str | PathLike[str], moves: Moves | None = None) -> Iterator[Record]:
    """The records of a file, less a last one that a kill has cut short, with today's paths."""
    moves = moves or Moves([Path(path).parent])
    try:
        with open(path, "rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip() and (record := _parse(line, f"{path}, line {number}")):
                    yield moves.locate(record) if "settings" in record else record
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _parse(line: bytes, place: str) -> Record | None:
    try:
        record: Record = json.loads(line)
    except (ValueError, RecursionError) as error:
        is_cut = not line.endswith(b"\n") and "Extra data" not in str(error)
        if is_cut and _OPENING.startswith(line[: len(_OPENING)]):
            return None
        record = {}
    if not isinstance(record, dict) or not isinstance(record.get("image"), str):
        record = {}
    is_whole = all(isinstance(record.get(name, {}), dict) for name in ("entry", "settings"))
    if type(record.get("version")) is not int or not is_whole or "\0" in record["image"]:
        raise InputError(f"{place}: this is not a result that constrained wrote")
    if record["version"] > VERSION:
        raise InputError(
            f"{place}: version {record['version']} is newer than this release: upgrade"
        )
    return record


def load_detections(path: str | PathLike[str]) -> dict[str, Detections]:
    """A results file, by picture. Failed ones are left out, and one's several records joined."""
    return by_picture(read_records(path))


def by_picture(records: Iterable[Record]) -> dict[str, Detections]:
    """A picture with one failed question among several gets that as a problem."""
    found: dict[str, list[Detections]] = {}
    errors = {}
    for record in records:
        if "error" in record:
            errors[record["image"]] = Problem("truncated", 0, "", str(record["error"]))
        else:
            found.setdefault(record["image"], []).append(to_detections(record))
    joined = {image: Detections.joined(parts) for image, parts in sorted(found.items())}
    for image in errors.keys() & joined.keys():
        joined[image].problems.append(errors[image])
    return joined
