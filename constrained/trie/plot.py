"""Draws a trie."""

from __future__ import annotations

import math
import re
from typing import Any

from constrained.errors import optional_import
from constrained.trie.node import TrieNode
from constrained.trie.trie import Trie

_NOT_IN_FONT = "[^\x00-\u04ff]"  # past Latin, Greek and Cyrillic


def plot_trie(trie: Trie, axes: Any = None, *, limit: int = 80) -> Any:
    """The `limit` likeliest nodes, on matplotlib axes. Returns their figure.

    An edge is as thick as its share of the mass. A node's colour is its bound; an unexplored one
    is hollow, and an end is a square.
    """
    figures, colors = (optional_import(f"matplotlib.{m}", "plot") for m in ("figure", "colors"))
    places = _layout(list(trie.walk(limit)))
    if axes is None:
        depth, rows = (max(values) + 1 for values in zip(*places.values(), strict=True))
        size = min(3 + 0.9 * depth, 40), min(1.5 + 0.32 * rows, 40)
        axes = figures.Figure(figsize=size, layout="constrained").add_subplot()
    shares = {trie.root: 1.0}
    for node, (x, y) in places.items():
        if parent := node.parent:
            gain = math.exp(node.log_bound - parent.log_bound) if parent.bound else 0
            shares[node] = min(shares[parent] * node.likelihood * gain, 1)
            line = (places[parent][0], x), (places[parent][1], y)
            axes.plot(*line, color="0.7", linewidth=0.5 + 7 * shares[node], zorder=1)
        options = {"ha": "center", "fontsize": 8, "parse_math": False}
        name = re.sub(_NOT_IN_FONT, lambda found: ascii(found[0])[1:-1], trie.name_of(node))
        axes.annotate(name, (x, y), (0, 6), textcoords="offset points", **options)
    logs = {node: node.log_bound / math.log(10) for node in places if node.is_expanded}
    lowest = min([-1, *filter(math.isfinite, logs.values())])
    dots = axes.scatter(
        [places[node][0] for node in logs],
        [places[node][1] for node in logs],
        c=[max(value, lowest) for value in logs.values()],
        norm=colors.Normalize(lowest, 0),
    )
    for is_end, marker, face in (True, "s", "black"), (False, "o", "white"):
        leaves = [places[n] for n in places if not n.is_expanded and n.is_end == is_end]
        if leaves:
            axes.scatter(*zip(*leaves, strict=True), marker=marker, c=face, edgecolors="black")
    axes.figure.colorbar(dots, ax=axes, label="log10 of the bound", shrink=0.7)
    axes.invert_yaxis()
    axes.set_axis_off()
    return axes.figure


def _layout(walk: list[tuple[int, TrieNode]]) -> dict[TrieNode, tuple[int, float]]:
    """Leaves take a row each, and a parent stands amid its children."""
    rows: dict[TrieNode | None, list[float]] = {}
    leaves = 0
    for (depth, node), (following, _) in zip(walk, [*walk[1:], (0, None)], strict=True):
        if following <= depth:
            rows[node], leaves = [leaves], leaves + 1
    for _, node in reversed(walk):
        rows[node] = [sum(rows[node]) / len(rows[node])]
        rows.setdefault(node.parent, []).append(rows[node][0])
    return {node: (depth, rows[node][0]) for depth, node in walk}
