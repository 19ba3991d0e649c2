import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import after, random_walk, takes

from constrained import Automaton, Grammar, GrammarError, InputError, TextRejected
from constrained.boxes.formats import GRAMMARS

JSON = Grammar.from_file(GRAMMARS / "json.lark")
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def json_automaton(smol_vocabulary):
    return Automaton(JSON, smol_vocabulary)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(value=VALUES, indent=st.sampled_from([None, 2]))
def test_json_is_accepted(json_automaton, smol_tokenizer, value, indent):
    text = json.dumps(value, indent=indent)
    assert JSON.accepts(json.dumps(value, ensure_ascii=False))
    assert takes(json_automaton, smol_tokenizer.encode(text, split_special_tokens=True))


def test_json_walks_load(json_automaton, smol_tokenizer):
    rng, opening = random.Random(0), smol_tokenizer.encode('{"a": [[')
    for budget in range(10, 40):
        tokens, _ = random_walk(after(json_automaton.start(budget), opening), rng)
        assert len(opening + tokens) <= budget
        assert "a" in json.loads(smol_tokenizer.decode(opening + tokens[:-1]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('start: "a"\nb: ("x"\n', "line 2, column 8: The line ends too soon"),
        ('start: "a" $', "line 1, column 12: Unexpected input"),
        ('// foo\nstart: "foo" foo', "line 2, column 14: Rule 'foo' used but not defined"),
        ('start: "a"\nstart: "b"', "line 2, column 1: Rule 'start' defined more than once"),
        ("start: A\nA: /(a)\\1/", "line 2, column 1: the terminal A holds a backreference"),
        ("start: /a(/", "line 1, column 8: the terminal /a\\(/ is not a valid regular"),
        ('start: A\nA: /a(/ | "b"', "line 2.*A is not valid"),
        ("start: INDENT\n%declare INDENT", "terminal INDENT is only declared"),
        ("start: A\n%import nowhere.A", "line 2, column 9: cannot import nowhere.lark"),
        ('start: "a"~3..2', "line 1, column 11: the repeat"),
        ('start: "ab".."c"', "line 1.*range"),
        ('start: /[/.."c"', "line 1"),
        ('other: "a"', "no rule 'start'"),
        ('start: "a" start', "no sentence"),
        ('start: t{"a"}\nt{x}: x | t{t{x}}', "expands without end"),
        ('start: ("a" | "b")* "a" ("a" | "b")~40', "too large"),
        ('start: "a"~100000000', "too large"),
        ("start: /((a{999}){999}){999}/", "too large"),
        (
            "start: A0\n" + "".join(f"A{i}: A{i + 1} A{i + 1}\n" for i in range(40)) + 'A40: "a"',
            "parts",
        ),
        ("start: " + "(" * 3000 + '"a"' + ")+" * 3000, "too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_grammar_names_place_and_cause(text, message):
    with pytest.raises(GrammarError, match=message):
        Grammar(text)


def test_a_rejected_text_is_pointed_at():
    with pytest.raises(TextRejected, match="line 2, column 6: expected ':', found '1'") as caught:
        JSON.check('{\n "é" 1}')
    assert str(caught.value).endswith('   "é" 1}\n       ^')
    with pytest.raises(TextRejected, match="found the end of the text"):
        JSON.parse("[1,")


def test_files_as_people_save_them(tmp_path):
    (tmp_path / "parts.lark").write_bytes(b'WORD: "hi"\r\n')
    path = tmp_path / "main.lark"
    path.write_bytes(b'\xef\xbb\xbf\r\ngreeting: WORD\r\n  | "yo"\r\n\r\n%import .parts.WORD')
    grammar = Grammar.from_file(path, start="greeting")
    assert grammar.parse("hi").children == ["hi"]
    path.write_text('start: "é"', encoding="utf-16")
    with pytest.raises(InputError, match="not UTF-8"):
        Grammar.from_file(path)
    with pytest.raises(InputError, match="No such file"):
        Grammar.from_file(tmp_path / "missing.lark")
