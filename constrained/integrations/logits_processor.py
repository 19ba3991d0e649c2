"""A logits processor for transformers' `generate`."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

import numpy as np
import torch

from constrained.arrays import Array
from constrained.automaton.automaton import Automaton
from constrained.automaton.logits import on_host
from constrained.automaton.result import Overrule, Result, ResultBuilder
from constrained.automaton.state import State
from constrained.errors import ConstrainedError, InputError, TokenRejected


class _Step:
    """A generated prefix. It has no state if it holds a forbidden token, as a spent beam may."""

    __slots__ = ("children", "overrule", "state")

    def __init__(self, state: State | None) -> None:
        self.state = state
        self.overrule: Overrule | None = None
        self.children: dict[int, _Step] = {}

    @property
    def is_over(self) -> bool:
        return self.state is None or self.state.finish_reason is not None

    def child(self, token: int) -> _Step:
        if self.is_over:
            return self  # the rest of the row is padding
        if token not in self.children:
            try:
                self.children[token] = _Step(self.state and self.state.advance(token))
            except TokenRejected:
                self.children[token] = _Step(None)
        return self.children[token]


class _Run:
    """One call of `generate`, as far as its token ids tell."""

    def __init__(self, prompts: Array, start: State) -> None:
        self.width = prompts.shape[1]
        self.roots = {row.tobytes(): _Step(start) for row in prompts}
        self._ids = prompts
        self._paths = [[self.roots[row.tobytes()]] for row in prompts]

    def opens(self, ids: Array) -> bool:
        return ids.shape[1] > self.width and ids[0, : self.width].tobytes() in self.roots

    def ended_at(self, ids: Array) -> bool:
        """Whether these are the last call's ids again, with a whole answer in each row."""
        is_same = ids.shape == self._ids.shape and np.array_equal(ids, self._ids)
        return is_same and all(not step.state or step.state.is_complete for step in self.steps)

    def follow(self, ids: Array) -> list[_Step] | None:
        """The rows' steps, if each is one token on from a prefix of a row of the last call.

        That covers beams, which change places, and drafts, which are taken back.
        """
        known = ids.shape[1] - 1
        if not self.width <= known <= self._ids.shape[1]:
            return None
        old, depth = self._ids[:, :known], known - self.width + 1
        if len(old) == len(ids) and np.array_equal(old, ids[:, :known]):
            for path in self._paths:
                del path[depth:]
        else:
            places = {row.tobytes(): i for i, row in enumerate(old)}
            parents = [places.get(row[:known].tobytes(), -1) for row in ids]
            if -1 in parents:
                return None
            self._paths = [self._paths[parent][:depth] for parent in parents]
        for path, token in zip(self._paths, ids[:, -1].tolist(), strict=True):
            path.append(path[-1].child(token))
        self._ids = ids
        return self.steps

    @property
    def steps(self) -> list[_Step]:
        return [path[-1] for path in self._paths]


def _generate_call() -> object:
    """Something that is new for each call of `generate`: the copy that it makes of its config.

    The ids cannot tell a new prompt that holds the last answer from a draft being checked.
    """
    frame: FrameType | None = sys._getframe()
    outermost = None
    while frame:
        if frame.f_code.co_qualname == "GenerationMixin.generate":
            outermost = frame
        frame = frame.f_back
    return outermost and outermost.f_locals.get("generation_config")


