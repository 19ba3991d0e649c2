"""The constraint invents no box, deletes no true one, and the parser reads what models write."""

import json
import re

import numpy as np
import pytest
from conftest import SINGLE, box
from scripted import EOS, START, Scripted, Yielding, peaks, picture

from constrained import (
    FunctionModel,
    InputError,
    Sampling,
    Trie,
    beam_search,
    box_grammar,
    detect,
    generate,
    parse_boxes,
    sample,
)

A, B, C = box(10, 10, 90, 90), box(400, 400, 500, 500), box(800, 100, 900, 200)
NONE = "<box>None</box>"


def ref(label):
    return f"<ref>{label}</ref>"


def kinds(found):
    return [problem.kind for problem in found.problems]


def detected(script, kind=Scripted, **settings):
    return detect(kind(script), [picture(size=(1000, 1000))], **settings)[0]


def stubborn(script):
    """Wants the script, and after a forced label goes on from that label's end."""
    groups = [group for group in script.split("<ref>") if group]

    def row(prefix):
        text = SINGLE.decode(prefix[prefix.index(START) + 1 :])
        done = text.split("<ref>")[1:]
        if not done:
            return SINGLE.special["<ref>"]
        label, body = groups[min(len(done), len(groups)) - 1].split("</ref>")
        written, closed, rest = done[-1].partition("</ref>")
        ahead = body[len(rest) :] if closed else label[len(written) :] + "</ref>"
        return (
            SINGLE.encode(ahead)[0] if ahead else EOS if len(done) >= len(groups) else row([START])
        )

    return FunctionModel(lambda prefixes: peaks(list(map(row, prefixes))), SINGLE)


@pytest.mark.parametrize(
    ("written", "label", "is_same"),
    [
        ("sofa", "cat", False),
        ("car", "cat", False),
        ("cat-toy", "cat", False),
        ("mouse", "house", False),
        ("room 102", "room 101", False),
        ("CAT", "cat", True),
        ("cats", "cat", True),
        ("hoxse", "horse", True),
    ],
)
def test_another_word_is_not_the_label(written, label, is_same):
    script = ref(label) + A + ref(written) + B
    [masked] = generate(stubborn(script), [[START]], box_grammar(labels=[label]), max_tokens=60)
    for found in detected(script, labels=[label]), parse_boxes(masked, labels=[label]):
        assert (found.labels, kinds(found)) == ([label] * (1 + is_same), ["label"] * (not is_same))
        assert found.overruled.tolist() == [False, True][: len(found)]


@pytest.mark.parametrize("written", [" person", "persn", "personon", "preson", "The person."])
def test_a_slip_is_still_the_label(written):
    assert detected(ref(written) + A, labels=["dog", "person"]).labels == ["person"]


def test_a_word_that_is_one_token_is_no_slip():
    assert kinds(detected(ref("None") + A, labels=["nones x", "nonet"])) == ["label"]


def test_the_score_counts_the_label():
    model = Scripted(ref("cat") + A)
    [sure] = detect(model, [picture()], labels=["cat"])
    rows, cat = model.next_logits, SINGLE.encode("cat")[0]
    model.next_logits = lambda p: rows(p) - 8 * (np.arange(len(SINGLE)) == cat)
    assert detect(model, [picture()], labels=["cat"])[0].scores[0] < 0.6 * sure.scores[0]


def test_what_is_found_is_not_absent():
    script = ref("cat") + A + ref("dust") + NONE
    [masked] = generate(stubborn(script), [[START]], box_grammar(labels=["cat"]), max_tokens=60)
    for found in detected(script, labels=["cat"]), parse_boxes(masked):
        assert (found.labels, found.absent) == (["cat"], [])
    assert parse_boxes(ref("cat") + NONE + ref("cat") + A).absent == []


@pytest.mark.parametrize("labels", [None, ["cell"]])
def test_the_same_boxes_again_count_once(labels):
    script = "".join(ref(label) + A + B + C for label in ("cell", "cell", "cells"))
    assert len(detected(script, labels=labels)) == 3
    assert len(parse_boxes(ref("man") + A + ref("driver") + A)) == 2


