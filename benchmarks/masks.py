"""Masks for the box language. Ours has geometry and runaway stops on; no peer can state them."""

import json
import random
from functools import partial
from itertools import product

import torch
import xgrammar
import xgrammar.contrib.hf

from benchmarks.documents import box_answer, phrase
from benchmarks.harness import (
    SIZE,
    duration,
    heading,
    megabytes,
    race,
    row,
    seconds,
    tokenizer,
    versus,
    versus_heading,
)
from benchmarks.peers import PEERS, Llguidance, Ours, Xgrammar, best_kernel, bitmask, logits
from constrained import LogitsProcessor, Vocabulary, box_grammar

torch.set_num_threads(1)
ROUNDS = 7
SPELLINGS = {"single tokens": False, "spelled": True}
PLAIN = """
start: (body | group) group*
group: "<ref>" LABEL "</ref>" body
body: element+ | "<box>" ("None" | "none") "</box>"
element: "<box>" NUMBER NUMBER (NUMBER NUMBER)? "</box>"
"""
NUMBER = "/<(1000|[1-9][0-9]{0,2}|0)>/"


def grammar_for(engine, is_spelled, labels=None):
    if isinstance(engine, Ours):
        return box_grammar(labels=labels)
    words = " | ".join(json.dumps(label, ensure_ascii=False) for label in labels or ())
    text = f"{PLAIN}LABEL: {words or '/[^<]+/'}\n"
    if is_spelled or not isinstance(engine, Llguidance):
        return f"{text}NUMBER: {NUMBER}\n"
    for tag in "<ref>", "</ref>", "<box>", "</box>":  # it takes added tokens by name only
        text = text.replace(f'"{tag}"', tag)
    return text.replace("NUMBER", "number") + "number: <[151677-152677]>\n"


def answers(words, rng, count, boxes=20):
    return [words.encode(box_answer(rng, boxes)) for _ in range(count)]


