"""The methods that move a whole population, for when exact sampling is too slow."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from constrained.arrays import Array, log_sum
from constrained.engine.scheduler import Task
from constrained.errors import SamplingError
from constrained.faithful.proposal import Proposal, Step, Walk
from constrained.faithful.run import Run
from constrained.sampling.weights import weights


def smc(run: Run) -> Task[None]:
    """Weighted particles, whose weighted distribution tends to p(y) / Z as `n` grows.

    They move as in `asap`, and gain the weight that `exact` would toss a coin for. Their mean
    weight is an unbiased estimate of Z. Results' weights sum to 1.
    """
    n, samples = run.n, run.samples
    population = [([Step(0, 0.0)] * n, np.zeros(n))]  # as of the last whole step
    try:
        yield from _move_particles(run, population)
        samples.log_mass = log_sum(population[0][1]) - math.log(n)
    finally:  # if it is interrupted, those that have ended
        pairs = zip(*population[0], strict=True)
        ended = [(p.child, w) for p, w in pairs if run.proposal.is_end(p.child)]
        total = log_sum(np.array([w for _, w in ended]))
        samples += (run.weighted(leaf, math.exp(w - total)) for leaf, w in ended)
        samples.attempts, samples.accepted = n, len(ended)


def _move_particles(run: Run, population: list[tuple[list[Step], Array]]) -> Task[None]:
    proposal, n, (particles, logs) = run.proposal, run.n, population[0]
    while moving := [i for i, p in enumerate(particles) if not proposal.is_end(p.child)]:
        steps = (_step(proposal, particles[i].child) for i in moving)
        moves = yield from proposal.together(steps, run.batch_size)
        particles, logs = particles.copy(), logs.copy()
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
            marks = (np.arange(n) + proposal.random.random()) * (ends[-1] / n)
            drawn = ends.searchsorted(marks, "right").clip(max=shares.nonzero()[0][-1])
            particles = [particles[i] for i in drawn]
            logs = np.full(n, log_sum(logs) - math.log(n))
        population[0] = particles, logs
        run.progress.tick()


def _step(proposal: Proposal, node: int) -> Walk[tuple[float, Step | None]]:
    """A move from a node, and the log of the weight that it was drawn from."""
    table = yield from proposal.table(node)
    move = (yield from proposal.move(node, table)) if table.ends else None
    return table.total + (move.correction if move else 0), move


class _Sentence(NamedTuple):
    """The nodes from the root on, and the log of the allowed mass at each but the last."""

    nodes: list[int]
    masses: list[float]


def mcmc(run: Run) -> Task[None]:
    """The last states of `n` Metropolis-Hastings chains, which tend to p(y) / Z as `steps` grows.

    A chain starts with plain masking. A step regrows the sentence from a random position.
    """
    leaves: dict[int, int] = {}  # where each chain stands
    try:
        chains = (_chain(run, leaves, number) for number in range(run.n))
        yield from run.proposal.together(chains, run.batch_size)
    finally:  # also if it is interrupted
        run.samples += (run.result(leaf) for _, leaf in sorted(leaves.items()))


def _chain(run: Run, leaves: dict[int, int], number: int) -> Walk[None]:
    proposal, samples = run.proposal, run.samples
    while not (current := (yield from _regrow(proposal, _Sentence([0], []), 0))):
        samples.attempts += 1
        if samples.attempts > run.max_attempts + run.n * run.steps:
            proposal.nodes.settle()
            run.fail_empty() if proposal.nodes.bound[0] == -math.inf else run.fail_slow()
    for _ in range(run.steps):
        leaves[number] = current.nodes[-1]
        cut = int(proposal.random.integers(len(current.masses)))
        regrown = yield from _regrow(proposal, current, cut)
        samples.attempts += 1
        if regrown and proposal.survives(
            math.fsum(regrown.masses[cut:])
            - math.fsum(current.masses[cut:])
            + math.log(len(current.masses) / len(regrown.masses))
        ):
            current = regrown
            samples.accepted += 1
        run.progress.tick()
    leaves[number] = current.nodes[-1]


def _regrow(proposal: Proposal, old: _Sentence, cut: int) -> Walk[_Sentence | None]:
    nodes, masses = old.nodes[: cut + 1], old.masses[:cut]
    while not proposal.is_end(nodes[-1]):
        mass, move = yield from _step(proposal, nodes[-1])
        if not move:
            return None
        nodes.append(move.child)
        masses.append(mass)
    return _Sentence(nodes, masses)
