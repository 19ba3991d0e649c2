"""Finds the tokens that can follow a reading, by parsing all their bytes at once.

The work is split where a rule ends. What tails do inside one rule is found with the stack below
left UNKNOWN, and so serves at every depth; only the few that outlast the rule look further down.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Iterable
from functools import cache, partial
from typing import NamedTuple, TypeVar

from constrained.arrays import joined
from constrained.automaton.costs import Exits, RuleCosts, chain
from constrained.automaton.guard import Parts
from constrained.automaton.lexicon import Lexicon, Opening, Scan, Tails, group_key, raise_to
from constrained.automaton.mask import Mask
from constrained.automaton.meters import Meter
from constrained.errors import GrammarError
from constrained.grammar.grammar import Grammar
from constrained.grammar.parser import UNKNOWN, Column, Parser
from constrained.grammar.reader import Reading
from constrained.grammar.scanner import Boundary
from constrained.grammar.terminal import Terminal

MANY_MASKS = 8
MAX_PLACES = 200_000

Trail = tuple[str, ...]  # the guarded parts that a token touches
Place = tuple[Boundary, Tails, Column]
Key = TypeVar("Key", bound=Hashable)


class _Step(NamedTuple):
    opening: Opening
    meter: Meter
    trail: Trail
    after: Column


class Found:
    """Tokens, grouped by trail and by the cost that remains. `beyond` outlasts the rule."""

    __slots__ = ("beyond", "groups", "is_tight")

    def __init__(self, is_tight: bool) -> None:
        self.is_tight = is_tight
        self.groups: dict[object, tuple[Trail, Exits, set[Mask]]] = {}
        self.beyond: set[tuple[Trail, Boundary, Tails]] = set()

    def add(self, trail: Trail, exits: Exits, masks: Iterable[Mask]) -> None:
        if exits:
            key = trail, group_key(exits, is_tight=self.is_tight)
            if group := self.groups.get(key):
                raise_to(group[1], exits)
                group[2].update(masks)
            else:
                self.groups[key] = trail, dict(exits), set(masks)

    def include(self, before: Trail, other: Found) -> None:
        for trail, exits, masks in other.groups.values():
            self.add(before + trail, exits, masks)
        if before:
            self.beyond.update((before + trail, at, tails) for trail, at, tails in other.beyond)
        else:
            self.beyond |= other.beyond


_NONE = Found(False)


def _evaluate(
    root: Key, search: Callable[[Key], Generator[Key, Found, Found]], known: dict[Key, Found]
) -> Found:
    """Memoised recursion on a stack of our own, since a token can be hundreds of terminals long."""
    result = known.get(root)
    stack = [] if result else [(root, search(root))]
    limit = len(known) + MAX_PLACES
    while stack:
        if len(known) > limit:
            raise GrammarError(
                f"the grammar is so ambiguous that a mask needs over {MAX_PLACES:,} searches"
            )
        key, steps = stack[-1]
        try:
            needed = steps.send(result) if result else next(steps)
        except StopIteration as done:
            result = known[key] = done.value if done.value.groups or done.value.beyond else _NONE
            stack.pop()
        else:
            if not (result := known.get(needed)):
                stack.append((needed, search(needed)))
    assert result
    return result


class Reach:
    """The search for one grammar. Costs are in bytes, or if `is_tight` in whole tokens."""

    def __init__(
        self,
        lexicon: Lexicon,
        parser: Parser,
        opening: Callable[[str, Boundary], Opening],
        grammar: Grammar,
        parts: Parts,
        *,
        is_tight: bool,
    ) -> None:
        self._lexicon, self._parser, self._opening = lexicon, parser, opening
        self._terminals, self._ignored = grammar.terminals, grammar.ignored
        self._is_tight = is_tight
        self._trails: dict[str, Trail] = {name: (name,) for name in parts.names}
        self._meters = dict.fromkeys(parts.numbers, lexicon.longest)
        self._meter: Meter = lexicon.tight if is_tight else lexicon.rough
        self.terminal_cost = cache(lambda name, at: opening(name, at).exits(self._meter_of(name)))
        self._costs = RuleCosts(parser, self.terminal_cost, self._ignored, parts.firm)
        self._skips: dict[tuple[Boundary, Tails], Scan] = {}
        self._known: dict[Place, Found] = {}
        self._steps = cache(self._find_steps)
        self._alone = cache(lambda dot: parser.column([(dot, UNKNOWN)]))

    @property
    def size(self) -> int:
        return len(self._known)

    def is_alive(self, reading: Reading) -> bool:
        scanner, column, name = reading
        return any(self._costs.column(column, end) for end in self._meter_of(name).exits(scanner))

    def tokens_after(self, readings: Iterable[Reading]) -> Found:
        found = Found(self._is_tight)
        for scanner, column, name in readings:
            scan = self._lexicon.scan(self._lexicon.whole, scanner, self._meter_of(name))
            trail = self._trails.get(name, ())
            for place in self._settle(found, trail, scan, column):
                found.include(trail, _evaluate(place, self._search, self._known))
        return found

    def _meter_of(self, name: str) -> Meter:
        return self._meters.get(name, self._meter)

    def _settle(self, found: Found, trail: Trail, scan: Scan, column: Column) -> list[Place]:
        """Add the tokens that end in a terminal or in ignored text after it. The rest goes on."""
        cost = partial(self._costs.column, column)
        inside, places = list(scan.inside), []
        for key in scan.beyond:
            skip = self._skips.get(key) or self._skip(*key)
            inside += skip.inside
            places += [(boundary, tails, column) for boundary, tails in skip.beyond]
        for exits, mask in inside:
            found.add(trail, chain(exits, cost), (mask,))
        return places

    def _skip(self, boundary: Boundary, tails: Tails) -> Scan:
        """Read any amount of ignored text, none included."""
        inside = Found(self._is_tight)
        beyond: dict[Boundary, dict[Tails, None]] = {boundary: {tails: None}}
        stack = [(boundary, tails)]
        while stack:
            at, rest = stack.pop()
            for name in self._ignored:
                if not (opening := self._opening(name, at)).meets(rest):
                    continue
                scan = self._lexicon.scan(rest, opening, self._meter)
                for exits, mask in scan.inside:
                    inside.add((), exits, (mask,))
                for after, more in scan.beyond:
                    if more not in beyond.setdefault(after, {}):
                        beyond[after][more] = None
                        stack.append((after, more))
        skip = self._skips[boundary, tails] = Scan(
            [(exits, self._lexicon.union(frozenset(m))) for _, exits, m in inside.groups.values()],
            [(after, self._merged(list(group))) for after, group in beyond.items()],
        )
        return skip

    def _merged(self, group: list[Tails]) -> Tails:
        if len(group) == 1:
            return group[0]
        return self._lexicon.tails(joined([t.nodes for t in group]), has_whole=group[0].has_whole)

    def _find_steps(self, boundary: Boundary, column: Column) -> list[_Step]:
        """Literals that lead to the same column are read as one terminal, in one scan."""
        alike: dict[object, tuple[list[str], Column]] = {}
        for name in column.shape.expected:
            after = self._parser.after(column, name)
            is_plain = name not in self._trails and self._terminals[name].is_plain
            alike.setdefault(after if is_plain else name, ([], after))[0].append(name)
        steps = []
        for (name, *others), after in alike.values():
            terminal = self._terminals[name]
            if others:
                words = sorted(w for n in (name, *others) for w in self._terminals[n].words)
                terminal = Terminal(words=tuple(words), is_literal=True)
            opening = self._lexicon.opening(terminal, boundary)
            steps.append(_Step(opening, self._meter_of(name), self._trails.get(name, ()), after))
        return steps

    def _search_rule(self, place: Place) -> Generator[Place, Found, Found]:
        boundary, tails, column = place
        found = Found(self._is_tight)
        for opening, meter, trail, after in self._steps(boundary, column):
            if not opening.meets(tails):
                continue
            scan = self._lexicon.scan(tails, opening, meter)
            for following in self._settle(found, trail, scan, after):
                found.include(trail, (yield following))
                if after.outermost:
                    found.beyond.add((trail, following[0], following[1]))
        return self._compacted(found)

    def _compacted(self, found: Found) -> Found:
        """What is found in a rule is used at every depth, so its pieces are joined once."""
        alike: dict[tuple[Trail, Boundary], list[Tails]] = {}
        for trail, boundary, tails in found.beyond:
            alike.setdefault((trail, boundary), []).append(tails)
        for key, (trail, exits, masks) in found.groups.items():
            if len(masks) > MANY_MASKS:
                found.groups[key] = trail, exits, {self._lexicon.union(frozenset(masks))}
        found.beyond = {(*key, self._merged(group)) for key, group in alike.items()}
        return found

    def _search_items(self, place: Place) -> Generator[Place, Found, Found]:
        boundary, tails, column = place
        found = Found(self._is_tight)
        for dot, continuation in column.items:
            near = yield boundary, tails, self._alone(dot)
            for trail, exits, masks in near.groups.values():
                found.add(trail, chain(exits, partial(self._costs.below, continuation)), masks)
            if continuation is UNKNOWN:
                found.beyond |= near.beyond
            elif near.beyond:
                outer = self._parser.column(self._parser.returns(continuation))
                if outer.outermost is UNKNOWN:
                    found.beyond |= near.beyond
                for trail, after, rest in near.beyond if outer.items else ():
                    found.include(trail, (yield after, rest, outer))
        return self._compacted(found) if found.beyond else found

    def _search(self, place: Place) -> Generator[Place, Found, Found]:
        """Only a lone dot reads terminals. So no stack is built, however a token nests."""
        items = place[2].items
        is_lone = len(items) == 1 and next(iter(items))[1] is UNKNOWN
        return self._search_rule(place) if is_lone else self._search_items(place)
