"""The hook for rules that a grammar cannot state, such as one number exceeding another.

A guard is told "this named terminal ended with this value", and answers with limits: "this
terminal may take only these values".
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Protocol, Self

from constrained.errors import TextRejected, point_at
from constrained.grammar.grammar import Grammar
from constrained.grammar.reader import spans

_NOT_DIGITS = bytes(byte for byte in range(256) if byte not in b"0123456789")

Value = int | bytes


def number(text: bytes) -> int:
    """The value of a numeric part: its digits, whatever stands around them."""
    return int(text.translate(None, _NOT_DIGITS))


def has_digit(text: bytes) -> bool:
    return bool(text.translate(None, _NOT_DIGITS))


@dataclass(frozen=True, eq=False)
class Limits:
    """What a guard forbids next. Masks are cached by this object, so a guard should reuse it.

    A range holds the values that a numeric part may take, and reaches one end of the part's own
    values. An empty range forbids a part of any kind. `reason` names the rule that applies.
    """

    ranges: Mapping[str, range] = field(default_factory=dict)
    reason: str = ""
    is_stop: bool = False  # an answer that ends here ended for `reason`

    def permits(self, part: str, value: Value) -> bool:
        limit = self.ranges.get(part)
        return limit is None or value in limit


@dataclass(frozen=True, eq=False)
class Parts:
    """The terminals that a guard sees.

    `numbers` have few enough strings to list, and reach the guard as integers. A budget never
    chooses a number's value, and never chooses between terminals that are `firm`. The guard
    promises never to forbid the `ever_open` outright, which saves asking it.
    """

    names: frozenset[str] = frozenset()
    numbers: frozenset[str] = frozenset()
    firm: frozenset[str] = frozenset()
    ever_open: frozenset[str] = frozenset()


class Guard(Protocol):
    """An immutable value that advances on named terminals and narrows what may come next.

    It must never forbid every way on, nor the shortest way to the end.
    """

    @property
    def limits(self) -> Limits: ...

    def advance(self, part: str, value: Value) -> Guard: ...


class _Unguarded:
    limits = Limits()

    def advance(self, part: str, value: Value) -> Self:
        return self


UNGUARDED = _Unguarded()


class GuardedGrammar(Grammar):
    """A grammar whose sentences must also satisfy a guard."""

    parts: Parts
    guard: Guard

    @classmethod
    def attach(cls, grammar: Grammar, parts: Parts, guard: Guard) -> Self:
        guarded = object.__new__(cls)
        vars(guarded).update(vars(grammar), parts=parts, guard=guard)
        return guarded.changed()

    def _digest(self) -> str:
        return sha256(f"{super()._digest()} {self.guard!r}".encode()).hexdigest()

    def check(self, text: str) -> None:
        guard = self.guard
        data = text.encode(errors="surrogatepass")
        mark = next(iter(self._read_sentence(text, self.parts.names).values()))
        for part, value, start, _ in self.values(data, spans(mark, len(data))):
            if not guard.limits.permits(part, value):
                message = f"the rule on {guard.limits.reason} forbids this {part}"
                raise TextRejected(point_at(text, len(data[:start].decode()), message))
            guard = guard.advance(part, value)

    def values(
        self, data: bytes, found: list[tuple[str, int, int]]
    ) -> Iterator[tuple[str, Value, int, int]]:
        """The guard's parts among some spans, each with its value."""
        for name, start, end in found:
            if name in self.parts.names:
                text = data[start:end]
                yield name, number(text) if name in self.parts.numbers else text, start, end