CAT = '{"bbox_2d": [10, 20, 300, 400], "label": "cat"}'
DOG = '{"bbox_2d": [500, 20, 600, 400], "label": "dog"}'


@pytest.mark.parametrize("script", [f"[{CAT},]", f"```json\n[\n\t{CAT},\n]\n```", CAT])
def test_json_habits_force_no_box_and_lose_none(script):
    found = detected(script, format="qwen3_vl", labels=["cat"])
    assert (found.labels, found.absent, found.text) == (["cat"], [], script)


def steered(wish, fallback):
    """Its first choice follows one text, and its second another."""
    first, second = Scripted(wish), Scripted(fallback)
    first.next_logits = lambda p, rows=first.next_logits: 2 * rows(p) + second.next_logits(p)
    return first


def test_under_the_strict_grammar_a_forced_box_and_a_forced_nothing_are_problems():
    grammar = box_grammar("qwen3_vl")
    [result] = generate(
        steered(f"[{CAT},]".ljust(200), f"[{CAT},{DOG}]"), ["p"], grammar, max_tokens=300
    )
    assert kinds(found := parse_boxes(result, "qwen3_vl"))[:1] == ["forced"]
    assert found.labels == ["cat"]
    [result] = generate(steered(CAT, "[]"), ["p"], grammar, max_tokens=300)
    assert (result.text, kinds(found := parse_boxes(result, "qwen3_vl"))) == ("[]", ["forced"])
    assert not found.absent


def test_a_point_is_not_made_a_box_unless_a_box_is_demanded():
    model = steered(box(5, 6), box(5, 6, 70, 80))
    assert kinds(detect(model, [picture()])[0]) == ["forced"]
    model = steered("<box>None", box(5, 6, 70, 80))
    assert kinds(detect(model, [picture()], allow_absent=False)[0]) == ["forced"]
    model = steered("<box>None<6><70><80></box>", box(5, 6, 70, 80))
    assert len(detect(model, [picture()], allow_absent=False)[0]) == 1


@pytest.mark.parametrize("method", ["exact", "asap", "masked", "smc", "mcmc"])
def test_an_inverted_box_is_a_problem_wherever_its_result_comes_from(method):
    model = steered(box(500, 1, 20, 9), box(500, 1, 600, 9))
    grammar = box_grammar(kinds=["box"], max_boxes=1)
    samples = sample(model, "p", grammar, n=2, max_tokens=7, method=method, seed=0)
    saved = Trie.loads(samples.trie.json())
    beams = beam_search(model, "p", grammar, width=1, max_tokens=7)
    results = [*samples, *saved.replay(2, seed=0), *saved.sentences(3), *beams]
    results = [result for result in results if result.text == box(500, 1, 600, 9)]
    assert len(results) >= (1 if method == "exact" else 3)
    for result in results:
        assert (kinds(parse_boxes(result)), result.finish_reason) == (["geometry"], "max_boxes")


def test_a_sample_that_the_budget_ended_says_so():
    samples = sample(Scripted(A + B), "p", box_grammar(), n=1, max_tokens=7, method="asap", seed=1)
    assert (samples[0].text, samples[0].finish_reason) == (A, "budget")
    assert samples.trie.sentences(1)[0].finish_reason == "budget"


@pytest.mark.parametrize("cycle", [[A], [A, B], [A, B, C]])
def test_a_cycle_stops_and_keeps_each_box_once(cycle):
    found = detected(ref("chair") + "".join(cycle) * 40, Yielding, labels=["chair"])
    assert (len(found), set(kinds(found)), found.incomplete) == (len(cycle), {"runaway"}, None)
    assert found.text.count("<box>") < 20


def test_a_label_cannot_run_on():
    found = detected("<ref>" + "cat " * 100, labels=["cat"], max_tokens=200)
    assert len(found.text.partition("</ref>")[0]) < 80


def queue(count, step=25):
    return [[step * i, 100, 200 + step * i, 400] for i in range(count)]


