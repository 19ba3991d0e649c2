"""Rules as automata over symbols. Unlike BNF, they stay small under optionals and repeats."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import NamedTuple

from constrained.errors import GrammarError
from constrained.grammar.inlining import Inliner
from constrained.grammar.scanner import Scanner
from constrained.grammar.tables import ACCEPT, Dfa, Nfa
from constrained.lazy import lazy

MAX_STEPS = 2_000_000  # of work on one grammar's rules, which keeps a refusal within seconds


class Seq(NamedTuple):
    items: tuple[Expression, ...]


class Alt(NamedTuple):
    items: tuple[Expression, ...]


class Repeat(NamedTuple):
    item: Expression
    least: int
    most: int | None


Symbol = str | Scanner  # a terminal's name or, where it has none, its first state
Expression = str | Seq | Alt | Repeat  # a string names a rule or a terminal


def symbols(expression: Expression) -> Iterator[str]:
    if isinstance(expression, str):
        yield expression
    elif isinstance(expression, Repeat):
        yield from symbols(expression.item)
    else:
        for item in expression.items:
            yield from symbols(item)


class Dot:
    """A place in a rule. No call matches empty text: where a rule can, its callers skip it."""

    terminals: dict[Symbol, Dot]
    calls: dict[Rule, Dot]
    takes_ignored = True  # whether ignored text may stand here

    def __init__(self, is_final: bool) -> None:
        self.is_final, self.terminals, self.calls = is_final, {}, {}

    @property
    def is_last(self) -> bool:
        return self.is_final and not self.terminals and not self.calls

    def without_ignored(self) -> Dot:
        other = Dot(self.is_final)
        other.terminals, other.calls, other.takes_ignored = self.terminals, self.calls, False
        return other

    @property
    def ways_out(self) -> Iterable[tuple[Symbol | Rule, Dot]]:
        """Edges among which the shortest way to the rule's end begins."""
        return chain(self.terminals.items(), self.calls.items())

    @lazy
    def predicted(self) -> dict[Rule, None]:
        """The rules that can begin here, directly or as the first symbol of another."""
        found = dict.fromkeys(self.calls)
        stack = list(found)
        while stack:
            fresh = [rule for rule in stack.pop().start.calls if rule not in found]
            found.update(dict.fromkeys(fresh))
            stack += fresh
        return found


class Rule:
    start: Dot


class Rules:
    """All that the parser knows of a grammar. If it `is_lazy`, only `start` is there at first."""

    is_lazy, inline = True, False

    def __init__(self, start: Dot) -> None:
        self.start, self.dots, self.terminals = start, [start], set[str]()


class CompiledRules(Rules):
    """The rules that `start` reaches. With `inline`, no effort is spared to make them one.

    The names of `given` stand for rules that are made elsewhere.
    """

    is_lazy = False

    def __init__(
        self, bodies: Mapping[str, Expression], start: str, given: Mapping[str, Rule], inline: bool
    ) -> None:
        self._bodies, self._given, self.inline = bodies, given, inline
        self._productive = self._deriving(through_terminals=True)
        if start not in self._productive:
            raise GrammarError(f"the rule {start!r} never ends, so the grammar has no sentence")
        self._nullable = self._deriving(through_terminals=False)
        self._work = 0
        tables = {name: self._compile(name) for name in bodies if name in self._productive}
        self.dots = []
        self.start = self._link(Inliner(tables, start, 10 if inline else 1).tables, start)
        self.terminals = {str(name) for dot in self.dots for name in dot.terminals}

    def _deriving(self, *, through_terminals: bool) -> set[str]:
        """The rules that derive some text or, without terminals, the empty text."""
        users: dict[str, list[str]] = {}
        for name, body in self._bodies.items():
            for symbol in set(symbols(body)):
                users.setdefault(symbol, []).append(name)
        found = users.keys() - self._bodies.keys() if through_terminals else set()
        stack = list(self._bodies)
        while stack:
            name = stack.pop()
            if name not in found and _derives(self._bodies[name], found):
                found.add(name)
                stack += users.get(name, ())
        return found

    def _spend(self, name: str, work: int) -> None:
        self._work += work
        if self._work > MAX_STEPS:
            raise GrammarError(f"the rule {name!r} makes the grammar too large to compile")

    def _compile(self, name: str) -> Dfa:
        nfa = Nfa(partial(self._spend, name))
        add = nfa.add

        def build(expression: Expression, then: int) -> int:
            match expression:
                case Seq(items):
                    for item in reversed(items):
                        then = build(item, then)
                case Alt(items):
                    live = [item for item in items if _derives(item, self._productive)]
                    then = add(None, *(build(item, then) for item in live))
                case Repeat(item, least, most) if _derives(item, self._productive):
                    stop = then
                    if most is None:
                        loop = add(None, stop)
                        nfa.targets[loop].append(body := build(item, loop))
                        then, least = (body, least - 1) if least else (loop, 0)
                    for _ in range(0 if most is None else most - least):
                        then = add(None, build(item, then), stop)
                    for _ in range(least):
                        then = add(None, build(item, then))
                case str():
                    step = add(expression, then)
                    then = add(None, step, then) if expression in self._nullable else step
            return then

        return nfa.table(build(self._bodies[name], ACCEPT))

    def _link(self, tables: Mapping[str, Dfa], start: str) -> Dot:
        rules, waiting = {**self._given, start: Rule()}, [start]
        for name in waiting:  # which grows meanwhile
            dots = [Dot(is_final) for is_final, _ in tables[name]]
            for dot, (_, edges) in zip(dots, tables[name], strict=True):
                for symbol, target in edges.items():
                    if symbol not in tables and symbol not in rules:
                        dot.terminals[symbol] = dots[target]
                        continue
                    if symbol not in rules:
                        rules[symbol] = Rule()
                        waiting.append(symbol)
                    dot.calls[rules[symbol]] = dots[target]
            rules[name].start = dots[0]
            self.dots += dots
        return rules[start].start


def _derives(expression: Expression, known: Collection[str]) -> bool:
    match expression:
        case Seq(items):
            return all(_derives(item, known) for item in items)
        case Alt(items):
            return any(_derives(item, known) for item in items)
        case Repeat(item, least, _):
            return least == 0 or _derives(item, known)
    return expression in known
