import random
import re

import numpy as np
import pytest
from conftest import SINGLE, SPELLED, box
from reference import advancing, after, lark_accepts, random_walk, takes

from constrained import (
    Automaton,
    BudgetError,
    InputError,
    TextRejected,
    TokenRejected,
    box_grammar,
    parse_boxes,
)

ABSENT = "<box>None</box>"


def accepts(vocabulary, text, **options):
    grammar = box_grammar(**options)
    verdict = takes(Automaton(grammar, vocabulary), vocabulary.encode(text))
    assert verdict == grammar.accepts(text)
    return verdict


def state_after(vocabulary, text, max_tokens=None, **options):
    start = Automaton(box_grammar(**options), vocabulary).start(max_tokens)
    return after(start, vocabulary.encode(text))


def spellings(state, vocabulary=SINGLE):
    return {vocabulary.spelling(token).decode(errors="replace") for token in state.allowed()}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"<ref>cat</ref>{box(10, 20, 300, 400)}{box(5, 6)}<ref>dog</ref>{ABSENT}", True),
        (box(950, 30), True),
        ("<box>none</box>", True),
        (f"<ref> a<b\n金 </re</ref>{box(0, 0, 1000, 1000)}", True),
        (box(1000, 1000), True),
        (box(999, 999, 1000, 1000), True),
        ("", False),
        ("<ref>cat</ref>", False),
        (f"<ref></ref>{ABSENT}", False),
        (f"<ref>a</ref>{ABSENT}{box(1, 2)}", False),
        (f"<ref>a<box>b</ref>{ABSENT}", False),
        (box(10, 20, 10, 400), False),
        (box(10, 20, 300, 20), False),
        (box(500, 20, 60, 400), False),
        (box(1, 2, 3), False),
        (box(1, 2, 3, 1001), False),
        (box(1, 2, 3, "04"), False),
    ],
)
def test_sentences(vocabulary, text, expected):
    assert accepts(vocabulary, text) == expected


def test_a_tag_is_never_spelled_where_it_is_a_token():
    assert spellings(state_after(SINGLE, "")) == {"<ref>", "<box>"}
    label = after(state_after(SINGLE, "<ref>"), b"a</ref")
    assert ord(">") not in label.allowed()
    assert SINGLE.special["<null>"] not in label.allowed()


def test_the_far_edge_is_no_dead_end():
    assert spellings(state_after(SINGLE, "<box><1000><5>")) == {"</box>"}
    assert spellings(state_after(SINGLE, "<box><5><1000>")) == {"</box>"}
    assert spellings(state_after(SINGLE, "<box><999><5>", kinds=["box"])) == {"<1000>"}
    assert "<1000>" not in spellings(state_after(SINGLE, "<box>", kinds=["box"]))
    assert "<1000>" not in spellings(state_after(SINGLE, "<box><3>", kinds=["box"]))


@pytest.mark.parametrize("x1", [0, 4, 9, 99, 100, 499, 505, 998, 999])
def test_spelled_numbers_equal_brute_force(x1):
    start = state_after(SPELLED, f"<box><{x1}><7><", kinds=["box"])
    endings = [f"{x}><{y}></box>".encode() for x in range(x1 + 1, 1001) for y in (8, 50)]
    prefixes = {ending[:n] for ending in endings for n in range(12)}
    for digits in ["", "1", "10", "100", "5", "50", "99", str(x1)]:
        if digits.encode() in prefixes:
            allowed = after(start, digits.encode()).allowed().tolist()
            texts = enumerate(SPELLED.tokens[:-1])
            assert allowed == [i for i, token in texts if digits.encode() + token in prefixes]


def test_kinds_and_counts(vocabulary):
    assert not accepts(vocabulary, box(1, 2), kinds=["box"])
    assert not accepts(vocabulary, box(1, 2, 3, 4), kinds=["point"])
    assert accepts(vocabulary, ABSENT, kinds=["point"])
    assert not accepts(vocabulary, ABSENT, allow_absent=False)
    assert accepts(vocabulary, box(1, 2) + box(1, 2, 3, 4), max_boxes=2)
    full = state_after(vocabulary, box(1, 2) + box(1, 2, 3, 4), max_boxes=2)
    assert full.allowed().tolist() == list(vocabulary.eos)
    assert full.advance(vocabulary.eos[0]).finish_reason == "max_boxes"


