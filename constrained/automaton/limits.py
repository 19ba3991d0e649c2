"""Applies a guard's limits to tokens, however those cut across the guarded parts."""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from functools import partial

import numpy as np

from constrained.automaton.guard import Guard, Limits, Parts, has_digit, number
from constrained.automaton.mask_builder import Trail
from constrained.automaton.numbers import Numbers
from constrained.vocabulary.cache import VocabularyCache
from constrained.vocabulary.mask import Mask
from constrained.vocabulary.masks import Masks
from constrained.vocabulary.memory import ENTRY_BYTES

Event = tuple[str, bytes, bool]  # a part, the token's bytes within it, and whether it ends there
Events = tuple[Event, ...]
# The highest value that each piece of a number can still reach, rising, and the masks without the
# first so many of those pieces. A floor on the number is then one bisection.
_Ladder = tuple[list[int], list[Mask]]


def follow(
    guard: Guard, text: bytes, events: Events, numbers: Mapping[str, Numbers]
) -> tuple[Guard, bytes] | str:
    """The guard and the unfinished part's text after a token, or the reason against it."""
    for part, piece, is_done in events:
        text += piece
        limit = guard.limits.ranges.get(part)
        if limit is not None:
            low, high = numbers[part].bounds(text, is_done) if part in numbers else (0, 0)
            if not limit or high < limit.start or low >= limit.stop:
                return guard.limits.reason
        if is_done:
            guard = guard.advance(part, number(text) if part in numbers else text)
            text = b""
    return guard, text


def choices_for(
    groups: Iterable[tuple[Trail, Mask]],
    trace: Callable[[int], Iterable[Events]],
    parts: Parts,
    numbers: Mapping[str, Numbers],
    cache: VocabularyCache,
) -> Choices:
    """Sort a node's tokens by what it takes to tell whether a guard allows them.

    Equal choices are one object, so a new label set finds the masks of the coordinates ready.
    """
    gated, whole, traced = set(), set(), set[tuple[int, Events]]()
    for trail, mask in groups:
        if len(trail) < 2 and not (trail and trail[0] in numbers):
            gated.add((trail[0] if trail else "", mask))
            continue
        ids = mask.ids
        if len(trail) == 1 and (is_whole := numbers[trail[0]].of_tokens(ids) >= 0).any():
            whole.add((trail[0], mask))
            ids = ids[~is_whole]
        traced.update(
            (token, events)
            for token in ids.tolist()
            for events in trace(token)
            if tuple([part for part, _, _ in events]) == trail
        )
    sets = frozenset(gated), frozenset(whole), frozenset(traced)
    key = sets, parts.ever_open, tuple(numbers.items())
    return cache.shared(key, lambda: Choices(*sets, parts, numbers, cache))


def _is_safe(event: Event, parts: Parts) -> bool:
    """Whether every guard permits it."""
    part, piece, _ = event
    return part in parts.ever_open and not (part in parts.numbers and has_digit(piece))


