"""Slow and obvious references: stock Lark, and enumeration."""

from itertools import product

import lark

from constrained import Automaton, Grammar, TokenRejected, Vocabulary


def lark_accepts(text, lexer="dynamic_complete", **options):
    parser = lark.Lark(text, lexer=lexer, ambiguity="forest", **options)

    def accepts(sentence):
        try:
            parser.parse(sentence)
        except lark.UnexpectedInput:
            return False
        except RuntimeError as error:  # Lark found the sentence twice, and gave up on its tree
            return "multiple start symbol" in str(error)
        return True

    return accepts


def strings(alphabet, longest):
    return ["".join(s) for n in range(longest + 1) for s in product(alphabet, repeat=n)]


def vocabulary_of(texts, special=(), **options):
    """The end token comes last."""
    tokens = [text.encode() if isinstance(text, str) else text for text in texts]
    ids = {text: len(tokens) + i for i, text in enumerate(special)}
    eos = len(tokens) + len(ids)
    return Vocabulary([*tokens, *[None] * (len(ids) + 1)], eos=eos, special=ids, **options)


BYTES = vocabulary_of([bytes([i]) for i in range(256)])


def after(state, tokens):
    for token in tokens:
        state = state.advance(token)
    return state


def takes(automaton, tokens):
    """Whether the tokens make a sentence. On the way, masks and `advance` must agree."""
    state = automaton.start()
    for token in [*tokens, automaton.vocabulary.eos[0]]:
        is_allowed = token in state.mask()
        try:
            state = state.advance(token)
        except TokenRejected:
            assert not is_allowed
            return False
        assert is_allowed
    return True


def on_bytes(text, **options):
    return Automaton(Grammar(text, **options), BYTES)


def advancing(state, size):
    """The tokens that `advance` takes, tried one by one."""
    return [token for token in range(size) if state.valid_prefix([token])]


def sentences(state, longest):
    """Every token sequence that ends within `longest` tokens."""
    if state.finish_reason:
        return [()]
    return [
        (token, *rest)
        for token in (state.allowed().tolist() if longest else ())
        for rest in sentences(state.advance(token), longest - 1)
    ]


def random_walk(state, rng):
    tokens = []
    while not state.finish_reason:
        tokens.append(int(rng.choice(state.allowed())))
        state = state.advance(tokens[-1])
    return tokens, state
