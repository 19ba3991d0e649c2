import math
import re
from collections import Counter

import numpy as np
import pytest
from conftest import SINGLE, box
from reference import after, vocabulary_of
from scripted import EOS, STOPS, Scripted, peaks
from toy import Toy, softmax

from constrained import (
    Automaton,
    BlockShape,
    InputError,
    ModelError,
    Sampling,
    box_grammar,
    decode_block,
    generate,
    parse_boxes,
)
from constrained.boxes.formats import load_format

TAGS = ["<ref>", "</ref>", "<box>", "</box>", "<null>", "<0>", "<1>", "<2>", "<3>"]
TINY = vocabulary_of(["a", "b", "None"], TAGS)
START = Automaton(box_grammar(), SINGLE).start()


@pytest.fixture(scope="module")
def tiny_format(tmp_path_factory):
    path = tmp_path_factory.mktemp("format") / "tiny.lark"
    text = load_format("locate_anything").grammar.text
    path.write_text(re.sub(r"\nCOORDINATE: .*", "\nCOORDINATE: /<[0-3]>/", text))
    return path


def all_blocks(state, probabilities, tokens=()):
    """Each valid block with its probability, found token by token."""
    null, slot = TINY.special["<null>"], len(tokens)
    if slot == len(probabilities) or TINY.decode(tokens).endswith(("</ref>", "</box>")):
        return {tokens: probabilities[slot:, null].prod()}
    if state.finish_reason:
        return {tokens: probabilities[slot:, null].prod()}
    found = {}
    for token in state.allowed().tolist():
        share = probabilities[slot, token]
        share += probabilities[0, null] if not slot and token in TINY.eos else 0
        rest = all_blocks(state.advance(token), probabilities, (*tokens, token))
        found |= {block: share * mass for block, mass in rest.items()}
    return found


def kind_of(block):
    text = TINY.decode(block)
    if not text.startswith("<box>"):
        return "label" if text else "end"
    return "absent" if "None" in text else "box" if len(block) == 6 else "point"


CASES = [
    ("", None, {}),
    ("<box><0><0><1><1></box>", None, {}),
    ("<box><0><0><1><1></box>", 8, {}),
    ("<box><0><0><1><1></box>", 4, {}),
    ("<ref>a</ref>", None, {"kinds": ["box"]}),
    ("<ref>abab", 12, {}),
    ("<box><1><1></box>", None, {"labels": ["ab", "aaaaabb"], "max_boxes": 2}),
    ("<box><1><1></box>", None, {"max_boxes": 1}),
]


def case(format, text, budget, options):
    state = after(Automaton(box_grammar(format, **options), TINY).start(), TINY.encode(text))
    return state.with_budget(budget) if budget else state


@pytest.mark.parametrize(("text", "budget", "options"), CASES)
def test_greedy_is_the_best_block_of_the_likeliest_kind(tiny_format, text, budget, options):
    state, rng = case(tiny_format, text, budget, options), np.random.default_rng(0)
    for _ in range(25):
        logits = 2 * rng.standard_normal((6, len(TINY))).astype(np.float32)
        blocks, kinds = all_blocks(state, np.array(list(map(softmax, logits)))), Counter()
        for block, mass in blocks.items():
            kinds[kind_of(block)] += mass
        [(kind, _)] = kinds.most_common(1)
        best = max((block for block in blocks if kind_of(block) == kind), key=blocks.get)
        block = decode_block(state, logits, mode="fast")
        assert (tuple(block.tokens), block.kind, block.uncertain) == (best, kind, False)
        assert block.state.allowed().tolist() == after(state, best).allowed().tolist()


