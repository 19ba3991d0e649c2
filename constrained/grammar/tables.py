"""Finite automata over symbols: an NFA that is easy to build, and the DFA made from it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

ACCEPT = 0  # the step at which a rule ends
MAX_MINIMISED = 400  # states; a longer chain would take as many rounds


class DfaState(NamedTuple):
    is_final: bool
    edges: dict[str, int]


Dfa = list[DfaState]  # it starts in row 0


class Nfa:
    """An NFA. A step reads its symbol, or nothing, and goes on to any of its targets.

    `spend` is told of all work, and may raise to stop it.
    """

    def __init__(self, spend: Callable[[int], None]) -> None:
        self._spend = spend
        self._symbols: list[str | None] = [None]
        self.targets: list[list[int]] = [[]]

    def add(self, symbol: str | None, *targets: int) -> int:
        self._spend(4)
        self._symbols.append(symbol)
        self.targets.append(list(targets))
        return len(self.targets) - 1

    def table(self, start: int) -> Dfa:
        numbers: dict[frozenset[int], int] = {}
        by_seeds: dict[tuple[int, ...], int] = {}
        places: list[frozenset[int]] = []
        table = []

        def row_at(*seeds: int) -> int:
            if seeds not in by_seeds:
                place = self._closure(seeds)
                if place not in numbers:
                    numbers[place] = len(places)
                    places.append(place)
                by_seeds[seeds] = numbers[place]
            return by_seeds[seeds]

        row_at(start)
        for place in places:  # which grows meanwhile
            targets: dict[str, list[int]] = {}
            for step in sorted(place, reverse=True):
                if symbol := self._symbols[step]:
                    targets.setdefault(symbol, []).extend(self.targets[step])
            table.append(
                DfaState(ACCEPT in place, {s: row_at(*seeds) for s, seeds in targets.items()})
            )
        return _minimised(table, self._spend) if len(table) <= MAX_MINIMISED else table

    def _closure(self, seeds: tuple[int, ...]) -> frozenset[int]:
        seen, stack, symbols = set(), list(seeds), self._symbols
        while stack:
            if (step := stack.pop()) not in seen:
                seen.add(step)
                stack += () if symbols[step] else self.targets[step]
        self._spend(len(seen))
        return frozenset([step for step in seen if step == ACCEPT or symbols[step]])


def _minimised(table: Dfa, spend: Callable[[int], None]) -> Dfa:
    """Moore's method: split classes of rows until each one's members lead to the same classes."""
    numbers: dict[object, int] = {}
    classes = [numbers.setdefault((f, frozenset(edges)), len(numbers)) for f, edges in table]
    targets = [[edges[symbol] for symbol in sorted(edges)] for _, edges in table]
    count = 0
    while count < len(numbers) < len(table):
        count, numbers = len(numbers), {}
        spend(len(table) // 2)
        classes = [
            numbers.setdefault((own, *[classes[target] for target in row]), len(numbers))
            for own, row in zip(classes, targets, strict=True)
        ]
    rows = dict(zip(classes, table, strict=True)).values()
    return [DfaState(f, {symbol: classes[target] for symbol, target in e.items()}) for f, e in rows]
