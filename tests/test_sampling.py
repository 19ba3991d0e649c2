import math

import numpy as np
import pytest
import torch
import transformers
from toy import softmax

from constrained import InputError, ModelError, Sampling
from constrained.sampling import filters
from constrained.sampling.sampler import Sampler
from constrained.sampling.weights import draw, largest

SIZE = 9000
ALL = np.arange(SIZE)
HISTORY = [5, 7, 7, 900, 5, 7]


def row_of(seed, scale=3):
    return (np.random.default_rng(seed).standard_normal(SIZE) * scale).astype(np.float32)


def distribution(row, allowed=ALL, **settings):
    ids, logits = Sampler(Sampling(**settings)).transform(row, allowed, HISTORY)
    shares = np.zeros(len(row))
    shares[ids] = softmax(logits.astype(float))
    return shares


THEIRS = {
    "repetition_penalty": lambda v, keep: transformers.RepetitionPenaltyLogitsProcessor(v),
    "temperature": lambda v, keep: transformers.TemperatureLogitsWarper(v),
    "top_k": lambda v, keep: transformers.TopKLogitsWarper(v, min_tokens_to_keep=keep),
    "top_p": lambda v, keep: transformers.TopPLogitsWarper(v, min_tokens_to_keep=keep),
    "min_p": lambda v, keep: transformers.MinPLogitsWarper(v, min_tokens_to_keep=keep),
    "typical_p": lambda v, keep: transformers.TypicalLogitsWarper(v, min_tokens_to_keep=keep),
}


@pytest.mark.parametrize("keep", [1, 30])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.5},
        {"top_k": 7},
        {"top_p": 0.6},
        {"top_p": 0.0},
        {"min_p": 0.2},
        {"typical_p": 0.4},
        {"repetition_penalty": 1.7},
        dict(zip(THEIRS, (1.3, 1.5, 500, 0.9, 0.01, 0.8), strict=True)),
    ],
    ids=str,
)
def test_steps_and_their_order_equal_transformers(settings, keep):
    for seed, allowed in enumerate([ALL, ALL[::3], ALL[:40]]):
        row = row_of(seed)
        scores = torch.full((1, SIZE), -torch.inf)
        scores[0, allowed] = torch.from_numpy(row[allowed])
        for name, value in settings.items():
            scores = THEIRS[name](value, keep)(torch.tensor([HISTORY]), scores)
        ours = distribution(row, allowed, min_keep=keep, **settings)
        np.testing.assert_allclose(ours, softmax(scores[0].double().numpy()), rtol=1e-4)


def test_penalties_and_bias_follow_their_definitions():
    row = row_of(0)
    expected = row.astype(float)
    expected[[5, 7]] -= [0.25 + 0.5, 0.25 + 0.5]
    expected[900] -= 0.25 + 0.5
    expected[7] -= 0.5
    expected[[3, 4]] += [2, -np.inf]
    settings = {"presence_penalty": 0.25, "frequency_penalty": 0.5, "penalty_window": 4}
    ours = distribution(row, logit_bias={3: 2, 4: -math.inf}, **settings)
    np.testing.assert_allclose(ours, softmax(expected), rtol=1e-4)


@pytest.mark.parametrize("mass", [0.3, 0.9, 0.99])
def test_tail_free_follows_its_definition(mass):
    row = row_of(1)[:200]
    shares = sorted(softmax(row.astype(float)), reverse=True)
    bends = [abs(a - 2 * b + c) for a, b, c in zip(shares, shares[1:], shares[2:], strict=False)]
    count = next(i for i in range(1, 200) if sum(bends[: i + 1]) > mass * sum(bends))
    assert sorted(filters.tail_free(row, mass, 1)) == sorted(np.argsort(-row)[:count])


def test_llama_cpp_filters_before_its_temperature():
    row, preset = row_of(2), Sampling.llama_cpp(repetition_penalty=1)
    best = np.argsort(-row)[:40]
    best = best[: np.searchsorted(softmax(row[best]).cumsum(), 0.95) + 1]
    ids, logits = Sampler(preset).transform(row, ALL, ())
    assert ids.tolist() == sorted(best)
    np.testing.assert_allclose(logits, row[ids] / 0.8)


ZIPF = (-1.2 * np.log(ALL + 1)).astype(np.float32)


def test_mirostat_1_finds_the_papers_k():
    k = (0.2 * 2**6 / (1 - SIZE**-0.2)) ** (1 / 1.2)
    assert len(filters.mirostat_1(ZIPF, 6, 1, SIZE)) == int(k)


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_holds_its_target_surprise(version):
    sampler = Sampler(Sampling(mirostat=version, mirostat_tau=3, seed=0))
    surprises = []
    for _ in range(1500):
        kept = filters.MIROSTAT[version](ZIPF, sampler.mu, 1, SIZE)
        surprises.append(-math.log2(softmax(ZIPF[kept])[sampler.choose(ZIPF, ALL)]))
    assert np.mean(surprises) == pytest.approx(3, abs=0.05)


def test_a_draw_inverts_the_running_sum():
    shares = np.exp(row_of(3)) * (ALL % 5 > 0)
    ends = shares.astype(float).cumsum()
    for uniform in [0, *np.random.default_rng(0).random(200), 1 - 1e-16]:
        at = draw(shares, uniform)
        assert shares[at] > 0
        assert ends[at - 1] - 1 <= uniform * ends[-1] <= ends[at] + 1


def test_largest_breaks_ties_by_index():
    values = row_of(4).round()
    for count in 1, 5, 100, 3000:
        assert largest(values, count).tolist() == sorted(np.argsort(-values, kind="stable")[:count])


def test_no_filter_empties_the_mask():
    sampling = Sampling(top_k=1, top_p=0, min_p=1, tail_free=0, typical_p=0, temperature=1e-30)
    row = row_of(5)
    worst = np.sort(np.argsort(row)[:3])
    assert Sampler(sampling).choose(row, worst) == worst[row[worst].argmax()]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"top_p": 1.5},
        {"top_k": 0.5},
        {"mirostat": 3},
        {"seed": -1},
        {"order": ("top_k",)},
        {"logit_bias": {1: math.inf}},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Sampling(**settings)


@pytest.mark.parametrize("sampling", [None, Sampling()])
def test_nan_is_an_error(sampling):
    with pytest.raises(ModelError, match="NaN"):
        Sampler(sampling).choose(np.array([1, np.nan, 3], np.float32), np.arange(3))
