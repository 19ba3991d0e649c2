"""The one place that knows what makes a box valid, and what makes an answer a runaway."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from constrained.automaton.guard import Limits, Value
from constrained.boxes.formats import CORNERS, LABEL, MORE, Format

RUN_LIMIT = 9  # boxes in a row, each overlapping the one before
RUN_OVERLAP = 0.5
REPEAT_LIMIT = 3  # times that one label comes with the same boxes
REMEMBERED_GROUPS = 1024  # keeps a step's cost flat; a longer cycle ends by the budget

Box = tuple[int, int, int, int]
_NEVER = range(0)
_new = object.__new__


def overlap(a: Sequence[float], b: Sequence[float], edge: float = 1) -> float:
    """Intersection over union. With `edge` 1 the ends count, so a flat box still overlaps."""
    ax1, ay1, ax2, ay2 = a
    bx1, by1, bx2, by2 = b
    width = (ax2 if ax2 < bx2 else bx2) - (ax1 if ax1 > bx1 else bx1) + edge
    if width <= 0 or (height := min(ay2, by2) - max(ay1, by1) + edge) <= 0:
        return 0.0
    both = width * height
    areas = (ax2 - ax1 + edge) * (ay2 - ay1 + edge) + (bx2 - bx1 + edge) * (by2 - by1 + edge)
    return both / (areas - both)


class Tally(NamedTuple):
    """What the finished elements add up to. A group is a label with its elements."""

    label: bytes = b""
    last: Box | None = None  # a point counts as a box of no size
    run: int = 0  # elements in the chain of overlaps that ends at `last`
    boxes: int = 0
    group: int = 0  # a digest of the label and its elements so far
    earlier: tuple[int, ...] = ()  # the digests of earlier groups


class BoxRules:
    """A format's limits under some settings, each made once."""

    def __init__(
        self, format: Format, has_points: bool, max_boxes: int | None, stop_runaways: bool
    ) -> None:
        self.format, self.max_boxes, self.stop_runaways = format, max_boxes, stop_runaways
        self._settings = format.name, has_points, max_boxes, stop_runaways
        order, top = format.order, format.top
        self.slots = tuple(order.index(name) for name in CORNERS)
        # A box that starts on the far edge could never close. A point may lie there, so where
        # the two start alike the choice is put off until X2.
        self._shared = has_points and "X" not in format.parts.names
        lows = {} if self._shared else {"X1": range(top["X2"]), "Y1": range(top["Y2"])}
        self.idle = Limits(lows, "geometry")
        self.steps = [_Above(name, top[name]) if name[1] == "2" else None for name in order]
        self.partners = [order.index(name[0] + "1") for name in order]
        self.point_only = Limits({order[2]: _NEVER, MORE: _NEVER}, "geometry")
        self.edge = (top[order[0][0] + "2"], top[order[1][0] + "2"]) if self._shared else None
        no_element = dict.fromkeys(format.element_starts, _NEVER)
        nothing = no_element | ({format.ref_part: _NEVER} if format.ref_part else {})
        self.group_over = Limits(no_element, "runaway", is_stop=True)
        self.answer_over = Limits(nothing, "runaway", is_stop=True)
        self.full = Limits(nothing, "max_boxes", is_stop=True)

    def __repr__(self) -> str:
        return f"BoxRules{self._settings}"

    def box(self, values: Sequence[int]) -> Box:
        if len(values) == 2:
            x, y = values if self.slots[0] < self.slots[1] else values[::-1]
            return x, y, x, y
        a, b, c, d = self.slots
        return values[a], values[b], values[c], values[d]


class _Above(dict[int, Limits]):
    """The limits on a far corner, by the near one's value."""

    def __init__(self, part: str, top: int) -> None:
        self._part, self._top = part, top

    def __missing__(self, low: int) -> Limits:
        return self.setdefault(low, Limits({self._part: range(low + 1, self._top + 1)}, "geometry"))

    def __reduce__(self) -> tuple[type[_Above], tuple[str, int]]:
        return _Above, (self._part, self._top)


class BoxGuard:
    """Follows an answer part by part. `values` are the coordinates of the open element."""

    __slots__ = ("limits", "rules", "tally", "values")

    def __init__(
        self, rules: BoxRules, limits: Limits, values: tuple[int, ...], tally: Tally
    ) -> None:
        self.rules, self.limits, self.values, self.tally = rules, limits, values, tally

    def __repr__(self) -> str:
        return f"BoxGuard({self.rules})"

    def advance(self, part: str, value: Value) -> BoxGuard:
        rules = self.rules
        if isinstance(value, int):
            values = (*self.values, value)
            count = len(values)
            if count == 4 and part == rules.format.last_part:
                return self._close(values, self.tally)
            step = rules.steps[count & 3]
            if step is None:
                limits = rules.idle
            elif count == 2 and (edge := rules.edge) and (values[0] >= edge[0] or value >= edge[1]):
                limits = rules.point_only
            else:
                limits = step[values[rules.partners[count]]]
            guard = _new(BoxGuard)  # quicker than a call of the class
            guard.rules, guard.limits, guard.values, guard.tally = rules, limits, values, self.tally
            return guard
        format, tally = rules.format, self.tally
        if part == LABEL:
            tally = self._labelled(value)
        if part == format.last_part:
            return self._close(self.values, tally)
        if part == LABEL or part == format.ref_part:
            return BoxGuard(rules, rules.idle, self.values, tally)
        return self

    def _labelled(self, label: bytes) -> Tally:
        old = self.tally
        earlier = (*old.earlier[1 - REMEMBERED_GROUPS :], old.group)
        digest = hash(int.from_bytes(label))  # unlike hash(label), the same in every process
        if self.rules.format.label_in_element and label == old.label:
            return Tally(label, old.last, old.run, old.boxes, digest, earlier)
        return Tally(label, None, 0, old.boxes, digest, earlier)

    def _close(self, values: tuple[int, ...], tally: Tally) -> BoxGuard:
        rules = self.rules
        label, last, run, count, group, earlier = tally
        group = hash((group, values))
        box = rules.box(values) if values else None
        if box:
            count += 1
            run = run + 1 if last and overlap(box, last) >= RUN_OVERLAP else 1
        if count == rules.max_boxes:
            limits = rules.full
        elif not rules.stop_runaways:
            limits = rules.idle
        elif earlier.count(group) + 1 >= REPEAT_LIMIT:
            limits = rules.answer_over
        else:
            limits = rules.group_over if run >= RUN_LIMIT else rules.idle
        return BoxGuard(
            rules, limits, (), tuple.__new__(Tally, (label, box, run, count, group, earlier))
        )
