"""A format, narrowed to one job and joined with its guard."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from os import PathLike

from constrained.automaton.guard import GuardedGrammar
from constrained.boxes.formats import LABEL, Format, load_format
from constrained.boxes.geometry import BoxGuard, BoxRules, Tally
from constrained.errors import InputError, whole_number


def box_grammar(
    format: str | PathLike[str] | Format = "locate_anything",
    *,
    labels: Iterable[str] | None = None,
    kinds: Iterable[str] = ("box", "point"),
    max_boxes: int | None = None,
    allow_absent: bool = True,
    stop_runaways: bool = True,
) -> GuardedGrammar:
    """The answers of a box format in which every box has x2 > x1 and y2 > y1.

    `labels` are the only strings that a label may be. `max_boxes` caps boxes and points together.
    """
    format = load_format(format)
    wanted = {kinds} if isinstance(kinds, str) else set(kinds)
    if not wanted or not wanted <= {"box", "point"}:
        raise InputError(f"kinds must be 'box', 'point' or both, not {kinds!r}")
    if wanted.isdisjoint(format.kinds):
        raise InputError(f"the {format.name} format has no points")
    if max_boxes is not None:
        whole_number("max_boxes", max_boxes, 1)
    kept = frozenset(wanted | {"absent"} if allow_absent else wanted)
    grammar = _guarded(format, kept, max_boxes, stop_runaways)
    if labels is None:
        return grammar
    return grammar.with_words({LABEL: sorted(set(map(format.write_label, label_list(labels))))})


def label_list(labels: Iterable[str]) -> list[str]:
    if isinstance(labels, str):
        raise InputError(f"labels must be a list of strings; for one label, pass [{labels!r}]")
    if not (listed := list(labels)):
        raise InputError("labels is empty; pass None to allow any label")
    return listed


@lru_cache(maxsize=64)
def _guarded(
    format: Format, kinds: frozenset[str], max_boxes: int | None, stop_runaways: bool
) -> GuardedGrammar:
    grammar = format.grammar.without_rules(set(format.kinds) - kinds)
    rules = BoxRules(format, "point" in kinds.intersection(format.kinds), max_boxes, stop_runaways)
    return GuardedGrammar.attach(grammar, format.parts, BoxGuard(rules, rules.idle, (), Tally()))
