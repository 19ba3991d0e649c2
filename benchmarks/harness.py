"""Timing, and tables."""

import gc
import json
import os
from functools import cache
from pathlib import Path
from statistics import median
from time import perf_counter

SIZE = 152_681
FIRST_TAG = 151_665  # LocateAnything's own tokens start here
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def seconds(work, *arguments):
    start = perf_counter()
    work(*arguments)
    return perf_counter() - start


def race(contestants, rounds=5):
    """Each one's median seconds. They take turns, so that a slow spell hits all alike."""
    times = {name: [] for name in contestants}
    for number in range(rounds):
        for name, work in contestants.items():
            times[name].append(seconds(work, number))
    return {name: median(values) for name, values in times.items()}


def duration(value):
    unit, scale = ("s", 1) if value >= 1 else ("ms", 1e3) if value >= 1e-3 else ("µs", 1e6)
    return f"{float(f'{value * scale:.3g}'):g} {unit}"


def heading(*names):
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def versus_heading():
    heading("Work", "Ours", "Peers, best first", "Ratio")


def versus(work, times, per=1):
    """A row that holds "ours" against the best of the others."""
    peers = sorted((value, name) for name, value in times.items() if name != "ours")
    listed = ", ".join(f"{name} {duration(value / per)}" for value, name in peers)
    ratio = f"{peers[0][0] / times['ours']:.2f}x" if peers else ""
    row(work, duration(times["ours"] / per), listed, ratio)


def megabytes():
    """This process's resident memory. Linux only."""
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


@cache
def tokenizer(path, spelled=False):
    """With `spelled`, the tags and coordinates have no tokens of their own."""
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    whole = AutoTokenizer.from_pretrained(path)
    if not spelled:
        return whole
    table = json.loads(whole.backend_tokenizer.to_str())
    table["added_tokens"] = [token for token in table["added_tokens"] if token["id"] < FIRST_TAG]
    backend = Tokenizer.from_str(json.dumps(table))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=whole.eos_token)
