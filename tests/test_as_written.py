"""Grammars as people write them: tags, words, tight budgets, and llguidance's dialect."""

import random
import threading

import lark
import llguidance
import numpy as np
import pytest
from reference import strings, takes, vocabulary_of
from toy import Toy

from constrained import (
    Automaton,
    BudgetError,
    FunctionModel,
    Grammar,
    GrammarError,
    Trie,
    TrieError,
    Vocabulary,
    generate,
    sample,
)

BYTES = [bytes([i]) for i in range(256)]
TAGGED = vocabulary_of([*BYTES, "ab"], ["<tool_call>", "</think>"])
CALL, THINK = TAGGED.special["<tool_call>"], TAGGED.special["</think>"]


def walk(automaton, rng, budget):
    state, tokens = automaton.start(budget), []
    while not state.finish_reason:
        allowed = state.allowed().tolist()
        tokens.append(rng.choice([t for t in allowed if t < 128] or allowed))
        state = state.advance(tokens[-1])
    return automaton.vocabulary.decode(tokens)


@pytest.mark.parametrize(
    "grammar",
    [
        Grammar(r'start: "x<tool_call>\n" /[a-z]+/'),
        Grammar(r"start: /x<tool_call>\n[a-z]+/"),
        Grammar.from_gbnf(r'root ::= "x<tool_call>\n" [a-z]+'),
        Grammar.from_regex(r"x<tool_call>\n[a-z]+"),
        Grammar(r'start: "x" <tool_call> "\n" /[a-z]+/'),
        Grammar(rf'start: "x" <[{CALL}]> "\n" /[a-z]+/'),
        Grammar.from_gbnf(rf'root ::= "x" <[{CALL}]> "\n" [a-z]+'),
    ],
)
def test_a_special_token_counts_wherever_it_is_spelled(grammar):
    automaton = Automaton(grammar, TAGGED)
    assert takes(automaton, [*b"x", CALL, *b"\nab"])
    assert automaton.start(6).advance(ord("x")).allowed().tolist() == [CALL]


def test_a_wildcard_takes_no_special_token():
    automaton = Automaton(Grammar.from_regex(r".*<tool_call>.*"), TAGGED)
    assert takes(automaton, [*b"a", CALL, *b"b"])
    assert not takes(automaton, [THINK, CALL])


SQL = """
start: "SELECT"i NAME ("," NAME)* "FROM" NAME ("LIMIT" INT INT?)?
NAME: /[a-c_]\\w*/ | /[A-Z]+/
%import common.INT
%ignore " "
"""


def test_words_stay_apart():
    assert Grammar(SQL).accepts("select a,b FROM c LIMIT 1 2")
    for glued in "SELECTa FROM b", "SELECT aFROM b", "SELECT a FROMb":
        assert not Grammar(SQL).accepts(glued)
        assert Grammar(SQL, lexer="dynamic_complete").accepts(glued)
    automaton, rng, parser = Automaton(Grammar(SQL), TAGGED), random.Random(0), lark.Lark(SQL)
    for _ in range(40):
        assert parser.parse(walk(automaton, rng, 40))


def test_a_trie_of_the_wider_language_resumes_or_names_the_way():
    model = Toy(vocabulary_of(["if", "ab", " ", "("]))

    def resume(text, **options):
        saved = Trie()
        wide = Grammar(text, lexer="dynamic_complete")
        sample(model, [0], wide, n=9, max_tokens=4, trie=saved, seed=0)
        grammar, trie = Grammar(text, **options), Trie.loads(saved.json())
        return len(sample(model, [0], grammar, n=2, max_tokens=4, trie=trie))

    text = 'start: "if" NAME\nNAME: /[a-z]+/\n%ignore " "'
    with pytest.raises(TrieError, match='lexer="dynamic_complete"'):
        resume(text)
    assert resume(text, lexer="dynamic_complete") == resume(text.replace(" NAME", ' "(" NAME')) == 2


