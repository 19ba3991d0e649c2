"""The answers here are our own, in the shapes of those that the models' makers publish."""

import json
import random
import re

import numpy as np
import pytest
from conftest import WORDS
from reference import advancing, after, lark_accepts, random_walk, takes, vocabulary_of
from scripted import Scripted

from constrained import Automaton, GrammarError, InputError, box_grammar, generate, parse_boxes
from constrained.boxes.formats import format_for_model, load_format


def qwen_json(groups):
    items = [{"bbox_2d": box, "label": label} for label, boxes in groups for box in boxes]
    return "```json\n[\n\t" + ",\n\t".join(map(json.dumps, items)) + "\n]\n```"


def grouped(group, box, between=""):
    return lambda groups: "".join(
        group.format(label, between.join(box.format(*b) for b in boxes)) for label, boxes in groups
    )


WRITERS = {
    "qwen_vl": grouped("<ref>{}</ref>{} and", "<box>({},{}),({},{})</box>"),
    "qwen2_vl": grouped(
        "<|object_ref_start|>{}<|object_ref_end|>{}", "<|box_start|>({},{}),({},{})<|box_end|>"
    ),
    "qwen2_5_vl": qwen_json,
    "qwen3_vl": qwen_json,
    "internvl": grouped("<ref>{}</ref><box>[{}]</box>\n", "[{}, {}, {}, {}]", ", "),
    "deepseek_vl": grouped("<|ref|>{}<|/ref|><|det|>[{}]<|/det|>", "[{}, {}, {}, {}]", ", "),
    "paligemma": lambda groups: " ; ".join(
        "<loc{1:04}><loc{0:04}><loc{3:04}><loc{2:04}> {4}".format(*box, label)
        for label, boxes in groups
        for box in boxes
    ),
    "florence2": grouped("{}{}", "<loc_{}><loc_{}><loc_{}><loc_{}>"),
}
TEXTS = [bytes([i]) for i in range(256)] + WORDS
TEXTS += ["0,", "),(", ", ", "]]", "],", '",', '"}', '"},', " [", "9]", "1, 2", "99", " ;", '{"']
TAGS = [f"<{s}{name}>" for s in ("", "/") for name in ("ref", "box")]
TAGS += [f"<|{s}{name}|>" for s in ("", "/") for name in ("ref", "det")]
TAGS += [f"<|{name}_{side}|>" for name in ("object_ref", "box") for side in ("start", "end")]
TAGS += ["<s>", *(f"<loc{i:04}>" for i in range(1024)), *(f"<loc_{i}>" for i in range(1000))]
VOCABULARIES = {"single": vocabulary_of(TEXTS, TAGS), "spelled": vocabulary_of(TEXTS)}
GROUPS = [("cat", [[10, 20, 300, 400], [500, 0, 999, 9]]), ("a dog", [[99, 9, 100, 10]])]

every_format = pytest.mark.parametrize("name", WRITERS)


@pytest.fixture(params=VOCABULARIES)
def vocabulary(request):
    return VOCABULARIES[request.param]


def accepts(vocabulary, name, groups, **options):
    text, grammar = WRITERS[name](groups), box_grammar(name, **options)
    verdict = takes(Automaton(grammar, vocabulary), vocabulary.encode(text))
    assert verdict == grammar.accepts(text)
    return verdict


@every_format
def test_an_answer_is_a_sentence_for_stock_lark_and_parses(name):
    text = WRITERS[name](GROUPS)
    assert lark_accepts(load_format(name).grammar.text)(text)
    found = parse_boxes(text + load_format(name).facts.ends[0], name)
    assert found.xyxy.tolist() == [box for _, boxes in GROUPS for box in boxes]
    assert (found.labels, found.problems, found.absent) == (["cat", "cat", "a dog"], [], [])


