"""The vocabulary as a byte trie in flat arrays, and the walk of a scanner through it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice, pairwise

import numpy as np

from constrained.arrays import FEW, Array, Ints, Nodes, as_list, distinct, grouped, ranges
from constrained.errors import GrammarError
from constrained.grammar.scanner import MAX_STATES, Scanner
from constrained.lazy import lazy
from constrained.vocabulary.loops import KIND_BITS, NOT_TEXT, looping_kinds

WIDE = 16  # bytes that a state reads, from which on it counts as reading a class

Visits = Iterator[tuple[Scanner, Nodes]]
Skipped = list[tuple[Scanner, Ints]]


class TokenTrie:
    """Nodes are numbered level by level from the root, 0, so a node's children are a range."""

    def __init__(self, tokens: Sequence[bytes | None]) -> None:
        ids = sorted((i for i, token in enumerate(tokens) if token), key=lambda i: tokens[i] or b"")
        texts = [tokens[i] or b"" for i in ids]
        self.order: Ints = np.array(ids, np.intp)  # token ids, sorted by their bytes
        self._rank = np.full(len(tokens), len(ids))
        self._rank[self.order] = np.arange(len(ids))
        lengths = np.fromiter(map(len, texts), np.intp, len(texts))
        data = np.frombuffer(b"".join(texts), np.uint8)
        offsets = lengths.cumsum() - lengths

        root = np.zeros(1, np.intp)
        levels = [(root - 1, root, root, root + len(ids), root)]
        ranks, parents, size = np.arange(len(ids)), np.zeros(len(ids), np.intp), 1
        for depth in range(lengths.max(initial=0)):
            labels = data[offsets[ranks] + depth]
            is_new = np.diff(parents * 256 + labels, prepend=-1) != 0
            firsts, ends_here = is_new.nonzero()[0], lengths[ranks] == depth + 1
            past = ranks[np.append(firsts[1:], len(ranks)) - 1] + 1
            own = np.add.reduceat(ends_here.astype(np.intp), firsts)
            levels.append((parents[firsts], labels[firsts], ranks[firsts], past, own))
            ranks, parents = ranks[~ends_here], (size - 1 + is_new.cumsum())[~ends_here]
            size += len(firsts)

        parent, label, low, high, own = map(np.concatenate, zip(*levels, strict=True))
        self.label: Array = label.astype(np.uint8)  # the byte that leads to a node
        self.low, self.high = low, high  # the ranks of the tokens at or below a node
        self.own: Ints = own  # how many of them end there; two tokens can have the same bytes
        self.fanout: Ints = np.bincount(parent[1:], minlength=size)
        self.first: Ints = np.append(1, 1 + self.fanout.cumsum())
        self._level_starts = np.cumsum([len(level[0]) for level in levels]).tolist()
        self._parent, self._texts = parent, texts
        self._label, self._first = self.label.tobytes(), self.first.data
        self._low, self._high, self._own, self._order = (
            low.data,
            high.data,
            own.data,
            self.order.data,
        )

    @lazy
    def _kinds_below(self) -> Array:
        """For each node, the kinds of all bytes after it."""
        is_text = [t.isascii() or t.decode(errors="ignore").encode() == t for t in self._texts]
        is_broken = (self.own > 0) & ~np.append(is_text, True)[self.low]
        own = KIND_BITS[self.label] | NOT_TEXT * is_broken
        below = np.zeros(len(own), np.uint64)
        for start, stop in reversed(list(pairwise(self._level_starts))):
            level = slice(start, stop)
            np.bitwise_or.at(below, self._parent[level], own[level] | below[level])
        return below

    def ranks_below(self, nodes: Ints) -> Ints:
        """The ranks of the tokens that go on past some nodes."""
        starts = self.low[nodes] + self.own[nodes]
        return ranges(starts, self.high[nodes] - starts)

    def children(self, nodes: Nodes) -> Nodes:
        if isinstance(nodes, np.ndarray):
            return ranges(self.first[nodes], self.fanout[nodes])
        first = self._first
        return [child for node in nodes for child in range(first[node], first[node + 1])]

    def ranks(self, nodes: Nodes) -> Nodes:
        """The ranks in `order` of the tokens that end at some nodes."""
        if isinstance(nodes, np.ndarray):
            return ranges(self.low[nodes], self.own[nodes])
        low, own = self._low, self._own
        return [low[node] + i for node in nodes if own[node] for i in range(own[node])]

    def ids(self, ranks: Nodes) -> Nodes:
        return (
            self.order[ranks] if isinstance(ranks, np.ndarray) else [self._order[r] for r in ranks]
        )

    def by_byte(self, nodes: Nodes) -> Mapping[int, Nodes]:
        if isinstance(nodes, np.ndarray):
            return dict(grouped(self.label[nodes], nodes))
        groups: dict[int, list[int]] = {}
        for node in nodes:
            groups.setdefault(self._label[node], []).append(node)
        return {byte: tuple(group) for byte, group in groups.items()}  # the collector skips these

    def labelled(self, nodes: Nodes, labels: Collection[int]) -> Nodes:
        """Those nodes that one of some bytes leads to."""
        if not isinstance(nodes, np.ndarray):
            return [node for node in nodes if self._label[node] in labels]
        is_wanted = np.zeros(256, bool)
        is_wanted[list(labels)] = True
        kept: Ints = nodes[is_wanted[self.label[nodes]]]
        return kept

    def not_covered(self, nodes: Nodes, ids: Nodes) -> Nodes:
        """Those nodes that have some token at or below them which is not among `ids`."""
        if isinstance(nodes, list) and isinstance(ids, list) and len(nodes) <= FEW:
            low, high, order, covers = self._low, self._high, self._order, set(ids).issuperset
            return [node for node in nodes if not covers(order[low[node] : high[node]])]
        nodes, ranks = np.asarray(nodes, np.intp), self._rank[np.asarray(ids, np.intp)]
        lows, highs = self.low[nodes], self.high[nodes]
        if len(nodes) + len(ranks) < len(self.order) // 16:
            rising = distinct(ranks)
            covered = rising.searchsorted(highs) - rising.searchsorted(lows)
        else:
            is_covered = np.zeros(len(self.order) + 2, np.int32)
            is_covered[1:][ranks] = 1
            before = is_covered.cumsum(dtype=np.int32)
            covered = before[highs] - before[lows]
        kept: Ints = nodes[covered < highs - lows]
        return kept

    def child(self, node: int, byte: int) -> int:
        """-1 if there is none."""
        return self._label.find(byte, self._first[node], self._first[node + 1])

    def walk(self, starts: list[tuple[Nodes, Scanner]], skipped: Skipped | None) -> Visits:
        """From nodes paired with states, all nodes that the states can read on to, by state.

        With `skipped`, a node below which the state cannot change is noted there and not entered.

        A keyword meets a handful of nodes and a string meets them all, so the walk starts in
        Python and moves to numpy if it turns out to be wide.
        """
        if sum([len(nodes) for nodes, _ in starts]) > FEW:
            yield from self._walk_levels(starts, skipped)
            return
        label, first = self._label, self._first
        queue = [(node, state) for nodes, state in starts for node in as_list(nodes)]
        reached: dict[Scanner, list[int]] = {}
        for done, (node, state) in enumerate(queue):
            if len(queue) - done > FEW:
                waiting: dict[Scanner, list[int]] = {}
                for other, its_state in queue[done:]:
                    waiting.setdefault(its_state, []).append(other)
                yield from self._walk_levels([(n, s) for s, n in waiting.items()], skipped)
                break
            reached.setdefault(state, []).append(node)
            low, high = first[node], first[node + 1]
            if low == high:
                continue
            moves = state.moves
            if len(moves) < high - low:
                for byte, target in moves.items():
                    if (child := label.find(byte, low, high)) > 0:
                        queue.append((child, target))
            else:
                queue += [(c, moves[label[c]]) for c in range(low, high) if label[c] in moves]
        yield from reached.items()

    def _walk_levels(self, starts: list[tuple[Nodes, Scanner]], skipped: Skipped | None) -> Visits:
        table, nodes, states, _ = self._levels(starts, skipped, is_counting=False)
        return ((table.states[number], group) for number, group in grouped(states, nodes))

    def walk_counting(
        self, starts: list[tuple[Nodes, Scanner]]
    ) -> Iterator[tuple[Scanner, Ints, Array]]:
        """As `walk`, with the count of the characters read up to each node."""
        if starts:
            table, nodes, states, counts = self._levels(starts, None, is_counting=True)
            for number, places in grouped(states, np.arange(len(nodes))):
                yield table.states[number], nodes[places], counts[places]

    def _levels(
        self, starts: list[tuple[Nodes, Scanner]], skipped: Skipped | None, *, is_counting: bool
    ) -> tuple[_MoveTable, Ints, Array, Array]:
        table = _MoveTable()
        nodes = np.concatenate([nodes for nodes, _ in starts])
        states = np.repeat([table.number(s) for _, s in starts], [len(n) for n, _ in starts])
        counts = np.zeros(len(nodes), np.int16)
        all_nodes, all_states, all_counts = [], [], [counts[:0]]
        while len(nodes):
            all_nodes.append(nodes)
            all_states.append(states)
            moves = table.covering(states)
            fanout = self.fanout[nodes]
            if skipped is not None and table.loops.any():
                loops = table.loops[states]  # none inside a character, where no byte has a kind
                stays = (self._kinds_below[nodes] & ~loops == 0) & (loops > 0) & (fanout > 0)
                for number, group in grouped(states[stays], nodes[stays]):
                    skipped.append((table.states[number], group))
                fanout[stays] = 0
            if is_counting:
                ticks = np.array([state.ends_character for state in table.states])
                all_counts.append(counts := counts + ticks[states])
                counts = counts.repeat(fanout)
            nodes = ranges(self.first[nodes], fanout)
            states = moves.take((states * 256).repeat(fanout) + self.label[nodes])
            if not states.all():
                alive = states.nonzero()[0]
                nodes, states = nodes[alive], states[alive]
                counts = counts[alive] if is_counting else counts
        small = np.min_scalar_type(len(table.states))  # lets numpy sort by radix
        numbers = np.concatenate(all_states).astype(small)
        return table, np.concatenate(all_nodes), numbers, np.concatenate(all_counts)

    def longest_token(self, text: bytes, start: int) -> tuple[int, int]:
        """The longest token at an offset, and where it ends: at `start` if there is none."""
        found, node = (-1, start), 0
        for end in range(start, len(text)):
            if (node := self.child(node, text[end])) < 0:
                break
            if self.own[node]:
                found = int(self.order[self.low[node]]), end + 1
        return found

    def fewest_tokens(self, text: bytes) -> int | None:
        """How many tokens it takes to spell a text."""
        fewest = {0: 0}
        for start in range(len(text)):
            node = 0
            for end in range(start, len(text)) if start in fewest else ():
                if (node := self.child(node, text[end])) < 0:
                    break
                if self.own[node]:
                    fewest[end + 1] = min(fewest.get(end + 1, end + 1), fewest[start] + 1)
        return fewest.get(len(text))

    def sample_targets(self, start: Scanner) -> set[Scanner]:
        """States that one token leads to. Of a wide class, only one byte is tried."""
        targets, stack = set(), [(0, start)]
        while stack:
            node, state = stack.pop()
            is_wide = len(state.moves) >= WIDE
            for target, group in state.fan.items():
                found = (c for byte in group if (c := self.child(node, byte)) > 0)
                children = list(islice(found, WIDE if is_wide else None))
                if is_wide:
                    children = [c for c in children if self.own[c]][:1] or children[:1]
                stack += ((child, target) for child in children)
                if any(self.own[child] for child in children):
                    targets.add(target)
        return targets


