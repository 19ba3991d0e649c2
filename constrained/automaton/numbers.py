"""The values that a numeric terminal can still take, partway through its spelling."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from constrained.arrays import Ints
from constrained.automaton.guard import number
from constrained.grammar.scanner import Scanner


class Numbers:
    def __init__(self, first: Scanner, spelling: Callable[[int], bytes], size: int) -> None:
        self._scanner, self.end_alike = first, len(set(first.specials.values())) == 1
        self.by_token = {token: number(spelling(token)) for token in first.specials}
        self._values = np.full(size, -1, np.int32)
        self._values[list(self.by_token)] = list(self.by_token.values())
        self._bounds: dict[bytes, tuple[int, int]] = {}

    def of_tokens(self, ids: Ints) -> Ints:
        """Each token's value if it is a whole number by itself, and else -1."""
        return self._values[ids].astype(np.intp)

    def bounds(self, text: bytes, is_done: bool) -> tuple[int, int]:
        """The lowest and the highest value that starts with `text`, or that is `text`."""
        if is_done:
            value = number(text)
            return value, value
        if text not in self._bounds:
            self._explore(text, self._scanner.after(text))
        return self._bounds[text]

    def _explore(self, text: bytes, state: Scanner | None) -> tuple[int, int]:
        assert state
        found = [self.bounds(text, True)] if state.ends else []
        found += (self._explore(text + bytes([b]), target) for b, target in state.moves.items())
        bounds = self._bounds[text] = min(low for low, _ in found), max(high for _, high in found)
        return bounds