@every_format
def test_geometry_labels_and_caps(name, vocabulary):
    assert accepts(vocabulary, name, GROUPS, labels=["cat", "a dog", "a"], max_boxes=3)
    assert not accepts(vocabulary, name, GROUPS, labels=["cat", "a"])
    assert not accepts(vocabulary, name, GROUPS, max_boxes=2)
    for bad in [100, 20, 100, 400], [100, 20, 99, 400], [10, 20, 300, 2]:
        assert not accepts(vocabulary, name, [("cat", [bad])])
        found = parse_boxes(WRITERS[name]([("cat", [bad, [1, 2, 3, 4]])]), name)
        assert (len(found), [problem.kind for problem in found.problems]) == (1, ["geometry"])


@every_format
def test_runaways_stop_and_healthy_answers_do_not(name, vocabulary):
    creeping = [[100 + i, 100, 400 + i, 400] for i in range(32)]
    assert accepts(vocabulary, name, [("cat", creeping[:30]), ("dog", [[1, 2, 3, 4]])])
    assert not accepts(vocabulary, name, [("cat", creeping)])
    assert accepts(vocabulary, name, [("cat", creeping)], stop_runaways=False)
    assert not accepts(vocabulary, name, [("a", [[1, 2, 3, 4]]), ("b", [[5, 6, 7, 8]])] * 3)
    assert accepts(vocabulary, name, [("a", [[9 * i, 5, 9 * i + 4, 9] for i in range(100)])])
    assert len(parse_boxes(WRITERS[name]([("cat", creeping)]), name)) == 1


@every_format
@pytest.mark.parametrize("options", [{}, {"labels": ["cat", 'c"at \\'], "max_boxes": 2}])
def test_walks_from_every_point_of_an_answer_end_well(name, vocabulary, options):
    rng, grammar = random.Random(0), box_grammar(name, **options)
    automaton = Automaton(grammar, vocabulary)
    tokens = vocabulary.encode(WRITERS[name]([("cat", [[998, 20, 999, 400], [1, 998, 3, 999]])]))
    for length in range(0, len(tokens), 3):
        state = after(automaton.start(len(tokens) + 45), tokens[:length])
        if length % 4 == 0:
            assert advancing(state, len(TEXTS)) == [t for t in state.allowed() if t < len(TEXTS)]
        rest, _ = random_walk(state, rng)
        text = vocabulary.decode(tokens[:length] + rest)
        grammar.check(text)
        assert {problem.kind for problem in parse_boxes(text, name).problems} <= {"prose"}
        if name in ("qwen2_5_vl", "qwen3_vl") and length:
            assert isinstance(json.loads(re.match(r"```(json)?(.*\])\s*```", text, re.S)[2]), list)


def test_a_point_on_the_edge_cannot_become_a_box(vocabulary):
    start = Automaton(box_grammar("qwen2_vl"), vocabulary).start()
    state = after(start, vocabulary.encode("<|box_start|>(999,5)"))
    assert ord(",") not in state.mask()