@pytest.mark.parametrize("count", [12, 30])
def test_a_crowd_stays_whole(count):
    items = [{"bbox_2d": place, "label": "person"} for place in queue(count)]
    scripts = {
        "locate_anything": ref("person") + "".join(box(*b) for b in queue(count)) + ref("dog") + C,
        "qwen3_vl": json.dumps([*items, json.loads(DOG)]),
    }
    for format, script in scripts.items():
        assert detected(script, format=format, prompt="p").labels == ["person"] * count + ["dog"]
        assert len(parse_boxes(script, format, max_chain=count - 1)) == 2


def test_a_creeping_box_stops_at_a_limit_that_can_be_set():
    script = ref("wire") + "".join(box(*place) for place in queue(46, 3))
    assert len(detected(script, Yielding, labels=["wire"])) == len(parse_boxes(script)) == 1
    assert len(detected(script, max_chain=50)) == 46


def test_the_default_budget_holds_three_hundred_boxes():
    places = [[30 * x, 90 * y, 30 * x + 20, 90 * y + 50] for x in range(30) for y in range(10)]
    tokens = [*SINGLE.encode(json.dumps([{"bbox_2d": p, "label": "car"} for p in places])), EOS]
    model = FunctionModel(lambda ps: peaks([tokens[len(p) - 1] for p in ps]), SINGLE)
    [found] = detect(model, [picture()], format="qwen3_vl", labels=["car"], prompt="p")
    assert (len(found), found.finish_reason) == (300, "stop")


@pytest.mark.parametrize(
    ("text", "is_json"),
    [
        (f"{CAT}\n{DOG}", True),
        (f'{{"objects": [{CAT}, {DOG}]}}', True),
        (
            f'[{{"id": 1, "bbox_2d": [10, 20, 300, 400], "is": ["a", 2], "label": "cat"}}, {DOG}]',
            True,
        ),
        (f'[{{"label": ["cat"], "bbox_2d": [[10.0, 20, 3e2, "400"]]}}, {DOG}]', True),
        (f"[{CAT}, {DOG}", False),
        (f"{CAT}, {DOG}]", False),
        (f"[{CAT[:-1]}, {DOG}]", False),
        (f"[{CAT.replace(']', '')}, {DOG}]", False),
        (f"[{CAT[:-1]},}}, {DOG[:-1]},\n}}]", False),
        (f"[{CAT[:-1]}, {DOG[1:]}]", True),
        (f"Here's what I see:\n```json\n[{CAT}, {DOG}]\n```", False),
        (f"[{CAT}, {DOG}]".replace('"', "'"), False),
    ],
)
def test_json_as_models_write_it(text, is_json):
    found = parse_boxes(text, "qwen3_vl")
    assert found.xyxy.tolist() == [[10, 20, 300, 400], [500, 20, 600, 400]]
    assert (found.labels, not found.problems) == (["cat", "dog"], is_json)


def test_json_that_is_cut_anywhere_invents_nothing():
    text = f"[{CAT}, {DOG}]"
    for cut in range(1, len(text)):
        found = parse_boxes(text[:cut], "qwen3_vl")
        assert found.labels == ["cat", "dog"][: len(found)]
        assert found.xyxy[:, 3].tolist() == [400] * len(found)
        assert (found.absent, found.incomplete) == ([], "the answer was cut short"), cut


def test_case_and_spaces_match_in_plain_text():
    found = parse_boxes(ref("Person") + A + ref(" person") + B, labels=["person"])
    assert (found.labels, found.problems) == (["person"] * 2, [])


@pytest.mark.parametrize("opening", ["<think>", ""])
def test_a_draft_in_the_thinking_is_no_detection(opening):
    for format, draft, answer in ("qwen3_vl", DOG, CAT), ("locate_anything", A, ref("cat") + B):
        found = parse_boxes(f"{opening}Perhaps {draft}? No.</think>\n\n{answer}", format)
        assert (found.labels, found.problems) == (["cat"], [])
        assert kinds(parse_boxes(f"<think>Perhaps {draft}", format)) == ["truncated"]
    assert parse_boxes(ref("a") + A + ref("</think>") + B).labels == ["a", "</think>"]


