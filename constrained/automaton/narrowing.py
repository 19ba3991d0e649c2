"""Applies a guard's limits to tokens, however those cut across the guarded parts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from itertools import compress

import numpy as np

from constrained.automaton.arrays import Ints
from constrained.automaton.guard import Guard, Limits, number
from constrained.automaton.lexicon import Lexicon
from constrained.automaton.mask import Mask
from constrained.automaton.numbers import Numbers
from constrained.automaton.reach import Trail

Event = tuple[str, bytes, bool]  # a part, the token's bytes within it, and whether it ends there
Events = tuple[Event, ...]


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


class Choices:
    """A node's tokens, sorted by what it takes to tell whether a guard allows them."""

    def __init__(
        self,
        groups: Iterable[tuple[Trail, Mask]],
        trace: Callable[[int], Iterable[Events]],
        numbers: Mapping[str, Numbers],
        lexicon: Lexicon,
    ) -> None:
        self._numbers, self._lexicon = numbers, lexicon
        self._gated: list[tuple[str, Mask]] = []  # allowed unless their part is forbidden
        self._whole: list[tuple[str, Ints, Ints]] = []  # numbers of one token each, and values
        self._pieces: dict[str, list[tuple[int, Event]]] = {}  # bytes within one number
        self._crossing: list[tuple[int, Events]] = []  # touch several parts
        self._bounds: dict[tuple[str, bytes], list[tuple[int, int]]] = {}
        self._masks: dict[tuple[Mask, tuple[bool, ...]], Mask] = {}
        self._unspelled: dict[Limits, Mask] = {}
        for trail, mask in groups:
            if len(trail) > 1 or (trail and trail[0] in numbers):
                self._sort(trail, mask.ids, trace)
            else:
                self._gated.append((trail[0] if trail else "", mask))
        spelled = [token for pieces in self._pieces.values() for token, _ in pieces]
        self._spelled = spelled + [token for token, _ in self._crossing]
        # Where the limits alone decide, a state looks its mask up here and calls nothing.
        self.by_limits = {} if self._spelled else self._unspelled

    def _sort(self, trail: Trail, ids: Ints, trace: Callable[[int], Iterable[Events]]) -> None:
        if len(trail) == 1:
            values = self._numbers[trail[0]].of_tokens(ids)
            if (is_whole := values >= 0).any():
                self._whole.append((trail[0], ids[is_whole], values[is_whole]))
            ids = ids[~is_whole]
        for token in ids.tolist():
            for events in trace(token):
                if tuple(part for part, _, _ in events) != trail:
                    continue
                if len(events) == 1:
                    self._pieces.setdefault(trail[0], []).append((token, events[0]))
                else:
                    self._crossing.append((token, events))

    def select(self, guard: Guard, text: bytes) -> Mask:
        limits = guard.limits
        mask = self._unspelled.get(limits)
        if mask is None:
            mask = self._unspelled[limits] = self._select_unspelled(limits)
        if not self._spelled:
            return mask
        passed: list[bool] = []
        for part, pieces in self._pieces.items():
            limit = limits.ranges.get(part)
            if not limit:
                passed += [limit is None] * len(pieces)
                continue
            start, stop = limit.start, limit.stop
            bounds = self._bounds.get((part, text)) or self._find_bounds(part, text)
            passed += [high >= start and low < stop for low, high in bounds]
        for _, events in self._crossing:
            passed.append(not isinstance(follow(guard, text, events, self._numbers), str))
        key = mask, tuple(passed)
        union = self._masks.get(key)
        if union is None:
            spelled = self._lexicon.mask(list(compress(self._spelled, passed)))
            union = self._masks[key] = self._lexicon.union(frozenset([mask, spelled]))
        return union

    def _find_bounds(self, part: str, text: bytes) -> list[tuple[int, int]]:
        bounds = self._numbers[part].bounds
        found = [bounds(text + piece, is_done) for _, (_, piece, is_done) in self._pieces[part]]
        self._bounds[part, text] = found
        return found

    def _select_unspelled(self, limits: Limits) -> Mask:
        masks = [mask for part, mask in self._gated if limits.ranges.get(part, True)]
        for part, ids, values in self._whole:
            if (limit := limits.ranges.get(part)) is not None:
                ids = ids[np.logical_and(values >= limit.start, values < limit.stop)]
            masks.append(self._lexicon.mask(ids))
        return self._lexicon.union(frozenset(masks))