def test_a_budget_never_turns_a_json_box_into_a_point_or_into_nothing():
    vocabulary = VOCABULARIES["spelled"]
    automaton = Automaton(box_grammar("qwen3_vl"), vocabulary)
    opening = vocabulary.encode('[{"bbox_2d":[')
    for budget in range(1, 60):
        if state := automaton.start().with_budget(budget):
            assert len(state.valid_prefix(opening)) == len(opening)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen_vl", [20, 10, 600, 200]),
        ("qwen2_5_vl", [40, 20, 1200, 400]),
        ("deepseek_vl", np.array([20, 10, 600, 200]) / 0.999),
        ("paligemma", np.array([20, 10, 600, 200]) / 1.024),
        ("florence2", [21, 10.25, 601, 200.25]),
    ],
)
def test_pixels(name, expected):
    text = WRITERS[name]([("cat", [[10, 20, 300, 400]])])
    found = parse_boxes(text, name, size=(2000, 500), model_size=(500, 500))
    assert found.xyxy[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "text", "labels", "absent", "problems"),
    [
        ("qwen3_vl", "```json\n[]\n```", [], [None], []),
        ("qwen3_vl", '[{"label": "\\u91d1", "bbox_2d": [1,2,3,4]}]', ["金"], [], []),
        (
            "qwen3_vl",
            '[\n {\n  "bbox_2d": [1, 2, 3, 4],\n  "text_content": "a",\n  "x": {"y": 1}\n },\n'
            ' {"bbox_2d": [5, 6, 7, 8]}\n]',
            ["a", None],
            [],
            [],
        ),
        ("qwen3_vl", '[{"bbox_2d": [1, 2, 3, 4], "label": "a"},\n]', ["a"], [], ["malformed"]),
        ("qwen3_vl", '[{"bbox_2d": [1, 2, 3, 4]}, {"bbox_2d": [1', [None], [], ["truncated"]),
        (
            "qwen2_5_vl",
            '```json\n[{"bbox_2d": [1, 2, 3, 4000]}]\n```\nThat is all.',
            [None],
            [],
            [],
        ),
        ("qwen_vl", "I see no cat.", [], [], ["prose"]),
        ("qwen_vl", "cat(1,2),(3,4)", [], [], ["malformed"]),
        ("internvl", "cat[[1, 2, 3, 4]]", [None], [], ["malformed", "truncated"]),
        (
            "internvl",
            "<ref>a</ref><box>[[1], [1, 2, 3, 4], [5",
            ["a"],
            [],
            ["malformed", "truncated"],
        ),
        ("florence2", "</s><s></s>", [], [None], []),
        (
            "florence2",
            "a<poly>" + "<loc_1><loc_1><loc_2><loc_2></poly>b<loc_1><loc_1><loc_2><loc_2>",
            ["b"],
            [],
            ["malformed"],
        ),
        ("paligemma", "<eos>", [], [None], []),
        ("paligemma", "<loc0001><loc0002><loc0003><loc0004> a ; <eos>", ["a"], [], []),
        ("florence2", "</s><s><s><loc_1><loc_2><loc_3><loc_4></s><pad>", [None], [], []),
        ("florence2", "a<loc_1><loc_2>金<loc_1><loc_2><loc_3><loc_4>", ["金"], [], ["malformed"]),
    ],
)
def test_odd_answers(name, text, labels, absent, problems):
    found = parse_boxes(text, name)
    assert (found.labels, found.absent) == (labels, absent)
    assert [problem.kind for problem in found.problems] == problems


def test_a_label_that_the_budget_squeezed_out_is_a_problem():
    model = Scripted('[{"bbox_2d": [1, 2, 3, 4], "label": "big cat"}]')
    for budget in range(34, 52):
        [result] = generate(model, ["p"], box_grammar("qwen3_vl"), max_tokens=budget)
        found = parse_boxes(result, "qwen3_vl")
        assert found.labels == ["big cat"] or (found.problems and not found.labels)


def test_points():
    found = parse_boxes('[{"point_2d": ["394", "105"], "label": "a"}]', "qwen2_5_vl")
    assert (found.points.tolist(), found.point_labels) == ([[394, 105]], ["a"])
    with pytest.raises(InputError, match="has no points"):
        box_grammar("paligemma", kinds=["point"])


@every_format
def test_mangled_answers_never_crash_and_never_give_a_bad_box(name):
    rng, text = random.Random(1), WRITERS[name]([("金 é", GROUPS[0][1]), *GROUPS])
    for _ in range(150):
        i, j = sorted(rng.sample(range(len(text)), 2))
        mangled = text[:i] + rng.choice(["", "金", text[j:], "<", "7"]) + text[i + j % 9 :]
        found = parse_boxes(mangled, name)
        assert (found.xyxy[:, 2:] > found.xyxy[:, :2]).all()
        assert found.problems or box_grammar(name).accepts(mangled.rstrip()), mangled


def test_the_format_follows_the_model():
    types = "qwen3_vl_moe", "internvl", "llava"
    assert list(map(format_for_model, types)) == ["qwen3_vl", "internvl", None]


def test_a_separator_that_would_be_a_dead_end_is_refused(tmp_path):
    path = tmp_path / "mine.lark"
    path.write_text(load_format("internvl").grammar.text.replace("MORE", "AND"))
    with pytest.raises(GrammarError, match="name that terminal MORE"):
        box_grammar(path)