JSON = """
start: value
value: "{" (STRING ":" value ("," STRING ":" value)*)? "}" | STRING | /[0-9]+/
STRING: /"[^"]*"/
%ignore " "
"""


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        (Grammar(JSON), '{"a": {"b": {"c": 1}}}'),
        (Grammar.from_json_schema({}), '{"a": {"b": {"c": 1}}}'),
        (Grammar('start: "The" " " "answer" " " "is" " " ("yes"|"no")'), "The answer is yes"),
        (
            Grammar("start: c~100\nc: /[a-z ]/"),
            ("the quick brown fox jumps over a lazy dog " * 3)[:100],
        ),
    ],
    ids=["json", "schema", "words", "characters"],
)
def test_a_budget_does_not_change_an_answer_that_fits(
    grammar, text, smol_tokenizer, smol_vocabulary
):
    tokens = [*smol_tokenizer.encode(text), smol_vocabulary.eos[0]]

    def rows(prefixes):
        logits = np.zeros((len(prefixes), len(smol_vocabulary)), np.float32)
        logits[range(len(prefixes)), [tokens[len(prefix) - 1] for prefix in prefixes]] = 30
        return logits

    model = FunctionModel(rows, smol_vocabulary)
    [result] = generate(model, [0], grammar, max_tokens=len(tokens))
    assert (result.text, result.finish_reason) == (text, "stop")
    assert sample(model, [0], grammar, n=1, max_tokens=len(tokens), seed=0)[0].text == text
    automaton, rng = Automaton(grammar, smol_vocabulary), random.Random(0)
    assert all(grammar.accepts(walk(automaton, rng, len(tokens))) for _ in range(3))


def test_sample_refuses_what_certainly_cannot_fit():
    with pytest.raises(BudgetError):
        sample(Toy(), [0], Grammar('start: "a"~20'), n=1, max_tokens=5)


class Bytes:
    """A tokenizer as llguidance wants one."""

    tokens, eos_token_id, bos_token_id = (*BYTES, b"\xff<eos>"), 256, None
    special_token_ids = (256,)

    def __call__(self, text):
        return list(text.encode() if isinstance(text, str) else text)


def llguidance_accepts(text):
    tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(Bytes()))
    first = llguidance.LLMatcher(tokenizer, text, log_level=0)
    assert not first.is_error(), first.get_error()

    def accepts(sentence):
        matcher = first.deep_copy()
        return all(map(matcher.consume_token, sentence.encode())) and matcher.is_accepting()

    return accepts


DIALECT = [
    'start: "a"{2,3} "b"{,1} "1"{1,}',
    'start: "a" /(b*)/ "" "1"',
    "start: A\nA: /[ab]+/ & ~/.*bb.*/",
    'start: head "1"\nhead[lazy]: /[ab1]*b/',
    'start: head "1"\nhead[suffix="b"]: /[ab1]*/',
    r'start: /\p{Ll}+/ "1"',
    'start: "a" item\nitem: %json {"type": "integer", "maximum": 11}',
]


@pytest.mark.parametrize(
    "text", [*DIALECT, "start: /1|1a/", 'start: "a" "b"+ "1"\n%ignore " "', "start: /a+/ /[ab]/"]
)
def test_the_dialect_means_what_it_means_to_llguidance(text):
    grammars, oracle = [Grammar(text, dialect="llguidance")], llguidance_accepts(text)
    grammars += [Grammar(text)] if text in DIALECT else []
    for sentence in strings("ab1 ", 5):
        assert {grammar.accepts(sentence) for grammar in grammars} == {oracle(sentence)}, sentence


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start: a\na[max_tokens=3]: /.*/", "max_tokens.*bound the pattern"),
        ('start: A\nA: %regex {"substring_words": "a b"}', "%regex is not supported"),
        ('start: "a" <nothing>', "<nothing> is not a special token"),
    ],
)
def test_what_is_unsupported_is_named(text, message):
    with pytest.raises(GrammarError, match=message):
        Automaton(Grammar(text), TAGGED).start().mask()


class Tekken:
    n_words, eos_id, unk_id, special_ids = 5, 1, 0, frozenset([0, 1, 2])

    def id_to_piece(self, token):
        return ["<unk>", "</s>", "[TOOL_CALLS]"][token]

    def id_to_byte_piece(self, token):
        return [b"\xe9", b" a"][token - 3]


