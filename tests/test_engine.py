import math

import numpy as np
import pytest
from reference import BYTES
from toy import GRAMMAR, LETTERS, Toy, enumerate_sentences, softmax

from constrained import (
    Engine,
    FunctionModel,
    Grammar,
    InputError,
    ModelError,
    Request,
    Sampling,
    beam_search,
    generate,
)


def test_results_carry_the_unmasked_probability():
    model = Toy()
    masses = enumerate_sentences(model, 5, prompt=[1, 2])
    settings = [Sampling(seed=seed) for seed in range(20)]
    results = generate(model, [[1, 2]] * 20, GRAMMAR, max_tokens=5, sampling=settings)
    assert len({result.text for result in results}) > 3
    for result in results:
        assert result.logprob == pytest.approx(math.log(masses[tuple(result.tokens)]))


def test_free_decoding_stops_at_the_budget():
    model, tokens = Toy(BYTES), []
    for _ in range(6):
        tokens.append(int(model.row([104, 105, *tokens]).argmax()))
    (result,) = generate(model, "hi", None, max_tokens=6)
    assert (result.tokens, result.finish_reason) == (tokens, "budget")


def test_forced_tokens_take_no_pass_of_their_own():
    model, grammar = Toy(BYTES), Grammar('start: "hello " ("a" | "b") " world " ("c" | "d")')
    (result,) = generate(model, ["x"], grammar, max_tokens=20)
    assert model.calls == result.passes == 3  # two choices, and the end token's probability
    shares = [softmax(model.row([120, *result.tokens[:i]]))[t] for i, t in enumerate(result.tokens)]
    assert result.logprobs == pytest.approx(np.log(shares))


def requests():
    grammars = GRAMMAR, None, Grammar('start: "c"+')
    return [
        Request([i % 5] * i, grammars[i % 3], max_tokens=3 + i, sampling=Sampling(seed=i), id=i)
        for i in range(12)
    ]


def test_a_request_is_the_same_alone_and_in_any_batch():
    alone = {r.id: next(Engine(Toy()).run([r])).tokens for r in requests()}
    engine, results = Engine(Toy(), batch_size=4, chunk=3), {}
    for request in requests():
        engine.add(request)
        results |= {u.id: u.result.tokens for u in engine.step() if u.result}
    results |= {result.id: result.tokens for result in engine.run()}
    assert results == alone


def test_streams_come_in_whole_characters_and_can_be_cancelled():
    engine = Engine(Toy(BYTES))
    engine.add(Request("a", Grammar("start: /[😀金é]{5}/"), max_tokens=30, id="wide"))
    endless = engine.add(Request("b", Grammar("start: /[ab]{99}/"), max_tokens=100))
    updates = engine.step() + engine.step()
    cancelled = engine.cancel(endless)
    assert (cancelled.finish_reason, len(cancelled.tokens)) == ("cancelled", 2)
    updates = [update for update in [*updates, *engine.stream()] if update.id == "wide"]
    assert [len(update.text) for update in updates[:-1]] == [1] * (len(updates) - 1)
    assert "".join(update.text for update in updates) == updates[-1].result.text
    with pytest.raises(InputError, match="no request"):
        engine.cancel("wide")


def test_one_bad_request_fails_alone():
    def next_logits(prefixes):
        if [3] in prefixes:
            raise KeyError("broken")
        return np.array([[np.nan if p[:1] == [2] else 0.0] * len(LETTERS) for p in prefixes])

    model = FunctionModel(next_logits, LETTERS, context=8)
    prompts = [[0], [2], [3], [99], [1] * 7, [1]]
    with pytest.raises(ModelError, match="NaN") as caught:
        generate(model, prompts, GRAMMAR, max_tokens=4)
    good, _, *bad, last = caught.value.results
    assert good.text == last.text == "ab"
    for result, cause in zip(bad, ["broken", "outside", "context of 8"], strict=True):
        assert result.finish_reason == "error"
        assert cause in str(result.error)


def test_a_sliding_context_keeps_its_first_tokens():
    seen = []

    def next_logits(prefixes):
        seen.extend(prefixes)
        return np.zeros((len(prefixes), len(BYTES)))

    text = "abcdefghijklmnopqrstuvwxyz"
    model, grammar = FunctionModel(next_logits, BYTES, context=10), Grammar(f'start: "{text}"')
    (result,) = generate(model, "012", grammar, max_tokens=30, keep_first=2)
    assert result.text == text
    for i, prefix in enumerate(seen):
        assert len(prefix) <= 10
        assert prefix[:2] == [48, 49]
        assert len(prefix) > 2
        assert ("2" + text[:i]).endswith(bytes(prefix[2:]).decode())


def best_spellings(model, max_tokens, penalty, prompt=()):
    best = {}
    for tokens, mass in enumerate_sentences(model, max_tokens, prompt=prompt).items():
        entry = math.log(mass) / len(tokens) ** penalty, list(tokens)
        best[LETTERS.decode(tokens)] = max(entry, best.get(LETTERS.decode(tokens), entry))
    return [tokens for _, tokens in sorted(best.values(), reverse=True)]


@pytest.mark.parametrize("penalty", [-1, 0, 1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_a_wide_beam_equals_brute_force(seed, penalty):
    model = Toy(seed=seed)
    results = beam_search(model, [], GRAMMAR, width=60, max_tokens=5, length_penalty=penalty)
    assert [result.tokens for result in results] == best_spellings(model, 5, penalty)
    masses = enumerate_sentences(model, 5)
    assert [r.logprob for r in results] == pytest.approx(
        [math.log(masses[tuple(r.tokens)]) for r in results]
    )


def test_a_batch_of_searches_has_a_penalty_each():
    model, options = Toy(), {"width": 60, "max_tokens": 4}
    batch = beam_search(model, [[0], [1, 2]], GRAMMAR, length_penalty=[0, 2], **options)
    expected = [best_spellings(model, 4, 0, [0]), best_spellings(model, 4, 2, [1, 2])]
    assert [[result.tokens for result in results] for results in batch] == expected


@pytest.mark.parametrize("seed", range(10))
def test_a_narrow_beam_always_ends_within_its_budget(seed):
    grammar = Grammar('start: "a" start "b" | "b" start "c" | "c"')
    for result in beam_search(Toy(seed=seed, scale=4), [0], grammar, width=1, max_tokens=9):
        assert grammar.accepts(result.text)
        assert len(result.tokens) <= 9


def test_a_search_stops_once_no_beam_can_win():
    model = Toy()
    short = beam_search(model, [0], GRAMMAR, width=2, max_tokens=500, length_penalty=0)
    assert model.calls < 10
    assert short[0].tokens == best_spellings(model, 6, 0, [0])[0]
