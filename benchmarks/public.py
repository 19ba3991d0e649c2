"""Public grammars, which are kept outside the project.

The index is a JSON list of {"name", "file", "start", "samples"}, with files relative to it.
"""

import json
import random
from time import perf_counter

import lark

from benchmarks.harness import SIZE, duration, heading, row, settle, tokenizer
from constrained import Automaton, Grammar, GrammarError, Vocabulary

WALKS, BUDGET = 5, 60


def spellings(text, words, vocabulary, rng):
    """The tokenizer's own, byte by byte, longest first, and cut at random places."""
    cuts = [0, *sorted(rng.sample(range(len(text)), len(text) // 4)), len(text)]
    single = {data[0]: i for i, data in enumerate(vocabulary.tokens) if data and len(data) == 1}
    yield words.encode(text)
    yield [single[byte] for byte in text.encode()]
    yield vocabulary.encode(text)
    yield [t for i, j in zip(cuts, cuts[1:], strict=False) for t in words.encode(text[i:j])]  # noqa: RUF007


def follow(automaton, tokens, times):
    state = automaton.start()
    for token in [*tokens, automaton.vocabulary.eos[0]]:
        start = perf_counter()
        if token not in state.mask():
            return False
        state = state.advance(token)
        times.append(perf_counter() - start)
    return True


def walk(automaton, rng, times):
    """Short tokens are favoured, or a walk would spend its whole budget inside one name."""
    budget = next(n for n in range(BUDGET, 10 * BUDGET, BUDGET) if automaton.start().with_budget(n))
    state, tokens, spelling = automaton.start(budget), [], automaton.vocabulary.spelling
    while not state.finish_reason:
        start = perf_counter()
        allowed = state.allowed()
        times.append(perf_counter() - start)
        short = allowed[allowed < 256] if rng.random() < 0.7 else []
        pool = short if len(short) else allowed
        tokens.append(int(pool[rng.randrange(len(pool))]))
        state = state.advance(tokens[-1])
    return b"".join(map(spelling, tokens)).decode()


def parses(parser, text):
    try:
        parser.parse(text)
    except lark.UnexpectedInput:
        return False
    return True


def table(options):
    """Public grammars"""
    if not options.grammars:
        print("Skipped: it needs --grammars.")
        return
    heading("Grammar", "First mask", "Samples accepted", "Walks that Lark parses", "Worst step")
    words = tokenizer(options.tokenizer, spelled=True)
    for entry in json.loads(options.grammars.read_text()):
        vocabulary, rng = Vocabulary.from_tokenizer(words, size=SIZE), random.Random(0)
        path, times = options.grammars.parent / entry["file"], []
        settle()
        start = perf_counter()
        try:
            automaton = Automaton(Grammar.from_file(path, start=entry["start"]), vocabulary)
        except GrammarError as error:
            row(
                entry["name"],
                "refused: " + str(error).splitlines()[0].split(": ", 2)[2],
                "",
                "",
                "",
            )
            continue
        first = perf_counter() - start
        accepted = [
            follow(automaton, tokens, times)
            for text in entry["samples"]
            for tokens in spellings(text, words, vocabulary, rng)
        ]
        settings = {"start": entry["start"], "lexer": "dynamic_complete", "ambiguity": "forest"}
        parser = lark.Lark.open(str(path), **settings)
        parsed = [parses(parser, walk(automaton, rng, times)) for _ in range(WALKS)]
        counts = (f"{sum(each)} of {len(each)}" for each in (accepted, parsed))
        row(entry["name"], duration(first), *counts, duration(max(times)))


MEASURES = (table,)
