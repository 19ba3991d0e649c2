import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from conftest import SINGLE, SPELLED
from reference import advancing, after, on_bytes, random_walk

from constrained import Automaton, BudgetError, Grammar, InputError, TokenRejected, box_grammar
from constrained.boxes.formats import GRAMMARS
from constrained.vocabulary import memory

JSON = Grammar.from_file(GRAMMARS / "json.lark")
# A range, a few ids, all but a few, and about half.
SHAPES = ["start: /[0-9]/", 'start: "yes" | "no"', 'start: /[^"]+/', "start: /[ a-m]+/"]


@pytest.mark.parametrize("text", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_every_form_of_a_mask_agrees(smol_vocabulary, text, dtype):
    automaton = Automaton(Grammar(text), smol_vocabulary)
    state, size = automaton.start(), len(smol_vocabulary)
    allowed = torch.tensor(state.allowed())
    logits = torch.randn(2, size).to(dtype)
    logits[:, 0] = torch.nan
    expected = torch.full_like(logits, -torch.inf)
    expected[:, allowed] = logits[:, allowed]
    row, strided = logits[0].clone(), logits.T.contiguous().T
    state.apply(row)
    automaton.apply([state, state], strided)
    assert torch.equal(row, expected[0])
    assert torch.equal(strided, expected)
    words = np.full((size + 31) // 32, -1, np.int32)
    state.fill_bitmask(words)
    assert [i for i in range(size) if words[i // 32] >> i % 32 & 1] == allowed.tolist()


@pytest.mark.parametrize("text", ["", '{"a": [1', '[{"k": "v', '[[{"a": tr'])
def test_real_masks_equal_token_by_token(smol_vocabulary, smol_tokenizer, text):
    state = after(Automaton(JSON, smol_vocabulary).start(), smol_tokenizer.encode(text))
    assert state.allowed().tolist() == advancing(state, len(smol_vocabulary))


def test_bad_arguments():
    automaton = on_bytes('start: "ab"')
    state = automaton.start()
    with pytest.raises(InputError, match="300 wide but the vocabulary has 257"):
        state.apply(torch.zeros(300))
    with pytest.raises(InputError, match="one row"):
        automaton.apply([state], torch.zeros(2, 257))
    with pytest.raises(InputError, match="floating"):
        state.apply(np.zeros(257, int))
    with pytest.raises(InputError, match="9 int32 words"):
        state.fill_bitmask(np.zeros(9, np.int64))
    for token in -1, 257:
        with pytest.raises(TokenRejected, match="outside"):
            state.advance(token)
    with pytest.raises(TokenRejected, match="'x', cannot follow 'a': expected the rest of 'ab'"):
        after(state, b"ax")
    with pytest.raises(BudgetError, match="it takes 3"):
        automaton.start(2)
    with pytest.raises(ValueError, match="read-only"):
        state.allowed()[0] = 1


def test_states_are_immutable_and_take_any_integer():
    state = on_bytes('start: "a" | "bc"').start()
    assert state.advance(np.int64(97)).is_complete
    assert not state.advance(torch.tensor(98)).is_complete
    assert state.allowed().tolist() == [97, 98]


def test_forced_text_and_drafts(vocabulary):
    state = on_bytes('start: "ab" ("é!" | "è?") "z"?').start()
    assert state.forced_text() == "ab"
    assert after(state, "abé".encode()).forced_text() == "!"
    assert len(state.valid_prefix(b"abx")) == 2
    start = Automaton(box_grammar(labels=["cat"], kinds=["box"]), vocabulary).start()
    assert after(start, vocabulary.encode("<ref>")).forced_text() == "cat</ref><box>"
    assert after(start, vocabulary.encode("<box><999><0>")).forced_text().startswith("<1000>")


def masks_along_a_walk(automaton, seed):
    tokens, _ = random_walk(automaton.start(60), random.Random(seed))
    states = automaton.start(60).valid_prefix(tokens)
    return [state.allowed().tolist() for state in states]


@pytest.mark.parametrize("grammar", [JSON, box_grammar()], ids=["json", "boxes"])
def test_threads_and_full_caches_change_no_mask(monkeypatch, grammar):
    alone = Automaton(grammar, SPELLED)
    expected = [masks_along_a_walk(alone, seed) for seed in range(8)]
    monkeypatch.setattr(memory, "MAX_BYTES", 300_000)
    shared = Automaton(grammar, SPELLED)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda seed: masks_along_a_walk(shared, seed), range(8))) == expected


@pytest.mark.parametrize("grammar", [JSON, box_grammar(labels=["cat"])], ids=["json", "boxes"])
def test_an_automaton_can_be_sent_to_another_process(grammar):
    automaton = Automaton(grammar, SINGLE)
    expected = masks_along_a_walk(automaton, 0)
    copy = pickle.loads(pickle.dumps(automaton))
    assert masks_along_a_walk(copy, 0) == expected
    assert copy.grammar.fingerprint == grammar.fingerprint