class SentencePiece:
    n_words, eos_id, unk_id, special_ids = 5, 1, 0, frozenset([1, 2])

    def id_to_piece(self, token):
        return ["<unk>", "</s>", "[TOOL_CALLS]", "<0xE9>", "▁a"][token]


@pytest.mark.parametrize("plain", [Tekken(), SentencePiece()])
def test_mistrals_tokenizers_are_read(plain):
    def holding(**fields):
        return type("Wrapper", (), fields)

    backend = holding(tokenizer=holding(instruct_tokenizer=holding(tokenizer=plain)))
    for wrapper in backend, holding(tokenizer=plain):
        vocabulary = Vocabulary.from_tokenizer(wrapper)
        assert list(vocabulary.tokens) == [None, None, None, b"\xe9", b" a"]
        assert (vocabulary.special["[TOOL_CALLS]"], vocabulary.eos) == (2, (1,))


def test_one_grammar_never_waits_for_another():
    busy, other = (Automaton(Grammar(f"start: /{c}+/"), TAGGED) for c in "qr")
    found = []
    with busy._dfa.lock:
        thread = threading.Thread(target=lambda: found.append(other.start().allowed().tolist()))
        thread.start()
        thread.join(20)
    assert found == [[ord("r")]]
    assert Automaton(Grammar("start: /q+/  // the same"), TAGGED)._dfa is busy._dfa


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"((?!foo|bar|baz).){1,900}", "a fob " * 150, "a fob " * 150 + "a"),
        (r"(\w{1,20} ?){1,100}", "some words here", "two  spaces"),
        (r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[@$!%*?&]).{8,20}", "Passw0rd!", "Password!"),
    ],
    ids=["lookahead", "nested", "password"],
)
def test_hard_patterns_work(pattern, good, bad, smol_tokenizer, smol_vocabulary):
    automaton = Automaton(Grammar.from_regex(pattern), smol_vocabulary)
    assert takes(automaton, smol_tokenizer.encode(good))
    assert not takes(automaton, smol_tokenizer.encode(bad))


@pytest.mark.parametrize(
    "text", [r'/[ab ]{1,26}\b/ "."', r"/[ab]{1,26}/ /(?<!a)b/", r"/[ab ]{1,26}/ /\b\./"]
)
def test_a_long_count_beside_a_lookaround_loses_no_sentence(text):
    grammar, words = (
        Grammar(f"start: {text}"),
        vocabulary_of(["a", "b", " ", ".", "ab", "a ", "b."]),
    )
    automaton, rng = Automaton(grammar, words), random.Random(0)
    for length in [*range(1, 31)] * 6:
        tokens = [
            *rng.choices([0, 1, 1, 4, *[2, 5] * (" ]" in text)], k=length),
            rng.choice([1, 3, 6]),
        ]
        assert takes(automaton, tokens) == grammar.accepts(words.decode(tokens))
    assert all(grammar.accepts(walk(automaton, rng, budget)) for budget in range(4, 40))


@pytest.mark.parametrize(
    ("schema", "least"),
    [
        ({"type": "string", "minLength": 20}, 8),
        ({"type": "object", "properties": {"a": {"type": "object"}}, "required": ["a"]}, 8),
    ],
)
def test_the_least_budget_uses_long_tokens(schema, least):
    words = vocabulary_of([*BYTES, "aaaa", "}}"])
    assert Automaton(Grammar.from_json_schema(schema), words).least_budget() == least


def test_a_grammar_too_rich_to_count_across_terminals_still_keeps_its_budget(monkeypatch):
    monkeypatch.setattr("constrained.automaton.costs.SPANNING_WORK", 20)
    grammar = Grammar('start: "(" start ")" | "(" "(" "x" ")" ")"')
    automaton, rng = Automaton(grammar, vocabulary_of([*"(x)", "((", "))"])), random.Random(0)
    assert automaton.least_budget() == 5  # where four tokens would do
    assert all(grammar.accepts(walk(automaton, rng, budget)) for budget in range(5, 30))
