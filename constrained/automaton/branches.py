"""Sorts a node's tokens into branches, whose members all have the same future.

A search that looks several tokens ahead can then follow one token of each.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from constrained.arrays import Ints
from constrained.automaton.guard import Parts
from constrained.automaton.lexicon import Lexicon
from constrained.automaton.mask import Mask
from constrained.grammar.reader import Reader, Reading
from constrained.grammar.scanner import Scanner


class Branch(NamedTuple):
    """Tokens that touch the same guarded parts and lead to the same place.

    If they are whole numbers of one part they have `values`, in rising order, and differ only in
    what `Parts.above` says.
    """

    mask: Mask
    ids: Ints
    parts: frozenset[str]
    values: Ints | None = None

    def within(self, allowed: Mask, lexicon: Lexicon) -> Branch:
        kept = allowed.flags()[self.ids]
        if kept.all():
            return self
        values = None if self.values is None else self.values[kept]
        return Branch(lexicon.mask(self.ids[kept]), self.ids[kept], self.parts, values)


class _Follower(Scanner):
    """The whole grammar as one scanner, which also notes the parts that it has touched."""

    def __init__(
        self, reader: Reader, parts: Parts, readings: frozenset[Reading], touched: frozenset[str]
    ) -> None:
        self._reader, self._parts, self._readings, self.touched = reader, parts, readings, touched

    def _moves(self) -> dict[int, Scanner]:
        moves: dict[int, Scanner] = {}
        before = dict.fromkeys(self._readings)
        for byte in range(256):
            after, length = self._reader.read(before, bytes([byte]))
            if length:
                touched = self.touched | (self._parts.names & {name for _, _, name in after})
                moves[byte] = _Follower.of(self._reader, self._parts, frozenset(after), touched)
        return moves


def text_branches(
    readings: Iterable[Reading], reader: Reader, parts: Parts, lexicon: Lexicon
) -> Iterator[Branch]:
    """The tokens that have bytes. Those inside a number stand alone: the guard tells them apart."""
    start = _Follower.of(reader, parts, frozenset(readings), frozenset())
    for state, ids in lexicon.tokens_by_state(start):
        assert isinstance(state, _Follower)
        for group in ids[:, None] if state.touched & parts.numbers else [ids]:
            yield Branch(mask := lexicon.mask(group), mask.ids, state.touched)


def number_branches(
    part: str, values: dict[int, int], parts: Parts, mask: Callable[[Ints], Mask]
) -> Iterator[Branch]:
    """Whole numbers by token. Nothing can be above the highest, so that has a future of its own."""
    ids = np.array(sorted(values, key=values.__getitem__))
    rising = np.array([values[token] for token in ids.tolist()])
    is_top = (rising == rising[-1]) & (part in parts.above.values())
    for kept in ~is_top, is_top:
        if kept.any():
            yield Branch(mask(ids[kept]), ids[kept], frozenset([part]), rising[kept])
