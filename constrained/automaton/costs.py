"""How many tokens it takes to finish. No number at all means a dead end.

A terminal can leave demands on the text after it, so a cost is kept per boundary left behind.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Generic, TypeVar

from constrained.errors import GrammarError
from constrained.grammar.parser import END_OF_TEXT, UNKNOWN, Column, Continuation, Item, Parser
from constrained.grammar.rules import Dot
from constrained.grammar.scanner import FREE, Boundary

Exits = dict[Boundary, int]
Key = TypeVar("Key", bound=Hashable)


def lower(best: Exits, exits: Exits, extra: int = 0) -> None:
    for boundary, cost in exits.items():
        if boundary not in best or cost + extra < best[boundary]:
            best[boundary] = cost + extra


def chain(first: Exits, then: Callable[[Boundary], Exits]) -> Exits:
    best: Exits = {}
    for boundary, cost in first.items():
        lower(best, then(boundary), cost)
    return best


class Equations(Generic[Key]):
    """Solves `equation(key, get)` for the keys that a question needs, without recursion."""

    def __init__(
        self, equation: Callable[[Key, Callable[[Key], Exits]], Exits], limit: int, subject: str
    ) -> None:
        self._equation, self._limit, self._subject = equation, limit, subject
        self.known: dict[Key, Exits] = {}

    def __call__(self, root: Key) -> Exits:
        result = self.known.get(root)
        return self._solve(root) if result is None else result

    def _solve(self, root: Key) -> Exits:
        values: dict[Key, Exits] = {root: {}}
        readers: dict[Key, dict[Key, None]] = {root: {}}
        queue, queued = deque([root]), {root}

        def get(other: Key) -> Exits:
            if other in self.known:
                return self.known[other]
            if other not in values:
                values[other], readers[other] = {}, {}
                queue.append(other)
                queued.add(other)
            readers[other][key] = None
            return values[other]

        while queue:  # new keys go first and revisits last, so that a key is seldom done twice
            if len(values) > self._limit:
                raise GrammarError(f"{self._subject} needs over {self._limit:,} states")
            queued.remove(key := queue.pop())
            if (value := self._equation(key, get)) != values[key]:
                values[key] = value
                queue.extendleft(reader for reader in readers[key] if reader not in queued)
                queued.update(readers[key])
        self.known.update(values)
        return values[root]


class RuleCosts:
    """Costs from places in the rules, given each terminal's.

    Where the choice is between `firm` terminals, the dearest counts: a budget must not make it.
    """

    def __init__(
        self,
        parser: Parser,
        terminal: Callable[[str, Boundary], Exits],
        ignored: Collection[str],
        firm: Collection[str],
    ) -> None:
        self._parser, self._terminal, self._ignored, self._firm = parser, terminal, ignored, firm
        self._dot = Equations(self._to_end_of_rule, 500_000, "the grammar")
        self._stack = Equations(self._to_end_of_stack, 5_000_000, "the text's nesting")
        self._columns: dict[tuple[Column, Boundary], Exits] = {}

    def column(self, column: Column, boundary: Boundary) -> Exits:
        """To the end of the text, or of the rule above UNKNOWN."""
        best = self._columns.get((column, boundary))
        if best is None:
            best = self._items(column.items, boundary, self._stack)
            if column.outermost:
                lower(best, self.below(column.outermost, boundary))
            self._columns[column, boundary] = best
        return best

    def below(self, continuation: Continuation, boundary: Boundary) -> Exits:
        return self._stack((continuation, boundary))

    def _items(
        self,
        items: Iterable[Item],
        boundary: Boundary,
        get: Callable[[tuple[Continuation, Boundary]], Exits],
    ) -> Exits:
        best: Exits = {}
        for dot, continuation in items:
            for after, cost in self._dot((dot, boundary)).items():
                lower(best, get((continuation, after)), cost)
        return best

    def _skips(self, boundary: Boundary) -> Iterable[tuple[Boundary, int]]:
        # Ignored text is of use only to get past a boundary's demands.
        for name in self._ignored if boundary is not FREE else ():
            yield from self._terminal(name, boundary).items()

    def _to_end_of_stack(
        self,
        key: tuple[Continuation, Boundary],
        get: Callable[[tuple[Continuation, Boundary]], Exits],
    ) -> Exits:
        continuation, boundary = key
        if continuation is UNKNOWN:
            return {boundary: 0}
        if continuation is not END_OF_TEXT:
            return self._items(self._parser.returns(continuation), boundary, get)
        if boundary.can_end_text:
            return {FREE: 0}
        best: Exits = {}
        for after, cost in self._skips(boundary):
            lower(best, get((continuation, after)), cost)
        return best

    def _to_end_of_rule(
        self, key: tuple[Dot, Boundary], get: Callable[[tuple[Dot, Boundary]], Exits]
    ) -> Exits:
        dot, boundary = key
        best: Exits = {boundary: 0} if dot.is_final else {}
        if dot.is_final and boundary is FREE:
            return best
        firm: list[Exits] = []
        for name, target in dot.terminals.items():
            exits = self._terminal(name, boundary)
            if exits and name in self._firm:
                firm.append({})
            for after, cost in exits.items():
                lower(firm[-1] if name in self._firm else best, get((target, after)), cost)
        if firm:
            shared = set(firm[0]).intersection(*firm)
            lower(best, {after: max(way[after] for way in firm) for after in shared})
        for rule, target in dot.calls.items():
            for after, cost in get((rule.start, boundary)).items():
                lower(best, get((target, after)), cost)
        for after, cost in self._skips(boundary):
            lower(best, get((dot, after)), cost)
        return best
