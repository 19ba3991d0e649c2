"""A schema's values as rules, whose dots are made when an answer first reaches them.

Whitespace is part of the punctuation around it, so all schemas share those terminals, and with
them all that is known of the vocabulary.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from constrained.errors import GrammarError
from constrained.grammar.json_schema.algebra import Algebra
from constrained.grammar.json_schema.document import Document, schema_text
from constrained.grammar.json_schema.strings import written
from constrained.grammar.json_schema.values import ArrayValue, ObjectValue, Progress, Value, Values
from constrained.grammar.literals import Words
from constrained.grammar.rules import Dot, Rule, Symbol
from constrained.grammar.scanner import Scanner
from constrained.grammar.terminal import whole_matches
from constrained.lazy import lazy

Edges = dict[Symbol, Dot]
_NO_CALLS: dict[Rule, Dot] = {}


class _Mark(Scanner):
    """A punctuation mark's first state, under the name that an error shows."""

    is_free = True

    def __init__(self, name: str, inner: Scanner) -> None:
        self._name, self.moves, self.distance = name, inner.moves, inner.shortest

    def __str__(self) -> str:
        return repr(self._name)


class _Punctuation(NamedTuple):
    open_object: Scanner  # with the first key's quote
    empty_object: Scanner
    colon: Scanner
    next_key: Scanner  # a comma and a quote
    close_object: Scanner
    open_array: Scanner
    empty_array: Scanner
    comma: Scanner
    close_array: Scanner


@cache
def _punctuation(whitespace: int) -> _Punctuation:
    space = rf"[ \t\n\r]{{0,{whitespace}}}"
    marks = r'\{_"', r"\{_\}", "_:_", '_,_"', r"_\}", r"\[_", r"\[_\]", "_,_", r"_\]"
    names = (mark.replace("_", "").replace("\\", "") for mark in marks)
    scanners = (whole_matches(mark.replace("_", space)) for mark in marks)
    return _Punctuation(*map(_Mark, names, scanners))


class _JsonDot(Dot):
    is_final, takes_ignored, calls = False, False, _NO_CALLS

    def __init__(self, terminals: Edges) -> None:
        self.terminals = terminals


_END = _JsonDot({})
_END.is_final = True


class JsonSchema:
    """`rule` reads one valid value."""

    def __init__(self, schema: Any, whitespace: int) -> None:
        try:
            self.text, self._whitespace = schema_text(schema), whitespace
            document = Document(self.text)
            values = Values(Algebra(document), (document.root,))
        except RecursionError:
            raise GrammarError("the schema nests too deeply") from None
        if not values.root.is_possible:
            cause = values.narrowed and f"{values.narrowed} is not supported here"
            raise GrammarError(cause or "no JSON value satisfies the schema")
        self.rule = Rule()
        self.rule.start = _ValueDot(_Writer(_punctuation(whitespace)), [(values.root, _END)])

    def __repr__(self) -> str:
        """Fingerprints hold this, so the text's layout is no part of it."""
        return f"JsonSchema({json.dumps(json.loads(self.text))}, {self._whitespace})"

    def __reduce__(self) -> tuple[Any, ...]:
        return JsonSchema, (self.text, self._whitespace)


class _Writer:
    """Each value's terminals and rules, made once."""

    def __init__(self, punctuation: _Punctuation) -> None:
        self.punctuation = punctuation
        self._known: dict[Value, tuple[list[Scanner], list[Rule]]] = {}

    def symbols(self, value: Value) -> tuple[list[Scanner], list[Rule]]:
        if value not in self._known:
            scanners = (
                [*value.scanners, Words(tuple(value.words))] if value.words else value.scanners
            )
            rules = [self._rule(each) for each in value.containers if each.is_possible]
            self._known[value] = scanners, rules
        return self._known[value]

    def _rule(self, value: ObjectValue | ArrayValue) -> Rule:
        rule = Rule()
        owner = _Object(self, value) if isinstance(value, ObjectValue) else _Array(self, value)
        rule.start = owner.start()
        return rule


class _ValueDot(_JsonDot):
    """Before a value: any of some, each with the dot that follows it."""

    def __init__(self, writer: _Writer, ways: list[tuple[Value, Dot]]) -> None:
        self._writer, self._ways = writer, ways

    @lazy
    def terminals(self) -> Edges:
        edges: Edges = {}
        for value, then in self._ways:
            for scanner in self._writer.symbols(value)[0]:
                # An edge has one target, so a terminal that two values share needs a twin.
                is_shared = edges.get(scanner, then) is not then
                edges[_Mark(str(scanner), scanner) if is_shared else scanner] = then
        return edges

    @lazy
    def calls(self) -> dict[Rule, Dot]:
        calls: dict[Rule, Dot] = {}
        for value, then in self._ways:
            for rule in self._writer.symbols(value)[1]:
                if rule in calls:
                    twin, rule = rule, Rule()
                    rule.start = twin.start
                calls[rule] = then
        return calls

    @property
    def ways_out(self) -> Iterable[tuple[Symbol | Rule, Dot]]:
        return (
            self.terminals.items() if self.terminals and len(self._ways) == 1 else super().ways_out
        )

    @lazy
    def shortest_word(self) -> Dot:
        return _ValueDot(self._writer, [min(self._ways, key=lambda way: len(way[0].words[0]))])