@pytest.mark.parametrize(("text", "budget", "options"), [CASES[i] for i in (0, 2, 4, 6)])
def test_a_draw_follows_the_restricted_product(tiny_format, text, budget, options):
    state, n = case(tiny_format, text, budget, options), 2500
    logits = np.random.default_rng(1).standard_normal((6, len(TINY))).astype(np.float32)
    logits[5, TINY.special["</box>"]] += 1
    blocks = all_blocks(state, np.array([softmax(row / 0.7) for row in logits]))
    batch = np.broadcast_to(logits, (n, *logits.shape))
    drawn = decode_block([state] * n, batch, mode="fast", sampling=Sampling(0.7, seed=0))
    counts, total = Counter(tuple(block.tokens) for block in drawn), math.fsum(blocks.values())
    assert counts.keys() <= blocks.keys()
    for group in kind_of, lambda block: block[1:2], lambda block: block[3:4], lambda block: block:
        seen, expected = Counter(), Counter()
        for block, mass in blocks.items():
            seen[group(block)] += counts[block]
            expected[group(block)] += n * mass / total
        assert all(abs(seen[key] - mean) < 4.5 * mean**0.5 + 2 for key, mean in expected.items())


def slots(*rows):
    """Logits from each slot's probabilities by spelling. The empty one is the end."""
    logits = np.full((6, len(SINGLE)), -25, np.float32)
    for slot, row in enumerate([*rows, *["<null>"] * (6 - len(rows))]):
        for text, share in ({row: 1} if isinstance(row, str) else row).items():
            logits[slot, (SINGLE.encode(text) or [EOS])[0]] = math.log(share)
    return logits


def text_of(logits, state=START, mode="fast", **options):
    return SINGLE.decode(decode_block(state, logits, mode=mode, **options).tokens)


def test_a_likely_end_beats_a_whole_image_box():
    rest = [{"<null>": 0.97, text: 0.03} for text in ("<0>", "<0>", "<1000>", "<1000>", "</box>")]
    state = after(START, SINGLE.encode(box(1, 2, 3, 4)))
    for end in "", "<null>":
        assert decode_block(state, slots({end: 0.97, "<box>": 0.03}, *rest)).tokens == [EOS]


def test_a_likely_point_stays_a_point():
    tail = {"</box>": 0.98, "<70>": 0.02}, {"<null>": 0.98, "<80>": 0.02}
    logits = slots("<box>", "<5>", "<6>", *tail, {"<null>": 0.98, "</box>": 0.02})
    assert text_of(logits) == box(5, 6)


MIXED = slots(
    "<box>", {"<500>": 0.55, "<460>": 0.45}, "<1>", {"<480>": 0.52, "<520>": 0.48}, "<9>", "</box>"
)


def test_corners_are_chosen_together_and_hybrid_falls_back_where_overruled():
    assert text_of(MIXED) == box(500, 1, 520, 9)
    assert decode_block(START, MIXED, mode="fast").overruled == {3: "geometry"}
    block = decode_block(START, MIXED)
    assert (SINGLE.decode(block.tokens), block.uncertain) == ("<box><500><1>", True)


@pytest.mark.parametrize("sampling", [None, Sampling(0.7, top_p=0.9, seed=0)])
def test_three_coordinates_give_a_valid_block(sampling):
    logits = slots("<box>", "<1>", "<2>", "<3>", "</box>")
    assert box_grammar().accepts(text_of(logits, sampling=sampling))


def test_a_diffuse_box_beats_an_unlikely_end():
    spread = [{f"<{low + i}>": 0.9 / 50 for i in range(50)} | {"<null>": 0.1} for low in (0, 500)]
    rows = spread[0], spread[0], spread[1], spread[1], {"</box>": 0.9, "<null>": 0.1}
    state = after(START, SINGLE.encode(box(1, 2, 3, 4)))
    assert decode_block(state, slots({"<box>": 0.9, "": 0.1}, *rows), mode="fast").kind == "box"


@pytest.mark.parametrize("sampling", [None, Sampling(0.01, seed=0)])
def test_doubt_is_judged_before_temperature(sampling):
    for rival, is_uncertain in ("<161>", True), ("<160>", False):
        logits = slots("<box>", "<1>", {"<100>": 0.8, rival: 0.2}, "<500>", "<500>", "</box>")
        logits[2][logits[2] == -25] = -np.inf
        block = decode_block(START, logits, sampling=sampling)
        assert (block.uncertain, len(block.tokens)) == (is_uncertain, 2 if is_uncertain else 6)
    label = slots("<ref>", "cat", {"a": 0.6, "b": 0.4}, "</ref>")
    assert text_of(label, mode="hybrid", sampling=sampling) == "<ref>cat"


