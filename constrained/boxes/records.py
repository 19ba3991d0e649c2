"""Results as JSON Lines: one record a picture. docs/command-line.md describes the fields."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from os import PathLike
from typing import Any

import numpy as np

from constrained.automaton.arrays import Array
from constrained.boxes.detections import Detections, Problem
from constrained.errors import InputError

VERSION = 1
Record = dict[str, Any]

_OPENING = b'{"version":%d,"image":' % VERSION


def to_record(image: str, outcome: Detections | Exception, **fields: Any) -> Record:
    record = {"version": VERSION, "image": image}
    if isinstance(outcome, Exception):
        return record | {"error": str(outcome) or repr(outcome)} | fields
    found = outcome
    return record | {
        "size": found.size,
        "boxes": _rows("xyxy", found.xyxy, found.labels, found.scores, found.overruled),
        "points": _rows(
            "xy", found.points, found.point_labels, found.point_scores, found.point_overruled
        ),
        "absent": found.absent,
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
        )
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"{damaged}: {error!r}") from None
    if not all(isinstance(x, str | None) for x in found.labels + found.point_labels + found.absent):
        raise InputError(f"{damaged}: a label is not a string")
    sides = found.xyxy[:, 2:] - found.xyxy[:, :2]
    if not ((sides > 0) & np.isfinite(sides)).all() or not np.isfinite(found.points).all():
        raise InputError(f"{damaged}: a box is inverted, or a coordinate is missing")
    return found


def to_line(record: Record) -> bytes:
    # Unlike orjson, json takes the lone surrogates of a file name that is not UTF-8.
    text = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace") + b"\n"


def read_records(path: str | PathLike[str]) -> Iterator[Record]:
    """The records of a file, less a last one that a kill has cut short."""
    try:
        with open(path, "rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip() and (record := _parse(line, f"{path}, line {number}")):
                    yield record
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
    if type(record.get("version")) is not int:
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
    found: dict[str, list[Detections]] = {}
    for record in records:
        if "error" not in record:
            found.setdefault(record["image"], []).append(to_detections(record))
    return {image: Detections.joined(parts) for image, parts in sorted(found.items())}
