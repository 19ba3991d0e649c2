"""The weight that a block's slots give to classes of the automaton."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from constrained.arrays import Array, log_sum
from constrained.automaton.token_classes import TokenClass
from constrained.sampling.weights import draw, weights

_FAINT = 1e-25  # a share of a row below which float32 sums lose their precision


class Pick(NamedTuple):
    """A token of `members` at `slot`. With `below`, a pair where that has the lower value."""

    slot: int
    members: TokenClass
    below: Pick | None = None


class Slots:
    """`rows` less `totals` are log-probabilities. None counts as less than `floor`."""

    def __init__(self, rows: Sequence[Array], totals: Sequence[float], floor: float) -> None:
        self.rows, self._totals, self._floor = rows, totals, floor
        self._shares: dict[int, Array] = {}
        self._weights: dict[object, float] = {}

    def logprob(self, slot: int, token: int) -> float:
        return max(float(self.rows[slot][token]) - self._totals[slot], self._floor)

    def weight(self, pick: Pick, *, best: bool) -> float:
        """The log-probability of all of a pick's tokens together, or of the best."""
        slot, members, below = pick
        key = best, slot, members.mask, below and (below.slot, below.members.mask)
        if key not in self._weights:
            self._weights[key] = self._weigh(pick, best)
        return self._weights[key]

    def _weigh(self, pick: Pick, best: bool) -> float:
        slot, members, below = pick
        if len(members.ids) == 1 and not below:
            return self.logprob(slot, members.ids[0])
        if not members.mask.is_sparse and members.values is None:  # most of the vocabulary
            if slot not in self._shares:
                self._shares[slot] = np.exp(self.rows[slot] - self._totals[slot])
            shares, flags = self._shares[slot], members.mask.indicator
            if (share := (shares * flags).max() if best else shares @ flags) > _FAINT:
                return math.log(share)
        logprobs = self._joint(pick, best)
        return float(logprobs.max()) if best else log_sum(logprobs)

    def resolve(self, pick: Pick, random: np.random.Generator | None) -> dict[int, int]:
        """Tokens by slot: a draw, or without `random` the best."""
        slot, members, below = pick
        at = choose(self._joint(pick, random is None), random)
        tokens = {slot: int(members.ids[at])}
        if below:
            lower = self._logprobs(below)[: _lower_counts(pick)[at]]
            tokens[below.slot] = int(below.members.ids[choose(lower, random)])
        return tokens

    def _logprobs(self, pick: Pick) -> Array:
        logits = self.rows[pick.slot].take(pick.members.ids).astype(np.float64)
        logprobs: Array = np.maximum(logits - self._totals[pick.slot], self._floor)
        return logprobs

    def _joint(self, pick: Pick, best: bool) -> Array:
        """Each token's log-probability, times that of the best or of all the values below it."""
        logprobs = self._logprobs(pick)
        if pick.below:
            running = (np.maximum if best else np.logaddexp).accumulate(self._logprobs(pick.below))
            logprobs += np.append(-np.inf, running)[_lower_counts(pick)]
        return logprobs


def _lower_counts(pick: Pick) -> Array:
    assert pick.below
    lower, upper = pick.below.members.values, pick.members.values
    assert lower is not None
    assert upper is not None
    return lower.searchsorted(upper)


def choose(logprobs: Array, random: np.random.Generator | None) -> int:
    if random is None or len(logprobs) == 1:
        return int(logprobs.argmax())
    return draw(weights(logprobs), random.random())
