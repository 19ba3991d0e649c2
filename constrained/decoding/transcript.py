"""One answer as it grows."""

from __future__ import annotations

from constrained.automaton.arrays import Array
from constrained.automaton.result import Result, finish_reason
from constrained.automaton.state import State
from constrained.decoding.request import Request
from constrained.models.model import Model, Prompt
from constrained.models.prefixes import Query
from constrained.sampling.sampler import Sampler
from constrained.sampling.weights import normaliser


class Transcript:
    """Writes tokens to `result`, each with its probability and with what overruled the model."""

    def __init__(self, model: Model, request: Request, result: Result) -> None:
        self.model, self.request, self.result = model, request, result
        self.sampler = Sampler(request.sampling)
        self.prompt, self.state = request.prepare(model)
        self.history = list(self.prompt.ids)

    def query(self, ahead: list[int], keep: int, *, draft: bool = False) -> Query:
        """Ask about the answer so far, followed by tokens that are not yet written."""
        self.result.passes += 1
        tokens = self.result.tokens + ahead
        first, context = self.request.keep_first, self.model.context
        if first is None or not context or len(self.prompt.ids) + len(tokens) <= context:
            return Query(self.prompt, tokens, keep, draft)
        # Half of the sliding part goes at a time, so that it is seldom read anew.
        ids, half = self.history + ahead, (context - first) // 2
        dropped = -(-(len(ids) - context) // half) * half
        kept = self.prompt.ids[:first]
        start = Prompt(kept, self.prompt.fixed, self.prompt.digest, self.prompt.media)
        return Query(start, ids[len(kept) : first] + ids[first + dropped :], keep)

    def forced(self, state: State) -> list[int]:
        """The run of tokens that have no rival."""
        first, context = self.request.keep_first, self.model.context
        most = (context - first) // 2 - 1 if context and first is not None else 256
        tokens: list[int] = []
        while not state.finish_reason and len(tokens) < most and state.mask().count == 1:
            tokens.append(int(state.allowed()[0]))
            state = state.advance(tokens[-1])
        return tokens

    def choose(self, row: Array) -> int:
        allowed = self.state.allowed()
        if len(allowed) == 1:
            return int(allowed[0])
        return self.sampler.choose(row, allowed, self.history)

    def write(self, token: int, row: Array) -> None:
        """Take a token that was chosen from the next-token logits `row`."""
        logprob = float(row[token]) - normaliser(row)
        # A token with over half of the probability is the model's first choice.
        self.append(token, logprob, self.state.overruled(row) if logprob < -0.69 else None)

    def append(self, token: int, logprob: float, overruled: str | None) -> None:
        result, vocabulary = self.result, self.model.vocabulary
        self.state = self.state.advance(token)
        if overruled:
            result.overruled[len(result.tokens)] = overruled
        result.pieces += (
            [vocabulary.spelling(token)] if result.tokens else vocabulary.pieces([token])
        )
        result.tokens.append(token)
        result.logprobs.append(logprob)
        self.history.append(token)
        result.finish_reason = finish_reason(
            self.state.finish_reason, result.overruled, result.pieces
        )
