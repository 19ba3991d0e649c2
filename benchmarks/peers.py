"""Each engine behind one interface, with its own tightest loop.

`compile` takes Lark text. `fill` advances through some tokens and writes each step's bitmask.
`steps` does what `fill` does, and returns each step's seconds.
"""

from functools import cache
from time import perf_counter

import glrmask
import llguidance
import llguidance.hf
import llguidance.numpy
import llguidance.torch
import numpy as np
import torch
import xgrammar

from benchmarks.harness import SIZE, race
from constrained import Automaton, Grammar, Vocabulary

PATIENCE = 5  # seconds, after which `steps` gives up on a text
WORDS = (SIZE + 31) // 32


class Ours:
    name = "ours"

    def __init__(self, tokenizer):
        self.vocabulary = Vocabulary.from_tokenizer(tokenizer, size=SIZE)

    def compile(self, grammar):
        return Automaton(Grammar(grammar) if isinstance(grammar, str) else grammar, self.vocabulary)

    def compile_file(self, source):
        path, start = source
        return self.compile(Grammar.from_file(path, start=start))

    def compile_regex(self, pattern):
        return self.compile(Grammar.from_regex(pattern))

    def compile_schema(self, schema):
        return self.compile(Grammar.from_json_schema(schema))

    @staticmethod
    def allows(automaton, tokens):
        state = automaton.start()
        return all(token in state.mask() and (state := state.advance(token)) for token in tokens)

    def fill(self, automaton, tokens, bits):
        state = automaton.start()
        for token in tokens:
            state.fill_bitmask(bits)
            state = state.advance(token)

    def apply(self, automaton, tokens, logits):
        state = automaton.start()
        for token in tokens:
            state.apply(logits)
            state = state.advance(token)

    def steps(self, automaton, tokens, bits):
        state, times = automaton.start(), [perf_counter()]
        for token in tokens:
            state.fill_bitmask(bits)
            state = state.advance(token)
            times.append(perf_counter())
        return np.diff(times)


class Peer:
    """`start` gives the two functions of a step, which fill the bitmask and take a token."""

    def compile_file(self, source):
        path, start = source
        if path.suffix == ".gbnf":
            return self.compile_gbnf(path.read_text())
        return self.compile(path.read_text() + f"\nstart: {start}\n" * (start != "start"))

    def compile_gbnf(self, text):
        return self.compile(llguidance.grammar_from("gbnf", text))

    def compile_regex(self, pattern):
        return self.compile(f"start: /{pattern}/")

    def fill(self, compiled, tokens, bits):
        fill, arguments, take = self.start(compiled, bits)
        for token in tokens:
            fill(*arguments)
            if not take(token):
                raise ValueError(f"{self.name} rejects a valid text")

    def steps(self, compiled, tokens, bits):
        fill, arguments, take = self.start(compiled, bits)
        times = [perf_counter()]
        for token in tokens:
            fill(*arguments)
            if not take(token):
                raise ValueError(f"{self.name} rejects a valid text")
            times.append(perf_counter())
            if times[-1] > times[0] + PATIENCE:
                break
        return np.diff(times)


class Llguidance(Peer):
    name = "llguidance"

    def __init__(self, tokenizer):
        self.tokenizer = llguidance.hf.from_tokenizer(tokenizer, n_vocab=SIZE)

    def compile(self, text):
        matcher = llguidance.LLMatcher(self.tokenizer, text, log_level=0)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    def compile_schema(self, schema):
        return self.compile(llguidance.LLMatcher.grammar_from_json_schema(schema))

    def allows(self, matcher, tokens):
        fill, arguments, take = self.start(matcher.deep_copy(), bits := bitmask())
        for token in tokens:
            fill(*arguments)
            if not (bits[token >> 5] >> (token & 31) & 1 and take(token)):
                return False
        return True

    def start(self, matcher, bits):
        matcher.reset()  # unlike a copy, this keeps what its lexer has learned
        return (
            matcher.unsafe_compute_mask_ptr,
            (bits.ctypes.data, bits.nbytes),
            matcher.consume_token,
        )


class Xgrammar(Peer):
    name, is_lazy = "xgrammar", False

    def __init__(self, tokenizer):
        self.info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=SIZE)
        self.compiler = xgrammar.GrammarCompiler(
            self.info, max_threads=1, enable_dynamic_compilation=self.is_lazy
        )

    def compile(self, text):
        return self.compiler.compile_lark(text)

    def compile_gbnf(self, text):
        return self.compiler.compile_grammar(text)

    def compile_schema(self, schema):
        return self.compiler.compile_json_schema(schema, strict_mode=False)

    def start(self, compiled, bits):
        matcher = xgrammar.GrammarMatcher(compiled)
        return (
            matcher.fill_next_token_bitmask,
            (torch.from_numpy(bits)[None],),
            matcher.accept_token,
        )


class LazyXgrammar(Xgrammar):
    name, is_lazy = "xgrammar lazy", True


class Glrmask(Peer):
    name, strategy = "glrmask", None

    def __init__(self, tokenizer):
        spell = Vocabulary.from_tokenizer(tokenizer, size=SIZE).spelling
        self.vocabulary = glrmask.Vocab.from_id_to_bytes(
            {i: b for i in range(SIZE) if (b := spell(i))}
        )

    def compile(self, text):
        return glrmask.Grammar.from_lark(text).compile(self.vocabulary, mask_strategy=self.strategy)

    def compile_schema(self, schema):
        grammar = glrmask.Grammar.from_json_schema(schema)
        return grammar.compile(self.vocabulary, mask_strategy=self.strategy)

    def start(self, constraint, bits):
        state = constraint.start()
        return state.fill_mask, (bits,), state.commit_token


class LazyGlrmask(Glrmask):
    name, strategy = "glrmask lazy", glrmask.MaskStrategy.FAST_COMPILE


PEERS = Llguidance, Xgrammar, LazyXgrammar, Glrmask, LazyGlrmask
KERNELS = {
    "llguidance's": llguidance.torch.apply_token_bitmask_inplace,
    "llguidance's numpy": lambda logits, bits: llguidance.numpy.apply_token_bitmask_inplace(
        logits.numpy(), bits.numpy()
    ),
    "xgrammar's": xgrammar.apply_token_bitmask_inplace,
    "xgrammar's compiled": lambda logits, bits: xgrammar.apply_token_bitmask_inplace(
        logits, bits, backend="torch_compile"
    ),
}


def bitmask():
    return np.zeros(WORDS, np.int32)


@cache
def logits(rows=1):
    return torch.randn(rows, SIZE)


def best_kernel(automaton, tokens, rows=1):
    """The name and seconds a call of the quickest kernel for a bitmask, on a text's own masks."""
    masks, state = [], automaton.start()
    for token in tokens[: 128 // rows + 8]:
        state.fill_bitmask(bits := bitmask())
        masks.append(torch.from_numpy(np.tile(bits, (rows, 1))))
        state = state.advance(token)

    def timed(kernel):
        kernel(target := logits(rows), masks[0])  # compiles it
        return lambda _: [kernel(target, mask) for mask in masks]

    times = race({name: timed(kernel) for name, kernel in KERNELS.items()}, 3)
    best = min(times, key=times.get)
    return best, times[best] / len(masks)
