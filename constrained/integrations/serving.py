"""Grammars that arrive with requests, in a server that an exception would stop."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from constrained.automaton.automaton import Automaton
from constrained.automaton.logits import Logits
from constrained.automaton.state import State
from constrained.automaton.vocabulary import Vocabulary
from constrained.boxes.formats import format_names
from constrained.boxes.language import box_grammar
from constrained.errors import ConstrainedError, InputError
from constrained.grammar.grammar import Grammar

KEY = "constrained"

_log = logging.getLogger(KEY)
_automaton = lru_cache(maxsize=64)(Automaton)


def grammar_for(wish: Any) -> Grammar:
    """From a mapping, or its JSON, with "lark", "gbnf", "regex" or "format", and their options."""
    try:
        return _grammar(wish if isinstance(wish, str) else json.dumps(wish, sort_keys=True))
    except (ConstrainedError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"bad {KEY} argument: {error}") from None


@lru_cache(maxsize=64)
def _grammar(text: str) -> Grammar:
    options = dict(json.loads(text))
    # A request comes from a stranger, so it may name no file of the server's.
    if "lark" in options:
        source = options.pop("lark")
        if re.search(r"%import(?![ \t]+(common|unicode|python|lark)[ \t]*[.(])", source):
            raise InputError("a request's grammar may import only Lark's own libraries")
        return Grammar(source, path=None, **options)
    if "format" in options:
        if options["format"] not in format_names():
            raise InputError(f"format must be one of {', '.join(format_names())}")
        return box_grammar(**options)
    if "gbnf" in options:
        return Grammar.from_gbnf(options.pop("gbnf"), **options)
    if "regex" in options:
        return Grammar.from_regex(options.pop("regex"), **options)
    raise InputError('it needs one of "lark", "gbnf", "regex" and "format"')


class Slots:
    """The state of each constrained request, by the server's slot.

    A request that cannot go on gets only the end token, and its cause is logged. So it ends with
    what it has, and no request ever runs on unconstrained.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._states: dict[int, tuple[State | None, int]] = {}

    def __contains__(self, slot: int) -> bool:
        return slot in self._states

    def open(self, slot: int, wish: Any, max_tokens: int | None) -> bool:
        """Slots are reused with no notice, so this also forgets the request before."""
        self._states.pop(slot, None)
        if wish is not None:
            try:
                state = _automaton(grammar_for(wish), self._vocabulary).start(max_tokens)
            except ConstrainedError as error:
                _log.error("a request is ended with no text: %s", error)
                state = None
            self._states[slot] = state, 0
        return wish is not None

    def length(self, slot: int) -> int:
        return self._states[slot][1]

    def commit(self, slot: int, tokens: Sequence[int]) -> None:
        state, length = self._states[slot]
        self._states[slot] = _after(state, tokens), length + len(tokens)

    def apply(self, slot: int, draft: Sequence[int], row: Logits) -> None:
        """Mask the row that follows the committed tokens and a draft, which may be invalid."""
        if state := _after(self._states[slot][0], draft):
            state.apply(row)
        else:
            row[:] = -float("inf")
            row[self._vocabulary.eos[0]] = 0


def _after(state: State | None, tokens: Sequence[int]) -> State | None:
    try:
        states = [state, *state.valid_prefix(tokens)] if state else []
        if len(states) > len(tokens) and (last := states[-1]):
            last.mask()
            return last
    except ConstrainedError as error:  # the automaton has outgrown a limit
        _log.error("a request is ended early: %s", error)
    return None
