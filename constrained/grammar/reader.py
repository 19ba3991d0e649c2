"""Reads bytes: scanners inside terminals, the parser between them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from constrained.grammar.parser import Column, Parser, Shape
from constrained.grammar.scanner import Boundary, Scanner

# One reading of the text so far: the scanner of the terminal in progress, the column after that
# terminal, and its name.
Reading = tuple[Scanner, Column, str]

FEW_READINGS = 3


class Mark(NamedTuple):
    """A terminal began at `offset`. A reading's marks are chained, the latest first."""

    name: str
    offset: int
    previous: Mark | None


Readings = dict[Reading, Mark | None]


class Reader:
    """`begin` gives a terminal's first state. Marks tell where each of `parts` starts and ends."""

    def __init__(
        self,
        begin: Callable[[str, Boundary], Scanner],
        ignored: Collection[str],
        parts: Collection[str],
    ) -> None:
        self.parser = Parser()
        self._begin, self._ignored, self._parts = begin, ignored, parts
        self._starts: dict[tuple[Shape, Boundary, int], list[tuple[str, Scanner]]] = {}

    def read(self, readings: Readings, data: bytes, start: int = 0) -> tuple[Readings, int]:
        """Read from `start` while some reading lasts. Returns the last ones and their offset."""
        for offset in range(start, len(data)):
            byte = data[offset]
            following: Readings = {}
            for (scanner, column, name), mark in readings.items():
                if byte in scanner.moves:
                    following[scanner.moves[byte], column, name] = mark
                for boundary in scanner.ends:
                    starts = self._starts.get((column.shape, boundary, byte))
                    if starts is None:
                        starts = self._find_starts(column, boundary, byte)
                    for begun, state in starts:
                        marked = begun in self._parts or name in self._parts
                        following.setdefault(
                            (state, self.after(column, begun), begun),
                            Mark(begun, offset, mark) if marked else mark,
                        )
            if not following:
                return readings, offset
            readings = following if len(following) <= FEW_READINGS else self._merged(following)
        return readings, len(data)

    def _merged(self, readings: Readings) -> Readings:
        """Join those that differ only in the column, or each ambiguity would double them."""
        columns: dict[tuple[Scanner, str, int], tuple[Column, Mark | None]] = {}
        for (scanner, column, name), mark in readings.items():
            if earlier := columns.get(key := (scanner, name, id(mark))):
                column = self.parser.merged(earlier[0], column)
            columns[key] = column, mark
        return {
            (scanner, column, name): mark for (scanner, name, _), (column, mark) in columns.items()
        }

    def after(self, column: Column, name: str) -> Column:
        return column if name in self._ignored else self.parser.after(column, name)

    def candidates(self, column: Column) -> list[str]:
        return [*column.shape.expected, *self._ignored]

    def _find_starts(
        self, column: Column, boundary: Boundary, byte: int
    ) -> list[tuple[str, Scanner]]:
        moves = ((name, self._begin(name, boundary).moves) for name in self.candidates(column))
        starts = [(name, first[byte]) for name, first in moves if byte in first]
        self._starts[column.shape, boundary, byte] = starts
        return starts


def is_complete(reading: Reading) -> bool:
    scanner, column, _ = reading
    return column.outermost is not None and any(end.can_end_text for end in scanner.ends)


def spans(mark: Mark | None, end: int) -> list[tuple[str, int, int]]:
    """The name, start and end of each marked terminal, in order."""
    found = []
    while mark is not None:
        found.append((mark.name, mark.offset, end))
        end, mark = mark.offset, mark.previous
    return found[::-1]


def expectation(readings: Iterable[Reading], spell: Callable[[str], str]) -> str:
    """What could come next, in words."""

    def options() -> Iterator[str]:
        for reading in readings:
            scanner, column, name = reading
            if scanner.moves and name and not name.startswith("%"):
                yield f"{'more' if scanner.ends else 'the rest'} of {spell(name)}"
            if scanner.ends or name.startswith("%"):
                yield from map(spell, column.shape.expected)
            if is_complete(reading):
                yield "the end"

    found = sorted(set(options())) or ["nothing"]
    return " or ".join(found[:12]) + (f" or {len(found) - 12} others" if len(found) > 12 else "")
