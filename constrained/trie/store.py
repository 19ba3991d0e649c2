"""A trie's contents, as the samplers use them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from constrained.arrays import Array, Ints
from constrained.automaton.result import Overrule, Result, ResultBuilder
from constrained.automaton.state import State
from constrained.errors import TrieError
from constrained.sampling.weights import weights
from constrained.trie.file import Header
from constrained.trie.nodes import END, REASONS, Expansion, Nodes
from constrained.vocabulary.vocabulary import Vocabulary

_UNKNOWN_TEXT = "\ufffd".encode()


@dataclass(eq=False)
class TrieStore:
    """`checked` is a weak reference to the last model that the nodes were checked against."""

    keep: int | None
    nodes: Nodes = field(default_factory=Nodes)
    header: Header = field(default_factory=Header)
    vocabulary: Vocabulary | None = None
    checked: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"checked": None}

    def use(self, vocabulary: Vocabulary) -> None:
        """Take the tokens' text from a vocabulary, for the nodes so far and those to come."""
        header = self.header
        self.vocabulary, header.eos = vocabulary, vocabulary.eos
        if header.pieces is None:
            tokens = set(self.nodes.token[1 : self.nodes.size].tolist())
            header.strips_space = vocabulary.strips_space
            header.pieces = {token: vocabulary.spelling(token) for token in tokens}

    def expand(self, node: int, expansion: Expansion, keep: Ints | None = None) -> None:
        pieces, vocabulary = self.header.pieces, self.vocabulary
        if pieces is not None and not vocabulary:
            raise TrieError("to expand a loaded trie, give Trie.load the vocabulary")

        def spell(tokens: list[int]) -> None:
            if expansion.overrule and expansion.overrule.wanted is not None:
                tokens.append(expansion.overrule.wanted)
            if pieces is not None and vocabulary:
                pieces.update((token, vocabulary.spelling(token)) for token in tokens)

        wanted = (self.keep or len(expansion.ids) + 1) if keep is None else keep
        self.nodes.expand(node, expansion, self.header.eos, wanted, spell)

    def result(self, leaf: int, budgeted: State | None = None) -> Result:
        """The trie knows only certain limits. A `budgeted` first state adds its own verdicts."""
        nodes, pieces, state = self.nodes, self.header.pieces, budgeted
        spelling = (lambda token: pieces.get(token, _UNKNOWN_TEXT)) if pieces else None
        builder = ResultBuilder(spelling, self.header.strips_space, self.header.task.get("tag"))
        path = nodes.path(leaf)
        steps = [0, *path], nodes.token[path].tolist(), nodes.raw_logprob[path].tolist()
        for node, token, logprob in zip(*steps, strict=False):
            overrule = nodes.overrule(node)
            if state:
                if (first := int(nodes.first[node])) >= 0 and state.why_not(first) == "budget":
                    overrule = Overrule("budget")
                state = state.advance(token)
            builder.append(token, logprob, overrule)
        return builder.finish(REASONS[nodes.reason[leaf]] or "stop")

    def found(self) -> tuple[Ints, Array]:
        """The end nodes, and their sentences' log-probabilities after the transforms."""
        nodes = self.nodes
        leaves = (nodes.others[: nodes.size] == END).nonzero()[0]
        return leaves, nodes.along_paths(nodes.logprob)[leaves]

    def draw(self, n: int, random: np.random.Generator) -> list[int]:
        """End nodes, in proportion to their probability."""
        leaves, logprobs = self.found()
        if not len(leaves):
            raise TrieError("the trie holds no whole sentence to replay")
        shares = weights(logprobs)
        return list(random.choice(leaves, n, p=shares / shares.sum()).tolist())
