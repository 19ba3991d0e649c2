"""The methods that make one attempt after another, each from the root."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

from constrained.engine.scheduler import Task
from constrained.faithful.proposal import Walk
from constrained.faithful.run import Run

FREE_ATTEMPT = 0.01  # of `max_attempts`, for one that cost no model call of its own


def exact(run: Run) -> Walk[int]:
    """Each sample follows p(y) / Z, the model conditioned on the grammar, from the first one on.

    An attempt enters a node by some bound b, finds that its weights now sum to S, and survives
    with probability S / b. The factors telescope, however other attempts tighten the trie.
    """
    proposal, node, bound = run.proposal, 0, None
    while not proposal.is_end(node):
        table = yield from proposal.table(node)
        if not table.ends or (bound is not None and not proposal.survives(table.total - bound)):
            break
        move = yield from proposal.move(node, table)
        if not move or not proposal.survives(move.correction):
            break
        node, bound, _ = move
    return node


def rejection(run: Run) -> Walk[int]:
    """p(y) / Z too, as a baseline: the free model's samples, less those that leave the grammar."""
    table = yield from run.proposal.table(0)
    return (yield from exact(run)) if run.proposal.survives(table.total) else 0


def asap(run: Run) -> Walk[int]:
    """Draws each token by probability times bound: plain masking at first, p(y) / Z in the limit.

    It starts again only from a dead end, such as a spent budget.
    """
    proposal, node = run.proposal, 0
    while not proposal.is_end(node):
        table = yield from proposal.table(node)
        if not table.ends or not (move := (yield from proposal.move(node, table))):
            break
        node = move.child
    return node


def masked(run: Run) -> Walk[int]:
    """The biased baseline: the product of each step's probability among the allowed tokens."""
    proposal, node, state = run.proposal, 0, run.start
    while not proposal.is_end(node):
        table = yield from proposal.table(node)
        if not table.ends:
            break
        if state.mask().count < state.without_budget().mask().count:
            move = yield from proposal.ask(node, (), state.mask())
        else:
            move = yield from proposal.move(node, table)
        if not move:
            break
        node = move.child
        state = state.advance(int(proposal.nodes.token[node]))
    return node


WALKS = {walk.__name__: walk for walk in (exact, asap, masked, rejection)}


@dataclass(eq=False)
class _Attempt:
    walk: Walk[int]
    leaf: int | None = None  # where it stopped
    cost: float = FREE_ATTEMPT


class Attempts:
    """Runs attempts side by side, and takes their samples in the order of their launch.

    Taking the first to finish would favour short sentences.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._proposal, self._samples = run, run.proposal, run.samples
        self._launched: deque[_Attempt] = deque()
        self._waiting: dict[int, list[_Attempt]] = {}
        self._texts: set[bytes] = set()
        self._live = self._ready = 0  # attempts under way, and accepted but not yet taken
        self._spent = 0.0

    def collect(self) -> Task[None]:
        run = self._run
        while len(self._samples) < run.n:
            if not self._launched:
                run.make_room()
                if not (yield from self._has_mass()):
                    return
                if self._spent >= run.max_attempts:
                    run.fail_slow()
            if not self._launched or self._wants_more():
                self._launched.append(attempt := _Attempt(WALKS[run.method](run)))
                self._live += 1
                self._resume(attempt)
            else:
                waiting, self._waiting = self._waiting, {}
                yield from self._proposal.expander.visit(waiting)
                for attempt in (attempt for group in waiting.values() for attempt in group):
                    self._resume(attempt)
            self._take_finished()
            run.progress.tick()

    def _has_mass(self) -> Task[bool]:
        (table,) = yield from self._proposal.together([self._proposal.table(0)], 1)
        if not self._samples and -math.inf in (table.total, self._proposal.nodes.bound[0]):
            self._run.fail_empty()
        return table.total > -math.inf

    def _wants_more(self) -> bool:
        run, samples = self._run, self._samples
        most = run.batch_size
        if run.method == "asap":  # it learns only from samples that have ended
            most = min(most, 1 + samples.attempts // 8)
        likely = self._live * (samples.accepted + 1) / (samples.attempts + 1)
        return (
            self._live < most
            and len(samples) + self._ready + likely < run.n
            and len(self._launched) < 64 * run.batch_size
            and self._spent < run.max_attempts
            and not run.is_trie_full
        )

    def _resume(self, attempt: _Attempt) -> None:
        try:
            node = next(attempt.walk)
        except StopIteration as stop:
            attempt.leaf, is_sample = stop.value, self._proposal.is_end(stop.value)
            self._proposal.learn([stop.value])
            self._live -= 1
            self._ready += is_sample
            self._spent += attempt.cost
            self._samples.attempts += 1
            self._samples.accepted += is_sample
        else:
            if node not in self._waiting:
                attempt.cost = 1
            self._waiting.setdefault(node, []).append(attempt)

    def _take_finished(self) -> None:
        run, launched = self._run, self._launched
        while launched and (leaf := launched[0].leaf) is not None and len(self._samples) < run.n:
            launched.popleft()
            if not self._proposal.is_end(leaf):
                continue
            self._ready -= 1
            result = run.result(leaf)
            if run.distinct:
                self._proposal.take(leaf)
                if (text := b"".join(result.pieces)) in self._texts:
                    continue
                self._texts.add(text)
            self._samples.append(result)
