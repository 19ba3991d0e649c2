"""An Earley parser whose items point at interned continuations instead of positions.

Equal situations are then one object wherever they arise, so a regular grammar has finitely many,
and whatever is learned about one can be kept for the next time.
"""

from __future__ import annotations

from collections.abc import Iterable

from constrained.grammar.rules import Dot, Rule


class Continuation:
    """What follows a rule in progress: the items that resume when it ends.

    Those are its `callers` if it has no `rule`. Otherwise they are worked out from the items that
    predicted the rule, which lets a left-recursive rule be among its own callers.
    """

    __slots__ = ("callers", "rule")

    def __init__(self, rule: Rule | None, callers: frozenset[Item]) -> None:
        self.rule, self.callers = rule, callers


Item = tuple[Dot, Continuation]

END_OF_TEXT = Continuation(None, frozenset())
UNKNOWN = Continuation(None, frozenset())  # stands in for the stack below a rule


class Shape:
    """What a column's dots decide alone, whatever the stack below them."""

    def __init__(self, dots: Iterable[Dot]) -> None:
        self.expected: dict[str, list[tuple[Rule, Dot]]] = {}
        self.calls: dict[Rule, list[tuple[Rule, Dot]]] = {}
        predicted: dict[Rule, None] = {}
        for dot in dots:
            predicted.update(dot.predicted)
            self.expected.update((name, []) for name in dot.terminals)
        for rule in predicted:
            for name, target in rule.start.terminals.items():
                self.expected.setdefault(name, []).append((rule, target))
            for callee, target in rule.start.calls.items():
                self.calls.setdefault(callee, []).append((rule, target))


class Column:
    """The items between two terminals. If the outermost rule can end, what follows that."""

    __slots__ = ("items", "outermost", "shape")

    def __init__(
        self, items: frozenset[Item], outermost: Continuation | None, shape: Shape
    ) -> None:
        self.items, self.outermost, self.shape = items, outermost, shape


class Parser:
    """Makes each column and continuation once."""

    def __init__(self) -> None:
        self._shapes: dict[frozenset[Dot], Shape] = {}
        self._columns: dict[tuple[frozenset[Item], Continuation | None], Column] = {}
        self._continuations: dict[tuple[Rule | None, frozenset[Item]], Continuation] = {}
        self._returns: dict[Continuation, list[Item]] = {}
        self._after: dict[tuple[Column, str], Column] = {}
        self.size = 0  # items held

    def column(self, kernel: Iterable[Item]) -> Column:
        """The column of some items, and of all that resume because one of them can end."""
        items, ended, outermost = set(), set(), None
        stack = list(kernel)
        while stack:
            item = dot, continuation = stack.pop()
            if not dot.is_last:
                items.add(item)
            if dot.is_final and continuation not in ended:
                ended.add(continuation)
                if not continuation.callers:
                    outermost = continuation
                stack += self.returns(continuation)
        return self._interned(frozenset(items), outermost)

    def merged(self, a: Column, b: Column) -> Column:
        return self._interned(a.items | b.items, a.outermost or b.outermost)

    def _interned(self, items: frozenset[Item], outermost: Continuation | None) -> Column:
        column = self._columns.get((items, outermost))
        if column is None:
            self.size += 1 + len(items)
            column = self._columns[items, outermost] = Column(items, outermost, self._shape(items))
        return column

    def after(self, column: Column, terminal: str) -> Column:
        result = self._after.get((column, terminal))
        if result is None:
            kernel = [
                (dot.terminals[terminal], k) for dot, k in column.items if terminal in dot.terminals
            ]
            for rule, target in column.shape.expected[terminal]:
                kernel.append((target, self._continuation(rule, column.items, column.shape)))
            result = self._after[column, terminal] = self.column(kernel)
        return result

    def returns(self, continuation: Continuation) -> list[Item]:
        items = self._returns.get(continuation)
        if items is None:
            rule, callers = continuation.rule, continuation.callers
            items = [] if rule else list(callers)
            if rule:
                items += [(dot.calls[rule], k) for dot, k in callers if rule in dot.calls]
                shape = self._shape(callers)
                for outer, target in shape.calls.get(rule, ()):
                    items.append((target, self._continuation(outer, callers, shape)))
            self._returns[continuation] = items
        return items

    def _shape(self, items: frozenset[Item]) -> Shape:
        dots = frozenset([dot for dot, _ in items])
        shape = self._shapes.get(dots)
        if shape is None:
            shape = self._shapes[dots] = Shape(dots)
        return shape

    def _continuation(self, rule: Rule, items: frozenset[Item], shape: Shape) -> Continuation:
        # A rule that is only called last needs no frame of its own: right recursion stays flat.
        while True:
            direct = [(dot.calls[rule], k) for dot, k in items if rule in dot.calls]
            indirect = shape.calls.get(rule, [])
            if len(direct) == 1 and not indirect and direct[0][0].is_last:
                return direct[0][1]
            if direct or len(indirect) != 1 or not indirect[0][1].is_last:
                break
            rule = indirect[0][0]
        key: tuple[Rule | None, frozenset[Item]] = None, frozenset(direct)
        if indirect:
            key = rule, frozenset([item for item in items if rule in item[0].predicted])
        continuation = self._continuations.get(key)
        if continuation is None:
            self.size += len(key[1])
            continuation = self._continuations[key] = Continuation(*key)
        return continuation
