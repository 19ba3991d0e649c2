"""What was found in one picture."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from constrained.automaton.arrays import Array
from constrained.boxes.geometry import overlap
from constrained.errors import InputError


class Problem(NamedTuple):
    """A stretch of an answer that gave no detection, and why.

    `kind` is "malformed", "truncated", "geometry", "runaway", "budget" or "label". `position`
    counts characters. `coordinates` are those of the box or point left out, if there is one.
    """

    kind: str
    position: int
    text: str
    message: str
    label: str | None = None
    coordinates: tuple[float, ...] | None = None


@dataclass(eq=False)
class Detections:
    """Boxes and points, in pixels if `size` is known and else in the format's units.

    `labels`, `scores` and `overruled` run beside `xyxy`, and the `point_` fields beside `points`.
    A score is NaN where the probabilities are unknown. `absent` lists the labels that the model
    said are not there, with None for an answer that named no label.
    """

    xyxy: Array = field(default_factory=lambda: np.empty((0, 4)))
    labels: list[str | None] = field(default_factory=list)
    scores: Array = field(default_factory=lambda: np.empty(0))
    overruled: Array = field(default_factory=lambda: np.empty(0, bool))
    points: Array = field(default_factory=lambda: np.empty((0, 2)))
    point_labels: list[str | None] = field(default_factory=list)
    point_scores: Array = field(default_factory=lambda: np.empty(0))
    point_overruled: Array = field(default_factory=lambda: np.empty(0, bool))
    absent: list[str | None] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    size: tuple[int, int] | None = None
    text: str = ""
    finish_reason: str | None = None

    def __len__(self) -> int:
        return len(self.xyxy)

    def filter(self, *, min_score: float = 0, min_area: float = 0, max_area: float = 1) -> Self:
        """Keep what scores high enough, and the boxes within a share of the picture's area.

        `max_area=0.98` drops the whole-picture box that some models give in place of "absent".
        """
        for name, value in ("min_score", min_score), ("min_area", min_area), ("max_area", max_area):
            if not 0 <= value <= 1:
                raise InputError(f"{name} must lie between 0 and 1, not {value!r}")
        if min_score and np.isnan([*self.scores, *self.point_scores]).any():
            raise InputError("these detections were parsed from text, and have no scores")
        keep = ~(self.scores < min_score)
        if min_area or max_area < 1:
            if self.size is None:
                raise InputError("filtering by area needs the picture's size")
            share = (self.xyxy[:, 2:] - self.xyxy[:, :2]).prod(axis=1) / np.prod(self.size)
            keep &= (share >= min_area) & (share <= max_area + 1e-9)
        return self._subset(keep, ~(self.point_scores < min_score))

    def suppress(self, iou: float = 0.5, *, across_labels: bool = False) -> Self:
        """Drop each box that overlaps a better one, or unscored an earlier one, by over `iou`."""
        if not 0 <= iou <= 1:
            raise InputError(f"iou must lie between 0 and 1, not {iou!r}")
        keep = np.zeros(len(self), bool)
        kept: dict[str | None, list[list[float]]] = {}
        boxes = self.xyxy.tolist()
        for i in np.argsort(-self.scores, kind="stable"):
            rivals = kept.setdefault(None if across_labels else self.labels[i], [])
            if all(overlap(boxes[i], rival, edge=0) <= iou for rival in rivals):
                keep[i] = True
                rivals.append(boxes[i])
        return self._subset(keep, np.ones(len(self.points), bool))

    def _subset(self, boxes: Array, points: Array) -> Self:
        return replace(
            self,
            xyxy=self.xyxy[boxes],
            labels=[self.labels[i] for i in boxes.nonzero()[0]],
            scores=self.scores[boxes],
            overruled=self.overruled[boxes],
            points=self.points[points],
            point_labels=[self.point_labels[i] for i in points.nonzero()[0]],
            point_scores=self.point_scores[points],
            point_overruled=self.point_overruled[points],
        )
