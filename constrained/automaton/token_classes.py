"""Sorts a position's tokens into classes, whose members all have the same future.

A search that looks several tokens ahead can then follow one token of each.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from constrained.arrays import Array, Ints
from constrained.automaton.dfa import LazyDfa
from constrained.automaton.guard import Parts
from constrained.automaton.position import Position
from constrained.grammar.reader import Reader, Reading
from constrained.grammar.scanner import Scanner
from constrained.vocabulary.cache import VocabularyCache
from constrained.vocabulary.mask import Mask
from constrained.vocabulary.masks import Masks
from constrained.vocabulary.memory import ENTRY_BYTES


@dataclass(eq=False)
class TokenClass:
    """Tokens that touch the same guarded parts and lead to the same position.

    If they are whole numbers of one part they have `values`, in rising order.
    """

    mask: Mask
    ids: Ints
    parts: frozenset[str]
    values: Ints | None = None

    def subset(self, kept: Array, masks: Masks) -> TokenClass:
        if kept.all():
            return self
        values = None if self.values is None else self.values[kept]
        return TokenClass(masks.of(self.ids[kept]), self.ids[kept], self.parts, values)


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


def token_classes(dfa: LazyDfa, position: Position, allowed: Mask) -> list[TokenClass]:
    with dfa.lock:
        known = position.classes = position.classes or {}
        kept: list[TokenClass] | None = known.get(allowed)
        if kept is None:
            whole, cache = dfa.grammar_mask(position), dfa.vocabulary.cache
            is_whole = allowed is whole
            found = _all_classes(dfa, position) if is_whole else token_classes(dfa, position, whole)
            kept = known[allowed] = _within(found, allowed, cache.masks)
            cache.memory.used += sum(ENTRY_BYTES + 2 * each.ids.nbytes for each in kept)
        return kept


def _within(classes: Iterable[TokenClass], allowed: Mask, masks: Masks) -> list[TokenClass]:
    flags = allowed.flags()
    return [each.subset(kept, masks) for each in classes if (kept := flags[each.ids]).any()]


def _all_classes(dfa: LazyDfa, position: Position) -> list[TokenClass]:
    vocabulary, whole = dfa.vocabulary, dfa.grammar_mask(position)
    masks = vocabulary.cache.masks
    texts = _text_classes(position.readings, dfa.reader, dfa.parts, vocabulary.cache)
    found = _within(texts, whole, masks)
    is_spelled = any(each.parts & dfa.parts.numbers for each in found)
    numbers: dict[tuple[str, Position], dict[int, int]] = {}
    for token in sorted(
        filter(whole.__contains__, {*vocabulary.special.values(), *vocabulary.eos})
    ):
        if not is_spelled and (known := position.values) and token in known.values:
            numbers.setdefault((known.part, known.target), {})[token] = known.values[token]
            continue
        step = dfa.transition(position, token)
        if step.target and step.value is not None and not is_spelled:
            numbers.setdefault((step.part, step.target), {})[token] = step.value
        else:
            touched = frozenset(name for path in step.paths for name, _, _ in path.events)
            found.append(TokenClass(own := masks.of([token]), own.ids, touched))
    return found + [_number_class(part, values, masks) for (part, _), values in numbers.items()]


def _text_classes(
    readings: Iterable[Reading], reader: Reader, parts: Parts, cache: VocabularyCache
) -> Iterator[TokenClass]:
    """The tokens that have bytes. Those inside a number stand alone: the guard tells them apart."""
    start = _Follower.of(reader, parts, frozenset(readings), frozenset())
    for state, ids in cache.tokens_by_state(start):
        assert isinstance(state, _Follower)
        for group in ids[:, None] if state.touched & parts.numbers else [ids]:
            yield TokenClass(mask := cache.masks.of(group), mask.ids, state.touched)


def _number_class(part: str, values: dict[int, int], masks: Masks) -> TokenClass:
    ids = np.array(sorted(values, key=values.__getitem__))
    rising = np.array([values[token] for token in ids.tolist()])
    return TokenClass(masks.of(ids), ids, frozenset([part]), rising)
