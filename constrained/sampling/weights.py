"""Arithmetic on rows of logits."""

from __future__ import annotations

import math

import numpy as np

from constrained.arrays import LONG_ROW, Array, exponentiate, log_sum
from constrained.errors import ModelError

_STRETCH = 512
LOG_HALF = -0.69  # a token above this is the model's first choice


def weights(logits: Array) -> Array:
    """Probabilities up to a factor: the largest is 1."""
    shifted: Array = logits - logits.max()
    exponentiate(shifted)
    return shifted


def normaliser(row: Array) -> float:
    """What turns a model's logits into log-probabilities. Refuses a row that has none."""
    total = log_sum(row)
    if not math.isfinite(total):
        found = "NaN" if math.isnan(total) else "+inf" if total > 0 else "nothing but -inf"
        raise ModelError(f"the model's logits hold {found}")
    return total


def draw(shares: Array, uniform: float) -> int:
    """An index, in proportion to `shares`, given a uniform number below 1."""
    start, stop = 0, len(shares)
    if stop > 8 * _STRETCH:  # a running sum is slow, so first find the stretch with plain sums
        ends = np.add.reduceat(shares, np.arange(0, stop, _STRETCH)).cumsum(dtype=np.float64)
        at = int(ends.searchsorted(uniform * ends[-1], "right"))
        below = ends[at - 1] if at else 0.0
        uniform = min((uniform * ends[-1] - below) / (ends[at] - below), 1 - 1e-15)
        start, stop = at * _STRETCH, (at + 1) * _STRETCH
    ends = shares[start:stop].cumsum(dtype=np.float64)
    return start + int(ends.searchsorted(uniform * ends[-1], "right"))


def largest(values: Array, count: int) -> Array:
    """The indices of the `count` largest values, in index order. Of equal ones, the first."""
    if count >= len(values):
        return np.arange(len(values))
    if count <= 8 and len(values) > LONG_ROW:  # argmax is the quickest pass that there is
        rest, found = values.copy(), set()
        for _ in range(count):
            found.add(best := int(rest.argmax()))
            rest[best] = -np.inf
        if len(found) == count:
            return np.array(sorted(found))
    candidates = None
    if len(values) > 64 * count:  # the stretches' tops give a floor that few values pass
        tops = np.maximum.reduceat(values, np.arange(0, len(values), len(values) // (4 * count)))
        candidates = (values >= np.partition(tops, -count)[-count]).nonzero()[0]
        values = values[candidates]
    kept = down_to(values, np.partition(values, -count)[-count], count)
    return kept if candidates is None else candidates[kept]


def down_to(values: Array, floor: float, count: int) -> Array:
    """`largest`, where the least value to keep is already known."""
    kept = (values >= floor).nonzero()[0]
    if len(kept) > count:
        kept = np.delete(kept, (values[kept] == floor).nonzero()[0][count - len(kept) :])
    return kept
