"""Bitmasks for a warm JSON grammar, and for patterns that are known to be hard."""

import re
from functools import partial
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from string import ascii_lowercase

from benchmarks.cold import requests
from benchmarks.harness import duration, heading, race, row, tokenizer, versus, versus_heading
from benchmarks.peers import PEERS, Llguidance, Ours, bitmask
from benchmarks.schemas import half

JSON = Path(__file__).with_name("languages") / "json.lark"
PROSE = " ".join(re.findall("[A-Za-z]+", topics["objects"]))
PALINDROME = " | ".join(f'"{c}" p "{c}" | "{c}" | "{c}" "{c}"' for c in ascii_lowercase)
CHAIN = "".join(f'r{i}: "a" r{i + 1} | "b"\n' for i in range(500))
PATTERNS = {
    "[^']+": PROSE[:500],
    "[^']{1,500}": PROSE[:500],
    "((?!foo|bar|baz).){1,900}": re.sub("foo|ba[rz]", "", PROSE[:800]),
    r"(\w{1,20} ?){1,100}": " ".join(PROSE.split()[:90]),
    r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[@$!%*?&]).{8,20}": "Passw0rd!abc",
}
GRAMMARS = {
    "Palindromes": (f"start: p\np: {PALINDROME}", "neveroddoreven"),
    "Nested emphasis": ('start: x+\nx: "*" x+ "*" | "_" x+ "_" | /./', "a *b _c_* **d** " * 9),
    "A chain of 500 rules": (f'start: r0\n{CHAIN}r500: "b"', "a" * 300 + "b"),
}


def warm(options):
    """One JSON grammar on MaskBench's instances, a bitmask"""
    if not options.maskbench:
        return print("Skipped: it needs --maskbench.")
    versus_heading()
    words, bits = tokenizer(options.tokenizer, spelled=True), bitmask()
    texts = [tokens for _, _, [tokens] in islice(half(options.maskbench, 1, words), 1200)]
    engines = [kind(words) for kind in (Ours, *PEERS)]
    compiled = {engine: engine.compile(JSON.read_text()) for engine in engines}

    def fill(engine, batch, _):
        for tokens in batch:
            engine.fill(compiled[engine], tokens, bits)

    for start, stop in (0, 20), (20, 200), (200, 1000), (1000, 1200):
        batch = texts[start:stop]
        times = race({engine.name: partial(fill, engine, batch) for engine in engines}, 1)
        versus(f"Documents {start + 1:,} to {stop:,}", times, sum(map(len, batch)))


def hard(options):
    """Hard patterns and grammars, compiled and run once"""
    heading("Grammar", "Tokens", "In all", "Worst step", "llguidance, in all")
    encode = tokenizer(options.tokenizer, spelled=True).encode
    jobs = {f"`{p}`": ("compile_regex", p, [encode(text)]) for p, text in PATTERNS.items()}
    jobs |= {name: ("compile", g, [encode(text)]) for name, (g, text) in GRAMMARS.items()}
    runs = (requests(kind, options.tokenizer, jobs.values(), 20) for kind in (Ours, Llguidance))
    for name, ours, theirs in zip(jobs, *runs, strict=True):
        times = (duration(t) for t in (ours.seconds, ours.steps.max()))
        is_whole = theirs and len(theirs.steps) == len(ours.steps)
        peer = duration(theirs.seconds) if is_whole else "refuses or gives up"
        row(name.replace("|", r"\|"), len(ours.steps), *times, peer)


MEASURES = warm, hard