class LogitsProcessor:
    """Masks the scores in `generate`. Reuse it freely, one call at a time.

        output = model.generate(**inputs, **processor.arguments)

    transformers applies its own filters around this one, so it promises valid text and no
    particular distribution.
    """

    supports_continuous_batching = False

    def __init__(self, automaton: Automaton, *, max_new_tokens: int | None = None) -> None:
        self.automaton, self.max_new_tokens = automaton, max_new_tokens
        self._start = automaton.start(max_new_tokens)
        self._runs: list[_Run] = []
        self._call: object = None

    @property
    def arguments(self) -> dict[str, Any]:
        """Keywords that make `generate` use this processor, its budget and its end tokens.

        `cache_implementation="paged"` would drop the processor without a word. It refuses
        stopping criteria, though, so an empty list of them is passed along.

        A ban on repeated n-grams, which Florence-2 has by default, forbids a second box. One that
        bans nothing takes its place; the keyword would clash with a caller's own.
        """
        from transformers import (
            LogitsProcessorList,
            NoRepeatNGramLogitsProcessor,
            StoppingCriteriaList,
        )

        budget = {} if self.max_new_tokens is None else {"max_new_tokens": self.max_new_tokens}
        return budget | {
            "logits_processor": LogitsProcessorList([NoRepeatNGramLogitsProcessor(1 << 30), self]),
            "stopping_criteria": StoppingCriteriaList(),
            "eos_token_id": list(self.automaton.vocabulary.eos),
        }

    def reset(self) -> None:
        """Forget earlier calls. Needed only in a loop of your own, between two answers."""
        self._runs = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        steps = self._steps(input_ids.cpu().numpy().astype(np.int64))
        live = [
            (i, step, step.state) for i, step in enumerate(steps) if step.state and not step.is_over
        ]
        masked = scores.clone()  # generate keeps `scores` as the raw logits
        states = [step.state or self._start for step in steps]
        self.automaton.apply(states, masked)
        eos = list(self.automaton.vocabulary.eos)
        if over := [i for i, step in enumerate(steps) if step.is_over]:
            masked[over] = -torch.inf
            masked[over, eos[0]] = 0  # sampling cannot draw from a row of nothing
        rows = on_host(scores)
        for i, step, state in live:
            step.overrule = state.overrule(rows[i])
            mask = state.mask()
            if step.overrule and rows[i, best := mask.best(rows[i])] == -np.inf:
                if mask.count > 1 and not set(mask.ids[: len(eos) + 1].tolist()) <= set(eos):
                    raise InputError(
                        "another processor forbids every token that the grammar allows: look at "
                        "min_new_tokens, suppress_tokens, bad_words_ids, no_repeat_ngram_size, "
                        "forced_bos_token_id and forced_eos_token_id"
                    )
                masked[i, best] = 0  # there is only one way on, and the grammar wins
        return masked

    def _steps(self, ids: Array) -> list[_Step]:
        call = _generate_call()
        if call is not self._call or (not call and self._runs and self._runs[-1].ended_at(ids)):
            self._runs, self._call = [], call
        self._runs = [run for run in self._runs[-8:] if run.opens(ids)]
        for age, run in enumerate(reversed(self._runs)):
            if (steps := run.follow(ids)) and not all(step.is_over for step in steps):
                del self._runs[len(self._runs) - age :]
                return steps
        # If every row is over, this may be the end of a draft, so the earlier run is kept.
        self._runs.append(_Run(ids, self._start))
        return self._runs[-1].steps

    def report(self, sequence: Iterable[int] | torch.Tensor) -> Result:
        """What happened in one row of the last `generate` call's output, prompt included.

        `finish_reason` is None if something else stopped the row before its end token.
        """
        ids = np.array(sequence.tolist() if isinstance(sequence, torch.Tensor) else list(sequence))
        if ids.ndim != 1:
            raise InputError("report takes one row of generate's output, such as output[0]")
        ids = ids.astype(np.int64)
        runs = [run for run in self._runs if run.opens(ids[None])]
        if not runs:
            raise ConstrainedError(
                "this processor did not constrain that sequence: it is from an earlier call, or "
                'generate dropped the processor, as it does with cache_implementation="paged"'
            )
        # A later run that holds nothing but padding is the end of a draft, not a new call.
        answers = [self._read(run, ids) for run in runs]
        return next((answer for answer in answers[::-1] if answer.tokens), answers[0])

    def _read(self, run: _Run, ids: Array) -> Result:
        step = run.roots[ids[: run.width].tobytes()]
        vocabulary, reason = self.automaton.vocabulary, None
        builder = ResultBuilder(vocabulary.spelling, vocabulary.strips_space, self.automaton.tag)
        for token in ids[run.width :].tolist():
            if (state := step.child(token).state) is None:
                break
            builder.append(token, None, step.overrule)
            if reason := state.finish_reason:
                break
            step = step.child(token)
        return builder.finish(reason)
