"""One call of `sample`: its settings, its samples so far, and what they cost."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import NoReturn

from constrained.automaton.result import Result
from constrained.automaton.state import State
from constrained.errors import SamplingError
from constrained.faithful.proposal import Proposal
from constrained.progress import Progress
from constrained.trie.trie import Trie


class Samples(list[Result]):
    """The results, with what they cost. `log_mass` is smc's estimate of the grammar's mass."""

    attempts = accepted = 0
    passes = model_rows = 0  # forward passes, and rows of logits in them
    log_mass: float | None = None

    def __init__(self, trie: Trie) -> None:
        self.trie = trie

    @property
    def acceptance(self) -> float:
        return self.accepted / self.attempts if self.attempts else 1.0

    @property
    def mass(self) -> float | None:
        return None if self.log_mass is None else math.exp(self.log_mass)


@dataclass
class Run:
    method: str
    n: int
    start: State
    proposal: Proposal
    samples: Samples
    batch_size: int
    max_attempts: int
    steps: int
    distinct: bool
    progress: Progress
    _known: dict[int, Result] = field(default_factory=dict)

    def result(self, leaf: int) -> Result:
        if leaf not in self._known:
            budgeted = self.start if self.method == "masked" else None
            self._known[leaf] = self.samples.trie.store.result(leaf, budgeted)
        return self._known[leaf].copy()

    def weighted(self, leaf: int, weight: float) -> Result:
        return replace(self.result(leaf), weight=weight)

    @property
    def is_trie_full(self) -> bool:
        return len(self.samples.trie) > self.samples.trie.max_nodes

    def make_room(self) -> None:
        """Evicting raises bounds, so call this only with no walk under way."""
        if self.is_trie_full:
            self.samples.trie.evict()
            self.proposal.forget()
            self._known.clear()

    def fail_empty(self) -> NoReturn:
        raise SamplingError(
            "no sentence that fits max_tokens has any probability under this model and these "
            "sampling settings; here top-k, top-p and the like act before the mask"
        )

    def fail_slow(self) -> NoReturn:
        samples = self.samples
        others = [f'method="{m}"' for m in ("exact", "asap", "smc", "mcmc") if m != self.method]
        raise SamplingError(
            f"{self.method} sampling has {len(samples)} of {self.n} samples after "
            f"{samples.attempts:,} attempts, an acceptance rate of {samples.acceptance:.2%}. "
            f"Raise max_attempts or max_tokens, or try {', '.join(others)}. The samples so far are "
            "this error's `results`, and `results.trie` keeps what was learned"
        )
