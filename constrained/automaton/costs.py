"""What it takes to finish the text. No cost at all means a dead end.

A terminal can leave demands on the text after it, so a cost is kept for each way to exit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator

from constrained.grammar.parser import END_OF_TEXT, UNKNOWN, Column, Continuation, Item, Parser
from constrained.grammar.patterns import FREE, Boundary
from constrained.grammar.rules import Dot, Rule, Symbol
from constrained.vocabulary.equations import Equations, Exit, Exits, lower

Below = Callable[[tuple[Continuation, Exit]], Exits]
Ahead = Callable[[tuple[Dot, Exit]], Exits]
SPANNING_WORK, EDGE_WORK = 600_000, 10  # in exits compared; some tenths of a second


class _TooMuchWork(Exception):
    pass


class CompletionCosts:
    """Costs from places in the rules, given each terminal's.

    Where the choice is between `firm` terminals, the dearest counts: a budget must not make it.
    A token may be counted across two terminals, unless `try_spanning` has ruled that out.
    """

    def __init__(
        self,
        parser: Parser,
        terminal: Callable[[Symbol, Exit], Exits],
        ignored: Collection[str],
        firm: Collection[Symbol],
    ) -> None:
        self._parser, self._terminal, self._ignored, self._firm = parser, terminal, ignored, firm
        self._can_span, self._work_left = True, math.inf
        self._forget()

    def _forget(self) -> None:
        self._dot = Equations(self._to_end_of_rule, "the grammar", 500_000)
        self._stack = Equations(self._to_end_of_stack, "the text's nesting", 5_000_000)
        self._columns: dict[tuple[Column, Exit], Exits] = {}

    def try_spanning(self, dots: Iterable[Dot], boundary: Boundary) -> None:
        """Call it first. Where tokens span terminals in too many ways, each terminal pays its own.

        This is settled once, since a walk could not keep its budget under a bound that rose.
        """
        self._work_left = SPANNING_WORK
        try:
            for dot in dots:
                self._dot((dot, boundary))
        except _TooMuchWork:
            self._can_span = False
            self._forget()
        finally:
            self._work_left = math.inf

    def column(self, column: Column, exit: Exit) -> Exits:
        """To the end of the text, or of the rule above UNKNOWN."""
        best = self._columns.get((column, exit))
        if best is None:
            best = self._items(column.items, exit, self._stack)
            if column.outermost:
                lower(best, self.below(column.outermost, exit))
            self._columns[column, exit] = best
        return best

    def below(self, continuation: Continuation, exit: Exit) -> Exits:
        return self._stack((continuation, exit))

    def _items(self, items: Iterable[Item], exit: Exit, get: Below) -> Exits:
        best: Exits = {}
        for dot, continuation in items:
            for after, cost in self._dot((dot, exit)).items():
                lower(best, get((continuation, after)), cost)
        self._parser.work += len(best)
        return best

    def _skips(self, exit: Exit) -> Iterator[tuple[Exit, int]]:
        # Ignored text is of use only to get past a boundary's demands.
        for name in self._ignored if _boundary(exit) is not FREE else ():
            yield from self._terminal(name, exit).items()

    def _to_end_of_stack(self, key: tuple[Continuation, Exit], get: Below) -> Exits:
        continuation, exit = key
        if continuation is UNKNOWN:
            return {exit: 0}
        if continuation is not END_OF_TEXT:
            return self._items(self._parser.returns(continuation), exit, get)
        if isinstance(exit, Boundary) and exit.can_end_text:
            return {FREE: 0}
        best: Exits = {}
        for after, cost in self._skips(exit):
            lower(best, get((continuation, after)), cost)
        return best

    def _to_end_of_rule(self, key: tuple[Dot, Exit], get: Ahead) -> Exits:
        dot, exit = key
        best: Exits = {exit: 0} if dot.is_final else {}
        if dot.is_final and exit is FREE:
            return best
        firm: list[Exits] = []
        for symbol, target, exits in self._edges(dot, exit, get):
            if exits and symbol in self._firm:
                firm.append({})
            self._work_left -= EDGE_WORK
            for after, cost in exits.items():
                lower(
                    firm[-1] if symbol in self._firm else best, rest := get((target, after)), cost
                )
                self._work_left -= 1 + len(rest)
            if self._work_left < 0:
                raise _TooMuchWork
        if firm:
            shared = set(firm[0]).intersection(*firm)
            lower(best, {after: max(way[after] for way in firm) for after in shared})
        for after, cost in self._skips(exit) if dot.takes_ignored else ():
            lower(best, get((dot, after)), cost)
        return best

    def _edges(
        self, dot: Dot, exit: Exit, get: Ahead
    ) -> Iterator[tuple[Symbol | Rule, Dot, Exits]]:
        is_in_token = not isinstance(exit, Boundary)
        for symbol, target in dot.ways_out:
            if is_in_token and (not self._can_span or symbol in self._firm):
                continue
            if isinstance(symbol, Rule):
                exits = get((symbol.start, exit))
            else:
                exits = self._terminal(symbol, exit)
            if not self._can_span:
                exits = {after: c for after, c in exits.items() if isinstance(after, Boundary)}
            yield symbol, target, exits


def _boundary(exit: Exit) -> Boundary:
    boundary: Boundary = exit if isinstance(exit, Boundary) else exit[0]
    return boundary
