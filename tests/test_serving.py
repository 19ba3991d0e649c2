import numpy as np
import pytest
from reference import BYTES

from constrained import InputError
from constrained.integrations.serving import RequestStates, grammar_for


def allowed(slots, slot, draft=b""):
    row = np.zeros(len(BYTES), np.float32)
    slots.apply(slot, list(draft), row)
    return np.isfinite(row).nonzero()[0].tolist()


def test_slots_follow_commits_and_drafts_and_are_reused():
    slots = RequestStates(BYTES)
    assert slots.open(3, {"regex": "ab?c"}, 10)
    assert allowed(slots, 3, b"a") == list(b"bc")
    assert allowed(slots, 3, b"x") == list(BYTES.eos)
    assert allowed(slots, 3) == list(b"a")
    slots.commit(3, list(b"ab"))
    assert (allowed(slots, 3), slots.length(3)) == (list(b"c"), 2)
    assert not slots.open(3, None, 10)
    assert 3 not in slots


def test_a_request_that_cannot_start_ends_at_once(caplog):
    slots = RequestStates(BYTES)
    slots.open(0, '{"format": "qwen_vl", "allow_absent": false}', 2)
    assert allowed(slots, 0) == list(BYTES.eos)
    assert "too small" in caplog.text


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"lark": "start: a"}, "line 1"),
        ({"lark": "%import .secret.X\nstart: X"}, "Lark's own libraries"),
        ({"lark": 'start: "a"', "path": "/"}, "path"),
        ({"format": "grammars/qwen_vl.lark"}, "must be one of"),
        ({"regex": "a", "lark": 'start: "a"'}, "regex"),
        ({}, "needs one of"),
        ("[", "bad constrained argument"),
    ],
)
def test_bad_requests_are_refused_before_they_run(spec, message):
    with pytest.raises(InputError, match=message):
        grammar_for(spec)


def test_each_notation():
    lark = {"lark": "%import common.INT\nstart: INT"}
    assert all(grammar_for(spec).accepts("12") for spec in (lark, {"gbnf": "root ::= [0-9]+"}))
