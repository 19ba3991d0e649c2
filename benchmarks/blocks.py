"""One block at a time, on made-up logits."""

import re

import numpy as np
import torch

from benchmarks.harness import SIZE, heading, race, row, tokenizer, versus, versus_heading
from benchmarks.official import Official
from constrained import Automaton, Sampling, Vocabulary, box_grammar, decode_block

torch.set_num_threads(1)
DOCUMENTED = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}


def box_logits(vocabulary, rng, noise):
    """A box whose coordinates are a few units wide, over a floor of noise."""
    special = vocabulary.special
    logits = noise * rng.standard_normal((6, len(vocabulary)), np.float32)
    logits[0, special["<box>"]] = logits[5, special["</box>"]] = 22
    xs, ys = np.sort(rng.integers(1001, size=(2, 2)))
    for slot, centre in enumerate([xs[0], ys[0], xs[1], ys[1]], 1):
        peak = 20 - 0.5 * ((np.arange(1001) - centre) / 3) ** 2
        logits[slot, special["<0>"] : special["<1000>"] + 1] += peak.clip(0)
    return logits


def speed(options):
    """One box block at 152,681 tokens"""
    versus_heading()
    vocabulary = Vocabulary.from_tokenizer(tokenizer(options.tokenizer), size=SIZE)
    rng, history = np.random.default_rng(0), torch.randint(SIZE, (300,))
    start = Automaton(box_grammar(), vocabulary).start(2048)
    state = start.valid_prefix(vocabulary.encode("<ref>cat</ref><box><1><2><3><4></box>"))[-1]
    blocks = [torch.from_numpy(box_logits(vocabulary, rng, 2)) for _ in range(41)]
    official, seen = options.official and Official(options.official, vocabulary), history.tolist()
    for work, settings in (
        ("Greedy", {}),
        ("Sampled as documented", DOCUMENTED),
    ):
        sampling = Sampling(**settings) if settings else None
        contestants = {
            "ours": lambda i, s=sampling: decode_block(state, blocks[i], sampling=s, history=seen)
        }
        if official:
            contestants["official"] = lambda i, s=settings: official.block(
                blocks[i], history, "hybrid", **s
            )
        versus(work, race(contestants, len(blocks)))


def validity(_):
    """100,000 noisy blocks on a vocabulary of 1,265 tokens, half greedy and half sampled"""
    heading("Blocks", "Answers", "Invalid", "Inverted boxes", "Unended")
    tags = ["<ref>", "</ref>", "<box>", "</box>", "<null>", *(f"<{i}>" for i in range(1001))]
    texts = [bytes([i]) for i in range(256)] + [b"None", b"cat"]
    special = {tag: len(texts) + i for i, tag in enumerate(tags)}
    vocabulary = Vocabulary(texts + [None] * 1007, eos=1264, special=special)
    start, rng = Automaton(box_grammar(), vocabulary).start(120), np.random.default_rng(1)
    label, number = r"<ref>((?!</?(ref|box)>).)+</ref>", r"<\d{1,4}>"
    body = rf"((<box>({number}{number}){{1,2}}</box>)+|<box>[Nn]one</box>)"
    sentence = re.compile(f"({label})?{body}({label}{body})*", re.DOTALL)
    blocks = answers = invalid = inverted = unended = 0
    while blocks < 100_000:
        state, tokens, sampling = start, [], Sampling(answers % 2, seed=answers)
        while not state.finish_reason and len(tokens) <= 120:
            logits = box_logits(vocabulary, rng, rng.choice([2, 6, 12]))
            logits[1:5] = logits[1 + rng.permutation(4)]  # so that most boxes are inverted
            block = decode_block(state, logits, mode="fast", sampling=sampling)
            state, tokens, blocks = block.state, tokens + block.tokens, blocks + 1
        text, answers = vocabulary.decode(tokens), answers + 1
        corners = np.array(re.findall("<box>" + r"<(\d+)>" * 4, text), int).reshape(-1, 4)
        invalid += not sentence.fullmatch(text)
        inverted += int((corners[:, 2:] <= corners[:, :2]).any(axis=1).sum())
        unended += len(tokens) > 120 or tokens[-1] != 1264
    row(f"{blocks:,}", f"{answers:,}", invalid, inverted, unended)


MEASURES = speed, validity
