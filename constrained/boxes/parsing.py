"""From an answer to detections. Whatever gives none is listed as a problem."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from constrained.automaton.result import Result
from constrained.boxes.answer import read_answer, without_end
from constrained.boxes.detections import Detections, Problem
from constrained.boxes.elements import Element
from constrained.boxes.evidence import Evidence, Verdict
from constrained.boxes.formats import Format, load_format
from constrained.boxes.geometry import MAX_CHAIN, Box, has_area, runaways
from constrained.boxes.labels import label_list, match_label, singular
from constrained.errors import InputError, whole_number

Size = tuple[int, int]


@dataclass
class _Candidate:
    """An element with its label. It is a detection unless there is a `verdict` against it."""

    element: Element
    box: Box | None
    label: str | None
    verdict: Verdict | None = None
    is_mended: bool = False  # the model spelled the label in another way


def parse_boxes(
    text: str | Result,
    format: str | PathLike[str] | Format = "locate_anything",
    *,
    size: Size | None = None,
    model_size: Size | None = None,
    labels: Iterable[str] | None = None,
    stop_runaways: bool = True,
    max_chain: int = MAX_CHAIN,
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
    whole_number("max_chain", max_chain, 1)
    asked = [] if labels is None else label_list(labels)
    ruler, evidence = _Ruler(format, size, model_size), Evidence(answer, format)
    data = without_end(text, format).encode(errors="replace")
    elements, faults, start = read_answer(format, data, answer.tag)
    candidates = list(_candidates(elements, start, data, format, asked, evidence, ruler))
    if stop_runaways:
        _mark_runaways(candidates, asked, max_chain)

    found = Detections(size=size, text=text, finish_reason=answer.finish_reason, asked=asked)
    problems = [Problem(f.kind, f.start, data[f.start : f.end].decode(), f.message) for f in faults]
    for candidate in candidates:
        if candidate.verdict:
            element, (kind, message) = candidate.element, candidate.verdict
            stretch = data[element.start : element.end].decode()
            place = ruler.convert(candidate.box)[: len(element.values)] if candidate.box else None
            problems.append(Problem(kind, element.start, stretch, message, candidate.label, place))
    kept = [candidate for candidate in candidates if not candidate.verdict]
    boxes, points = ([c for c in kept if len(c.element.values) == n] for n in (4, 2))
    found.xyxy, found.labels, found.scores, found.overruled = _columns(boxes, 4, ruler, evidence)
    found.points, found.point_labels, found.point_scores, found.point_overruled = _columns(
        points, 2, ruler, evidence
    )
    found.texts = [c.element.text and data[slice(*c.element.text)].decode() for c in boxes]
    present = {candidate.label for candidate in candidates if candidate.box}
    found.absent = list(dict.fromkeys(c.label for c in kept if c.label not in present))
    if not candidates and not problems:  # a format with no absent marker
        if problem := _why_nothing(data[start:].decode(), start, answer, bool(elements)):
            problems.append(problem)
        else:
            found.absent.append(None)
    found.problems = list(_in_characters(problems, data))
    return found


def _candidates(
    elements: list[Element],
    start: int,
    data: bytes,
    format: Format,
    asked: list[str],
    evidence: Evidence,
    ruler: _Ruler,
) -> Iterator[_Candidate]:
    matches: dict[str, str | None] = {}
    previous_end = start
    for element in elements:
        box = format.box(element.values) if element.values else None
        label = match = None
        if element.label:
            label = match = format.read_label(data[slice(*element.label)])
            if asked and label not in matches:
                words = None if format.tags else evidence.words(element.label)
                matches[label] = match_label(label, asked, words)
            match = matches.get(label, label)
        verdict = evidence.against(element, min(previous_end, element.start))
        previous_end = (element.text or (0, element.end))[1]
        if label is not None and match is None and format.tags:
            continue  # a page's other elements are no fault
        if box and len(element.values) == 4 and not has_area(box):
            verdict = "geometry", "the box is inverted or has no area"
        elif box and ruler.is_outside(box):
            verdict = "geometry", "it lies outside the picture"
        elif not verdict and label is not None and match is None:
            verdict = "label", "this label was not asked for"
        elif not verdict and label is None and box and len(asked) > 1:
            verdict = "label", "it does not say which of the labels it has"
        if verdict and evidence.follows_runaway(element):
            verdict = "runaway", "the model ran on under another label"
        yield _Candidate(element, box, match or label, verdict, match != label)


def _mark_runaways(candidates: list[_Candidate], asked: list[str], max_chain: int) -> None:
    """A box that geometry has ruled out still links a chain."""
    only = asked[0] if len(asked) == 1 else None
    keys = {
        label: label or only if asked else label and singular(label)
        for label in {candidate.label for candidate in candidates}
    }
    rows = (
        (i, keys[c.label], c.box)
        for i, c in enumerate(candidates)
        if c.box and (not c.verdict or c.verdict[0] == "geometry")
    )
    for i in list(runaways(rows, max_chain)):
        candidates[i].verdict = candidates[i].verdict or ("runaway", "a repeat, or in a runaway")


def _why_nothing(text: str, start: int, answer: Result, has_others: bool) -> Problem | None:
    """None if the answer does mean that nothing is there."""
    if text and not has_others:
        return Problem("prose", start, text, "the answer holds no box")
    if answer.finish_reason == "budget":
        return Problem("budget", start, "", "the budget had no room for a box")
    if not has_others and any(wish.strip() for wish in answer.wanted.values()):
        return Problem("forced", start, "", "the model did not say that nothing is there")
    return None


def _in_characters(problems: list[Problem], data: bytes) -> Iterator[Problem]:
    position = offset = 0
    for problem in sorted(problems, key=lambda problem: problem.position):
        position += len(data[offset : problem.position].decode())
        offset = problem.position
        yield problem._replace(position=position)


def _columns(
    rows: list[_Candidate], width: int, ruler: _Ruler, evidence: Evidence
) -> tuple[Any, list[str | None], Any, Any]:
    places = [ruler.convert(row.box)[:width] for row in rows if row.box]
    return (
        np.array(places, float).reshape(-1, width),
        [row.label for row in rows],
        np.array([evidence.score(row.element) for row in rows], float),
        np.array([row.is_mended or evidence.was_overruled(row.element) for row in rows], bool),
    )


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

    def convert(self, box: Box) -> tuple[float, ...]:
        if not self._size or not self._units:
            return tuple(map(float, box))
        axes = zip(box, (*self._size, *self._size), (*self._units, *self._units), strict=True)
        return tuple((value + self._offset) * side / units for value, side, units in axes)

    def is_outside(self, box: Box) -> bool:
        width, height = self._units or (np.inf, np.inf)
        return min(box) < 0 or box[2] > width or box[3] > height
