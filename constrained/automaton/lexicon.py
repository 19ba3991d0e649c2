"""What terminals do to a vocabulary. It depends on no rule, so all grammars share it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from constrained.automaton.arrays import NOTHING, Ints, distinct, grouped
from constrained.automaton.costs import Exits, lower
from constrained.automaton.mask import SPARSE, Mask, pack
from constrained.automaton.meters import Atoms, LongestMeter, Meter, TokenMeter
from constrained.automaton.token_trie import TokenTrie, Visits
from constrained.grammar.scanner import FREE, Boundary, Except, Scanner
from constrained.grammar.terminal import Terminal

MAX_BYTES = 96 << 20
ENTRY_BYTES = 1000  # roughly, of a cache entry with the small objects that it keeps alive
WORTH_PRUNING = 256  # tokens

Ends = tuple[Boundary, ...]


class Tails:
    """The unread ends of some tokens, as the trie nodes of their next bytes.

    `has_whole` if nothing has been read of some, so that a special token could stand here.
    """

    def __init__(self, trie: TokenTrie, nodes: Ints, has_whole: bool) -> None:
        self._trie, self.nodes, self.has_whole = trie, nodes, has_whole

    @cached_property
    def by_byte(self) -> dict[int, Ints]:
        return dict(grouped(self._trie.label[self.nodes], self.nodes))


class Scan(NamedTuple):
    """Tails read by a terminal: the tokens that end inside it, and the tails that outlast it."""

    inside: list[tuple[Exits, Mask]]
    beyond: list[tuple[Boundary, Tails]]


class Opening:
    """A terminal about to start: the text it reads, and the special tokens it takes instead."""

    def __init__(self, scanner: Scanner, specials: Mapping[int, Ends]) -> None:
        self.scanner, self.specials = scanner, specials
        self.by_ends: dict[Ends, list[int]] = {}
        for token, ends in specials.items():
            self.by_ends.setdefault(ends, []).append(token)

    def exits(self, meter: Meter) -> Exits:
        best = dict(meter.exits(self.scanner))
        for ends in self.by_ends:
            lower(best, dict.fromkeys(ends, 1))
        return best


class Lexicon:
    """A bounded cache: once `is_full`, the vocabulary starts another."""

    def __init__(
        self,
        size: int,
        trie: TokenTrie,
        atoms: Atoms,
        special: Mapping[bytes, int],
        eos: Collection[int],
    ) -> None:
        self._size, self._trie, self._special, self._eos = size, trie, special, eos
        self.rough, self.tight = Meter(atoms), TokenMeter(atoms, trie)
        self.longest = LongestMeter(atoms)
        self._bytes = 0
        self._masks: dict[tuple[int, bytes], Mask] = {}
        self._unions: dict[frozenset[Mask], Mask] = {}
        self._tails: dict[tuple[bytes, bool], Tails] = {}
        self._openings: dict[tuple[Terminal, Boundary], Opening] = {}
        self._scans: dict[tuple[Tails, Scanner | Opening, Meter], Scan] = {}
        self.whole = self.tails([trie.children(np.zeros(1, np.intp))], has_whole=True)

    @property
    def is_full(self) -> bool:
        states = len(self.rough.exits.known) + len(self.tight.exits.known)
        return self._bytes + ENTRY_BYTES * states > MAX_BYTES

    def mask(self, ids: Ints | Sequence[int]) -> Mask:
        """Equal sets are one mask."""
        ids = np.asarray(ids, np.intp)
        if len(ids) * SPARSE < self._size:
            ids = distinct(ids)
            return self._intern(len(ids), ids.tobytes())
        flags = np.zeros(self._size, bool)
        flags[ids] = True
        count = int(np.count_nonzero(flags))
        is_sparse = count * SPARSE < self._size
        return self._intern(count, (flags.nonzero()[0] if is_sparse else pack(flags)).tobytes())

    def _intern(self, count: int, data: bytes) -> Mask:
        mask = self._masks.get((count, data))
        if mask is None:
            self._bytes += ENTRY_BYTES + len(data)
            mask = self._masks[count, data] = Mask(self._size, count, data)
        return mask

    def union(self, masks: frozenset[Mask]) -> Mask:
        union = self._unions.get(masks)
        if union is None:
            self._bytes += ENTRY_BYTES + 40 * len(masks)
            union = self._unions[masks] = self._join(masks)
        return union

    def _join(self, masks: frozenset[Mask]) -> Mask:
        if len(masks) == 1:
            return next(iter(masks))
        ids = np.frombuffer(b"".join([mask.data for mask in masks if mask.is_sparse]), np.intp)
        dense = [mask.bits() for mask in masks if not mask.is_sparse]
        if not dense:
            return self.mask(ids)
        bits = np.bitwise_or.reduce(dense).view(np.uint8)
        flags = np.unpackbits(bits, count=self._size, bitorder="little").view(bool)
        flags[ids] = True
        return self._intern(int(np.count_nonzero(flags)), pack(flags).tobytes())

    def tails(self, parts: Sequence[Ints], *, has_whole: bool) -> Tails:
        data = distinct(np.concatenate(parts)).tobytes()
        tails = self._tails.get((data, has_whole))
        if tails is None:
            self._bytes += 2 * ENTRY_BYTES + 2 * len(data)
            tails = Tails(self._trie, np.frombuffer(data, np.intp), has_whole)
            self._tails[data, has_whole] = tails
        return tails

    def opening(self, terminal: Terminal, boundary: Boundary) -> Opening:
        opening = self._openings.get((terminal, boundary))
        if opening is None:
            self._bytes += ENTRY_BYTES * (1 + sum(map(len, terminal.words)))
            opening = self._openings[terminal, boundary] = self._open(terminal, boundary)
        return opening

    def _open(self, terminal: Terminal, boundary: Boundary) -> Opening:
        scanner = terminal.begin(boundary)
        if not terminal.takes_special_tokens:
            return Opening(scanner, {})
        texts = (
            self._special.keys() & map(str.encode, terminal.words)
            if terminal.words
            else self._special
        )
        taken = {
            text: state.ends for text in texts if (state := scanner.after(text)) and state.ends
        }
        self._bytes += 200 * len(taken)
        ids = {self._special[text]: ends for text, ends in taken.items()}
        specials = {token: ends for token, ends in ids.items() if token not in self._eos}
        return Opening(Except(scanner, list(taken)) if taken else scanner, specials)

    def scan(self, tails: Tails, start: Scanner | Opening, meter: Meter) -> Scan:
        scan = self._scans.get((tails, start, meter))
        if scan is None:
            self._bytes += ENTRY_BYTES // 2
            if isinstance(start, Scanner):
                scan = self._scan(tails, start, meter)
            else:
                scan = self._scan(tails, start.scanner, meter)
                for ends, ids in start.by_ends.items() if tails.has_whole else ():
                    scan.inside.append((dict.fromkeys(ends, 0), self.mask(ids)))
            self._scans[tails, start, meter] = scan
        return scan

    def tokens_by_state(self, scanner: Scanner) -> Iterator[tuple[Scanner, Ints]]:
        """Each state that whole tokens lead to, with those tokens."""
        reached: dict[Scanner, list[Sequence[int] | Ints]] = {}
        for state, nodes in self._walk(self.whole, scanner):
            reached.setdefault(state, []).append(nodes)
        for state, members in reached.items():
            if len(ranks := self._trie.ranks(np.concatenate(members))):
                yield state, self._trie.order[ranks]

    def _walk(self, tails: Tails, scanner: Scanner) -> Visits:
        moves, by_byte = scanner.moves, tails.by_byte
        return self._trie.walk([(by_byte[b], moves[b]) for b in moves.keys() & by_byte.keys()])

    def _scan(self, tails: Tails, scanner: Scanner, meter: Meter) -> Scan:
        scan = Scan([], [(boundary, tails) for boundary in scanner.ends])
        groups: dict[object, tuple[Exits, list[Sequence[int] | Ints]]] = {}
        ended: dict[Boundary, list[Sequence[int] | Ints]] = {}
        for state, nodes in self._walk(tails, scanner):
            if exits := meter.exits(state):
                key = group_key(exits, is_tight=meter is not self.rough)
                worst, members = groups.setdefault(key, (dict(exits), []))
                raise_to(worst, exits)
                members.append(nodes)
            for boundary in state.ends:
                ended.setdefault(boundary, []).append(nodes)

        settled = [NOTHING]
        for exits, members in groups.values():
            if len(ranks := self._trie.ranks(np.concatenate(members))):
                scan.inside.append((exits, self.mask(self._trie.order[ranks])))
                settled += [ranks] if FREE in exits else []
        for boundary, members in ended.items():
            nodes = self._trie.children(np.concatenate(members))
            if sum(map(len, settled)) > WORTH_PRUNING:
                nodes = self._unsettled(nodes, np.concatenate(settled))
            if len(nodes):
                scan.beyond.append((boundary, self.tails([nodes], has_whole=False)))
        return scan

    def _unsettled(self, nodes: Ints, settled: Ints) -> Ints:
        """Drop the tails of tokens that fit inside the terminal, and so are allowed anyway.

        A name could end after any letter of a word. Without this, nearly all of the vocabulary
        would go on to every terminal that can follow a name.
        """
        is_open = np.ones(len(self._trie.order) + 1, np.int32)
        is_open[settled + 1] = 0
        before = is_open.cumsum(dtype=np.int32)
        kept: Ints = nodes[before[self._trie.high[nodes]] > before[self._trie.low[nodes]]]
        return kept


def group_key(exits: Exits, *, is_tight: bool) -> frozenset[object]:
    """Tokens share a group if they cost alike or, far from any budget, if they end alike."""
    return frozenset(exits.items() if is_tight else exits)


def raise_to(worst: Exits, exits: Exits) -> None:
    for boundary, cost in exits.items():
        if cost > worst[boundary]:
            worst[boundary] = cost
