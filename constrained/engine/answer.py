"""One answer as it grows."""

from __future__ import annotations

from constrained.arrays import Array
from constrained.automaton.result import Overrule, ResultBuilder
from constrained.automaton.state import State
from constrained.engine.request import Request
from constrained.models.model import Model, Prompt
from constrained.models.prefixes import Query
from constrained.sampling.sampler import Sampler
from constrained.sampling.weights import LOG_HALF, normaliser


class Answer:
    """A request's state, sampler and result. After an interrupt it goes back to its last query."""

    def __init__(self, model: Model, request: Request, builder: ResultBuilder) -> None:
        self.model, self.request = model, request
        self._builder, self.result = builder, builder.result
        self.sampler = Sampler(request.sampling)
        self.prompt, self.state = request.prepare(model)
        self.history = list(self.prompt.ids)
        self.is_inside_block = False  # so that the rest of it must go token by token
        self._save()

    def _save(self) -> None:
        self._saved = len(self.result.tokens), self.state, self.is_inside_block, self.sampler.save()

    def roll_back(self) -> None:
        length, self.state, self.is_inside_block, sampler = self._saved
        self.sampler.restore(sampler)
        self._builder.cut(length)
        del self.history[len(self.prompt.ids) + length :]

    def query(self, ahead: list[int], keep: int, *, draft: bool = False) -> Query:
        """Ask about the answer so far, followed by tokens that are not yet written."""
        self._save()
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
        state = self.state
        if len(allowed := state.allowed()) == 1:
            return int(allowed[0])
        token = self.sampler.choose(row, allowed, self.history)
        if not self.request.draw_coordinates and state.is_in_number(token):
            best = state.mask().best(row)
            return best if state.is_in_number(best) else token
        return token

    def write(self, token: int, row: Array) -> None:
        """Take a token that was chosen from the next-token logits `row`."""
        logprob = float(row[token]) - normaliser(row)
        # A token with over half of the probability is the model's first choice.
        self.append(token, logprob, self.state.overrule(row) if logprob < LOG_HALF else None)

    def append(self, token: int, logprob: float, overrule: Overrule | None) -> None:
        self.state = self.state.advance(token)
        self._builder.append(token, logprob, overrule)
        self.history.append(token)
        if self.state.finish_reason:
            self._builder.finish(self.state.finish_reason)
