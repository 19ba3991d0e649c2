"""Asks the model about the trie's nodes, for many walks at once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from constrained.arrays import NOTHING, Array, Ints
from constrained.automaton.result import Overrule
from constrained.automaton.state import State
from constrained.engine.scheduler import Task
from constrained.models.model import Prompt
from constrained.models.prefixes import Query
from constrained.sampling.sampler import Sampler
from constrained.sampling.weights import normaliser
from constrained.trie.nodes import END, UNEXPLORED, Expansion, reason_code
from constrained.trie.store import TrieStore

MAX_FORCED = 64


class _Prefix(NamedTuple):
    tokens: tuple[int, ...]
    state: State


class Expander:
    """Forbids only what certainly cannot fit: at the last position, all but the end."""

    def __init__(
        self, store: TrieStore, prompt: Prompt, start: State, sampler: Sampler, max_tokens: int
    ) -> None:
        self.store, self._prompt, self._sampler = store, prompt, sampler
        self._root, self._max_tokens = _Prefix((), start.without_budget()), max_tokens
        self._vocabulary = start.vocabulary
        self.forget()

    def forget(self) -> None:
        self.options: dict[int, Expansion] = {}  # of the nodes in the last pass
        self._recent: dict[int, _Prefix] = {}

    def visit(self, wanted: Iterable[int]) -> Task[None]:
        """Expand some nodes, with the forced tokens after them, and note their options."""
        self._recent = {node: self._prefix(node) for node in wanted}
        self.options, asked = {}, []
        for node, prefix in self._recent.items():
            is_new = self.store.nodes.others[node] == UNEXPLORED
            if chain := list(self._chain(prefix, MAX_FORCED if is_new else 1)):
                asked.append((node, chain, Query(self._prompt, chain[-1][0].tokens, len(chain))))
            elif is_new:
                self.store.expand(node, Expansion(NOTHING, np.empty(0), np.empty(0), 0))
        if asked:
            yield [query for _, _, query in asked]
        for first, chain, query in asked:
            assert query.logits is not None
            at: int | None = first
            for (prefix, allowed), row in zip(chain, query.logits, strict=True):
                if at is not None:
                    options = self.options[at] = self._expansion(prefix, allowed, row)
                    if self.store.nodes.others[at] == UNEXPLORED:
                        self.store.expand(at, options)
                    at = self.store.nodes.child(at, allowed[0])

    def _prefix(self, node: int) -> _Prefix:
        nodes, added = self.store.nodes, []
        while node and node not in self._recent:
            added.append(int(nodes.token[node]))
            node = int(nodes.parent[node])
        tokens, state = self._recent.get(node, self._root)
        for token in reversed(added):
            state = state.advance(token)
        return _Prefix((*tokens, *reversed(added)), state)

    def _allowed(self, depth: int, state: State) -> Ints:
        if depth + 1 < self._max_tokens:
            return state.allowed()
        can_end = depth < self._max_tokens and state.is_complete
        return np.array(self._vocabulary.eos) if can_end else NOTHING

    def _chain(self, prefix: _Prefix, most: int) -> Iterator[tuple[_Prefix, Ints]]:
        tokens, state = prefix
        for _ in range(most):
            if not len(allowed := self._allowed(len(tokens), state)):
                return
            yield _Prefix(tokens, state), allowed
            if len(allowed) > 1 or allowed[0] in self._vocabulary.eos:
                return
            tokens, state = (*tokens, int(allowed[0])), state.advance(int(allowed[0]))

    def _expansion(self, prefix: _Prefix, allowed: Ints, row: Array) -> Expansion:
        (tokens, state), total = prefix, normaliser(row)
        changed, scale = row, total
        if self._sampler.transforms:
            everything, history = self._vocabulary.all_ids, self._prompt.ids + tokens
            changed, scale = self._sampler.transformed_row(row, everything, history)
        overrule = state.overrule(row)
        if len(tokens) + 1 == self._max_tokens and state.mask().best(row) not in allowed:
            overrule = Overrule("budget")
        logprobs = changed.take(allowed).astype(np.float64) - scale
        return Expansion(allowed, logprobs, row, total, overrule, self._ending(state))

    def _ending(self, state: State) -> str | None:
        return state.advance(self._vocabulary.eos[0]).finish_reason if state.is_complete else None

    def is_reachable(self, node: int) -> bool:
        tokens = self.store.nodes.token[self.store.nodes.path(node)].tolist()
        return len(self._root.state.valid_prefix(tokens)) == len(tokens)

    def nodes_with_other_masks(self) -> list[int]:
        """The topmost nodes that do not account for just the tokens that are allowed there."""
        nodes, stack, found = self.store.nodes, [(0, 0, self._root.state)], []
        while stack:
            node, depth, state = stack.pop()
            children, allowed = nodes.children(node), self._allowed(depth, state)
            tokens, count = nodes.token[children], len(children) + nodes.others[node]
            # Tokens that the sampling transforms leave no probability are not counted.
            is_short = count < len(allowed) and not self._sampler.transforms
            if is_short or count > len(allowed) or not np.isin(tokens, allowed).all():
                found.append(node)
                continue
            for child, token in zip(children.tolist(), tokens.tolist(), strict=True):
                if nodes.others[child] >= 0:
                    stack.append((child, depth + 1, state.advance(token)))
                elif nodes.others[child] == END:
                    nodes.reason[child] = reason_code(self._ending(state))
        return found
