import random

import pytest
from conftest import box

from constrained import InputError, box_grammar, parse_boxes

GOOD, CAT = box(10, 20, 300, 400), "<ref>cat</ref>"


def kinds(found):
    return [problem.kind for problem in found.problems]


def test_a_clean_answer():
    text = f"{box(1, 2)}{CAT}{GOOD}{box(500, 250)}<ref> 狗\n</ref><box>None</box><|im_end|>\r\n"
    found = parse_boxes(text, size=(200, 100))
    assert found.xyxy.tolist() == [[2, 2, 60, 40]]
    assert found.labels == ["cat"]
    assert found.points.tolist() == [[0.2, 0.2], [100, 25]]
    assert found.point_labels == [None, "cat"]
    assert found.absent == [" 狗\n"]
    assert not found.problems


def test_absent_malformed_and_truncated_differ():
    absent = parse_boxes("<box>none</box>")
    assert (absent.absent, kinds(absent), absent.xyxy.shape) == ([None], [], (0, 4))
    assert kinds(parse_boxes("I see a cat.")) == ["malformed"]
    for cut in range(len(CAT + GOOD)):
        found = parse_boxes((CAT + GOOD)[:cut])
        assert (kinds(found), len(found), found.absent) == (["truncated"], 0, [])


@pytest.mark.parametrize(
    ("bad", "kind"),
    [
        (box(1, 2, 3), "malformed"),
        (box(1, 2, 3, 4, 5), "malformed"),
        (box(1, 2, 3, 1001), "malformed"),
        ("<box><1><2>", "malformed"),
        ("<box><1><2><3><4><null></box>", "malformed"),
        ("\n", "malformed"),
        (box(500, 2, 400, 4), "geometry"),
        (box(1, 2, 3, 2), "geometry"),
        (box(1000, 2, 1000, 4), "geometry"),
    ],
)
def test_what_is_valid_survives_a_fault(bad, kind):
    before = f"<ref>猫</ref>{GOOD}"
    found = parse_boxes(before + bad + box(5, 5, 9, 9))
    assert found.labels == ["猫", "猫"]
    assert [problem[:3] for problem in found.problems] == [(kind, len(before), bad)]


@pytest.mark.parametrize("garbled", ["<ref>dog", "<rf>dog</ref>", "<ref></ref>", "dog</ref>"])
def test_a_garbled_ref_does_not_inherit_a_label(garbled):
    found = parse_boxes(CAT + GOOD + garbled + box(5, 5, 9, 9))
    assert (found.labels, kinds(found)) == (["cat", None], ["malformed"])


def test_runaways_keep_their_first_box():
    found = parse_boxes(CAT + GOOD * 322 + "<box><10>")
    assert (len(found), kinds(found)) == (1, ["runaway"] * 321 + ["truncated"])
    assert len(parse_boxes(CAT + GOOD * 8)) == 1
    assert len(parse_boxes(CAT + GOOD * 20, stop_runaways=False)) == 20
    assert len(parse_boxes((CAT + GOOD + box(1, 1, 2, 2)) * 3)) == 2
    assert len(parse_boxes((CAT + GOOD) * 2)) == 1


def test_labels_that_were_not_asked_for():
    found = parse_boxes(f"{CAT}{GOOD}<ref>ct</ref>{GOOD}", labels=["cat"])
    assert (found.labels, kinds(found), found.problems[0].label) == (["cat"], ["label"], "ct")
    assert found.problems[0].coordinates == (10, 20, 300, 400)


def test_damage_is_never_silent():
    rng, grammar = random.Random(0), box_grammar()
    text = f"{CAT}{GOOD}{box(3, 4)}<ref>é</ref><box>None</box><ref>b</ref>{box(5, 5, 9, 9)}"
    for _ in range(400):
        at = rng.randrange(len(text))
        damaged = (
            text[:at] + rng.choice(["", "<", "9", "é", "<box>"]) + text[at + rng.randrange(7) :]
        )
        found = parse_boxes(damaged)
        assert bool(found.problems) != grammar.accepts(damaged), damaged
        assert all(damaged.startswith(problem.text, problem.position) for problem in found.problems)


def test_filter_and_suppress():
    text = CAT + box(0, 0, 1000, 1000) + GOOD + box(12, 20, 300, 400) + "<ref>dog</ref>" + GOOD
    found = parse_boxes(text, size=(100, 100))
    assert len(found.filter(max_area=0.98)) == 3
    assert len(found.filter(min_area=0.5)) == 1
    assert found.suppress(0.5).labels == ["cat", "cat", "dog"]
    assert found.suppress(0.5, across_labels=True).labels == ["cat", "cat"]
    with pytest.raises(InputError, match="no scores"):
        found.filter(min_score=0.5)


@pytest.mark.parametrize("size", [(0, 5), (5,), 640, (1.5, 2)])
def test_a_bad_size(size):
    with pytest.raises(InputError, match="size"):
        parse_boxes(GOOD, size=size)
