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
from constrained.automaton.thinking import TAG
from constrained.boxes.formats import format_names
from constrained.boxes.language import box_grammar
from constrained.errors import ConstrainedError, InputError
from constrained.grammar.grammar import Grammar
from constrained.vocabulary.vocabulary import Vocabulary

KEY = "constrained"

_log = logging.getLogger(KEY)


def grammar_for(spec: Any) -> Grammar:
    """From a mapping, or its JSON, with a notation's name as a key, and that one's options."""
    try:
        return _grammar(spec if isinstance(spec, str) else json.dumps(spec))
    except (ConstrainedError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"bad {KEY} argument: {error}") from None


@lru_cache(maxsize=64)
def _grammar(text: str) -> Grammar:
    options = dict(json.loads(text))
    tag, max_thinking = options.pop("after", None), options.pop("max_thinking", None)
    if tag is None and max_thinking is None:
        return _read(options)
    return _read(options).after(TAG if tag is None else tag, max_thinking)


def _read(options: dict[str, Any]) -> Grammar:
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
    if "schema" in options:
        return Grammar.from_json_schema(options.pop("schema"), **options)
    raise InputError('it needs one of "schema", "lark", "gbnf", "regex" and "format"')


class RequestStates:
    """The state of each constrained request, by the server's slot.

    A request that cannot go on gets only the end token, and its cause is logged. So it ends with
    what it has, and no request ever runs on unconstrained.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._states: dict[int, tuple[State | None, int]] = {}

    def __contains__(self, slot: int) -> bool:
        return slot in self._states

    def open(self, slot: int, spec: Any, max_tokens: int | None) -> bool:
        """Slots are reused with no notice, so this also forgets the request before."""
        self._states.pop(slot, None)
        if spec is not None:
            try:
                state = Automaton(grammar_for(spec), self._vocabulary).start(max_tokens)
            except ConstrainedError as error:
                _log.error("a request is ended with no text: %s", error)
                state = None
            self._states[slot] = state, 0
        return spec is not None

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
