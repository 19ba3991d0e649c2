"""A trie's contents, as the samplers use them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from constrained.automaton.arrays import Array, Ints
from constrained.automaton.result import Result
from constrained.automaton.vocabulary import Vocabulary
from constrained.errors import TrieError
from constrained.sampling.weights import weights
from constrained.trie.file import Header
from constrained.trie.nodes import END, Nodes


@dataclass(eq=False)
class Store:
    """`checked` is a weak reference to the last model that the nodes were checked against."""

    keep: int | None
    nodes: Nodes = field(default_factory=Nodes)
    header: Header = field(default_factory=Header)
    vocabulary: Vocabulary | None = None
    checked: Any = None

    def use(self, vocabulary: Vocabulary) -> None:
        """Take the tokens' text from a vocabulary, for the nodes so far and those to come."""
        header = self.header
        self.vocabulary, header.eos = vocabulary, vocabulary.eos
        if header.pieces is None:
            tokens = set(self.nodes.token[1 : self.nodes.size].tolist())
            header.pieces = {token: vocabulary.spelling(token) for token in tokens}
            header.strips_space = vocabulary.strips_space

    def expand(
        self, node: int, ids: Ints, logprobs: Array, logits: Array, total: float, keep: Ints | None
    ) -> None:
        nodes, pieces, first = self.nodes, self.header.pieces, self.nodes.size
        if pieces is not None and not self.vocabulary:
            raise TrieError("to expand a loaded trie, give Trie.load the vocabulary")
        wanted = (self.keep or len(ids) + 1) if keep is None else keep
        nodes.expand(node, ids, logprobs, logits, total, self.header.eos, wanted)
        if pieces is not None and self.vocabulary:
            spell = self.vocabulary.spelling
            pieces.update((t, spell(t)) for t in nodes.token[first : nodes.size].tolist())

    def result(self, leaf: int) -> Result:
        path, header = self.nodes.path(leaf), self.header
        tokens = self.nodes.token[path].tolist()
        pieces = [header.pieces[token] for token in tokens] if header.pieces else []
        if header.strips_space:
            pieces[0] = pieces[0].removeprefix(b" ")
        return Result(tokens, pieces, "stop", {}, self.nodes.raw_logprob[path].tolist())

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