class Choices:
    """`gated` tokens are allowed unless their part is forbidden. `whole` ones are a number each.

    Of the `traced`, most are pieces: their first event decides, under the present limits. The
    others cross into a part that depends on the guard after that event, and have choices of
    their own.
    """

    def __init__(
        self,
        gated: Collection[tuple[str, Mask]],
        whole: Collection[tuple[str, Mask]],
        traced: Collection[tuple[int, Events]],
        parts: Parts,
        numbers: Mapping[str, Numbers],
        cache: VocabularyCache,
    ) -> None:
        self._gated, self._numbers, self._cache = gated, numbers, cache
        self._pieces = {
            (token, first)
            for token, (first, *rest) in traced
            if all(_is_safe(e, parts) for e in rest)
        }
        later: dict[Event, list[tuple[int, Events]]] = {}
        for token, events in traced:
            if (token, events[0]) not in self._pieces:
                later.setdefault(events[0], []).append((token, events[1:]))
        self._crossing = [
            ((first,), Choices((), (), rest, parts, numbers, cache))
            for first, rest in later.items()
        ]
        self._whole = [_ByValue(part, mask, numbers[part]) for part, mask in whole]
        self.by_limits: dict[Limits, Mask] = {}  # where the limits alone decide
        self._plans: dict[Limits, tuple[int, _Ladders]] = {}
        self._ladders: dict[Hashable, _Ladders] = {}
        self._unions: dict[tuple[Mask, Mask], Mask] = {}

    def select(self, guard: Guard, text: bytes) -> Mask:
        """`text` is that of the part in progress."""
        if not self._pieces and not self._crossing:
            mask = self.by_limits[guard.limits] = self._without_pieces(guard.limits)
            return mask
        floor, ladders = self._plans.get(guard.limits) or self._plan(guard.limits)
        highest, masks = ladders[text if ladders.reads_text else b""]
        mask = masks[bisect_left(highest, floor)]
        for first, choices in self._crossing:
            if not isinstance(after := follow(guard, text, first, self._numbers), str):
                more = choices.select(*after)
                mask = self._unions.get((mask, more)) or self._union(mask, more)
        return mask

    def _union(self, mask: Mask, more: Mask) -> Mask:
        self._cache.memory.used += ENTRY_BYTES
        union = self._unions[mask, more] = self._cache.masks.canonical([mask, more])
        return union

    def _with(self, mask: Mask, tokens: list[int]) -> Mask:
        return self._cache.masks.canonical([mask, tuple(tokens)]) if tokens else mask

    def _plan(self, limits: Limits) -> tuple[int, _Ladders]:
        """Limits that differ only in one floor share their ladders."""
        ranges = {p: limits.ranges[p] for _, (p, _, _) in self._pieces if p in limits.ranges}
        raised = next((part for part, limit in ranges.items() if limit and limit.start), "")
        floor = ranges[raised].start if raised else 0
        ranges |= {raised: range(ranges[raised].stop)} if raised else {}
        self._cache.memory.used += 2 * ENTRY_BYTES
        base = self._without_pieces(limits)
        key = base, raised, *ranges.items()
        if key not in self._ladders:
            self._ladders[key] = _Ladders(
                partial(self._ladder, base, raised, ranges), any(ranges.values())
            )
        plan = self._plans[limits] = floor, self._ladders[key]
        if not self._crossing and not plan[1].reads_text:
            self.by_limits[limits] = plan[1][b""][1][0]
        return plan

    def _without_pieces(self, limits: Limits) -> Mask:
        masks = [mask for part, mask in self._gated if limits.ranges.get(part, True)]
        masks += [
            each.within(limits.ranges.get(each.part), self._cache.masks) for each in self._whole
        ]
        return masks[0] if len(masks) == 1 else self._cache.masks.canonical(masks)

    def _ladder(self, base: Mask, raised: str, ranges: Mapping[str, range], text: bytes) -> _Ladder:
        sure, rungs = [], list[tuple[int, int]]()
        for token, (part, piece, is_done) in self._pieces:
            if (limit := ranges.get(part)) is None:
                sure.append(token)
            elif limit:
                low, high = self._numbers[part].bounds(text + piece, is_done)
                if high >= limit.start and low < limit.stop:
                    rungs.append((high if part == raised else sys.maxsize, token))
        rungs.sort()
        self._cache.memory.used += 2 * ENTRY_BYTES
        tokens = [token for _, token in rungs]
        masks = [self._with(base, tokens[i:] + sure) for i in range(len(rungs) + 1)]
        return [high for high, _ in rungs], masks


class _ByValue:
    """The tokens that are each a whole number of one part, in rising order."""

    def __init__(self, part: str, mask: Mask, numbers: Numbers) -> None:
        values = numbers.of_tokens(mask.ids)
        order = values.argsort(kind="stable")[np.count_nonzero(values < 0) :]
        self.part, self._ids, self._values = part, mask.ids[order], values[order].tolist()
        self._first = int(self._ids[0]) if (np.diff(self._ids) == 1).all() else None

    def within(self, limit: range | None, masks: Masks) -> Mask:
        start, stop = 0, len(self._values)
        if limit is not None:
            start, stop = (
                bisect_left(self._values, limit.start),
                bisect_left(self._values, limit.stop),
            )
        if self._first is None or start >= stop:
            return masks.of(self._ids[start:stop])
        return masks.of_range(self._first + start, self._first + stop)


class _Ladders(dict[bytes, _Ladder]):
    def __init__(self, make: Callable[[bytes], _Ladder], reads_text: bool) -> None:
        self._make, self.reads_text = make, reads_text

    def __missing__(self, text: bytes) -> _Ladder:
        return self.setdefault(text, self._make(text))
