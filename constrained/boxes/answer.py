"""Reads the elements of an answer, leaving out its thinking, its end tokens and its outlines."""

from __future__ import annotations

import re
from collections.abc import Iterator

from constrained.boxes.elements import Cutter, Element, Fault, Span
from constrained.boxes.formats import Format
from constrained.boxes.geometry import has_area, quad_bounds
from constrained.boxes.loose_json import JsonCutter

_THINKING = re.compile(rb"<think>|(</think>\s*)")


def without_end(text: str, format: Format) -> str:
    """Drop the end tokens and the padding that a tokenizer's `decode` leaves at the end."""
    end = len(text)
    while True:
        while end and text[end - 1].isspace():
            end -= 1
        tag = next((tag for tag in format.facts.ends if text.endswith(tag, 0, end)), None)
        if not tag:
            return text[:end]
        end -= len(tag)


def read_answer(
    format: Format, data: bytes, tag: str | None
) -> tuple[list[Element], list[Fault], int]:
    """The elements, the faults, and where the text after the thinking starts.

    `tag` is given if the answer was written after one. Otherwise <think> blocks are looked for.
    """
    cut = JsonCutter if format.facts.coordinate_keys else Cutter
    whole = cut(format, data, 0)
    elements, faults, start = whole.elements, whole.faults, 0
    if tag:
        thoughts = [(0, len(data) - len(data.partition(tag.encode())[2]))]
    else:
        thoughts = list(_thoughts(data, elements))
    if thoughts:
        elements, faults = [], []
        for opening, closing in thoughts:
            if data[start:opening].strip():
                before = cut(format, data[:opening].rstrip(), start)
                elements, faults = elements + before.elements, faults + before.faults
            start = closing
        if start < len(data):
            after = cut(format, data, start)
            elements, faults = elements + after.elements, faults + after.faults
        elif not elements:
            faults.append(Fault(start, start, "truncated", "it stops before the answer"))
    if format.facts.has_outlines:
        elements = [kept for run in _runs(elements) for kept in _outline(run, faults)]
    return elements, faults, start


def _thoughts(data: bytes, elements: list[Element]) -> Iterator[Span]:
    """A chat template may have written the opening tag. One inside a label is only text."""
    if b"think>" not in data:
        return
    texts = {span for element in elements for span in (element.label, element.text) if span}
    opening, done = None, 0
    for tag in _THINKING.finditer(data):
        if any(start < tag.start() < end or start == tag.start() > 0 for start, end in texts):
            continue
        if tag[1]:
            yield done if opening is None else opening, tag.end()
            opening, done = None, tag.end()
        elif opening is None:
            opening = tag.start()
    if opening is not None:
        yield opening, len(data)


def _runs(elements: list[Element]) -> Iterator[list[Element]]:
    """Elements with nothing between them."""
    first = 0
    for i, element in enumerate(elements, 1):
        if i == len(elements) or elements[i].start != element.end:
            yield elements[first:i]
            first = i


def _outline(run: list[Element], faults: list[Fault]) -> list[Element]:
    """Read as boxes, the corners of an outline give slivers and inverted boxes."""
    first, values = run[0], [value for element in run for value in element.values]
    inverted = sum(not has_area(element.values) for element in run)
    if len(run) == 2 and inverted and (box := quad_bounds(values)):
        return [Element(first.start, run[1].end, box, first.places + run[1].places, first.label)]
    if len(run) > 2 and 3 * inverted >= len(run):
        faults.append(Fault(first.start, run[-1].end, "geometry", "it is an outline, not boxes"))
        return []
    return run