class _Object:
    """A place in it is the next member's number, and the count of keys so far where that matters.

    Past the last member's number, another key has been written.
    """

    def __init__(self, writer: _Writer, value: ObjectValue) -> None:
        self.writer, self._value, self._shape = writer, value, value.shape
        self._members = [(key, own) for key, own in value.members.items() if own.is_possible]
        self._counts = self._shape.most is not None or self._shape.least > len(self._shape.required)
        self._keys: dict[tuple[int, int], tuple[Scanner, Dot]] = {}
        self._other_keys: dict[int, Edges] = {}
        self._after: dict[tuple[int, int], Dot] = {}

    @lazy
    def _required_from(self) -> list[int]:
        counts, required = [0, 0], set(self._shape.required)
        for key, _ in reversed(self._members):
            counts.append(counts[-1] + (key in required))
        return counts[::-1]

    @lazy
    def _others(self) -> list[tuple[Scanner, Value]]:
        return [(scanner, value) for scanner, value in self._value.others if value.is_possible]

    def start(self) -> Dot:
        marks = self.writer.punctuation
        return _Fork(self, 0, 0, marks.open_object, marks.empty_object)

    def can_end(self, at: int, count: int) -> bool:
        return not self._required_from[at] and (not self._counts or count >= self._shape.least)

    def goes_to_required(self, at: int) -> bool:
        return bool(self._required_from[at]) and not self._counts

    def has_key(self, at: int, count: int) -> bool:
        if self._counts:
            return bool(self.keys(at, count))
        return at < len(self._members) or bool(self._others)

    def keys(self, at: int, count: int) -> Edges:
        edges: Edges = {}
        required, size = self._required_from, len(self._members)
        count += self._counts
        for i in range(at, size):
            if not self._counts or self._can_finish(i + 1, count):
                scanner, dot = self._keys.get((i, count)) or self._key(i, count)
                edges[scanner] = dot
            if required[i] > required[i + 1]:
                return edges
        if not self._counts or (
            self._can_finish(size + 1, count) and (at <= size or count > self._shape.least)
        ):
            if count not in self._other_keys:
                self._other_keys[count] = {
                    scanner: _Colon(self, value, size + 1, count) for scanner, value in self._others
                }
            edges |= self._other_keys[count]
        return edges

    def _can_finish(self, at: int, count: int) -> bool:
        size, most = len(self._members), self._shape.most
        more = size - at + bool(self._others) if at <= size else 0
        return count + more >= self._shape.least and (
            most is None or count + self._required_from[at] <= most
        )

    def _key(self, i: int, count: int) -> tuple[Scanner, Dot]:
        key, value = self._members[i]
        found = self._keys[i, count] = Words((written(key)[1:],)), _Colon(self, value, i + 1, count)
        return found

    def after(self, at: int, count: int) -> Dot:
        place = at, count if self._shape.most is not None else min(count, self._shape.least)
        if place not in self._after:
            marks = self.writer.punctuation
            self._after[place] = _Fork(self, *place, marks.next_key, marks.close_object)
        return self._after[place]


class _Fork(_JsonDot):
    """Where an object goes on to a key, or ends."""

    def __init__(self, owner: _Object, at: int, count: int, more: Scanner, end: Scanner) -> None:
        self._place, self._more, self._end = (owner, at, count), more, end

    @lazy
    def terminals(self) -> Edges:
        owner, at, count = self._place
        edges: Edges = {self._more: _Keys(owner, at, count)} if owner.has_key(at, count) else {}
        return edges | {self._end: _END} if owner.can_end(at, count) else edges

    @property
    def ways_out(self) -> Iterable[tuple[Symbol | Rule, Dot]]:
        return [(self._end, _END)] if self._end in self.terminals else self.terminals.items()


class _Keys(_JsonDot):
    def __init__(self, owner: _Object, at: int, count: int) -> None:
        self._place = owner, at, count

    @lazy
    def terminals(self) -> Edges:
        owner, at, count = self._place
        return owner.keys(at, count)

    @property
    def ways_out(self) -> Iterable[tuple[Symbol | Rule, Dot]]:
        """An optional key before a required one is a detour."""
        owner, at, _ = self._place
        edges = list(self.terminals.items())
        return edges[-1:] if owner.goes_to_required(at) else edges


class _Colon(_JsonDot):
    def __init__(self, owner: _Object, value: Value, at: int, count: int) -> None:
        self._place = owner, value, at, count

    @lazy
    def terminals(self) -> Edges:
        owner, value, at, count = self._place
        dot = _ValueDot(owner.writer, [(value, owner.after(at, count))])
        return {owner.writer.punctuation.colon: dot}


class _Array:
    def __init__(self, writer: _Writer, value: ArrayValue) -> None:
        self.writer, self.value = writer, value
        self._after: dict[Progress, Dot] = {}

    def start(self) -> Dot:
        marks = self.writer.punctuation
        return _ItemFork(self, self.value.start, marks.open_array, marks.empty_array)

    def after(self, at: Progress) -> Dot:
        if at not in self._after:
            marks = self.writer.punctuation
            self._after[at] = _ItemFork(self, at, marks.comma, marks.close_array)
        return self._after[at]


class _ItemFork(_Fork):
    """Where an array goes on to an item, or ends."""

    def __init__(self, owner: _Array, at: Progress, more: Scanner, end: Scanner) -> None:
        self._owner, self._at, self._more, self._end = owner, at, more, end

    @lazy
    def terminals(self) -> Edges:
        owner = self._owner
        ways = [(value, owner.after(to)) for value, to in owner.value.steps(self._at)]
        edges: Edges = {self._more: _ValueDot(owner.writer, ways)} if ways else {}
        return edges | {self._end: _END} if owner.value.can_end(self._at) else edges

    @property
    def ways_out(self) -> Iterable[tuple[Symbol | Rule, Dot]]:
        edges = super().ways_out
        if self._owner.value.shape.unique and self._end not in self.terminals:
            # The order of the items does not change their length, so only one is tried.
            [(more, dot)] = edges
            assert isinstance(dot, _ValueDot)
            return [(more, dot.shortest_word)]
        return edges