def test_a_drawn_coordinate_far_from_the_top_ones_is_uncertain():
    y = {f"<{value}>": 0.21 for value in range(100, 104)} | {"<400>": 0.16}
    logits = slots("<box>", "<1>", y, "<500>", "<500>", "</box>")
    blocks = [decode_block(START, logits, sampling=Sampling(seed=seed)) for seed in range(40)]
    assert {block.uncertain for block in blocks} == {False, True}
    assert not any("<400>" in SINGLE.decode(block.tokens) for block in blocks)


def test_noise_never_gives_an_invalid_answer():
    rng = np.random.default_rng(2)
    for i in range(40):
        state, text = START.with_budget(40), ""
        while not state.finish_reason:
            logits = rng.standard_normal((6, len(SINGLE))).astype(np.float32) * 5
            block = decode_block(state, logits, mode="fast", sampling=Sampling(i % 2, seed=i))
            state, text = block.state, text + SINGLE.decode(block.tokens)
            assert not STOPS & set(block.tokens[:-1])
        box_grammar().check(text)


def test_width_and_padding_are_settings():
    wide = peaks([*SINGLE.encode("<ref>abcdef</ref>"), 7, 7])
    assert text_of(wide, padding=7) == "<ref>abcdef</ref>"
    assert text_of(wide[:3], padding=7) == "<ref>ab"


def test_bad_blocks_are_errors():
    with pytest.raises(InputError, match="wide"):
        decode_block(START, np.zeros((6, 9)))
    with pytest.raises(ModelError, match="NaN"):
        decode_block(START, np.full((6, len(SINGLE)), np.nan))
    with pytest.raises(InputError, match="drafts blocks"):
        generate(Scripted(""), ["p"], box_grammar(), max_tokens=9, mode="fast")


ANSWER = "<ref>a long label</ref>" + "".join(box(i, 5, i + 9, 50) for i in range(0, 400, 50))
ANSWER += f"{box(7, 7)}<ref>dog</ref><box>None</box>"


def run(model, mode, **options):
    return generate(model, ["p"], box_grammar(), max_tokens=200, mode=mode, **options)[0]


def test_all_modes_agree_on_a_sure_model_and_blocks_save_passes():
    results = [
        run(Scripted(ANSWER, blocks=True), m) for m in ("slow", "fast", "hybrid", "verified")
    ]
    assert {(result.text, result.finish_reason) for result in results} == {(ANSWER, "stop")}
    assert all(result.passes < results[0].passes / 2.5 for result in results[1:])


def test_verified_corrects_a_draft_unless_it_is_within_the_tolerance():
    drafts = ANSWER.replace("<109>", "<111>").replace("<250>", "<20>")
    model = Scripted(ANSWER, drafts, blocks=True)
    assert run(model, "fast").text == drafts
    assert run(model, "verified").text == ANSWER
    assert run(model, "verified", tolerance=2).text == ANSWER.replace("<109>", "<111>")


def test_hybrid_mends_a_mixed_box_and_fast_reports_it():
    model = Scripted(ANSWER, ANSWER.replace("<109>", "<3>"), blocks=True)
    assert run(model, "hybrid").text == ANSWER
    assert [problem.kind for problem in parse_boxes(run(model, "fast")).problems] == ["geometry"]


@pytest.mark.parametrize("sampling", [None, Sampling(seed=3, repetition_penalty=1.2)])
def test_verified_equals_slow_whatever_the_drafts(tiny_format, sampling):
    def next_block(prefixes):
        rows = [[model.row([*p, *[0] * slot]) for slot in range(6)] for p in prefixes]
        return np.array(rows)

    model = Toy(TINY, next_block=next_block, blocks=BlockShape(TINY.special["<null>"]))
    prompts, grammar = [[i % 3] * (1 + i) for i in range(40)], box_grammar(tiny_format)
    slow, verified = (
        generate(model, prompts, grammar, max_tokens=40, mode=mode, sampling=sampling)
        for mode in ("slow", "verified")
    )
    assert [(r.tokens, r.logprobs) for r in slow] == [(r.tokens, r.logprobs) for r in verified]
