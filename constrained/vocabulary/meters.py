"""Three ways to count what it takes to finish a terminal.

Each is a bound that can be kept: from any state, some token leads to one that costs less.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from constrained.grammar.combining import Counted
from constrained.grammar.patterns import FREE
from constrained.grammar.scanner import Scanner
from constrained.vocabulary.equations import Equations, Exits, lower
from constrained.vocabulary.specials import Atomic
from constrained.vocabulary.token_trie import TokenTrie

NEAR = 12  # characters from a count's limit, within which each count is worked out by itself
LONGEST_CHARACTER = 4
_UTF8_BYTES = frozenset(range(0xF5)) - {0xC0, 0xC1}
# Vocabularies have long runs of a letter, and often none of a digit.
_PREFERRED = sorted(range(256), key=lambda b: (not bytes([b]).islower(), not bytes([b]).isalnum()))
_RANK = {byte: rank for rank, byte in enumerate(_PREFERRED)}


class Atoms:
    """Tokens that spell all that a vocabulary can: as a rule, just its single bytes."""

    def __init__(self, tokens: Sequence[bytes | None]) -> None:
        self.single = frozenset(token[0] for token in tokens if token and len(token) == 1)
        self.is_complete = self.single >= _UTF8_BYTES
        self.longer: dict[int, list[bytes]] = {}
        if self.is_complete:
            return
        known = bytes(self.single)
        others = {token for token in tokens if token and token.translate(None, known)}
        for token in others:
            pieces = [
                c.encode(errors="surrogateescape") for c in token.decode(errors="surrogateescape")
            ]
            if len(pieces) == 1 or any(
                p.translate(None, known) and p not in others for p in pieces
            ):
                self.longer.setdefault(token[0], []).append(token)

    def steps(self, state: Scanner) -> Iterable[tuple[Scanner, bytes]]:
        for target, group in state.fan.items():
            if self.is_complete or not self.single.isdisjoint(group):
                yield target, b"."
        for byte in self.longer.keys() & state.moves.keys():
            for token in self.longer[byte]:
                if reached := state.after(token):
                    yield reached, token

    def shortest_text(self, state: Scanner) -> bytes | None:
        """A shortest way out in single bytes. Its tail is the next state's, so costs fall."""
        text = bytearray()
        while not state.ends:
            nearer = (state.shortest or 0) - 1
            options = [
                byte
                for target, group in state.fan.items()
                if target.at_least <= nearer and target.shortest == nearer
                for byte in self.single.intersection(group)
            ]
            if not options:
                return None
            text.append(min(options, key=_RANK.__getitem__))
            state = state.moves[text[-1]]
        return bytes(text)


class Meter:
    """The cheapest way out, counted in bytes. It is quick, and exact about dead ends."""

    def __init__(self, atoms: Atoms) -> None:
        self._atoms = atoms
        self.exits = Equations(self._equation, "finding where a terminal can end")

    def _equation(self, state: Scanner, get: Callable[[Scanner], Exits]) -> Exits:
        if state.is_free:
            if state.shortest is None:
                return {}
            if (cost := self._direct(state, state.shortest)) is not None:
                return {FREE: cost}
        if isinstance(state, Atomic) and isinstance(state.inner, Counted) and not state.begun:
            return get(state.inner)  # a special token can stand for its text on any way out
        if isinstance(state, Counted) and not state.is_free and not state.least and state.most:
            near = (state.inner.fewest_characters or 0) + NEAR
            if state.most > near:  # or each count would be a state to solve
                rest, uncounted = LONGEST_CHARACTER * (state.most - near), get(state.inner)
                return {
                    end: cost if end in uncounted else cost + rest  # some end only at the limit
                    for end, cost in get(Counted.of(state.inner, 0, near)).items()
                }
        best: Exits = dict.fromkeys(state.ends, 0)
        for target, cost in self._steps(state):
            lower(best, get(target), cost)
        for target in set(state.specials.values()):
            lower(best, get(target), 1)
        return best

    def _direct(self, state: Scanner, distance: int) -> int | None:
        is_spelled = self._atoms.is_complete or self._atoms.shortest_text(state) is not None
        return distance if is_spelled else None

    def _steps(self, state: Scanner) -> Iterable[tuple[Scanner, int]]:
        return ((target, len(text)) for target, text in self._atoms.steps(state))


class TokenMeter(Meter):
    """The cheapest way out in whole tokens that end with the terminal."""

    def __init__(self, atoms: Atoms, trie: TokenTrie) -> None:
        super().__init__(atoms)
        self._trie = trie

    def _direct(self, state: Scanner, distance: int) -> int | None:
        if distance and state.is_narrow:
            return None
        text = self._atoms.shortest_text(state)
        return None if text is None else self._trie.fewest_tokens(text)

    def _steps(self, state: Scanner) -> Iterable[tuple[Scanner, int]]:
        targets = self._trie.sample_targets(state)
        return ((t, 1) for t in targets.union(target for target, _ in self._atoms.steps(state)))


class LongestMeter(Meter):
    """The dearest way out of a number, so that a budget never chooses its value."""

    def _equation(self, state: Scanner, get: Callable[[Scanner], Exits]) -> Exits:
        worst: Exits = dict.fromkeys(state.ends, 0)
        for target, step in [
            *self._steps(state),
            *((to, 1) for to in set(state.specials.values())),
        ]:
            for boundary, cost in get(target).items():
                worst[boundary] = max(worst.get(boundary, 0), cost + step)
        return worst
