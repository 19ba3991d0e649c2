"""From an answer to detections. Whatever gives none is listed as a problem."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import groupby
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from constrained.automaton.result import Result
from constrained.boxes.detections import Detections, Problem
from constrained.boxes.elements import Cutter, Element, Fault
from constrained.boxes.evidence import Evidence
from constrained.boxes.formats import Format, load_format
from constrained.boxes.geometry import REPEAT_LIMIT, RUN_LIMIT, RUN_OVERLAP, Box, overlap
from constrained.boxes.language import box_grammar, label_list
from constrained.errors import InputError, whole_number

Size = tuple[int, int]


class _Row(NamedTuple):
    place: tuple[float, ...]
    label: str | None
    score: float
    was_overruled: bool


def parse_boxes(
    text: str | Result,
    format: str | PathLike[str] | Format = "locate_anything",
    *,
    size: Size | None = None,
    model_size: Size | None = None,
    labels: Iterable[str] | None = None,
    stop_runaways: bool = True,
) -> Detections:
    """Read an answer, constrained or not. `size` is the picture's width and height.

    Given a Result or a LogitsProcessor's report in place of text, it also leaves out what the
    constraint made up. `model_size` is the resized picture's, for formats that count its pixels.
    With `labels`, any other label is a problem, and so is none at all if there are several.
    """
    format = load_format(format)
    answer = Result([], [], None)
    if isinstance(text, Result):
        answer, text = text, text.text
    if not isinstance(text, str):
        raise InputError(f"parse_boxes reads a string, not {type(text).__name__}")
    asked = None if labels is None else set(label_list(labels))
    ruler = _Ruler(format, size, model_size)
    data = _without_end(text, format).encode(errors="replace")
    cutter = Cutter(format, box_grammar(format), data)
    evidence = Evidence(answer, format.label_in_element)
    repeats = set(_repeats(cutter.elements)) if stop_runaways else set()

    found = Detections(size=size, text=text, finish_reason=answer.finish_reason)
    problems = [_describe(fault, data) for fault in cutter.faults]
    rows: list[_Row] = []
    for i, element in enumerate(cutter.elements):
        label = format.read_label(data[slice(*element.label)]) if element.label else None
        box = cutter.rules.box(element.values) if element.values else None
        place = ruler.convert(box)[: len(element.values)] if box else None
        verdict = evidence.against(element)
        if not element.is_valid:
            verdict = "geometry", "the box is inverted or has no area"
        elif box and ruler.is_outside(box):
            verdict = "geometry", "it lies outside the picture"
        elif i in repeats:
            verdict = "runaway", "a repeat in a runaway"
        elif asked and label is not None and label not in asked:
            verdict = "label", "this label was not asked for"
        elif asked and label is None and box and len(asked) > 1:
            verdict = "label", "it does not say which of the labels it has"
        if verdict:
            stretch = data[element.start : element.end].decode()
            problems.append(Problem(verdict[0], element.start, stretch, verdict[1], label, place))
        elif place:
            rows.append(
                _Row(place, label, evidence.score(element), evidence.was_overruled(element))
            )
        else:
            found.absent.append(label)
    if not cutter.elements and not problems:  # a format with no absent marker
        if data:
            problems.append(Problem("prose", 0, text, "the answer holds no box"))
        elif answer.finish_reason == "budget":
            problems.append(Problem("budget", 0, "", "the budget had no room for a box"))
        else:
            found.absent.append(None)
    found.xyxy, found.labels, found.scores, found.overruled = _columns(rows, 4)
    found.points, found.point_labels, found.point_scores, found.point_overruled = _columns(rows, 2)
    found.problems = list(_in_characters(problems, data))
    return found


def _without_end(text: str, format: Format) -> str:
    """Drop the end tokens and the padding that a tokenizer's `decode` leaves at the end."""
    end = len(text)
    while True:
        while end and text[end - 1].isspace():
            end -= 1
        tag = next((tag for tag in format.facts.ends if text.endswith(tag, 0, end)), None)
        if not tag:
            return text[:end]
        end -= len(tag)


def _describe(fault: Fault, data: bytes) -> Problem:
    stretch = data[fault.start : fault.end].decode()
    if fault.is_truncated:
        return Problem("truncated", fault.start, stretch, f"it stops before {fault.expected}")
    seen = data[fault.at : fault.at + 12].decode(errors="ignore")
    return Problem("malformed", fault.start, stretch, f"expected {fault.expected}, found {seen!r}")


def _in_characters(problems: list[Problem], data: bytes) -> Iterator[Problem]:
    position = offset = 0
    for problem in sorted(problems, key=lambda problem: problem.position):
        position += len(data[offset : problem.position].decode())
        offset = problem.position
        yield problem._replace(position=position)


def _columns(rows: list[_Row], width: int) -> tuple[Any, list[str | None], Any, Any]:
    rows = [row for row in rows if len(row.place) == width]
    return (
        np.array([row.place for row in rows], float).reshape(-1, width),
        [row.label for row in rows],
        np.array([row.score for row in rows], float),
        np.array([row.was_overruled for row in rows], bool),
    )


def _repeats(elements: list[Element]) -> Iterator[int]:
    """The elements of a runaway, all but the first of each run or repeated group."""
    stuck: Box | None = None  # a runaway's last box: if it comes back, it is still that runaway
    stuck_label, stuck_at = b"", 0
    for i, (label, box, run, *_) in enumerate(element.tally for element in elements):
        if box and run == RUN_LIMIT:
            yield from range(i - RUN_LIMIT + 2, i)
        is_back = box and stuck and overlap(box, stuck) >= RUN_OVERLAP
        if (box and run >= RUN_LIMIT) or (is_back and (label == stuck_label or i == stuck_at + 1)):
            stuck, stuck_label, stuck_at = box, label, i
            yield i
    copies: dict[int, list[list[int]]] = {}
    for _, members in groupby(range(len(elements)), lambda i: elements[i].label):
        group = list(members)
        copies.setdefault(elements[group[-1]].tally.group, []).append(group)
    for groups in copies.values():
        for group in groups[1:] if len(groups) >= REPEAT_LIMIT else ():
            yield from group


class _Ruler:
    """From a format's units to a picture's pixels."""

    def __init__(self, format: Format, size: Size | None, model_size: Size | None) -> None:
        for name, pair in ("size", size), ("model_size", model_size):
            if pair is not None:
                if not hasattr(pair, "__len__") or len(pair) != 2:
                    raise InputError(f"{name} must be (width, height), not {pair!r}")
                for side in pair:
                    whole_number(f"each side of {name}", side, 1)
        scale = format.facts.scale
        if size and not scale and not model_size:
            raise InputError(
                f"{format.name} counts pixels of the picture as the model saw it: pass that "
                "picture's width and height as model_size"
            )
        self._units = (scale, scale) if scale else model_size
        self._size, self._offset = size, format.facts.offset

    def convert(self, box: tuple[int, ...]) -> tuple[float, ...]:
        if not self._size or not self._units:
            return tuple(map(float, box))
        axes = zip(box, (*self._size, *self._size), (*self._units, *self._units), strict=True)
        return tuple((value + self._offset) * side / units for value, side, units in axes)

    def is_outside(self, box: tuple[int, ...]) -> bool:
        return bool(self._units and (box[2] > self._units[0] or box[3] > self._units[1]))
