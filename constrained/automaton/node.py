"""A place in the automaton, and the moves from it, laid out for a quick step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from constrained.automaton.guard import Limits, Parts, number
from constrained.automaton.mask import Mask
from constrained.automaton.narrowing import Choices, Events
from constrained.grammar.reader import Reading, Readings, is_complete

UNLIMITED = 1 << 29  # a budget; small enough for Python's quickest integers
UNEXPLORED = UNLIMITED // 2  # a need that only an unlimited budget meets


class Node:
    """All readings of a text. What the guard and the budget know is not part of it."""

    __slots__ = (
        *("readings", "is_complete", "marked", "need"),
        *("moves", "numbers", "mask", "masks", "choices", "tight"),
    )

    def __init__(self, readings: Iterable[Reading]) -> None:
        self.readings = tuple(readings)
        self.is_complete = any(map(is_complete, self.readings))
        self.marked: Readings | None = None  # the readings, as the reader takes them
        self.forget()

    def forget(self) -> None:
        self.need = UNEXPLORED  # with at least this many tokens left, the budget forbids nothing
        self.moves: dict[int, Move] = {}
        self.numbers: NumberStep | None = None
        self.mask: Mask | None = None  # what the grammar alone allows
        self.masks: dict[Limits, Mask] = {}
        self.choices: Choices | None = None
        self.tight: dict[int, Choices] = {}


class NumberStep(NamedTuple):
    """The moves of all tokens that are a whole number of one part, with their values."""

    values: dict[int, int]
    part: str
    node: Node


class Path(NamedTuple):
    """One reading of a token. Those of one `group` leave the guard and the node alike."""

    events: Events
    node: Node
    group: int


class Move(NamedTuple):
    """What a token does. `paths` say it all, and if `node` is set the rest says it in short.

    The token's `piece` ends `part`, if there is one, and its `rest` belongs to the next part.
    """

    node: Node | None
    is_checked: bool  # a guard might forbid it
    part: str
    piece: bytes
    rest: bytes
    number: int | None  # its value, if it is a whole number by itself
    paths: tuple[Path, ...]

    @classmethod
    def general(cls, paths: tuple[Path, ...]) -> Move:
        return cls(None, True, "", b"", b"", None, paths)

    @classmethod
    def of(cls, paths: tuple[Path, ...], source: Node, parts: Parts) -> Move:
        if not paths or paths[-1].group:
            return cls.general(paths)
        events, target, _ = paths[0]
        done = [(part, piece) for part, piece, is_done in events if is_done]
        if len(done) > 1:
            return cls.general(paths)
        part, piece = done[0] if done else ("", b"")
        rest = events[-1][1] if len(events) > len(done) else b""
        is_whole = len(events) == 1 and all(name != part for _, _, name in source.readings)
        value = number(piece) if is_whole and part in parts.numbers else None
        is_checked = all(
            any(name not in parts.ever_open or name in parts.numbers for name, _, _ in path.events)
            for path in paths
        )
        return cls(target, is_checked, part, piece, rest, value, paths)


FINISHED = Node(())
NOWHERE = Node(())  # has no moves and is never explored, so every call takes the slow way
