"""Models small enough to enumerate."""

import math
import zlib
from collections import Counter

import numpy as np
from reference import lark_accepts, vocabulary_of

from constrained import FunctionModel, Grammar

LETTERS = vocabulary_of(["a", "b", "c", "ab", "x"])
TEXT = 'start: "a" "b"? | "b" ("a" | "c")+ | "cab"'
GRAMMAR = Grammar(TEXT)


class Toy(FunctionModel):
    """Its logits are random, and fixed by the prefix. It counts the rows that it is asked for."""

    def __init__(self, vocabulary=LETTERS, seed=0, scale=1.0, **options):
        super().__init__(self._rows, vocabulary, **options)
        self.seed, self.scale, self.calls, self.rows = seed, scale, 0, 0

    def row(self, prefix):
        rng = np.random.default_rng([self.seed, zlib.crc32(repr(list(prefix)).encode())])
        return self.scale * rng.standard_normal(len(self.vocabulary))

    def _rows(self, prefixes):
        self.calls, self.rows = self.calls + 1, self.rows + len(prefixes)
        return np.array([self.row(prefix) for prefix in prefixes])


def softmax(row):
    shares = np.exp(row - row.max())
    return shares / shares.sum()


def enumerate_sentences(model, max_tokens, text=TEXT, prompt=(), transform=softmax):
    """Each token sequence that stock Lark parses, with its probability."""
    accepts, vocabulary, found = lark_accepts(text), model.vocabulary, {}
    verdicts, stack = {}, [((), 1.0)]
    while stack:
        tokens, mass = stack.pop()
        shares, sentence = transform(model.row([*prompt, *tokens])), vocabulary.decode(tokens)
        if sentence not in verdicts:
            verdicts[sentence] = accepts(sentence)
        for token, share in enumerate(shares):
            if token in vocabulary.eos:
                if verdicts[sentence] and share:
                    found[(*tokens, token)] = mass * share
            elif len(tokens) + 1 < max_tokens and share and "x" not in sentence:
                stack.append(((*tokens, token), mass * share))
    return found


def distance(results, masses):
    """Total variation between weighted results and a distribution that is given up to a factor."""
    seen = Counter()
    for result in results:
        seen[tuple(result.tokens)] += result.weight
    ours, theirs = seen.total(), math.fsum(masses.values())
    return sum(abs(seen[y] / ours - masses.get(y, 0) / theirs) for y in {*seen, *masses}) / 2
