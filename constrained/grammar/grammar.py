"""The public grammar."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, reduce
from hashlib import sha256
from os import PathLike
from typing import Any, Self

import lark

from constrained.errors import (
    GrammarError,
    InputError,
    TextRejected,
    point_at,
    real_number,
    whole_number,
)
from constrained.files import read_text
from constrained.grammar.loader import Definitions
from constrained.grammar.notations import gbnf_as_lark, regex_as_lark
from constrained.grammar.parser import END_OF_TEXT
from constrained.grammar.reader import Reader, Readings, expectation, is_complete
from constrained.grammar.regex import Memory
from constrained.grammar.rules import Alt, Dot, Rules
from constrained.grammar.scanner import BUILDING, FREE, Between, Boundary, trim_states
from constrained.grammar.terminal import Terminal

MAX_IGNORED = 256  # each length of a run is a state of its own


class Grammar:
    """A context-free grammar in Lark's notation.

    Its sentences are the texts that `Lark(text, lexer="dynamic_complete")` parses. `path` is
    where the text came from; relative imports start there. `max_ignored` caps the characters in
    a run of ignored text, for a model that loops on whitespace.
    """

    def __init__(
        self,
        text: str,
        *,
        start: str = "start",
        path: str | None = None,
        max_ignored: int | None = None,
    ) -> None:
        if not isinstance(text, str):
            kind = type(text).__name__
            raise InputError(f"a grammar is Lark text, not {kind}; Grammar.from_file reads a path")
        self.text, self.start, self.path = text.removeprefix("\ufeff"), start, path
        try:
            definitions = Definitions(self.text, start, path)
            self.bodies = definitions.bodies
            self.rules = Rules(self.bodies, start, inline=False)
        except RecursionError:
            raise GrammarError("the grammar nests its groups or imports too deeply") from None
        self.terminals = definitions.terminals | definitions.ignored
        self.ignored = tuple(definitions.ignored)
        self._cap_ignored(max_ignored)

    def _cap_ignored(self, most: int | None) -> None:
        if most is not None:
            whole_number("max_ignored", most, 0)
            real_number("max_ignored", most, 0, MAX_IGNORED)
            capped = {name: replace(self.terminals[name], cap=most) for name in self.ignored}
            self.terminals = self.terminals | capped

    def with_options(self, *, start: str | None = None, max_ignored: int | None = None) -> Self:
        """A copy that starts at another of its rules, or caps its ignored text."""
        other = copy.copy(self)
        other._cap_ignored(max_ignored)
        if start is not None:
            if start not in self.bodies:
                raise GrammarError(f"the grammar has no rule {start!r} to start from")
            other.start, other.rules = start, Rules(self.bodies, start, inline=self.rules.inline)
            vars(other).pop("_lark", None)
        return other

    @cached_property
    def first_boundary(self) -> Boundary:
        memories = (terminal.memory for terminal in self.terminals.values())
        return Boundary.remembering(reduce(Memory.merged, memories, Memory()))

    @classmethod
    def from_file(cls, path: str | PathLike[str], **options: Any) -> Grammar:
        """Lark text, or GBNF if the name ends in .gbnf or .ebnf. Options are the constructor's."""
        text = read_text(path)
        try:
            if str(path).lower().endswith((".gbnf", ".ebnf")):
                if options.pop("max_ignored", None) is not None:
                    raise GrammarError("GBNF ignores no text, so it takes no max_ignored")
                return Grammar.from_gbnf(text, **options)
            return Grammar(text, path=str(path), **options)
        except GrammarError as error:
            raise GrammarError(f"{path}: {error}") from None

    @classmethod
    def from_gbnf(cls, text: str, *, start: str = "root") -> Grammar:
        """From llama.cpp's notation. The grammar's `text` is its translation to Lark."""
        return Grammar(gbnf_as_lark(text.removeprefix("\ufeff"), start))

    @classmethod
    def from_regex(cls, pattern: str) -> Grammar:
        """The texts that `re.fullmatch` matches."""
        terminal = Terminal(pattern, is_whole=True)
        try:
            with BUILDING:
                terminal.begin(FREE)
        except GrammarError as error:
            raise GrammarError(f"the pattern {error}") from None
        except RecursionError:
            raise GrammarError("the pattern nests its groups too deeply") from None
        grammar = Grammar(regex_as_lark(pattern))
        grammar.terminals = {"MATCH": terminal}  # the same language as the text's, and quicker
        return grammar

    def check(self, text: str) -> None:
        """Raise TextRejected, pointing at the fault, unless the text is a sentence."""
        self._read_sentence(text, ())

    def accepts(self, text: str) -> bool:
        try:
            self.check(text)
        except TextRejected:
            return False
        return True

    def parse(self, text: str) -> lark.Tree[lark.Token]:
        """Lark's tree for a sentence. This is Lark's own parser, far slower than `check`."""
        self.check(text)
        return self._lark.parse(text)

    @cached_property
    def _lark(self) -> lark.Lark:
        return lark.Lark(
            self.text, start=self.start, lexer="dynamic_complete", source_path=self.path
        )

    @property
    def fingerprint(self) -> str:
        """A digest of the rules and terminals, which comments and layout do not change."""
        content = self.start, sorted(self.bodies.items()), sorted(self.terminals.items())
        return sha256(ascii(content).encode()).hexdigest()

    def without_rules(self, names: Iterable[str]) -> Self:
        """A copy in which some rules match nothing, and the others are inlined if they can be."""
        other = copy.copy(self)
        other.bodies = self.bodies | dict.fromkeys(names, Alt(()))
        other.rules = Rules(other.bodies, self.start, inline=True)
        return other

    def with_words(self, words: Mapping[str, Sequence[str]]) -> Self:
        """A copy in which some terminals match exactly the given strings, read as plain text."""
        other = copy.copy(self)
        other.terminals = self.terminals | {n: Terminal(words=tuple(w)) for n, w in words.items()}
        return other

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        # Compiled rules and boundaries are interned per process, so they are made anew.
        kept = {k: v for k, v in vars(self).items() if k not in ("_lark", "first_boundary")}
        return kept | {"rules": self.rules.inline}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.rules = Rules(self.bodies, self.start, inline=state["rules"])

    def spell(self, name: str) -> str:
        """A terminal as an error message shows it."""
        words = self.terminals[name].words
        return " or ".join(map(repr, words)) if 0 < len(words) <= 5 else name

    def reader(self, parts: Collection[str]) -> Reader:
        """A reader of plain text, with no special tokens."""
        begin = cache(lambda name, boundary: self.terminals[name].begin(boundary))
        return Reader(begin, self.ignored, parts)

    def first_readings(self, reader: Reader, dots: Iterable[Dot] = ()) -> Readings:
        """The readings before any text, or those that resume at some dots of the start rule."""
        column = reader.parser.column((dot, END_OF_TEXT) for dot in dots or [self.rules.start])
        return {(Between.of((self.first_boundary,)), column, ""): None}

    def _read_sentence(self, text: str, parts: Collection[str]) -> Readings:
        data = text.encode(errors="surrogatepass")
        with BUILDING:
            trim_states()
            reader = self.reader(parts)
            readings, offset = reader.read(self.first_readings(reader), data)
            complete = {r: mark for r, mark in readings.items() if is_complete(r)}
            if complete and offset == len(data):
                return complete
            expected = expectation(readings, self.spell)
        at = len(data[:offset].decode(errors="ignore"))
        found = repr(text[at]) if at < len(text) else "the end of the text"
        raise TextRejected(point_at(text, at, f"expected {expected}, found {found}"))
