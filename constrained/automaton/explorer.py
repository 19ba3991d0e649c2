"""The one door from immutable states to the caches behind them: it locks and it bounds."""

from __future__ import annotations

from collections.abc import Iterable

from constrained.automaton.branches import Branch
from constrained.automaton.graph import Graph
from constrained.automaton.guard import Guard, GuardedGrammar, Parts
from constrained.automaton.mask import Mask
from constrained.automaton.narrowing import follow
from constrained.automaton.node import Move, Node
from constrained.automaton.vocabulary import Vocabulary
from constrained.errors import GrammarError
from constrained.grammar.grammar import Grammar
from constrained.grammar.reader import Reading, expectation
from constrained.grammar.scanner import BUILDING, trim_states

MAX_FORCED_BYTES = 4096


class Explorer:
    def __init__(self, grammar: Grammar, vocabulary: Vocabulary) -> None:
        self.grammar, self.vocabulary, self.size = grammar, vocabulary, len(vocabulary)
        self.parts = grammar.parts if isinstance(grammar, GuardedGrammar) else Parts()
        self.bitmask_shape, self._calls = ((self.size + 31) // 32,), 0
        with BUILDING:
            self._renew()
            self.eos = self._graph.lexicon.mask(vocabulary.eos)
            if not self.grammar_mask(self.root).count:
                names = ", ".join(map(grammar.spell, self._graph.unspellable()[:8]))
                raise GrammarError(
                    f"the vocabulary cannot spell {names}, and every sentence needs one"
                    if names
                    else "the grammar has no sentence: its terminals cannot follow one another"
                )

    def _renew(self) -> None:
        self._graph = Graph(self.grammar, self.vocabulary, self.parts)
        self._unions: dict[tuple[Mask, ...], Mask] = {}
        self.root, self.numbers = self._graph.root(), self._graph.numbers

    def _current(self) -> Graph:
        """Call under the lock. States of a retired graph go on working, as if cold."""
        self._calls += 1
        if self._calls % 16 == 1:
            trim_states()
            if self._graph.is_full:
                self._graph.retire()
                self._renew()
        return self._graph

    def move(self, node: Node, token: int) -> Move:
        with BUILDING:
            return self._current().move(node, token)

    def grammar_mask(self, node: Node) -> Mask:
        with BUILDING:
            return self._current().explore(node)

    def mask(self, node: Node, guard: Guard, text: bytes, left: int) -> Mask:
        with BUILDING:
            graph = self._current()
            mask = node.mask or graph.explore(node)
            if left < node.need:
                return graph.tight_choices(node, left).select(guard, text)
            if node.choices:
                return node.choices.select(guard, text)
            node.masks[guard.limits] = mask
            return mask

    def union(self, masks: list[Mask]) -> Mask:
        union = self._unions.get(key := tuple(masks))
        if union is None:
            with BUILDING:
                union = self._unions[key] = self._graph.lexicon.union(frozenset(masks))
        return union

    def branches(self, node: Node, allowed: Mask) -> list[Branch]:
        with BUILDING:
            return self._current().branches(node, allowed)

    def least_budget(self) -> int:
        with BUILDING:
            return self._graph.least_budget(self.root)

    def forced_text(self, positions: list[tuple[Node, Guard, bytes]]) -> str:
        forced = bytearray()
        with BUILDING:
            graph = self._current()
            while len(forced) < MAX_FORCED_BYTES:
                options: dict[bytes, list[tuple[Node, Guard, bytes]]] = {}
                for node, guard, text in positions:
                    for data, (events, target, _) in graph.shortest_steps(node):
                        if not isinstance(after := follow(guard, text, events, self.numbers), str):
                            options.setdefault(data, []).append((target, *after))
                        if len(options) > 1:
                            break
                if len(options) != 1 or b"" in options:
                    break
                data, positions = options.popitem()
                forced += data
        return forced.decode(errors="ignore")

    def expectation(self, readings: Iterable[Reading]) -> str:
        with BUILDING:
            return expectation(readings, self.grammar.spell)

    def show(self, token: int) -> str:
        if token in self.vocabulary.eos:
            return "the end token"
        return repr(self.vocabulary.spelling(token).decode(errors="backslashreplace"))
