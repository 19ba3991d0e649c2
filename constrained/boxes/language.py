"""A format, narrowed to one job and joined with its guard."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from os import PathLike

from constrained.automaton.guard import GuardedGrammar
from constrained.boxes.formats import LABEL, Format, load_format
from constrained.boxes.geometry import MAX_CHAIN
from constrained.boxes.labels import label_list
from constrained.boxes.rules import BoxGuard, BoxRules, Tally
from constrained.errors import InputError, whole_number


def box_grammar(
    format: str | PathLike[str] | Format = "locate_anything",
    *,
    labels: Iterable[str] | None = None,
    kinds: Iterable[str] = ("box", "point"),
    max_boxes: int | None = None,
    allow_absent: bool = True,
    stop_runaways: bool = True,
    max_chain: int = MAX_CHAIN,
) -> GuardedGrammar:
    """The answers of a box format in which every box has x2 > x1 and y2 > y1.

    `labels` are the only strings that a label may be. `max_boxes` caps boxes and points together.
    More than `max_chain` different boxes in a row, each overlapping the one before, are a runaway.
    """
    format = load_format(format)
    wanted = {kinds} if isinstance(kinds, str) else set(kinds)
    if not wanted or not wanted <= {"box", "point"}:
        raise InputError(f"kinds must be 'box', 'point' or both, not {kinds!r}")
    if wanted.isdisjoint(format.kinds):
        raise InputError(f"the {format.name} format has no points")
    if max_boxes is not None:
        whole_number("max_boxes", max_boxes, 1)
    whole_number("max_chain", max_chain, 1)
    dropped = frozenset(format.kinds) - wanted - ({"absent"} if allow_absent else set())
    written = [] if labels is None else sorted(map(format.write_label, label_list(labels)))
    if written and format.tags:
        dropped |= {name for name, tag in format.box_tags.items() if tag not in written}
    grammar = _guarded(format, dropped, max_boxes, max_chain if stop_runaways else None)
    return grammar.with_words({LABEL: written}) if written and not format.tags else grammar


@lru_cache(maxsize=64)
def _guarded(
    format: Format, dropped: frozenset[str], max_boxes: int | None, max_chain: int | None
) -> GuardedGrammar:
    grammar = format.grammar.without_rules(dropped)
    rules = BoxRules(format, "point" in set(format.kinds) - dropped, max_boxes, max_chain)
    return GuardedGrammar.attach(grammar, format.parts, BoxGuard(rules, rules.idle, (), Tally()))