@pytest.mark.parametrize(
    "label", ['a"b', "a\\", ".*", "x|y", "a\nb", "金", "<null>", "<5>", "// @"]
)
def test_a_label_is_plain_text(vocabulary, label):
    automaton = Automaton(box_grammar(labels=[label, "cat"]), vocabulary)
    opening, closing = vocabulary.encode("<ref>"), vocabulary.encode(f"</ref>{ABSENT}")
    assert takes(automaton, [*opening, *label.encode(), *closing])
    for other in b"x", b"ca", b"cats", label.encode() * 2:
        assert not takes(automaton, [*opening, *other, *closing])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [""]}, "not empty"),
        ({"labels": ["a</ref>"]}, "holds a tag"),
        ({"labels": "cat"}, r"pass \['cat'\]"),
        ({"labels": []}, "labels is empty"),
        ({"labels": [3]}, "must be a string"),
        ({"kinds": ["line"]}, "kinds must be"),
        ({"max_boxes": 0}, "max_boxes"),
        ({"format": "yolo"}, "neither a file nor a format"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(InputError, match=message):
        box_grammar(**options)


@pytest.mark.parametrize("creep", [0, 3])
def test_a_run_of_overlaps_closes_the_ref(vocabulary, creep):
    boxes = [box(100 + creep * i, 50, 200 + creep * i, 54) for i in range(31 if creep else 9)]
    run = "<ref>cat</ref>" + "".join(boxes)
    assert accepts(vocabulary, run)
    assert not accepts(vocabulary, run + box(700, 700, 800, 800))
    assert not accepts(vocabulary, run + box(7, 7))
    assert accepts(vocabulary, run + "<ref>dog</ref>" + boxes[-1])
    assert accepts(vocabulary, run + boxes[-1], stop_runaways=False)
    assert state_after(vocabulary, run).advance(vocabulary.eos[0]).finish_reason == "runaway"


def test_a_group_ends_the_answer_the_third_time(vocabulary):
    cat, dog = "<ref>cat</ref>" + box(1, 2, 3, 4) + box(5, 6), "<ref>dog</ref>" + ABSENT
    assert state_after(vocabulary, cat + dog + cat + dog).mask().count > 1
    assert state_after(vocabulary, cat + dog + cat + dog + cat).mask().count == 1
    assert state_after(vocabulary, dog * 3).mask().count == 1
    assert accepts(vocabulary, "".join(f"<ref>{c}</ref>{box(1, 2, 3, 4)}" for c in "abcdefghijkl"))


def test_three_hundred_small_boxes_are_healthy(vocabulary):
    cells = [box(x * 4, y * 4, x * 4 + 4, y * 4 + 4) for y in range(10) for x in range(30)]
    assert accepts(vocabulary, "<ref>cell</ref>" + "".join(cells))


@pytest.mark.parametrize("labels", [None, ["cat", "a long label"]])
@pytest.mark.parametrize("kinds", [["box"], ["point"], ["box", "point"]])
def test_walks_end_within_the_budget_and_lark_agrees(vocabulary, labels, kinds):
    grammar, rng = box_grammar(labels=labels, kinds=kinds), random.Random(1)
    automaton, oracle = Automaton(grammar, vocabulary), lark_accepts(grammar.text)
    for budget in range(7, 24) if vocabulary is SINGLE else range(36, 110, 5):
        tokens, _ = random_walk(automaton.start(budget), rng)
        text = vocabulary.decode(tokens)
        assert len(tokens) <= budget
        assert oracle(text)
        for values in re.findall(r"<box><(\d+)><(\d+)><(\d+)><(\d+)>", text):
            assert (np.diff(np.array(values, int).reshape(2, 2), axis=0) > 0).all()
        state = after(automaton.start(budget), tokens[: rng.randrange(len(tokens))])
        assert state.allowed().tolist() == advancing(state, len(vocabulary))


def test_a_budget_never_narrows_an_open_element(vocabulary):
    automaton, rng = Automaton(box_grammar(), vocabulary), random.Random(2)
    least = next(n for n in range(99) if automaton.start().with_budget(n))
    for _ in range(30):
        state, text = automaton.start(least), ""
        while "</" not in text:
            free = state.without_budget()
            if re.fullmatch(r"<box>(<\d+>)*(<\d*)?", text):
                lost = spellings(free, vocabulary) - spellings(state, vocabulary)
                assert not any(re.search(r"\d|None|</box>", token) for token in lost)
            token = int(rng.choice(state.allowed()))
            state, text = state.advance(token), text + vocabulary.decode([token])


def test_single_tokens_give_up_nothing_else():
    with pytest.raises(BudgetError, match="it takes 7"):
        state_after(SINGLE, "", 6)
    assert spellings(state_after(SINGLE, "", 9)) == {"<box>"}
    assert spellings(state_after(SINGLE, "", 10)) == {"<box>", "<ref>"}
    assert spellings(state_after(SINGLE, "", 5, kinds=["point"])) == {"<box>"}
    assert spellings(state_after(SINGLE, "<ref>", 10, labels=["cat", "xy"])) == {"cat"}
    assert spellings(state_after(SINGLE, "<ref>", 11, labels=["cat", "xy"])) == {"cat", "x"}
    assert spellings(state_after(SINGLE, "<ref>cat", 10)) == {"</ref>"}
    assert spellings(state_after(SINGLE, box(1, 2), 10)) == {""}
    assert spellings(state_after(SINGLE, box(1, 2), 11)) == {"", "<box>"}
    for budget, reason in (10, "budget"), (50, "stop"):
        assert state_after(SINGLE, box(1, 2), budget).advance(SINGLE.eos[0]).finish_reason == reason


def test_rejections_name_the_cause():
    state = state_after(SINGLE, "<box><500><20>")
    with pytest.raises(TokenRejected, match="'<box><500><20>': the rule on geometry.*'<1000>'"):
        state.advance(SINGLE.special["<400>"])
    with pytest.raises(TokenRejected, match="expected '</box>' or X2"):
        state.advance(ord("x"))
    with pytest.raises(TextRejected, match="column 15: the rule on geometry"):
        box_grammar().check(box(500, 20, 400, 30))


def test_parse_gives_larks_tree():
    text = f"<ref>cat</ref>{box(1, 2, 3, 4)}"
    assert next(box_grammar(labels=["cat"]).parse(text).find_data("box")).children[3] == "<3>"
    assert parse_boxes(text).xyxy.tolist() == [[1, 2, 3, 4]]
