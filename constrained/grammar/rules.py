"""Rules as automata over symbols. Unlike BNF, they stay small under optionals and repeats."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from constrained.errors import GrammarError

MAX_STEPS = 2_000_000  # of work on one grammar's rules, which keeps a refusal within seconds


class Seq(NamedTuple):
    items: tuple[Expression, ...]


class Alt(NamedTuple):
    items: tuple[Expression, ...]


class Repeat(NamedTuple):
    item: Expression
    least: int
    most: int | None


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
    """A place in a rule. A rule that can be empty is optional in its callers, so no call is."""

    def __init__(self, is_final: bool) -> None:
        self.is_final = is_final
        self.terminals: dict[str, Dot] = {}
        self.calls: dict[Rule, Dot] = {}

    @cached_property
    def is_last(self) -> bool:
        return not self.terminals and not self.calls

    @cached_property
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


class _Step(NamedTuple):
    """A state of a rule's NFA: it reads `symbol`, or nothing, and goes on to any of `targets`."""

    symbol: str | None
    targets: list[int]


class Rules:
    """The rules that `start` reaches. With `inline`, those of a regular grammar become one."""

    def __init__(self, bodies: Mapping[str, Expression], start: str, *, inline: bool) -> None:
        self._bodies = bodies
        self._productive = self._deriving(through_terminals=True)
        if start not in self._productive:
            raise GrammarError(f"the rule {start!r} never ends, so the grammar has no sentence")
        self._nullable = self._deriving(through_terminals=False)
        self.is_inlined = inline and self._is_regular()
        self._work = 0
        self._rules = {start: Rule()}
        self._waiting = [start]
        self.dots: list[Dot] = []
        while self._waiting:
            name = self._waiting.pop()
            self._rules[name].start = self._compile(name)
        self.start = self._rules[start].start
        self.terminals = {name for dot in self.dots for name in dot.terminals}

    def _is_regular(self) -> bool:
        try:
            TopologicalSorter({n: set(symbols(body)) for n, body in self._bodies.items()}).prepare()
        except CycleError:
            return False
        return True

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

    def _spend(self, work: int, name: str) -> None:
        self._work += work
        if self._work > MAX_STEPS:
            raise GrammarError(f"the rule {name!r} makes the grammar too large to compile")

    def _compile(self, name: str) -> Dot:
        steps = [_Step(None, [])]  # step 0 is the rule's end

        def add(symbol: str | None, *targets: int) -> int:
            self._spend(4, name)
            steps.append(_Step(symbol, list(targets)))
            return len(steps) - 1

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
                        steps[loop].targets.append(body := build(item, loop))
                        then, least = (body, least - 1) if least else (loop, 0)
                    for _ in range(0 if most is None else most - least):
                        then = add(None, build(item, then), stop)
                    for _ in range(least):
                        then = add(None, build(item, then))
                case str() if self.is_inlined and expression in self._bodies:
                    then = build(self._bodies[expression], then)
                case str():
                    step = add(expression, then)
                    then = add(None, step, then) if expression in self._nullable else step
            return then

        return self._determinise(name, steps, build(self._bodies[name], 0))

    def _determinise(self, name: str, steps: list[_Step], start: int) -> Dot:
        dots: dict[frozenset[int], Dot] = {}
        by_seeds: dict[tuple[int, ...], Dot] = {}
        waiting = []

        def dot_at(*seeds: int) -> Dot:
            if seeds not in by_seeds:
                seen, stack = set(), list(seeds)
                while stack:
                    if (i := stack.pop()) not in seen:
                        seen.add(i)
                        stack += () if steps[i].symbol else steps[i].targets
                self._spend(len(seen), name)
                key = frozenset(i for i in seen if i == 0 or steps[i].symbol)
                if key not in dots:
                    dots[key] = Dot(0 in key)
                    waiting.append(key)
                by_seeds[seeds] = dots[key]
            return by_seeds[seeds]

        first = dot_at(start)
        while waiting:
            key = waiting.pop()
            targets: dict[str, list[int]] = {}
            for i in sorted(key, reverse=True):
                if symbol := steps[i].symbol:
                    targets.setdefault(symbol, []).extend(steps[i].targets)
            for symbol, seeds in targets.items():
                if symbol in self._bodies:
                    dots[key].calls[self._rule(symbol)] = dot_at(*seeds)
                else:
                    dots[key].terminals[symbol] = dot_at(*seeds)
        self.dots += dots.values()
        return first

    def _rule(self, name: str) -> Rule:
        if name not in self._rules:
            self._rules[name] = Rule()
            self._waiting.append(name)
        return self._rules[name]


def _derives(expression: Expression, known: Collection[str]) -> bool:
    match expression:
        case Seq(items):
            return all(_derives(item, known) for item in items)
        case Alt(items):
            return any(_derives(item, known) for item in items)
        case Repeat(item, least, _):
            return least == 0 or _derives(item, known)
    return expression in known
