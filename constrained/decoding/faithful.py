"""Sampling from what the model believes, given that its answer is a sentence."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import fields
from hashlib import sha256
from typing import Any

import numpy as np

from constrained.automaton.automaton import Automaton
from constrained.decoding.attempts import WALKS, Attempts
from constrained.decoding.frontier import Frontier
from constrained.decoding.loop import Job, Loop, Task
from constrained.decoding.particles import mcmc, smc
from constrained.decoding.request import Request
from constrained.decoding.run import Run, Samples
from constrained.decoding.walker import Walker
from constrained.errors import ConstrainedError, InputError, whole_number
from constrained.grammar.grammar import Grammar
from constrained.models.model import Model, Prompt, PromptLike
from constrained.progress import Progress
from constrained.sampling.sampler import Sampler
from constrained.sampling.settings import Sampling
from constrained.trie.trie import Trie

_POPULATIONS = {"smc": smc, "mcmc": mcmc}
METHODS = (*WALKS, *_POPULATIONS)


def sample(
    model: Model,
    prompt: PromptLike,
    grammar: Grammar | Automaton,
    *,
    n: int,
    max_tokens: int,
    method: str = "exact",
    sampling: Sampling | None = None,
    trie: Trie | None = None,
    seed: int | None = None,
    images: Sequence[Any] = (),
    distinct: bool = False,
    steps: int = 10,
    max_attempts: int | None = None,
    batch_size: int = 32,
    progress: bool = True,
) -> Samples:
    """Draw `n` sentences. The target is p(y) / Z over those that fit `max_tokens`.

    p is the model after `sampling`, whose steps act here on the unmasked logits.

    - "exact": the target, from the first sample on. It rejects, less and less.
    - "asap": plain masking at first, and the target in the limit. It does not reject.
    - "masked": plain masking, which is biased.
    - "rejection": the target, by throwing away the free model's invalid answers.
    - "smc": weighted particles; the target as `n` grows.
    - "mcmc": chains of `steps` moves; the target as `steps` grows.

    With `distinct`, each text is drawn from what the earlier ones left, and a language of fewer
    than `n` texts gives them all. `trie` is filled in place, and saves model calls next time.
    """
    sampling = Sampling() if sampling is None else sampling
    sampler = Sampler(sampling)
    _check(n, method, sampling, distinct, grammar)
    seed = sampling.seed if seed is None else seed
    max_attempts = 2000 + 100 * n if max_attempts is None else max_attempts
    for name, value in ("steps", steps), ("max_attempts", max_attempts), ("seed", seed or 0):
        whole_number(name, value, 0)
    encoded, start = Request(prompt, grammar, max_tokens=max_tokens, images=images).prepare(model)
    samples, loop = Samples(), Loop(model, batch_size=batch_size)
    samples.trie = Trie() if trie is None else trie
    task = _fingerprints(model, encoded, grammar, max_tokens, sampling)
    samples.trie.store.header.check_task(task)
    frontier = Frontier(samples.trie.store, encoded, start, sampler, max_tokens)
    walker = Walker(
        frontier, np.random.default_rng(seed), guided=method in ("exact", "asap", "smc")
    )
    meter = Progress(
        lambda: (
            f"{len(samples):,} of {n:,} samples, {samples.acceptance:.1%} accepted, "
            f"{loop.cache.passes:,} model calls, {len(samples.trie):,} nodes"
        ),
        enabled=progress,
    )
    run = Run(method, n, start, walker, samples, batch_size, max_attempts, steps, distinct, meter)
    job = Job(_task(run, model, task))
    try:
        loop.complete([job], meter.tick)
    except KeyboardInterrupt as interrupt:
        vars(interrupt)["results"] = samples
        raise
    finally:
        samples.passes, samples.model_rows = loop.cache.passes, loop.cache.rows_of_logits
        meter.close()
    if job.error:
        if isinstance(job.error, ConstrainedError):
            job.error.results = samples
        raise job.error
    return samples


def _check(n: int, method: str, sampling: Sampling, distinct: bool, grammar: object) -> None:
    whole_number("n", n, 0)
    if method not in METHODS:
        raise InputError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    if distinct and method not in ("exact", "asap"):
        raise InputError('distinct=True needs method "exact" or "asap"')
    if sampling.mirostat:
        raise InputError("Mirostat depends on more than the prefix, so it has no place in a trie")
    if grammar is None:
        raise InputError("sample needs a grammar; generate decodes without one")


def _fingerprints(
    model: Model, prompt: Prompt, grammar: Grammar | Automaton, max_tokens: int, sampling: Sampling
) -> dict[str, str | None]:
    plain, changed = Sampling(), []
    for name in (setting.name for setting in fields(sampling) if setting.name != "seed"):
        if (value := getattr(sampling, name)) != getattr(plain, name):
            value = sorted(value.items()) if name == "logit_bias" else value
            changed.append(f"{name}={float(value) if np.isscalar(value) else list(value)}")  # type: ignore[arg-type]
    return {
        "model": model.fingerprint,
        "vocabulary": model.vocabulary.fingerprint,
        "prompt": sha256(repr(prompt.ids).encode()).hexdigest(),
        "image": prompt.digest or "none",
        "grammar": (grammar.grammar if isinstance(grammar, Automaton) else grammar).fingerprint,
        "budget": str(max_tokens),
        "transform": ", ".join(changed) or "none",
    }


def _task(run: Run, model: Model, task: dict[str, str | None]) -> Task[None]:
    trie, frontier = run.samples.trie, run.walker.frontier
    store, known = trie.store, trie.task
    if trie.root.is_expanded:  # where fingerprints are missing, look for ourselves
        if not known:
            frontier.check_grammar()
        is_named = known.get("model") and task["model"]
        if not is_named and not (store.checked and store.checked() is model):
            yield from frontier.check_first_logits()
    store.header.task = task | {"model": task["model"] or known.get("model")}
    store.checked = weakref.ref(model)
    store.use(model.vocabulary)
    store.nodes.settle()
    if run.method in ("exact", "asap") and not run.distinct and trie.is_fully_explored:
        if trie.root.log_bound == -np.inf:
            run.fail_empty()
        run.samples += map(run.result, store.draw(run.n, run.walker.random))
        run.samples.attempts = run.samples.accepted = run.n
    elif run.method in WALKS:
        yield from Attempts(run).collect()
    elif run.n:
        yield from _POPULATIONS[run.method](run)
    run.make_room()
