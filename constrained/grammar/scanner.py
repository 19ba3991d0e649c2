"""Byte automata for terminals, built one state at a time so that no pattern explodes up front."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from threading import RLock
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

from constrained.grammar import threads as nfa
from constrained.grammar.charset import CharSet, Layout, alphabet
from constrained.grammar.regex import MATCH, Kind, Memory, Regex
from constrained.grammar.threads import NO_CLAIMS, Behind, Claims, Thread

BUILDING = RLock()  # held while any lazy table grows; finished entries are read without it
MAX_STATES = 50_000

_states: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


def trim_states() -> None:
    """Past the limit, forget all moves. States that nothing else holds then go with them."""
    if len(_states) > MAX_STATES:
        for state in list(_states.values()):
            vars(state).pop("moves", None)
            vars(state).pop("fan", None)


class Scanner:
    """A state partway through a terminal. Equal states are one object, made with `of`."""

    ends: tuple[Boundary, ...] = ()  # the ways in which the terminal can end here
    distance: int | None = None  # bytes to the nearest end, where all ends are known to be FREE
    is_narrow = False  # few enough strings to try them all

    @classmethod
    def of(cls, *fields: Any) -> Self:
        key = (cls, *fields)
        state: Self | None = _states.get(key)
        if state is None:
            state = _states[key] = cls(*fields)
        return state

    @cached_property
    def moves(self) -> dict[int, Scanner]:
        return self._moves()

    @cached_property
    def fan(self) -> dict[Scanner, bytes]:
        """The moves, grouped by where they lead."""
        groups: dict[Scanner, bytearray] = {}
        for byte in sorted(self.moves):
            groups.setdefault(self.moves[byte], bytearray()).append(byte)
        return {target: bytes(group) for target, group in groups.items()}

    def _moves(self) -> dict[int, Scanner]:
        return {}

    def after(self, data: bytes) -> Scanner | None:
        state = self
        for byte in data:
            if byte not in state.moves:
                return None
            state = state.moves[byte]
        return state


def _moves_by_character(
    sets: Iterable[CharSet], step: Callable[[int], Scanner | None]
) -> dict[int, Scanner]:
    """Turn a step over characters, which only `sets` tell apart, into moves over bytes."""
    classes = alphabet(frozenset(sets))
    return _spell(classes.branches, dict(enumerate(map(step, classes.samples))))


def _spell(
    branches: Mapping[Layout, bytes], targets: Mapping[int, Scanner | None]
) -> dict[int, Scanner]:
    moves: dict[int, Scanner] = {}
    for layout, group in branches.items():
        reached = tuple([targets[number] for number in layout.classes])
        if not any(reached):
            continue
        settled = not layout.missing or all(state is FREE for state in reached)
        if target := reached[0] if settled else MidCharacter.of(layout, reached):
            moves.update(dict.fromkeys(group, target))
    return moves


class MidCharacter(Scanner):
    """Inside a character of several bytes."""

    def __init__(self, layout: Layout, targets: tuple[Scanner | None, ...]) -> None:
        self._layout, self._targets = layout, targets
        distances = [target.distance for target in targets if target]
        if None not in distances:
            self.distance = layout.missing + min(d for d in distances if d is not None)

    def _moves(self) -> dict[int, Scanner]:
        targets = dict(zip(self._layout.classes, self._targets, strict=True))
        return _spell(self._layout.branches, targets)


class Watch(NamedTuple):
    """Claims that outlive their terminal. One without claims keeps the text for lookbehinds."""

    claims: Claims
    memory: Memory
    behind: Behind


class Boundary(Scanner):
    """What the terminals so far demand of the text after them.

    A comment that is ignored must have run to its end, and a closing lookahead must come true.
    As a scanner it reads that text, and arrives at FREE once nothing is left to check.
    """

    def __init__(self, watches: frozenset[Watch], ignored: int = 0) -> None:
        self.watches = watches
        self.ignored = ignored  # characters of ignored text just before here, if they are capped
        self.can_end_text = all(nfa.hold_at_end(watch.claims) for watch in watches)
        self.behind = next((watch.behind for watch in watches if not watch.claims), ())

    @classmethod
    def remembering(cls, memory: Memory) -> Boundary:
        return cls.of(frozenset([Watch(NO_CLAIMS, memory, ())])) if memory.depth else FREE

    def without(self, regex: Regex) -> Boundary:
        """This boundary, with the added demand that `regex` does not match next."""
        claims = nfa.claim(NO_CLAIMS, False, nfa.expand([(regex.start, NO_CLAIMS)], ()))
        assert claims
        return Boundary.of(self.watches | {Watch(claims, Memory(), ())})

    def _moves(self) -> dict[int, Scanner]:
        sets: set[CharSet] = set()
        for claims, memory, _ in self.watches:
            sets.update(memory.sets, nfa.awaited([(MATCH, claims)]))
        return _moves_by_character(sets, self._step)

    def _step(self, char: int) -> Boundary | None:
        watches = set()
        for claims, memory, before in self.watches:
            behind = nfa.remember(memory, before, char)
            rest = nfa.step_claims(claims, char, behind)
            if rest is None:
                return None
            if rest or not claims:
                watches.add(Watch(rest, memory, behind))
        return Boundary.of(frozenset(watches))


FREE = Boundary.of(frozenset())


class Between(Scanner):
    """After a terminal that cannot go on."""

    def __init__(self, ends: tuple[Boundary, ...]) -> None:
        self.ends = ends


class Words(Scanner):
    """The unread ends of a set of strings."""

    is_narrow = True

    def __init__(self, words: Sequence[bytes]) -> None:
        self._words = words
        self.distance = min(map(len, words))
        if not self.distance:
            self.ends = (FREE,)

    def _moves(self) -> dict[int, Scanner]:
        return {byte: Words(rests) for byte, rests in _by_first_byte(self._words).items()}


def _by_first_byte(words: Iterable[bytes]) -> dict[int, list[bytes]]:
    groups: dict[int, list[bytes]] = {}
    for word in words:
        if word:
            groups.setdefault(word[0], []).append(word[1:])
    return groups


class Matching(Scanner):
    """Partway through a regular expression.

    The terminal may end after any text that `re.match` takes whole. With `longest`, it may end
    only where `re.match` ends given all the text that follows.
    """

    def __init__(
        self, regex: Regex, longest: bool, threads: tuple[Thread, ...], behind: Behind
    ) -> None:
        self._regex, self._longest, self._threads, self._behind = regex, longest, threads, behind
        self.is_narrow = regex.is_narrow
        if not longest and not regex.memory.depth and not regex.looks_ahead:
            self.distance = min(node.distance for node, _ in threads)
        ends = []
        for i, (node, own) in enumerate(threads):
            if node is MATCH:
                claims = nfa.claim(own, False, threads[:i]) if longest else own
                assert claims is not None  # `begin` cuts all threads below a certain match
                watch = Watch(claims, regex.memory, behind)
                ends.append(Boundary.of(frozenset([watch])) if claims else FREE)
        self.ends = tuple(ends)

    @classmethod
    def begin(
        cls, regex: Regex, longest: bool, threads: list[Thread], behind: Behind
    ) -> Matching | None:
        for i, (node, claims) in enumerate(threads):
            if node.kind is Kind.MATCH and not claims and not regex.is_whole:
                del threads[i + 1 :]  # `re` would never come back for these
                break
        if regex.is_whole:
            threads = [thread for thread in threads if thread[0] is not nfa.MATCHED_EARLIER]
        while threads and threads[-1][0] is nfa.MATCHED_EARLIER:
            threads.pop()
        return cls.of(regex, longest, tuple(threads), behind) if threads else None

    def _moves(self) -> dict[int, Scanner]:
        sets = self._regex.memory.sets.union(nfa.awaited(self._threads))
        return _moves_by_character(sets, self._step) if sets else {}

    def _step(self, char: int) -> Matching | None:
        behind = nfa.remember(self._regex.memory, self._behind, char)
        return self.begin(self._regex, self._longest, nfa.step(self._threads, char, behind), behind)


class Watched(Scanner):
    """A terminal, read while an earlier boundary still checks the same bytes."""

    def __init__(self, inner: Scanner, watcher: Scanner) -> None:
        self._inner, self._watcher = inner, watcher
        if isinstance(watcher, Boundary):
            self.ends = tuple(Boundary.of(end.watches | watcher.watches) for end in inner.ends)

    @classmethod
    def begin(cls, inner: Scanner, watcher: Scanner) -> Scanner:
        return inner if watcher is FREE else cls.of(inner, watcher)

    def _moves(self) -> dict[int, Scanner]:
        watching = self._watcher.moves
        pairs = {b: (state, watching[b]) for b, state in self._inner.moves.items() if b in watching}
        states = {pair: self.begin(*pair) for pair in set(pairs.values())}
        return {byte: states[pair] for byte, pair in pairs.items()}


class Capped(Scanner):
    """An ignored terminal, `used` characters into a run that may have `most`."""

    def __init__(self, inner: Scanner, used: int, most: int) -> None:
        self._inner, self._used, self._most = inner, used, most
        self.ends = tuple(Boundary.of(end.watches, used) for end in inner.ends)

    def _moves(self) -> dict[int, Scanner]:
        return {
            byte: Capped.of(target, used, self._most)
            for byte, target in self._inner.moves.items()
            if (used := self._used + (byte & 0xC0 != 0x80)) <= self._most
        }


class Except(Scanner):
    """A terminal less some of its strings."""

    def __init__(self, inner: Scanner, words: Sequence[bytes]) -> None:
        self._inner, self._words = inner, words
        self.ends = () if b"" in words else inner.ends

    def _moves(self) -> dict[int, Scanner]:
        moves = dict(self._inner.moves)
        for byte, rests in _by_first_byte(self._words).items():
            state = moves[byte] = Except(moves[byte], rests)
            if not state.ends and not state.moves:
                del moves[byte]
        return moves
