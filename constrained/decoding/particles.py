"""The methods that move a whole population, for when exact sampling is too slow."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from constrained.decoding.loop import Task
from constrained.decoding.run import Run
from constrained.decoding.walker import Move, Walk, Walker
from constrained.errors import SamplingError
from constrained.sampling.weights import log_sum, weights


def smc(run: Run) -> Task[None]:
    """Weighted particles, whose weighted distribution tends to p(y) / Z as `n` grows.

    They move as in `asap`, and gain the weight that `exact` would toss a coin for. Their mean
    weight is an unbiased estimate of Z. Results' weights sum to 1.
    """
    walker, n = run.walker, run.n
    particles, logs = [Move(0, 0.0)] * n, np.zeros(n)
    while moving := [i for i, p in enumerate(particles) if not walker.is_end(p.child)]:
        steps = (_step(walker, particles[i].child) for i in moving)
        moves = yield from walker.together(steps, run.batch_size)
        for i, (total, move) in zip(moving, moves, strict=True):
            logs[i] += total - particles[i].bound if move else -math.inf
            particles[i] = move or particles[i]
        if logs.max() == -math.inf:
            raise SamplingError(
                "every particle met a dead end: raise n or max_tokens, unless the sampling "
                "settings leave no sentence any probability"
            )
        shares = weights(logs)
        if shares.sum() ** 2 < n / 2 * (shares @ shares) or logs.min() == -math.inf:
            ends = shares.cumsum()
            marks = (np.arange(n) + walker.random.random()) * (ends[-1] / n)
            drawn = ends.searchsorted(marks, "right").clip(max=shares.nonzero()[0][-1])
            particles = [particles[i] for i in drawn]
            logs = np.full(n, log_sum(logs) - math.log(n))
        run.progress.tick()
    total, samples = log_sum(logs), run.samples
    samples += (
        run.weighted(p.child, math.exp(w - total)) for p, w in zip(particles, logs, strict=True)
    )
    samples.log_mass, samples.attempts, samples.accepted = total - math.log(n), n, n


def _step(walker: Walker, node: int) -> Walk[tuple[float, Move | None]]:
    """A move from a node, and the log of the weight that it was drawn from."""
    table = yield from walker.table(node)
    move = (yield from walker.move(node, table)) if table.ends else None
    return table.total + (move.correction if move else 0), move


class _Sentence(NamedTuple):
    """The nodes from the root on, and the log of the allowed mass at each but the last."""

    nodes: list[int]
    masses: list[float]


def mcmc(run: Run) -> Task[None]:
    """The last states of `n` Metropolis-Hastings chains, which tend to p(y) / Z as `steps` grows.

    A chain starts with plain masking. A step regrows the sentence from a random position.
    """
    for leaf in (
        yield from run.walker.together((_chain(run) for _ in range(run.n)), run.batch_size)
    ):
        run.samples.append(run.result(leaf))


def _chain(run: Run) -> Walk[int]:
    walker, samples = run.walker, run.samples
    while not (current := (yield from _regrow(walker, _Sentence([0], []), 0))):
        samples.attempts += 1
        if samples.attempts > run.max_attempts + run.n * run.steps:
            walker.nodes.settle()
            run.fail_empty() if walker.nodes.bound[0] == -math.inf else run.fail_slow()
    for _ in range(run.steps):
        cut = int(walker.random.integers(len(current.masses)))
        proposal = yield from _regrow(walker, current, cut)
        samples.attempts += 1
        if proposal and walker.survives(
            math.fsum(proposal.masses[cut:])
            - math.fsum(current.masses[cut:])
            + math.log(len(current.masses) / len(proposal.masses))
        ):
            current = proposal
            samples.accepted += 1
        run.progress.tick()
    return current.nodes[-1]


def _regrow(walker: Walker, old: _Sentence, cut: int) -> Walk[_Sentence | None]:
    nodes, masses = old.nodes[: cut + 1], old.masses[:cut]
    while not walker.is_end(nodes[-1]):
        mass, move = yield from _step(walker, nodes[-1])
        if not move:
            return None
        nodes.append(move.child)
        masses.append(mass)
    return _Sentence(nodes, masses)
