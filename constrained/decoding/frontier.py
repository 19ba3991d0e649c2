"""Asks the model about the trie's nodes, for many walks at once."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from constrained.automaton.arrays import NOTHING, Array, Ints
from constrained.automaton.state import State
from constrained.decoding.loop import Task
from constrained.errors import TrieError
from constrained.models.model import Prompt
from constrained.models.prefixes import Query
from constrained.sampling.sampler import Sampler
from constrained.sampling.weights import log_sum, normaliser
from constrained.trie.nodes import UNEXPLORED
from constrained.trie.store import Store

AGREEMENT = 0.02  # nats between a trie's first log-probabilities and its model's
MAX_FORCED = 64


class Options(NamedTuple):
    """A prefix's allowed tokens, their log-probabilities after the transforms, and the raw row."""

    ids: Ints
    logprobs: Array
    logits: Array
    total: float


class _Prefix(NamedTuple):
    tokens: tuple[int, ...]
    state: State


class Frontier:
    """Forbids only what certainly cannot fit: at the last position, all but the end."""

    def __init__(
        self, store: Store, prompt: Prompt, start: State, sampler: Sampler, max_tokens: int
    ) -> None:
        self.store, self._prompt, self._sampler = store, prompt, sampler
        self._root, self._max_tokens = _Prefix((), start.without_budget()), max_tokens
        self._vocabulary = start.vocabulary
        self.forget()

    def forget(self) -> None:
        self.options: dict[int, Options] = {}  # of the nodes in the last pass
        self._recent: dict[int, _Prefix] = {}

    def visit(self, wanted: Collection[int]) -> Task[None]:
        """Expand some nodes, with the forced tokens after them, and note their options."""
        self._recent = {node: self._prefix(node) for node in wanted}
        self.options, asked = {}, []
        for node, prefix in self._recent.items():
            is_new = self.store.nodes.others[node] == UNEXPLORED
            if chain := list(self._chain(prefix, MAX_FORCED if is_new else 1)):
                asked.append((node, chain, Query(self._prompt, chain[-1][0], len(chain))))
            else:
                self.store.expand(node, NOTHING, np.empty(0), np.empty(0), 0, None)
        if asked:
            yield [query for _, _, query in asked]
        for first, chain, query in asked:
            assert query.logits is not None
            at: int | None = first
            for (tokens, allowed), row in zip(chain, query.logits, strict=True):
                if at is not None:
                    options = self.options[at] = self._options(tokens, allowed, row)
                    if self.store.nodes.others[at] == UNEXPLORED:
                        self.store.expand(at, *options, None)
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

    def _chain(self, prefix: _Prefix, most: int) -> Iterator[tuple[tuple[int, ...], Ints]]:
        tokens, state = prefix
        for _ in range(most):
            if not len(allowed := self._allowed(len(tokens), state)):
                return
            yield tokens, allowed
            if len(allowed) > 1 or allowed[0] in self._vocabulary.eos:
                return
            tokens, state = (*tokens, int(allowed[0])), state.advance(int(allowed[0]))

    def _options(self, tokens: tuple[int, ...], allowed: Ints, row: Array) -> Options:
        total = scale = normaliser(row)
        changed = row
        if self._sampler.transforms:
            everything, history = self._vocabulary.all_ids, self._prompt.ids + tokens
            ids, logits = self._sampler.transform(row, everything, history)
            changed, scale = np.full_like(row, -np.inf), log_sum(logits)
            changed[ids] = logits
        return Options(allowed, changed.take(allowed).astype(np.float64) - scale, row, total)

    def check_first_logits(self) -> Task[None]:
        nodes = self.store.nodes
        yield from self.visit([0])
        children, options = nodes.children(0), self.options.get(0)
        if options and len(children):
            places = options.ids.searchsorted(nodes.token[children])
            gap = np.abs(options.logprobs.take(places, mode="clip") - nodes.logprob[children]).max()
            if not gap <= AGREEMENT:
                raise TrieError(
                    f"the trie's first log-probabilities differ from the model's by {gap:.2g}: it "
                    "was built for another model, prompt or transform"
                )

    def check_grammar(self) -> None:
        """Every node must account for just the tokens that are allowed there."""
        nodes, stack = self.store.nodes, [(0, 0, self._root.state)]
        while stack:
            node, depth, state = stack.pop()
            children, allowed = nodes.children(node), self._allowed(depth, state)
            tokens = nodes.token[children]
            count = len(children) + nodes.others[node]
            if count != len(allowed) or not np.isin(tokens, allowed).all():
                raise TrieError(
                    f"after the tokens {nodes.token[nodes.path(node)].tolist()} the trie allows "
                    f"{count} tokens, and this task {len(allowed)} or others: it was built for "
                    "another grammar or budget"
                )
            for child, token in zip(children.tolist(), tokens.tolist(), strict=True):
                if nodes.others[child] >= 0:
                    stack.append((child, depth + 1, state.advance(token)))
