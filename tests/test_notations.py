import pickle
import random
import re

import pytest
from reference import BYTES, after, lark_accepts, random_walk, strings, takes, vocabulary_of

from constrained import Automaton, Grammar, GrammarError, InputError


@pytest.mark.parametrize(
    ("pattern", "alphabet"),
    [
        ("a|ab", "ab"),
        ("a*?b??", "ab"),
        ("", "a"),
        ("(?i)é+a?", "éÉaA"),
        (r"^(?!ab)\w+$", "ab \n"),
        (r"(?=.*a)(?=.*b).{2,3}", "abc"),
        (r"a\b ?\bb|(?<=a)b", "ab "),
        (r"""[/"']|\\{2}|\\"|\x2a\n""", "/\"'\\*\n"),
        ("(?x) a b* # note", "ab #"),
        ("(a|b)*a(a|b)", "ab"),
    ],
)
def test_a_regex_means_fullmatch(pattern, alphabet):
    grammar = pickle.loads(pickle.dumps(Grammar.from_regex(pattern)))
    automaton, by_lark = Automaton(grammar, BYTES), lark_accepts(grammar.text)
    for text in strings(alphabet, 4):
        expected = bool(re.fullmatch(pattern, text))
        assert takes(automaton, text.encode()) == grammar.accepts(text) == expected, text
        assert by_lark(text) or not expected
    for seed in range(10):
        tokens, _ = random_walk(automaton.start(8), random.Random(seed))
        assert re.fullmatch(pattern, BYTES.decode(tokens))


@pytest.mark.parametrize(("pattern", "cause"), [("(a", "not a valid"), (r"(a)\1", "backreference")])
def test_a_bad_regex_is_named(pattern, cause):
    with pytest.raises(GrammarError, match=cause):
        Grammar.from_regex(pattern)


@pytest.mark.parametrize(
    ("gbnf", "pattern", "alphabet"),
    [
        ('root ::= "00" | "1" bit bit\nbit ::= [01]', "00|1[01]{2}", "01"),
        ('# c\r\nroot ::= A-b # c\r\n  | a_b\r\nA-b ::= "#"\r\na_b ::= ""', "#?", "#a"),
        ('root ::= start+\nstart ::= ("a" |) "b"', "(a?b)+", "ab"),
        ('root ::= [a]* "a" [ab]{2} | "b"{2,} | ("ba"){ 0 , 1 }', "a+[ab]{2}|bb+|(ba)?", "ab"),
        (r"root ::= [^\]\\a-b-] .?", r"[^\]\\ab-](?s:.)?", "]\\a-é\n"),
        (r'root ::= "\\\\" | "\"/\n" | "\x41\u00e9" | "\\n"', r'\\\\|"/\n|Aé|\\n', '\\"/\nAén'),
        ('root ::= "(" root ")" | "x"*?', r"x*|\(x*\)", "()x"),
    ],
)
def test_gbnf(gbnf, pattern, alphabet):
    grammar = Grammar.from_gbnf(gbnf)
    by_lark = lark_accepts(grammar.text)
    for text in strings(alphabet, 3):
        assert grammar.accepts(text) == by_lark(text) == bool(re.fullmatch(pattern, text)), text


@pytest.mark.parametrize(
    ("gbnf", "message"),
    [
        ("root ::= a", "line 1, column 10: the rule a is not defined"),
        ('root ::= "a"\nb ::= ("c"', "line 2, column 11"),
        (r'root ::= "\q"', "not an escape"),
        ("root ::= [b-a]", "backwards"),
        ('a ::= "a"', "no rule 'root'"),
    ],
)
def test_bad_gbnf_is_pointed_at(gbnf, message):
    with pytest.raises(GrammarError, match=message):
        Grammar.from_gbnf(gbnf)


def test_a_file_is_read_by_its_suffix(tmp_path):
    (path := tmp_path / "a.GBNF").write_bytes(b'\xef\xbb\xbfroot ::= "a"\r\n')
    assert Grammar.from_file(path).accepts("a")


@pytest.mark.parametrize("cap", [0, 1, 3])
def test_a_cap_on_ignored_runs(cap):
    text = 'start: "a"+\n%ignore / +/\n%ignore /é[^\\n]*\\n/'
    grammar, by_lark = Grammar(text, max_ignored=cap), lark_accepts(text)
    automaton = Automaton(grammar, BYTES)
    for sentence in strings("a é\n", 5):
        runs = re.findall(r"(?: |é[^\n]*\n)+", sentence)
        expected = by_lark(sentence) and all(len(run) <= cap for run in runs)
        assert takes(automaton, sentence.encode()) == grammar.accepts(sentence) == expected
    assert grammar.fingerprint != Grammar(text).fingerprint


def test_a_cap_holds_across_tokens():
    vocabulary = vocabulary_of(["a", " ", "  ", " a", "  a", "a  "])
    start = Automaton(Grammar('start: "a"+\n%ignore " "', max_ignored=2), vocabulary).start()
    assert after(start, [1]).allowed().tolist() == [0, 1, 3, 5]
    assert after(start, [5]).allowed().tolist() == [0, 5, 6]
    with pytest.raises(InputError, match="max_ignored"):
        Grammar('start: "a"', max_ignored=-1)