def locations(*values):
    return "".join(f"<loc_{value}>" for value in values)


def test_quads_and_polygons_give_no_slivers():
    quad = locations(100, 50, 300, 52, 299, 90, 99, 88)
    polygon = locations(10, 10, 20, 12, 30, 30, 25, 50, 15, 55, 5, 30)
    found = parse_boxes(f"SALE{quad}a{polygon}b{locations(1, 1, 5, 5, 7, 7, 9, 9)}", "florence2")
    assert found.xyxy.tolist() == [[99, 50, 300, 90], [1, 1, 5, 5], [7, 7, 9, 9]]
    assert kinds(found) == ["geometry"]


@pytest.mark.parametrize("mode", ["slow", "fast", "hybrid"])
def test_detect_takes_the_likeliest_coordinates_and_generate_draws(mode):
    model, near = Scripted(B, blocks=True), np.zeros(len(SINGLE), np.float32)
    for value in 400, 500:
        near[[SINGLE.special[f"<{value + step}>"] for step in (-2, -1, 1, 2)]] = 11.8

    def blurred(rows):
        tops = rows.argmax(-1)[..., None]
        is_close = abs(np.arange(len(SINGLE)) - tops) <= 2
        return 2 * np.maximum(rows, near * is_close)

    model.next_logits = lambda p, inner=model.next_logits: blurred(inner(p))
    model.next_block = lambda p, inner=model.next_block: blurred(inner(p))
    settings = [Sampling(0.7, top_p=0.9, repetition_penalty=1.1, seed=i) for i in range(8)]
    assert {detect(model, picture(), mode=mode, sampling=s)[0].text for s in settings} == {B}
    drawn = generate(model, ["p"] * 8, box_grammar(), max_tokens=7, mode=mode, sampling=settings)
    assert len({result.text for result in drawn}) > 4


def test_a_model_of_an_unknown_type_is_asked_for_its_format():
    model = Scripted(A)
    model.model_type = "llava"
    with pytest.raises(InputError, match="how a llava model writes boxes: pass `format`"):
        detect(model, [picture()], labels=["cat"])
    assert len(detect(model, [picture()], format="locate_anything")[0]) == 1


PAGE = (
    f"<doctag><title>{locations(5, 5, 90, 20)}a < b</title>\n"
    f"<unordered_list><list_item>{locations(5, 30, 90, 40)}One</list_item>\n</unordered_list>\n"
    f"<otsl>{locations(5, 50, 90, 70)}<ched>A<nl><fcel>1<nl>"
    f"<caption>{locations(5, 72, 90, 80)}Table 1</caption></otsl>\n"
    f"<key_value_region>{locations(0, 90, 500, 99)}<key_0>{locations(1, 91, 9, 98)}"
    "k<link_1></key_0></key_value_region>\n</doctag>"
)


def test_doctags_keeps_each_elements_text():
    found = detected(PAGE, format="doctags")
    assert found.labels == ["title", "list_item", "otsl", "caption", "key_value_region", "key"]
    assert found.texts == ["a < b", "One", "<ched>A<nl><fcel>1<nl>", "Table 1", None, "k"]
    assert (found.xyxy[0].tolist(), found.problems, found.text) == ([10, 10, 180, 40], [], PAGE)
    tables = detected(PAGE, format="doctags", labels=["otsl"]).filter(min_score=0.1)
    assert (tables.labels, tables.texts, tables.problems) == (["otsl"], found.texts[2:3], [])
    assert parse_boxes("<doctag></doctag>", "doctags").absent == [None]


def test_doctags_holds_geometry_and_closing_tags():
    grammar = box_grammar("doctags")
    assert grammar.accepts(PAGE)
    assert not grammar.accepts(PAGE.replace("</title>", "</text>"))
    assert not grammar.accepts(PAGE.replace("<loc_20>", "<loc_2>"))
    assert not box_grammar("doctags", max_boxes=5).accepts(PAGE)
    assert not box_grammar("doctags", labels=["title"]).accepts(PAGE)
    assert box_grammar("doctags", labels=["title"]).accepts(re.sub("\n.*\n", "", PAGE, flags=re.S))
