"""Cuts any text, valid or not, into a format's elements and the stretches that are none."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from constrained.automaton.guard import GuardedGrammar
from constrained.boxes.formats import ABSENT, LABEL, MORE, Format
from constrained.boxes.geometry import BoxGuard, BoxRules, Tally
from constrained.grammar.reader import Readings, expectation, is_complete, spans
from constrained.grammar.scanner import BUILDING, trim_states

Span = tuple[int, int]  # in bytes


@dataclass
class Element:
    """A box, a point or an absent marker, and the tally that it brought about."""

    start: int
    end: int = 0
    content: int | None = None  # where its coordinates or its marker start
    values: tuple[int, ...] = ()
    label: Span | None = None
    is_valid: bool = True
    tally: Tally = field(default_factory=Tally)


class Fault(NamedTuple):
    start: int
    end: int
    at: int
    expected: str
    is_truncated: bool


class Cutter:
    """Reads `data` with the grammar, and after a fault picks up at the next opening tag."""

    def __init__(self, format: Format, grammar: GuardedGrammar, data: bytes) -> None:
        assert isinstance(grammar.guard, BoxGuard)
        self._format, self._grammar, self._data = format, grammar, data
        self._guard: BoxGuard = grammar.guard
        self.rules: BoxRules = self._guard.rules
        self._label: Span | None = None
        self._done = 0  # the end of the last element
        self.elements: list[Element] = []
        self.faults: list[Fault] = []
        with BUILDING:
            trim_states()
            self._cut()

    def _cut(self) -> None:
        format, data = self._format, self._data
        openers = [name for name in (format.ref_part, format.open_part) if name and name != LABEL]
        patterns = [
            f"(?P<skip>{format.facts.skip})",
            *(f"(?:{format.pattern(n)})" for n in openers),
        ]
        opener = re.compile("|".join(patterns).encode())
        reader = format.grammar.reader(format.grammar.terminals)
        readings, start = format.grammar.first_readings(reader), 0
        resumed = format.grammar.first_readings(reader, format.resume_dots)
        while True:
            readings, at = reader.read(readings, data, start)
            unread, is_in_element = self._take(readings, at)
            if at == len(data) and any(map(is_complete, readings)):
                return
            found = opener.search(data, max(unread, start + 1, self._done))
            is_truncated = at == len(data)
            end = found.start() if found and not is_truncated else len(data)
            if found and found["skip"] and not is_truncated:
                end = found.end()
            elif format.ref_part == LABEL and start < unread == at:
                end = at  # no tag opens a label, and one may start right here
            start = min(max(self._done, start), end)
            self._add_fault(readings, start, end, at, is_truncated)
            if not is_in_element and data[at:end].strip():
                self._label = None  # what was skipped may have been a garbled label
            if end == len(data):
                return
            readings, start = resumed, end

    def _add_fault(
        self, readings: Readings, start: int, end: int, at: int, truncated: bool
    ) -> None:
        if self.faults and self.faults[-1].end == start and not truncated:
            self.faults[-1] = self.faults[-1]._replace(end=end)
        else:
            expected = expectation(readings, self._grammar.spell)
            self.faults.append(Fault(start, end, at, expected, truncated))

    def _take(self, readings: Readings, at: int) -> tuple[int, bool]:
        """Gather the elements of the best reading.

        Returns where its whole terminals end, and whether it broke off inside an element.
        """
        reading = max(readings, key=lambda r: (is_complete(r), bool(r[0].ends)))
        found = spans(readings[reading], at)
        is_cut = bool(reading[0].moves) and not (at == len(self._data) and is_complete(reading))
        unread = found.pop()[1] if found and is_cut else at
        element, in_element = None, self._format.label_in_element
        for part, value, begin, end in self._grammar.values(self._data, found):
            if part == self._format.ref_part:
                self._label = None
            elif element is None and part != MORE and (part != LABEL or in_element):
                element = Element(begin)
                self._label = None if in_element else self._label
            if part == LABEL:
                self._label = begin, end
            if element and (part == ABSENT or isinstance(value, int)):
                element.content = begin if element.content is None else element.content
                if isinstance(value, int):
                    element.values += (value,)
                    element.is_valid &= self._is_valid(part, value)
            self._guard = self._guard.advance(part, value)
            is_bare = part == ABSENT and element and element.start == begin
            if element and (part == self._format.last_part or is_bare):
                element.end, element.label, element.tally = end, self._label, self._guard.tally
                self.elements.append(element)
                element, self._done = None, end
        self._guard = BoxGuard(self.rules, self.rules.idle, (), self._guard.tally)
        return unread, element is not None

    def _is_valid(self, part: str, value: int) -> bool:
        limits = self._guard.limits
        return limits.reason != "geometry" or limits.permits(part, value)
