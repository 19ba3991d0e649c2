"""Tells a detection that the model meant from one that the constraint made up."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right

from constrained.automaton.result import Result
from constrained.boxes.elements import Element

Verdict = tuple[str, str]  # a problem's kind and message


class Evidence:
    """What the model wanted and how sure it was, by place in the text."""

    def __init__(self, answer: Result, has_own_labels: bool) -> None:
        self._has_own_labels = has_own_labels
        self._offsets, self._logprobs = answer.offsets, answer.logprobs
        self._overruled = sorted((self._offsets[i], why) for i, why in answer.overruled.items())

    def _reasons(self, start: int, end: int) -> set[str]:
        first, last = bisect_left(self._overruled, (start,)), bisect_left(self._overruled, (end,))
        return {reason for _, reason in self._overruled[first:last]}

    def against(self, element: Element) -> Verdict | None:
        if "geometry" in self._reasons(element.start, element.end):
            return "geometry", "the model's first choice was no valid box, so this one is made up"
        if element.label and "budget" in self._reasons(element.label[0], element.label[1] + 1):
            return "budget", "the budget cut the label short"
        if not element.label and not element.values and "budget" in self._reasons(0, element.end):
            return "budget", "the budget had no room for a box"
        is_squeezed = "budget" in self._reasons(element.start, element.end)
        if not element.label and is_squeezed and self._has_own_labels:
            return "budget", "the budget had no room for the label"
        if "budget" in self._reasons(element.start, element.content or 0):
            return "budget", "the model wanted a new label, for which the budget had no room"
        return None

    def was_overruled(self, element: Element) -> bool:
        label_start, label_end = element.label or (0, -1)
        return bool(
            self._reasons(element.start, element.end) or self._reasons(label_start, label_end + 1)
        )

    def score(self, element: Element) -> float:
        """The element's unmasked probability, as a geometric mean over its coordinates."""
        if not self._logprobs:
            return math.nan
        first = bisect_right(self._offsets, element.start) - 1
        last = bisect_left(self._offsets, element.end)
        return math.exp(sum(self._logprobs[first:last]) / len(element.values))