class _MoveTable:
    """Scanner moves as an array, with rows for just the states that a walk meets. 0 is dead."""

    def __init__(self) -> None:
        self.states = [Scanner()]
        self._numbers: dict[Scanner, int] = {}
        self._unfilled: set[int] = set()
        self._rows = np.zeros((16, 256), np.intp)
        self.loops = np.zeros(16, np.uint64)  # by state, the kinds of byte that leave it as it is

    def number(self, state: Scanner) -> int:
        if state not in self._numbers:
            self._numbers[state] = len(self.states)
            self._unfilled.add(len(self.states))
            self.states.append(state)
        return self._numbers[state]

    def covering(self, numbers: Ints) -> Ints:
        if len(self.states) > MAX_STATES:
            raise GrammarError(f"one token can lead a terminal to over {MAX_STATES:,} states")
        if len(self.states) > len(self._rows):
            self._rows = np.pad(self._rows, ((0, len(self.states)), (0, 0)))
            self.loops = np.pad(self.loops, (0, len(self.states)))
        if self._unfilled:
            for number in self._unfilled.intersection(np.bincount(numbers).nonzero()[0].tolist()):
                self._unfilled.remove(number)
                self.loops[number] = looping_kinds(self.states[number])
                for target, group in self.states[number].fan.items():
                    self._rows[number, np.frombuffer(group, np.uint8)] = self.number(target)
        return self._rows
