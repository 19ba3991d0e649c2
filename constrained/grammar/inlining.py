"""Rewrites rules so that only true nesting needs the parser's stack.

Ten levels of operator precedence are ten frames for each bracket, and each frame multiplies the
situations that masks are found for. Inlined and minimised, they are one small loop.

As everywhere in the parser, a call stands for the texts of its rule that are not empty.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from constrained.grammar.tables import ACCEPT, Dfa, DfaState, Nfa

MAX_EDGES = 1500  # of one rule with its callees written out
MAX_WORK = 600_000  # after which the remaining rules stay as they are
_JUMP = ""  # no symbol has this name


class _TooLarge(Exception):
    pass


class Inliner:
    """With `scale`, all limits are that many times as high."""

    def __init__(self, tables: Mapping[str, Dfa], start: str, scale: int) -> None:
        self.tables, self._scale = dict(tables), scale
        self._work = self._stop = 0
        self._sizes: dict[str, int] = {}  # of the finished rules that do not call themselves
        for name in self._callees_first(start):
            self._stop = min(self._work + 20 * MAX_EDGES * scale, MAX_WORK * scale)
            with suppress(_TooLarge):
                self._rewrite(name)
            if name not in _symbols(self.tables[name]):
                self._sizes[name] = _size(self.tables[name])

    def _callees_first(self, start: str) -> Iterator[str]:
        seen, stack = {start}, [(start, iter(_symbols(self.tables[start])))]
        while stack:
            callees = stack[-1][1]
            if callee := next((c for c in callees if c in self.tables and c not in seen), None):
                seen.add(callee)
                stack.append((callee, iter(_symbols(self.tables[callee]))))
            else:
                yield stack.pop()[0]

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > self._stop:
            raise _TooLarge

    def _rewrite(self, name: str) -> None:
        if chosen := self._affordable(self.tables[name]):
            self.tables[name] = self._with_callees(self.tables[name], chosen)
        if name in self.tables[name][0].edges:
            self.tables[name] = self._without_left_recursion(name, self.tables[name])
        if name in _symbols(self.tables[name]):
            self.tables[name] = self._without_tail_calls(name, self.tables[name])

    def _affordable(self, table: Dfa) -> set[str]:
        costs: dict[str, int] = {}
        for symbol, _ in {edge for _, edges in table for edge in edges.items()}:
            if symbol in self._sizes:
                costs[symbol] = costs.get(symbol, 0) + self._sizes[symbol]
        room, chosen = MAX_EDGES * self._scale - _size(table), set()
        for cost, symbol in sorted((cost, symbol) for symbol, cost in costs.items()):
            if (room := room - cost) >= 0:
                chosen.add(symbol)
        return chosen

    def _with_callees(self, table: Dfa, chosen: set[str]) -> Dfa:
        nfa = Nfa(self._spend)

        def edge(symbol: str, target: int) -> int:
            if symbol not in chosen:
                return nfa.add(symbol, target)
            rows = _embed(nfa, self.tables[symbol], target, nfa.add)
            return nfa.add(None, *(step for step in nfa.targets[rows[0]] if step != target))

        return nfa.table(_embed(nfa, table, ACCEPT, edge)[0])

    def _without_left_recursion(self, name: str, table: Dfa) -> Dfa:
        """`a: b | a c` is `b c*`."""
        nfa = Nfa(self._spend)
        rows = _embed(nfa, table, ended := nfa.add(None, ACCEPT), nfa.add)
        is_nullable, edges = table[0]
        nfa.targets[ended].append(rows[edges[name]])
        firsts = [nfa.add(symbol, rows[t]) for symbol, t in edges.items() if symbol != name]
        return nfa.table(nfa.add(None, *firsts, *[ACCEPT] * is_nullable))

    def _without_tail_calls(self, name: str, table: Dfa) -> Dfa:
        """A call is a jump if the caller can then end, or else do only what the callee can."""
        finals = [edges.items() for is_final, edges in table if is_final]
        returns = {edges[name] for _, edges in table if name in edges}
        ending = (row for row in returns if table[row].is_final)
        jumps = {
            (name, row) for row in ending if all(table[row].edges.items() <= e for e in finals)
        }
        if not jumps:
            return table
        marked = [
            DfaState(f, {_JUMP if e in jumps else e[0]: e[1] for e in edges.items()})
            for f, edges in table
        ]
        nfa = Nfa(self._spend)
        entry = nfa.add(None)
        rows = _embed(nfa, marked, ACCEPT, lambda s, to: entry if s == _JUMP else nfa.add(s, to))
        nfa.targets[entry] += (step for step in nfa.targets[rows[0]] if step != ACCEPT)
        return nfa.table(rows[0])


def _embed(nfa: Nfa, table: Dfa, then: int, edge: Callable[[str, int], int]) -> list[int]:
    """Copy a table into an NFA, with `edge` making each edge's step. Returns the rows' steps."""
    rows = [nfa.add(None) for _ in table]
    steps: dict[tuple[str, int], int] = {}
    for row, (is_final, edges) in zip(rows, table, strict=True):
        for key in edges.items():
            steps[key] = steps.get(key) or edge(key[0], rows[key[1]])
            nfa.targets[row].append(steps[key])
        nfa.targets[row] += [then] * is_final
    return rows


def _symbols(table: Dfa) -> dict[str, None]:
    return {symbol: None for _, edges in table for symbol in edges}


def _size(table: Dfa) -> int:
    return sum(len(edges) for _, edges in table)