def warm(options):
    """Box masks, warm, per token"""
    versus_heading()
    for earlier, (spelling, is_spelled) in product((16, 200), SPELLINGS.items()):
        words, rng = tokenizer(options.tokenizer, is_spelled), random.Random(0)
        spelling = f"{spelling}, after {earlier} answers"
        engines = {kind.name: kind(words) for kind in (Ours, *PEERS)}
        compiled = {n: e.compile(grammar_for(e, is_spelled)) for n, e in engines.items()}
        ours, automaton, bits = engines["ours"], compiled["ours"], bitmask()
        for tokens in answers(words, rng, earlier):
            for name, engine in engines.items():
                engine.fill(compiled[name], tokens, bits)
        fresh = [answers(words, rng, earlier // 10) for _ in range(ROUNDS)]
        length = sum(len(tokens) for batch in fresh for tokens in batch) / ROUNDS

        def over(step, grammar, target, number, fresh=fresh):
            for tokens in fresh[number]:
                step(grammar, tokens, target)

        work = {name: partial(over, e.fill, compiled[name], bits) for name, e in engines.items()}
        fills = race(work, ROUNDS)
        versus(f"Advance and fill a bitmask, {spelling}", fills, length)
        fresh[:] = [answers(words, rng, earlier // 10) for _ in range(ROUNDS)]
        applied = race({"ours": partial(over, ours.apply, automaton, logits()[0])}, ROUNDS)
        best = min(fills.keys() - {"ours"}, key=fills.get)
        kernel, cost = best_kernel(automaton, fresh[0][0])
        applied[f"{best} with {kernel} kernel"] = fills[best] + cost * length
        versus(f"Advance and mask one row, {spelling}", applied, length)
        if earlier < 200:
            continue

        batch, rows = answers(words, rng, 64), logits(64)
        columns = list(zip(*batch, strict=False))[:100]

        def together(_, automaton=automaton, columns=columns, rows=rows):
            states = [automaton.start()] * 64
            for tokens in columns:
                automaton.apply(states, rows)
                states = [state.advance(t) for state, t in zip(states, tokens, strict=True)]

        def plain(_, rows=rows):
            for _ in range(100):
                rows.fill_(-torch.inf)

        times = race({"ours": together, "a plain fill": plain})
        kernel, cost = best_kernel(automaton, batch[0], 64)
        peer = {f"{best} with {kernel} kernel": 100 * (64 * fills[best] / length + cost)}
        versus(f"The same for 64 rows, {spelling}", peer | {"ours": times["ours"]}, 100)
        versus(f"64 rows against the floor, {spelling}", times, 100)


def cold(options):
    """Box masks, cold"""
    versus_heading()
    for spelling, is_spelled in SPELLINGS.items():
        words, rng = tokenizer(options.tokenizer, is_spelled), random.Random(1)
        engines = {kind.name: kind(words) for kind in (Ours, *PEERS)}
        sets = [sorted({phrase(rng) for _ in range(5)}) for _ in range(31)]
        texts = [words.encode(box_answer(rng, 20, labels)) for labels in sets]
        kernel, cost = best_kernel(Ours(words).compile(box_grammar()), texts[0])

        def job(engine, number, is_spelled=is_spelled, sets=sets, texts=texts):
            compiled = engine.compile(grammar_for(engine, is_spelled, sets[number]))
            if isinstance(engine, Ours):
                engine.apply(compiled, texts[number], logits()[0])
            else:
                engine.fill(compiled, texts[number], bitmask())

        times = race({name: partial(job, e) for name, e in engines.items()}, len(sets))
        extra = cost * sum(map(len, texts)) / len(texts)
        times = {name: value + extra * (name != "ours") for name, value in times.items()}
        versus(f"A new label set and 20 boxes, {spelling}; peers with {kernel} kernel", times)
    words = tokenizer(options.tokenizer)
    builders = {
        "ours": lambda _: Vocabulary.from_tokenizer(words, size=SIZE),
        "xgrammar": lambda _: xgrammar.TokenizerInfo.from_huggingface(words, vocab_size=SIZE),
    }
    versus("Building the vocabulary", race(builders))


def processor(options):
    """LogitsProcessor, per step"""
    versus_heading()
    words, rng = tokenizer(options.tokenizer), random.Random(2)
    theirs = Xgrammar(words)
    compiled = theirs.compile(grammar_for(theirs, False))
    ours = LogitsProcessor(Ours(words).compile(box_grammar()))
    for length in 100, 8000:
        texts = [[1] * 20 + tokens[:length] for tokens in answers(words, rng, 3, 1400)]
        scores = torch.randn(64, 1, SIZE)  # a model's are new each step, so none is in the cache
        times = {"ours": [], "xgrammar": []}
        for ids in torch.tensor(texts)[:, None]:
            rival = xgrammar.contrib.hf.LogitsProcessor(compiled)
            for name, call in ("ours", ours), ("xgrammar", rival):
                for i in range(20, 20 + length):
                    given = scores[i % 64].clone()
                    given[0, ids[0, i]] = 9  # the model's first choice is valid, as it mostly is
                    if i >= length - 80:
                        times[name].append(seconds(call, ids[:, :i], given))
                    else:
                        call(ids[:, :i], given)
        means = {name: sum(values) / len(values) for name, values in times.items()}
        versus(f"The last 100 steps of {length:,}", means)


def memory(options):
    """Memory above the tokenizer, in MB, with a new label set for each tenth answer"""
    heading("Coordinates", *(f"{n},000 steps" for n in (250, 500, 750, "1,000")), "Per step")
    for spelling, is_spelled in SPELLINGS.items():
        words, rng = tokenizer(options.tokenizer, is_spelled), random.Random(3)
        words.encode("warm")
        base, ours, readings, steps, spent = megabytes(), Ours(words), [], 0, 0
        free = ours.compile(box_grammar())
        while steps < 1_000_000:
            labels = [phrase(rng) for _ in range(5)] if rng.random() < 0.1 else None
            tokens = words.encode(box_answer(rng, 20, labels))
            automaton = ours.compile(box_grammar(labels=labels)) if labels else free
            spent += seconds(ours.apply, automaton, tokens, logits()[0])
            if (steps := steps + len(tokens)) // 250_000 > len(readings):
                readings.append(round(megabytes() - base))
        row(spelling, *readings, duration(spent / steps))


MEASURES = memory, warm, cold, processor
