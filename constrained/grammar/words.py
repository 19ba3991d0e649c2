"""Keeps words apart in a grammar that ignores whitespace, as a lexer would."""

from __future__ import annotations

import re
import string
from collections.abc import Mapping

from constrained.grammar.terminal import Terminal

_WORD_CHARACTERS = string.ascii_letters + string.digits + "_"
_OTHER_LETTERS = r"[^\W\x00-\x7f]"


def ignores_whitespace(ignored: Mapping[str, Terminal]) -> bool:
    return any(_matches(t, space) for t in ignored.values() for space in (" ", "\t", "\n"))


def _matches(terminal: Terminal, text: str) -> bool:
    return text in terminal.words if terminal.words else bool(re.match(terminal.pattern, text))


def as_words(terminals: Mapping[str, Terminal]) -> dict[str, Terminal]:
    """A pattern takes the one match that `re` finds, and a keyword does not run on into a name."""
    patterns = [
        t for t in terminals.values() if t.pattern and not t.is_literal and not t.is_ignored
    ]
    names = [name for name in map(re.compile, {t.pattern for t in patterns}) if _is_name(name)]
    # Whatever begins a name, or goes on with one, whether or not the keyword could be a name.
    initials = {c for c in string.ascii_letters + "_é" for name in names if _takes(name, c)}
    changed = {}
    for key, terminal in terminals.items():
        if terminal in patterns:
            terminal = terminal._replace(is_word=True)
        elif names and terminal.is_literal and (word := _keyword(terminal)):
            rivals = [name for name in names if name.fullmatch(word)]
            going_on = {c for c in _WORD_CHARACTERS + "é" for n in rivals if n.fullmatch(word + c)}
            terminal = terminal._replace(not_before=_class(initials | going_on))
        changed[key] = terminal
    return changed


def _takes(name: re.Pattern[str], first: str) -> bool:
    return any(name.fullmatch(first + rest) for rest in ("", "a", "A", "aa", "AA"))


def _is_name(pattern: re.Pattern[str]) -> bool:
    """It matches runs of letters, and not across a space."""
    runs = [
        run for run in ("xyzxyz", "XYZXYZ", "Xyzxyz", "abcabc", "ABCABC") if pattern.fullmatch(run)
    ]
    return any(not pattern.fullmatch(f"{run} {run}") for run in runs)


def _keyword(terminal: Terminal) -> str | None:
    """A literal's text, if it begins and ends as a word does."""
    text = (
        terminal.words[0] if terminal.words else re.sub(r"\(\?\w+:|\)+$|\\", "", terminal.pattern)
    )
    return text if not terminal.is_ignored and re.fullmatch(r"[^\W\d](.*\w)?", text) else None


def _class(characters: set[str]) -> str:
    listed = "".join(sorted(characters - {"é"}))
    return "|".join(filter(None, [listed and f"[{listed}]", _OTHER_LETTERS * ("é" in characters)]))
