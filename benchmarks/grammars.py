"""Masks for recursive grammars, on the large vocabulary."""

import random
from pathlib import Path
from time import perf_counter

import numpy as np
import torch

from benchmarks.documents import TEXTS
from benchmarks.harness import duration, heading, row, settle, tokenizer
from benchmarks.peers import PATIENCE, PEERS, Ours, best_kernel, bitmask, logits

torch.set_num_threads(1)
TOKENS = 5000


def language(name):
    return (Path(__file__).with_name("languages") / f"{name}.lark").read_text()


def document(words, name, seed, length=TOKENS):
    return words.encode(TEXTS[name](random.Random(seed), 5 * length))[:length]


def steps(engine, compiled, tokens, kernel):
    """Each step's seconds, the masking of the logits included."""
    if isinstance(engine, Ours):
        return engine.steps(compiled, tokens, logits()[0])
    return engine.steps(compiled, tokens, bitmask()) + kernel


def describe(times):
    return " / ".join(map(duration, (times.mean(), np.percentile(times, 99), times.max())))


def speed(options):
    """Recursive grammars: compiling and the first 5,000 tokens, then a step on new documents"""
    heading("Grammar", "Engine", "Cold, in all", "Warm: mean / p99 / worst", "Ours, cold / warm")
    words = tokenizer(options.tokenizer)
    for name in TEXTS:
        text, documents = language(name), [document(words, name, seed) for seed in range(12)]
        _, kernel = best_kernel(Ours(words).compile(text), documents[0])
        for kind in Ours, *PEERS:
            if (name, kind.name) == ("c", "glrmask lazy"):
                continue  # one of its masks took over ten minutes, and a call cannot be stopped
            try:
                cold, warm = _measure(kind, words, text, documents, kernel)
            except (ValueError, RuntimeError) as error:
                row(name, kind.name, str(error).strip().splitlines()[0][:60], "", "")
                continue
            if kind is Ours:
                ours = cold, warm.mean()
            ratios = f"{cold / ours[0]:.2f}x / {warm.mean() / ours[1]:.2f}x" * (kind is not Ours)
            row(name, kind.name, duration(cold), describe(warm), ratios)


def _measure(kind, words, text, documents, kernel):
    colds = []
    for tokens in documents[:3]:  # a new vocabulary each time, so that nothing learned is kept
        engine = kind(words)
        _forget_patterns()
        settle()
        start = perf_counter()
        compiled = engine.compile(text)
        compiling = perf_counter() - start
        times = steps(engine, compiled, tokens, kernel)
        if len(times) < len(tokens):
            raise ValueError(
                f"stopped after {len(times):,} tokens, at {duration(times.mean())} each"
            )
        colds.append(compiling + times.sum())
        if colds[0] > PATIENCE:
            break
    warm = [steps(engine, compiled, tokens, kernel) for tokens in documents[3:]]
    return float(np.median(colds)), np.concatenate(warm[-3:])


def _forget_patterns():
    """Compiled patterns are shared by a whole process, which would flatter a second cold run."""
    from constrained.grammar import charset, scanner, terminal

    terminal.compile_regex.cache_clear()
    charset.alphabet.cache_clear()
    for state in list(scanner._states.values()):
        vars(state).pop("moves", None)
        vars(state).pop("fan", None)


def scaling(options):
    """Time per token as JSON grows, on a new automaton"""
    heading("Document", "1x", "10x")
    words = tokenizer(options.tokenizer)
    ours = Ours(words)
    ours.apply(ours.compile(language("json")), document(words, "json", 0), logits()[0])
    shapes = {
        "5,000 tokens": lambda scale: document(words, "json", 1, TOKENS * scale),
        "500 levels deep": lambda scale: words.encode(
            '[{"a": ' * 250 * scale + "1" + "}]" * 250 * scale
        ),
    }
    for shape, make in shapes.items():
        times = (steps(ours, ours.compile(language("json")), make(n), 0) for n in (1, 10))
        row(shape, *(duration(each.mean()) for each in times))


MEASURES = speed, scaling
