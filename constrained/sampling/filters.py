"""The filters. Each takes logits and gives the indices to keep, in order, at least `least`."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from constrained.arrays import Array, log_sum
from constrained.sampling.weights import down_to, largest, weights

MIROSTAT_SAMPLE = 100  # tokens from which Mirostat 1 estimates Zipf's exponent


def _at_least(logits: Array, floor: float, least: int) -> Array:
    kept = (logits >= floor).nonzero()[0]
    return kept if len(kept) >= least else largest(logits, least)


def top_k(logits: Array, k: int, least: int) -> Array:
    """As in transformers, whatever ties with the last token stays too."""
    return _at_least(logits, logits[largest(logits, max(k, least))].min(), least)


def min_p(logits: Array, share: float, least: int) -> Array:
    return _at_least(logits, logits.max() + math.log(share), least)


def top_p(logits: Array, mass: float, least: int) -> Array:
    """The fewest likeliest tokens that hold `mass`."""
    shares = weights(logits)
    total = float(shares.sum())
    # Tokens below this cannot together hold all that is cut, so they need no sorting.
    likely = (shares >= min((1 - mass) * total / len(shares), 1)).nonzero()[0]
    shares = shares[likely]
    ranked = np.sort(shares)[::-1]
    count = min(int(ranked.cumsum(dtype=np.float64).searchsorted(mass * total)) + 1, len(ranked))
    if count < least:
        return largest(logits, least)
    kept: Array = likely[down_to(shares, ranked[count - 1], count)]
    return kept


def tail_free(logits: Array, mass: float, least: int) -> Array:
    """Cut where the sorted probabilities have used up `mass` of their total curvature."""
    curvature = np.abs(np.diff(np.sort(weights(logits))[::-1], 2)).cumsum(dtype=np.float64)
    if not len(curvature) or curvature[-1] < 1e-6:  # a straight line has no tail
        return np.arange(len(logits))
    return largest(logits, max(int(curvature.searchsorted(mass * curvature[-1], "right")), least))


def typical_p(logits: Array, mass: float, least: int) -> Array:
    """The tokens whose surprise is nearest the entropy, until they hold `mass`."""
    logprobs = logits - log_sum(logits)
    shares = np.exp(logprobs)
    entropy = -float(shares @ np.maximum(logprobs, -1e30))
    nearness = -np.abs(logprobs + entropy)
    order = np.argsort(-nearness)
    last = min(int(shares[order].cumsum(dtype=np.float64).searchsorted(mass)), len(order) - 1)
    return _at_least(nearness, nearness[order[last]], least)


def mirostat_1(logits: Array, mu: float, least: int, size: int) -> Array:
    """Top-k, with the k at which a Zipf law fitted to the head reaches a surprise of `mu` bits.

    As in llama.cpp the law runs over the vocabulary's `size`, however few tokens are allowed.
    """
    head = np.sort(logits[largest(logits, MIROSTAT_SAMPLE)])[::-1].astype(np.float64)
    head = head[head > -np.inf]
    if len(head) < 2:
        return largest(logits, least)
    steps = np.diff(np.log(np.arange(1, len(head) + 1)))
    exponent = float(steps @ -np.diff(head) / (steps @ steps))
    excess = exponent - 1 or 1e-9
    scale = excess / -math.expm1(-excess * math.log(size))
    log_k = (math.log(scale) + mu * math.log(2)) / max(exponent, 1e-9)
    return largest(logits, max(int(math.exp(min(log_k, 30))), least))


def mirostat_2(logits: Array, mu: float, least: int, size: int) -> Array:
    """The tokens with a surprise of at most `mu` bits."""
    return _at_least(logits, log_sum(logits) - mu * math.log(2), least)


Filter = Callable[[Array, float, int, int], Array]

# Each setting's filter, and the value that switches it off.
FILTERS: dict[str, tuple[Callable[..., Array], float]] = {
    "top_k": (top_k, 0),
    "top_p": (top_p, 1),
    "min_p": (min_p, 0),
    "tail_free": (tail_free, 1),
    "typical_p": (typical_p, 1),
}
MIROSTAT: dict[int, Filter] = {1: mirostat_1, 2: mirostat_2}
