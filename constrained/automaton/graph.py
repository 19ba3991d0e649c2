"""The part of an automaton that has been explored: nodes, their moves and their tokens."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from itertools import product

import numpy as np

from constrained.automaton.branches import Branch, number_branches, text_branches
from constrained.automaton.guard import Parts
from constrained.automaton.lexicon import Opening
from constrained.automaton.mask import Mask
from constrained.automaton.narrowing import Choices, Event, Events, choices_for
from constrained.automaton.node import FINISHED, Move, Node, NumberStep, Path
from constrained.automaton.reach import Reach, Trail
from constrained.automaton.vocabulary import Vocabulary
from constrained.grammar.grammar import Grammar
from constrained.grammar.reader import Mark, Reader, Reading, Readings, is_complete, spans
from constrained.grammar.scanner import FREE, Between, Boundary, Scanner
from constrained.grammar.terminal import compile_regex

MAX_ENTRIES = 400_000  # of about 200 bytes: moves, items and masks


class Graph:
    """A bounded cache: once `is_full`, the automaton starts another."""

    def __init__(self, grammar: Grammar, vocabulary: Vocabulary, parts: Parts) -> None:
        self._grammar, self._vocabulary = grammar, vocabulary
        self.lexicon = lexicon = vocabulary.lexicon()
        self._parts = parts
        self._opening = cache(lambda name, at: lexicon.opening(grammar.terminals[name], at))
        self._reader = Reader(
            lambda name, at: self._opening(name, at).scanner, grammar.ignored, self._parts.names
        )
        self._rough = self._reach(is_tight=False)
        self.numbers = {n: vocabulary.numbers(grammar.terminals[n]) for n in self._parts.numbers}
        self._nodes: dict[frozenset[Reading], Node] = {}
        self._branches: dict[tuple[Node, Mask], list[Branch]] = {}
        self._plain_moves: dict[frozenset[Reading], Move] = {}
        self._touched: set[Node] = set()
        self._entries = 0

    def _reach(self, *, is_tight: bool) -> Reach:
        return Reach(
            self.lexicon,
            self._reader.parser,
            self._opening,
            self._grammar,
            self._parts,
            is_tight=is_tight,
        )

    @cached_property
    def _tight(self) -> Reach:
        return self._reach(is_tight=True)

    @property
    def is_full(self) -> bool:
        entries = self._entries + 3 * self._reader.parser.size + 8 * self._rough.size
        return entries > MAX_ENTRIES or self.lexicon.is_full

    def retire(self) -> None:
        """Cut the links between nodes, so that a live state keeps only its own."""
        for node in self._touched:
            node.forget()

    def root(self) -> Node:
        readings = list(self._grammar.first_readings(self._reader))
        if self._vocabulary.strips_space:
            # The first token's leading space is not text. It is read as a terminal of its own,
            # and the grammar may not claim it.
            boundary, column = self._grammar.first_boundary, readings[0][1]
            no_space = boundary.without(compile_regex(" "))
            readings = [(Between.of((no_space,)), column, ""), (_Space(boundary), column, "")]
        return self._node(readings)

    def unspellable(self) -> list[str]:
        names = sorted(self._grammar.rules.terminals)
        return [name for name in names if not self._rough.terminal_cost(name, FREE)]

    def _node(self, readings: Iterable[Reading]) -> Node:
        key = frozenset(readings)
        node = self._nodes.get(key)
        if node is None:
            self._entries += 5 + len(key)
            node = self._nodes[key] = Node(key)
        return node

    def move(self, node: Node, token: int) -> Move:
        move = node.moves.get(token)
        if move is None:
            self._entries += 1
            self._touched.add(node)
            move = node.moves[token] = self._find_move(node, token)
            if move.number is not None and not node.numbers and not self._vocabulary.tokens[token]:
                node.numbers = self._number_step(node, move)
        return move

    def _find_move(self, node: Node, token: int) -> Move:
        before, data = self._marked(node), self._vocabulary.tokens[token]
        if not data and token in self._vocabulary.eos:
            endings = {self._events(before[r], b"", True) for r in before if is_complete(r)}
            return Move.general(tuple(Path(e, FINISHED, i) for i, e in enumerate(endings)))
        if data:
            after, offset = self._reader.read(before, data)
            after = after if offset == len(data) else {}
        else:
            after, data = self._read_special(before, token), self._vocabulary.spelling(token)
        if any(after.values()):
            return Move.of(self._grouped(after, data), node, self._parts)
        move = self._plain_moves.get(key := frozenset(after))  # many tokens end in the same way
        if move is None:
            self._entries += 2
            move = self._plain_moves[key] = Move.of(self._grouped(after, data), node, self._parts)
        return move

    def _number_step(self, node: Node, move: Move) -> NumberStep | None:
        """If a number's tokens can be nothing else here, one of them stands for them all."""
        (scanner, column, _), *others = node.readings
        if others or scanner.ends != (FREE,) or not move.node:
            return None
        own = self._opening(move.part, FREE)
        rivals = (self._opening(n, FREE) for n in self._reader.candidates(column) if n != move.part)
        if len(own.by_ends) > 1 or not all(
            own.specials.keys().isdisjoint(r.specials.keys()) for r in rivals
        ):
            return None
        return NumberStep(self.numbers[move.part].by_token, move.part, move.node)

    def shortest_steps(self, node: Node) -> Iterator[tuple[bytes, Path]]:
        """Every way on by the end, one byte or one special token, each with its text."""
        yield from ((b"", path) for path in self.move(node, self._vocabulary.eos[0]).paths)
        scanners, specials = [], set[int]()
        for scanner, column, _ in node.readings:
            scanners.append(scanner)
            for boundary, name in product(scanner.ends, self._reader.candidates(column)):
                scanners.append(self._opening(name, boundary).scanner)
                specials.update(self._opening(name, boundary).specials)
        for data in {bytes([byte]) for scanner in scanners for byte in scanner.moves}:
            yield from ((data, path) for path in self._read(self._marked(node), data))
        for token in specials:
            yield from ((self._vocabulary.spelling(token), p) for p in self.move(node, token).paths)

    def _marked(self, node: Node) -> Readings:
        if node.marked is None:
            names = self._parts.names
            node.marked = {r: Mark(r[2], 0, None) if r[2] in names else None for r in node.readings}
        return node.marked

    def _read(self, before: Readings, data: bytes) -> tuple[Path, ...]:
        after, offset = self._reader.read(before, data)
        return self._grouped(after, data) if offset == len(data) else ()

    def _grouped(self, after: Readings, data: bytes) -> tuple[Path, ...]:
        """The living readings, one node for each thing that they tell the guard.

        Readings that differ only in which part their last bytes begin share a node. A part that
        the guard forbids is then dropped by a later token, which it forbids just the same.
        """
        groups: dict[object, tuple[dict[Events, None], list[Reading]]] = {}
        for reading, mark in after.items():
            if self._rough.is_alive(reading):
                scanner, column, _ = reading
                is_done = not scanner.moves
                events = self._events(mark, data, is_done) if mark else ()
                key = (events[:-1], events[-1][1]) if events and not events[-1][2] else (events,)
                told, readings = groups.setdefault(key, ({}, []))
                told[events] = None
                readings.append((Between.of(scanner.ends), column, "") if is_done else reading)
        return tuple(
            Path(events, self._node(readings), group)
            for group, (told, readings) in enumerate(groups.values())
            for events in told
        )

    def _read_special(self, before: Readings, token: int) -> Readings:
        after: Readings = {}
        for (scanner, column, _), mark in before.items():
            for boundary in scanner.ends:
                for name in self._reader.candidates(column):
                    opening: Opening = self._opening(name, boundary)
                    if ends := opening.specials.get(token):
                        reading = Between.of(ends), self._reader.after(column, name), name
                        after[reading] = Mark(name, 0, mark)
        return after

    def _events(self, mark: Mark | None, data: bytes, is_done: bool) -> Events:
        found = spans(mark, len(data))
        events: list[Event] = [
            (name, data[start:end], is_done or i + 1 < len(found))
            for i, (name, start, end) in enumerate(found)
            if name in self._parts.names
        ]
        return tuple(events)

    def _groups(self, node: Node, reach: Reach) -> list[tuple[Trail, int, frozenset[Mask]]]:
        """Tokens by trail and by the budget they need, themselves and the end token included."""
        found = reach.tokens_after(node.readings).groups.values()
        groups = [(trail, exits[FREE] + 2, frozenset(masks)) for trail, exits, masks in found]
        if node.is_complete:
            eos = frozenset([self._eos])
            endings = {reading[2] for reading in node.readings if is_complete(reading)}
            groups += [((name,) if name in self._parts.names else (), 1, eos) for name in endings]
        return groups

    @cached_property
    def _eos(self) -> Mask:
        return self.lexicon.mask(self._vocabulary.eos)

    def explore(self, node: Node) -> Mask:
        groups = self._groups(node, self._rough)
        self._touched.add(node)
        node.mask = self.lexicon.union(frozenset().union(*(masks for _, _, masks in groups)))
        if any(trail for trail, _, _ in groups):
            node.choices = self._choices(node, groups)
            node.masks = node.choices.by_limits
        node.need = max((need for _, need, _ in groups), default=0)
        return node.mask

    def tight_choices(self, node: Node, left: int) -> Choices:
        choices = node.tight.get(left)
        if choices is None:
            self._entries += 10
            fitting = [group for group in self._groups(node, self._tight) if group[1] <= left]
            choices = node.tight[left] = self._choices(node, fitting)
        return choices

    def branches(self, node: Node, allowed: Mask) -> list[Branch]:
        if (node, allowed) not in self._branches:
            whole = node.mask or self.explore(node)
            found = (
                self._all_branches(node, whole) if allowed is whole else self.branches(node, whole)
            )
            narrowed = (branch.within(allowed, self.lexicon) for branch in found)
            kept = self._branches[node, allowed] = [b for b in narrowed if b.mask.count]
            self._entries += sum(2 + len(branch.ids) // 12 for branch in kept)
        return self._branches[node, allowed]

    def _all_branches(self, node: Node, whole: Mask) -> list[Branch]:
        parts, mask = self._parts, self.lexicon.mask
        found = list(text_branches(node.readings, self._reader, parts, self.lexicon))
        is_spelled = any(branch.parts & parts.numbers for branch in found)
        numbers: dict[tuple[str, Node], dict[int, int]] = {}
        specials = np.array([*{*self._vocabulary.special.values(), *self._vocabulary.eos}])
        for token in specials[whole.flags()[specials]].tolist():
            if not is_spelled and (step := node.numbers) and token in step.values:
                numbers.setdefault((step.part, step.node), {})[token] = step.values[token]
            elif (
                (move := self.move(node, token)).node and move.number is not None and not is_spelled
            ):
                numbers.setdefault((move.part, move.node), {})[token] = move.number
            else:
                touched = frozenset(name for path in move.paths for name, _, _ in path.events)
                found.append(Branch(own := mask([token]), own.ids, touched))
        for (part, _), values in numbers.items():
            found += number_branches(part, values, parts, mask)
        return found

    def least_budget(self, node: Node) -> int:
        return min(need for _, need, _ in self._groups(node, self._tight))

    def _choices(self, node: Node, groups: list[tuple[Trail, int, frozenset[Mask]]]) -> Choices:
        return choices_for(
            [(trail, self.lexicon.union(masks)) for trail, _, masks in groups],
            lambda token: (path.events for path in self.move(node, token).paths),
            self._parts,
            self.numbers,
            self.lexicon,
        )


class _Space(Scanner):
    """One space that leaves the boundary before it untouched."""

    def __init__(self, boundary: Boundary) -> None:
        self.moves = {ord(" "): Between.of((boundary,))}
