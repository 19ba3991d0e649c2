"""What terminals do to a vocabulary. It depends on no rule, so all grammars share it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from constrained.arrays import ITEM_BYTES, Ints, Nodes, as_set, distinct, joined
from constrained.automaton.costs import Exits, lower
from constrained.automaton.mask import SPARSE, Mask, pack
from constrained.automaton.meters import Atoms, LongestMeter, Meter, TokenMeter
from constrained.automaton.token_trie import TokenTrie, Visits
from constrained.grammar.scanner import FREE, Boundary, Except, Scanner
from constrained.grammar.terminal import Terminal

MAX_BYTES = 96 << 20
ENTRY_BYTES = 1000  # roughly, of a cache entry with the small objects that it keeps alive

Ends = tuple[Boundary, ...]
T = TypeVar("T")


class Tails:
    """The unread ends of some tokens, as the trie nodes of their next bytes.

    `has_whole` if nothing has been read of some, so that a special token could stand here.
    """

    __slots__ = ("by_byte", "has_whole", "nodes")

    def __init__(self, trie: TokenTrie, nodes: Nodes, has_whole: bool) -> None:
        self.nodes, self.has_whole, self.by_byte = nodes, has_whole, trie.by_byte(nodes)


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

    def meets(self, tails: Tails) -> bool:
        """Whether it can read the start of any of the tails."""
        return bool(self.specials) or not tails.by_byte.keys().isdisjoint(self.scanner.moves.keys())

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
        self._shared: dict[Hashable, Any] = {}
        self.whole = self.tails(trie.children([0]), has_whole=True)

    @property
    def is_full(self) -> bool:
        states = len(self.rough.exits.known) + len(self.tight.exits.known)
        return self._bytes + ENTRY_BYTES * states > MAX_BYTES

    def mask(self, ids: Ints | Sequence[int]) -> Mask:
        """Equal sets are one mask."""
        if len(ids) * SPARSE < self._size:
            data = as_set(ids)
            return self._intern(len(data) // ITEM_BYTES, data)
        flags = np.zeros(self._size, bool)
        flags[np.asarray(ids, np.intp)] = True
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
        few = [mask.data if mask.is_sparse else mask.extra.tobytes() for mask in masks]
        ids = np.frombuffer(b"".join(few), np.intp)
        dense = frozenset([mask.base or mask for mask in masks if not mask.is_sparse])
        if not dense:
            return self.mask(ids)
        if dense == masks:
            bits = np.bitwise_or.reduce([np.frombuffer(mask.data, np.uint8) for mask in dense])
            return self._intern(int(np.count_nonzero(np.unpackbits(bits))), bits.tobytes())
        base = self.union(dense)
        bits = np.frombuffer(base.data, np.uint8).copy()
        extra = distinct(ids[bits[ids >> 3] >> (ids & 7) & 1 == 0])
        np.add.at(bits, extra >> 3, (1 << (extra & 7)).astype(np.uint8))
        mask = self._intern(base.count + len(extra), bits.tobytes())
        if len(extra) and not mask.base:
            self._bytes += extra.nbytes
            mask.extra, mask.base = extra, base
        return mask

    def tails(self, nodes: Nodes, *, has_whole: bool) -> Tails:
        data = as_set(nodes)
        tails = self._tails.get((data, has_whole))
        if tails is None:
            self._bytes += ENTRY_BYTES + 3 * len(data)
            tails = Tails(self._trie, joined([np.frombuffer(data, np.intp)]), has_whole)
            self._tails[data, has_whole] = tails
        return tails

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Something made from this lexicon's masks, which other grammars may want too."""
        if key not in self._shared:
            self._bytes += 20 * ENTRY_BYTES
            self._shared[key] = make()
        found: T = self._shared[key]
        return found

    def charge(self, entries: int) -> None:
        """Count small entries that a shared thing has added to itself."""
        self._bytes += entries * ENTRY_BYTES // 4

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
        reached: dict[Scanner, list[Nodes]] = {}
        for state, nodes in self._walk(self.whole, scanner):
            reached.setdefault(state, []).append(nodes)
        for state, members in reached.items():
            if len(ranks := self._trie.ranks(joined(members))):
                yield state, self._trie.order[ranks]

    def _walk(self, tails: Tails, scanner: Scanner) -> Visits:
        moves, by_byte = scanner.moves, tails.by_byte
        return self._trie.walk([(by_byte[b], moves[b]) for b in moves.keys() & by_byte.keys()])

    def _scan(self, tails: Tails, scanner: Scanner, meter: Meter) -> Scan:
        trie, scan = self._trie, Scan([], [(boundary, tails) for boundary in scanner.ends])
        groups: dict[object, tuple[Exits, list[Nodes]]] = {}
        ended: dict[Boundary, list[Nodes]] = {}
        for state, nodes in self._walk(tails, scanner):
            if exits := meter.exits(state):
                key = group_key(exits, is_tight=meter is not self.rough)
                worst, members = groups.setdefault(key, (dict(exits), []))
                raise_to(worst, exits)
                members.append(nodes)
            for boundary in state.ends:
                ended.setdefault(boundary, []).append(nodes)

        settled = []
        for exits, members in groups.values():
            if len(ranks := trie.ranks(joined(members))):
                scan.inside.append((exits, self.mask(trie.ids(ranks))))
                settled += [ranks] if FREE in exits else []
        for boundary, members in ended.items():
            nodes = trie.children(joined(members))
            # A name could end after any letter of a word. But a token that fits inside it is
            # allowed anyway, and need not go on to every terminal that can follow a name.
            if len(nodes := trie.not_covered(nodes, joined(settled)) if settled else nodes):
                scan.beyond.append((boundary, self.tails(nodes, has_whole=False)))
        return scan


def group_key(exits: Exits, *, is_tight: bool) -> frozenset[object]:
    """Tokens share a group if they cost alike or, far from any budget, if they end alike."""
    return frozenset(exits.items() if is_tight else exits)


def raise_to(worst: Exits, exits: Exits) -> None:
    for boundary, cost in exits.items():
        if cost > worst[boundary]:
            worst[boundary] = cost
