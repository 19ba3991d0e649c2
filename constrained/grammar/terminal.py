"""A terminal's definition, apart from its name and its grammar."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from constrained.grammar import threads as nfa
from constrained.grammar.regex import MATCH, Memory, Regex
from constrained.grammar.scanner import Boundary, Capped, Matching, Scanner, Watched, Words

compile_regex = lru_cache(maxsize=2048)(Regex)


@dataclass(frozen=True)
class Terminal:
    """A regular expression, or else a list of exact strings."""

    pattern: str = ""
    words: tuple[str, ...] = ()
    is_literal: bool = False  # written as a string in the grammar, perhaps with a flag
    is_ignored: bool = False
    is_whole: bool = False  # matches as `re.fullmatch` does
    cap: int | None = None  # on the characters in a run of ignored text

    @property
    def regex(self) -> Regex:
        return compile_regex(self.pattern, True) if self.is_whole else compile_regex(self.pattern)

    @property
    def is_plain(self) -> bool:
        return self.is_literal and bool(self.words)

    @property
    def takes_special_tokens(self) -> bool:
        return self.is_literal or bool(self.pattern and self.regex.is_tag_shaped())

    @property
    def memory(self) -> Memory:
        """What the terminal must know of the text before it."""
        if self.pattern and (regex := self.regex).looks_before_start:
            return regex.memory
        return Memory()

    def begin(self, boundary: Boundary) -> Scanner:
        """The state before the terminal's first byte."""
        scanner = self._begin(Boundary.of(boundary.watches))
        return scanner if self.cap is None else Capped.of(scanner, boundary.ignored, self.cap)

    def _begin(self, boundary: Boundary) -> Scanner:
        if self.words:
            return Watched.begin(Words.of(tuple(map(str.encode, self.words))), boundary)
        regex = self.regex
        # Lark tries shorter matches on a text cut out of its surroundings. A terminal that looks
        # at those surroundings gets Lark's default instead: the one match that `re` finds.
        longest = self.is_ignored or regex.looks_ahead or regex.looks_before_start
        longest &= not self.is_whole
        behind = boundary.behind if regex.looks_before_start else ()
        threads = nfa.expand([(regex.start, nfa.NO_CLAIMS)], behind)
        threads = [thread for thread in threads if thread[0] is not MATCH]  # no terminal is empty
        return Watched.begin(Matching.begin(regex, longest, threads, behind) or Scanner(), boundary)
