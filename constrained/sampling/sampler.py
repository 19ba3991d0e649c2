"""The sampler chain. It works on the allowed tokens alone, and never sorts the vocabulary."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from constrained.arrays import Array, Ints, log_sum
from constrained.errors import InputError, ModelError
from constrained.sampling.filters import FILTERS, MIROSTAT
from constrained.sampling.settings import GREEDY, Sampling
from constrained.sampling.weights import draw, weights

_COLDEST, _HUGE = 1e-20, 1e15  # a temperature and a logit whose quotient still fits float32


class Sampler:
    """One sequence's settings, random numbers and Mirostat state. None means greedy."""

    def __init__(self, sampling: Sampling | None) -> None:
        if not isinstance(sampling, Sampling | None):
            raise InputError(f"sampling must be a Sampling, not {type(sampling).__name__}")
        self.sampling = settings = sampling or GREEDY
        self.mu = 2 * settings.mirostat_tau
        self._biased = np.array(list(settings.logit_bias), np.intp)
        self._biases = np.array(list(settings.logit_bias.values()), np.float32)
        self._steps = [
            (name, getattr(settings, name))
            for name in settings.order
            if getattr(settings, name) != (FILTERS[name][1] if name in FILTERS else 1)
        ]
        self.adjusts = bool(settings.logit_bias or settings.has_penalties)
        self.transforms = self.adjusts or bool(self._steps)

    @cached_property
    def random(self) -> np.random.Generator:
        return np.random.default_rng(self.sampling.seed)

    def save(self) -> tuple[float, Any]:
        return self.mu, self.sampling.temperature and self.random.bit_generator.state

    def restore(self, saved: tuple[float, Any]) -> None:
        self.mu, random = saved
        if random:
            self.random.bit_generator.state = random

    def choose(self, row: Array, allowed: Ints, history: Sequence[int] = ()) -> int:
        """Draw one of the sorted `allowed` ids. `history` is what the penalties look at."""
        ids, logits = self.transform(row, allowed, history)
        settings = self.sampling
        if settings.temperature == 0:
            return int(ids[0])
        if settings.mirostat:
            kept = MIROSTAT[settings.mirostat](logits, self.mu, settings.min_keep, len(row))
            ids, logits = ids[kept], logits[kept]
        shares = weights(logits)
        at = draw(shares, self.random.random())
        if settings.mirostat:
            surprise = -math.log2(shares[at] / shares.sum())
            self.mu -= settings.mirostat_eta * (surprise - settings.mirostat_tau)
        return int(ids[at])

    def transform(
        self, row: Array, allowed: Ints, history: Sequence[int], *, filters: bool = True
    ) -> tuple[Ints, Array]:
        """The ids that survive the steps that depend on the prefix alone, and their logits."""
        ids, logits = allowed, self.adjust(row, allowed, history)
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            if logits[best] < 0:
                raise ModelError("every allowed token has a logit of -inf")
            raise ModelError(f"the model's logits hold {'+inf' if logits[best] > 0 else 'NaN'}")
        if self.sampling.temperature == 0:
            return ids[best : best + 1], logits[best : best + 1]
        for name, value in self._steps:
            if name == "temperature":
                with np.errstate(over="ignore"):  # a logit that overflows had no chance anyway
                    logits -= top if abs(top := logits.max()) > _HUGE else 0
                    logits /= max(value, _COLDEST)
            elif filters:
                kept = FILTERS[name][0](logits, value, self.sampling.min_keep)
                ids, logits = ids[kept], logits[kept]
        return ids, logits

    def transformed_row(
        self, row: Array, everything: Ints, history: Sequence[int], *, filters: bool = True
    ) -> tuple[Array, float]:
        """A whole row after `transform`, with -inf for what it cuts, and the row's normaliser."""
        ids, kept = self.transform(row, everything, history, filters=filters)
        if len(ids) == len(row):
            return kept, log_sum(kept)
        changed = np.full_like(row, -np.inf)
        changed[ids] = kept
        return changed, log_sum(kept)

    def adjust(self, row: Array, ids: Ints, history: Sequence[int]) -> Array:
        """A copy of some logits, with the bias and the penalties."""
        logits = row.copy() if len(ids) == len(row) else row.take(ids)
        settings = self.sampling
        if len(self._biased):
            if self._biased.max() >= len(row):
                raise InputError(f"logit_bias names a token outside the {len(row):,} there are")
            places, found = _find(ids, self._biased)
            logits[places] += self._biases[found]
        if settings.has_penalties and settings.penalty_window != 0:
            recent = history[-(settings.penalty_window or 0) :]
            places, _ = _find(ids, np.fromiter(recent, np.intp, len(recent)))
            seen, penalty = logits[places], settings.repetition_penalty
            seen = np.where(np.isinf(seen), seen, seen.clip(-1e30, 1e30))  # or they would overflow
            penalised = np.where(seen < 0, seen * penalty, seen / penalty)
            logits[places] = penalised - settings.presence_penalty
            if settings.frequency_penalty:
                np.subtract.at(logits, places, settings.frequency_penalty)
        return logits


def _find(ids: Ints, tokens: Ints) -> tuple[Ints, Array]:
    """The places in `ids` of those tokens that are there, and which ones those are."""
    places = ids.searchsorted(tokens)
    found = ids.take(places, mode="clip") == tokens
    return places[found], found
