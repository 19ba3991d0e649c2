"""Cuts any text, valid or not, into a format's elements and the stretches that are none."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from constrained.automaton.guard import number
from constrained.boxes.formats import ABSENT, LABEL, MORE, TEXT, Format
from constrained.grammar.reader import Readings, spans

Span = tuple[int, int]  # in bytes


@dataclass
class Element:
    """A box, a point or an absent marker. `places` are where its `values` or its marker stand."""

    start: int
    end: int = 0
    values: tuple[float, ...] = ()
    places: list[Span] = field(default_factory=list)
    label: Span | None = None
    text: Span | None = None


class Fault(NamedTuple):
    start: int
    end: int
    kind: str
    message: str


class Cutter:
    """Reads `data` from `start` with the grammar, and after a fault picks up at an opening tag."""

    def __init__(self, format: Format, data: bytes, start: int) -> None:
        self._format, self._data = format, data
        self._label: Span | None = None
        self._done = start  # the end of the last element
        self.elements: list[Element] = []
        self.faults: list[Fault] = []
        self._reader = format.grammar.reader(format.grammar.terminals)
        self._cut(start)

    def _cut(self, start: int) -> None:
        format, data = self._format, self._data
        openers = (f"(?:{format.pattern(name)})" for name in sorted(format.openers - {LABEL}))
        opener = re.compile("|".join([f"(?P<skip>{format.facts.skip})", *openers]).encode())
        reader = self._reader
        readings = format.grammar.first_readings(reader)
        resumed = format.grammar.first_readings(reader, format.resume_dots)
        while True:
            readings, at = reader.read(readings, data, start)
            unread, is_in_element = self._take(readings, at)
            if at == len(data) and any(map(reader.is_complete, readings)):
                return
            found = opener.search(data, max(unread, start + 1, self._done))
            is_truncated = at == len(data)
            end = found.start() if found and not is_truncated else len(data)
            if found and found["skip"] and not is_truncated:
                end = found.end()
            elif format.ref_part == LABEL and start < unread == at:
                end = at  # no tag opens a label, and one may start right here
            start = min(max(self._done, start), end)
            self._add_fault(readings, start, end, at)
            if not is_in_element and data[at:end].strip():
                self._label = None  # what was skipped may have been a garbled label
            if end == len(data):
                return
            readings, start = resumed, end

    def _add_fault(self, readings: Readings, start: int, end: int, at: int) -> None:
        expected = self._reader.expectation(readings, self._format.grammar.spell)
        if at == len(self._data):
            self.faults.append(Fault(start, end, "truncated", f"it stops before {expected}"))
        elif self.faults and self.faults[-1].end == start:
            self.faults[-1] = self.faults[-1]._replace(end=end)
        else:
            seen = self._data[at : at + 12].decode(errors="ignore")
            self.faults.append(
                Fault(start, end, "malformed", f"expected {expected}, found {seen!r}")
            )

    def _take(self, readings: Readings, at: int) -> tuple[int, bool]:
        """Gather the elements of the best reading.

        Returns where its whole terminals end, and whether it broke off inside an element.
        """
        format, is_complete = self._format, self._reader.is_complete
        reading = max(readings, key=lambda r: (is_complete(r), bool(r[0].ends)))
        found = spans(readings[reading], at)
        is_cut = bool(reading[0].moves) and not (at == len(self._data) and is_complete(reading))
        unread = found.pop()[1] if found and is_cut else at
        element, closed = None, None
        for part, begin, end in found:
            if part.startswith(TEXT) and closed:
                closed.text = (closed.text or (begin,))[0], end
            if part not in format.parts.names:
                continue
            if part == format.ref_part:
                self._label = None
            elif part in format.tags or (
                element is None and part != MORE and (part != LABEL or format.label_in_element)
            ):
                element, closed = Element(begin), None
                self._label = None if format.label_in_element else self._label
            if part in format.label_parts:
                self._label = begin, end
            if element and part in format.parts.numbers:
                element.values += (number(self._data[begin:end]),)
            if element and (part == ABSENT or part in format.parts.numbers):
                element.places.append((begin, end))
            is_bare = part == ABSENT and element and element.start == begin
            if element and (part == format.last_part or is_bare):
                element.end, element.label = end, self._label
                self.elements.append(element)
                element, closed, self._done = None, element, end
        return unread, element is not None
