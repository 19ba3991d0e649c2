"""Tells a detection that the model meant from one that the constraint made up."""

from __future__ import annotations

import math
import re
from bisect import bisect_left, bisect_right

from constrained.automaton.result import Result
from constrained.boxes.elements import Element, Span
from constrained.boxes.formats import ABSENT, LABEL, Format
from constrained.boxes.labels import match_label, plain

Verdict = tuple[str, str]  # a problem's kind and message
LONGEST_OPENER = 24  # bytes of the tag before a label
_CLOSING = re.compile(rb"\s*(?:[\])}]|</|```)|\Z")  # matches at the start of an end token, too


class Evidence:
    """What the model wanted and how sure it was, by place in the text."""

    def __init__(self, answer: Result, format: Format) -> None:
        self._answer, self._format, self._offsets = answer, format, answer.offsets
        self._overruled = sorted(answer.overruled) if answer.pieces else []

    def _tokens(self, start: int, end: int) -> range:
        """The positions of the tokens that hold some of these bytes."""
        first = max(bisect_right(self._offsets, start) - 1, 0)
        return range(first, min(bisect_left(self._offsets, end), len(self._answer.pieces)))

    def _overruled_in(self, start: int, end: int) -> list[int]:
        if not self._overruled or start >= end:
            return []
        tokens, overruled = self._tokens(start, end), self._overruled
        return overruled[bisect_left(overruled, tokens.start) : bisect_left(overruled, tokens.stop)]

    def _reasons(self, start: int, end: int) -> set[str]:
        return {self._answer.overruled[i] for i in self._overruled_in(start, end)}

    def _wishes(self, start: int, end: int) -> list[bytes]:
        """What the model firmly wanted in place of some bytes, where the grammar forbade it."""
        answer, found = self._answer, self._overruled_in(start, end)
        wishes = (answer.wanted.get(i) for i in found if answer.overruled[i] == "grammar")
        return [wish for wish in wishes if wish is not None and not wish.isspace()]

    def against(self, element: Element, previous_end: int) -> Verdict | None:
        if not self._overruled:
            return None
        start, end, label = element.start, element.end, element.label
        if element.values and self._wanted_to_stop(element, previous_end):
            return "forced", "the model wanted to stop before this box"
        if "geometry" in self._reasons(start, end):
            return "geometry", "the model's first choice was no valid box, so this one is made up"
        if label and "budget" in self._reasons(label[0], label[1] + 1):
            return "budget", "the budget cut the label short"
        if not label and not element.values and "budget" in self._reasons(0, end):
            return "budget", "the budget had no room for a box"
        if not label and self._format.label_in_element and "budget" in self._reasons(start, end):
            return "budget", "the budget had no room for the label"
        if "budget" in self._reasons(start, element.places[0][0]):
            return "budget", "the model wanted a new label, for which the budget had no room"
        if not element.values and self.is_forced(previous_end if not label else start, end):
            return "forced", "the model did not say that nothing is there"
        if element.values and self._is_made_up(element):
            return "forced", "the model wanted something else here, so this box is made up"
        if label and (wish := self._other_label(label)) is not None:
            return "label", f"the model wanted another label, {wish!r}"
        return None

    def follows_runaway(self, element: Element) -> bool:
        """Whether its label was opened only because a runaway was stopped."""
        start = element.label[0] if element.label else 0
        return "runaway" in self._reasons(max(start - LONGEST_OPENER, 0), start)

    def is_forced(self, start: int, end: int) -> bool:
        return bool(self._wishes(start, end))

    def _wanted_to_stop(self, element: Element, previous_end: int) -> bool:
        before, label = self._wishes(previous_end, element.start + 1), element.label
        if label and previous_end <= label[0] < element.start:  # a label's end is judged with it
            before = self._wishes(previous_end, label[0])
        return any(map(_CLOSING.match, before)) if previous_end else b"" in before

    def _is_made_up(self, element: Element) -> bool:
        """The model wanted to close it early, or no such number."""
        first, last = element.places[0][0], element.places[-1][1]
        if any(map(_CLOSING.match, self._wishes(first, last))):
            return True
        wishes = [wish for place in element.places for wish in self._wishes(*place)]
        if wishes and self._format.matches(ABSENT, wishes[0].strip()):
            return False  # the user has asked for a box, with allow_absent=False
        return any(wish.strip(b" \"'[") for wish in wishes)

    def _other_label(self, label: Span) -> str | None:
        """What the model wanted, if the grammar forced a label that is not just that, tidied."""
        answer, (start, end) = self._answer, label
        if self._format.tags or not self._wishes(start, end + 1):
            return None
        tokens = self._tokens(start, end + 1)
        pieces = [answer.wanted.get(i, answer.pieces[i]) for i in tokens]
        skipped = start - self._offsets[tokens.start]
        text = b"".join(pieces)[skipped:].decode(errors="ignore")
        match = re.match(self._format.pattern(LABEL), text)
        wish = self._format.read_label(match[0].encode()) if match else ""
        written = b"".join(answer.pieces[tokens.start : tokens.stop])[skipped:][: end - start]
        forced = self._format.read_label(written)
        # A label in fewer tokens than the model would take shows only the start of its wish.
        is_start = tokens[-1] not in answer.wanted and plain(forced).startswith(plain(wish))
        words = [piece.decode(errors="ignore") for piece in pieces]
        return None if is_start or match_label(wish, [forced], words) else wish

    def words(self, span: Span) -> list[str] | None:
        """The tokens of a label. None if only its text is known."""
        pieces = self._answer.pieces
        return [pieces[i].decode(errors="ignore") for i in self._tokens(*span)] if pieces else None

    def was_overruled(self, element: Element) -> bool:
        label_start, label_end = element.label or (0, -1)
        return bool(
            self._overruled_in(element.start, element.end)
            or self._overruled_in(label_start, label_end + 1)
        )

    def score(self, element: Element) -> float:
        """The unmasked probability of the element and its label, as a mean over its coordinates."""
        if not self._answer.logprobs:
            return math.nan
        tokens = set(self._tokens(element.start, element.end))
        if element.label and element.label[0] < element.start:
            tokens.update(self._tokens(element.label[0], element.label[1] + 1))
        return math.exp(sum(self._answer.logprobs[i] for i in tokens) / len(element.values))
