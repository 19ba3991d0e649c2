"""What makes a box valid, and what makes an answer a runaway."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence

MAX_CHAIN = 30  # different boxes in a row, each overlapping the one before
CHAIN_OVERLAP = 0.5
MAX_REPEATS = 8  # boxes that their label already has
MAX_GROUP_REPEATS = 3  # times that one label comes with the same boxes

Box = tuple[float, ...]  # x1, y1, x2, y2; a point counts as a box of no size


def has_area(box: Box) -> bool:
    return box[0] < box[2] and box[1] < box[3]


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


def quad_bounds(values: Sequence[float]) -> Box | None:
    """The box around four corners, if they go round something like a rectangle."""
    xs, ys = values[::2], values[1::2]
    sides = [complex(xs[i] - xs[i - 1], ys[i] - ys[i - 1]) for i in range(4)]
    turns = [(sides[i] * sides[i - 1].conjugate()).imag for i in range(4)]
    is_convex = min(turns) >= 0 or max(turns) <= 0
    are_opposed = all((sides[i] * sides[i + 2].conjugate()).real <= 0 for i in (0, 1))
    return (min(xs), min(ys), max(xs), max(ys)) if is_convex and are_opposed else None


def runaways(rows: Iterable[tuple[int, Hashable, Box]], max_chain: int) -> Iterator[int]:
    """Of some numbered and labelled boxes: each repeat, and all but the first of a long chain."""
    labels_of: dict[Box, set[Hashable]] = {}
    chain: list[int] = []
    last: Box | None = None
    last_label, repeats = None, 0
    for number, label, box in rows:
        labels = labels_of.setdefault(box, set())
        # A model that is stopped in a runaway may open another label, and run on under that.
        is_running = repeats >= MAX_REPEATS or len(chain) > max_chain
        is_linked = last is not None and overlap(box, last) >= CHAIN_OVERLAP
        if label in labels or (is_running and (labels or is_linked)):
            repeats += 1
            yield number
        elif is_linked and label == last_label:
            chain.append(number)
            yield from chain[1:] if len(chain) > max_chain else ()
        else:
            chain, repeats = [number], 0
        labels.add(label)
        last, last_label = box, label
