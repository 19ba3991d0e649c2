import random

import numpy as np
import pytest
import tiktoken
from reference import after, random_walk, takes, vocabulary_of
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer

from constrained import Automaton, Grammar, GrammarError, InputError, TokenRejected, Vocabulary


def start(text, vocabulary, max_tokens=None):
    return Automaton(Grammar(text), vocabulary).start(max_tokens)


def llama_like():
    pieces = ["<unk>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), "▁", "▁yes", "yes", "y", "▁▁"]
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.add_special_tokens(["<unk>", "</s>"])
    tokenizer.add_tokens(["<loc0001>", "   "])
    return tokenizer


def test_padding_columns_are_never_chosen(smol_tokenizer):
    vocabulary = Vocabulary.from_tokenizer(smol_tokenizer, size=49_200)
    logits = np.arange(49_200, dtype=np.float32)
    start("start: /.+/s", vocabulary).apply(logits)
    assert logits.argmax() < 49_152


def test_added_tokens_are_not_text(smol_vocabulary):
    assert len(smol_vocabulary.special) == 17
    assert start('start: /[^"]+/', smol_vocabulary).allowed().min() == 17


def test_two_end_tokens():
    state = start('start: /"[^"]*"/', Vocabulary([b'"', b"</s>", None], eos=[1, 2]))
    assert state.advance(0).allowed().tolist() == [0]
    assert after(state, [0, 0]).allowed().tolist() == [1, 2]


def test_odd_tokens():
    vocabulary = vocabulary_of(["\ufffd", "a" * 300, b"", None, "a"])
    for text in 'start: ("a" | "\ufffd")+', "start: /.+/":
        assert start(text, vocabulary).allowed().tolist() == [0, 1, 4]
    with pytest.raises(TokenRejected):
        start("start: /.+/", vocabulary).advance(2)


def test_special_tokens_are_atomic():
    vocabulary = vocabulary_of(list("<>12[]x"), special=["<1>", "[x]"])
    tags = Automaton(Grammar("start: /<[12]+>/"), vocabulary)
    assert takes(tags, [7])
    assert not takes(tags, [0, 2, 1])
    assert takes(tags, [0, 2, 2, 1])
    assert start('start: "[x]"', vocabulary).allowed().tolist() == [8]
    assert start("start: /.+/", vocabulary).allowed().tolist() == list(range(7))


def test_what_cannot_be_spelled_is_masked_early_or_named():
    vocabulary = vocabulary_of(["yes", "no", "n", "é"])
    assert start('start: "yes" | "no" "{" | "n" "é"', vocabulary).allowed().tolist() == [0, 2]
    with pytest.raises(GrammarError, match="cannot spell '{'"):
        start('start: "yes" "{"', vocabulary)


def test_sentencepiece_drops_the_first_space():
    tokenizer = llama_like()
    vocabulary = Vocabulary.from_tokenizer(tokenizer, eos=1)
    allowed = {tokenizer.id_to_token(i) for i in start('start: "yes"', vocabulary).allowed()}
    assert allowed == {"▁", "<0x20>", "▁yes", "yes", "y", "<0x79>"}
    assert not takes(Automaton(Grammar('start: " yes"'), vocabulary), [259])
    assert takes(Automaton(Grammar('start: " yes"'), vocabulary), [258, 259])
    assert start('start: "é"', vocabulary).advance(2 + 0xC3).allowed().tolist() == [2 + 0xA9]
    assert "<loc0001>" in vocabulary.special
    assert vocabulary.tokens[tokenizer.token_to_id("   ")] == b"   "


def tiktoken_like():
    ranks = {bytes([i]): i for i in range(256)} | {b"ab": 256, "é".encode(): 257}
    ends = {"<|endoftext|>": 260}
    return tiktoken.Encoding("toy", pat_str=".", mergeable_ranks=ranks, special_tokens=ends)


@pytest.mark.parametrize("name", ["gpt2", "t5-small", "llama", "tiktoken"])
def test_decoding_gives_the_text_that_was_checked(name):
    made = {"llama": llama_like, "tiktoken": tiktoken_like}.get(name)
    tokenizer = made() if made else AutoTokenizer.from_pretrained(name)
    vocabulary = Vocabulary.from_tokenizer(tokenizer, eos=1 if name == "llama" else None)
    options = {} if made else {"clean_up_tokenization_spaces": False}
    grammar, rng = Grammar('start: /[^"]{1,30}/ "é" /[a-z .]+/'), random.Random(0)
    automaton = Automaton(grammar, vocabulary)
    for _ in range(12):
        tokens, _ = random_walk(automaton.start(12), rng)
        text = tokenizer.decode(tokens[:-1], **options)
        assert text == vocabulary.decode(tokens)
        assert grammar.accepts(text)


def test_t5_has_no_brace():
    vocabulary = Vocabulary.from_tokenizer(AutoTokenizer.from_pretrained("t5-small"))
    with pytest.raises(GrammarError, match="cannot spell '{'"):
        start('start: "a" "{"', vocabulary)


def test_a_lossy_tokenizer_is_refused():
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "##a": 2}, unk_token="[UNK]"))
    tokenizer.decoder = decoders.WordPiece()
    with pytest.raises(InputError, match="lossy"):
        Vocabulary.from_tokenizer(tokenizer, eos=0)


def test_bad_vocabularies():
    with pytest.raises(InputError, match="bytes or None"):
        Vocabulary(["a"], eos=0)
    with pytest.raises(InputError, match="outside"):
        Vocabulary([b"a"], eos=1)
    with pytest.raises(InputError, match="end token"):
        Vocabulary([b"a"], eos=[])
