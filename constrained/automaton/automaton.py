"""The public automaton."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from constrained.automaton.explorer import Explorer
from constrained.automaton.guard import GuardedGrammar, Unguarded
from constrained.automaton.logits import Logits, apply_masks
from constrained.automaton.node import UNLIMITED
from constrained.automaton.state import State
from constrained.automaton.vocabulary import Vocabulary
from constrained.errors import BudgetError, InputError, whole_number
from constrained.grammar.grammar import Grammar


class Automaton:
    """A grammar compiled for a vocabulary, lazily. Share one between sequences and threads."""

    def __init__(self, grammar: Grammar, vocabulary: Vocabulary) -> None:
        if not isinstance(grammar, Grammar) or not isinstance(vocabulary, Vocabulary):
            found = f"{type(grammar).__name__} and {type(vocabulary).__name__}"
            raise InputError(f"an automaton needs a Grammar and a Vocabulary, not {found}")
        self.grammar, self.vocabulary = grammar, vocabulary
        self._guard = grammar.guard if isinstance(grammar, GuardedGrammar) else Unguarded()
        self._explorer = Explorer(grammar, vocabulary)

    def __reduce__(self) -> tuple[Any, ...]:
        return Automaton, (self.grammar, self.vocabulary)

    def start(self, max_tokens: int | None = None) -> State:
        """The state before any token. `max_tokens` counts the end token."""
        state = State(self._explorer, self._explorer.root, self._guard, b"", UNLIMITED, None)
        if max_tokens is None:
            return state
        whole_number("max_tokens", max_tokens, 0)
        if budgeted := state.with_budget(int(max_tokens)):
            return budgeted
        raise BudgetError(
            f"max_tokens={max_tokens} is too small: it takes {self._explorer.least_budget()} "
            "to be sure of a whole sentence and its end token"
        )

    def least_budget(self) -> int:
        """The fewest tokens that are sure to hold a sentence and its end token."""
        return self._explorer.least_budget()

    def apply(self, states: Sequence[State], logits: Logits) -> None:
        """Set the forbidden logits to -inf in place, one row for each state."""
        apply_masks([state.mask() for state in states], logits, len(self.vocabulary))


compile_grammar = lru_cache(maxsize=16)(Automaton)
