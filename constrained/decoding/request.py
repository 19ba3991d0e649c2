"""What to decode, and what it becomes once the model and the grammar have read it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache
from typing import Any

from constrained.automaton.automaton import Automaton
from constrained.automaton.free import FreeState
from constrained.automaton.state import State
from constrained.decoding.blocks import Doubt
from constrained.errors import InputError, real_number, whole_number
from constrained.grammar.grammar import Grammar
from constrained.models.model import Model, Prompt, PromptLike
from constrained.sampling.settings import Sampling

MODES = "slow", "fast", "hybrid", "verified"

_automaton = lru_cache(maxsize=16)(Automaton)  # so that calls with one grammar share its masks


@dataclass
class Request:
    """`max_tokens` counts the end token. Without `sampling` it is greedy.

    With `keep_first`, an answer may outgrow the model's context: that many tokens stay at its
    start, and the rest slides. `mode`, `doubt` and `tolerance` are for models that draft blocks.
    """

    prompt: PromptLike
    grammar: Grammar | Automaton | None = None
    _: KW_ONLY
    max_tokens: int
    sampling: Sampling | None = None
    images: Sequence[Any] = ()
    id: Hashable = None
    keep_first: int | None = None
    mode: str = "slow"
    doubt: Doubt = field(default_factory=Doubt)
    tolerance: int = 0

    def prepare(self, model: Model) -> tuple[Prompt, State]:
        """The encoded prompt and the first state, or an error that says what is wrong."""
        whole_number("max_tokens", self.max_tokens, 1)
        real_number("tolerance", self.tolerance, 0, 1e6)
        if self.mode not in MODES:
            raise InputError(f"mode must be one of {', '.join(MODES)}, not {self.mode!r}")
        if self.mode != "slow" and not (model.blocks and self.grammar):
            raise InputError(f"mode {self.mode!r} needs a grammar, and a model that drafts blocks")
        if self.tolerance and self.mode != "verified":
            raise InputError('tolerance applies only to mode "verified"')
        state = self._start(model)
        images = self.images if isinstance(self.images, list | tuple) else [self.images]
        prompt = model.encode(self.prompt, images)
        self._check_context(model, prompt)
        return prompt, state

    def _start(self, model: Model) -> State:
        if self.grammar is None:
            return FreeState(model.vocabulary, self.max_tokens)
        if not isinstance(self.grammar, Automaton):
            return _automaton(self.grammar, model.vocabulary).start(self.max_tokens)
        theirs, ours = self.grammar.vocabulary, model.vocabulary
        if theirs is not ours and theirs.fingerprint != ours.fingerprint:
            raise InputError("the automaton was built for another vocabulary than the model's")
        return self.grammar.start(self.max_tokens)

    def _check_context(self, model: Model, prompt: Prompt) -> None:
        if self.keep_first is not None:
            whole_number("keep_first", self.keep_first, prompt.fixed)
            if self.mode != "slow":
                raise InputError('a sliding context needs mode "slow"')
            if model.context and self.keep_first > model.context - 2:
                raise InputError(f"keep_first leaves no room in a context of {model.context:,}")
            return
        spare = model.blocks.width - 1 if model.blocks and self.mode != "slow" else 0
        if model.context and len(prompt.ids) + self.max_tokens + spare > model.context:
            raise InputError(
                f"a prompt of {len(prompt.ids):,} tokens and max_tokens={self.max_tokens} do not "
                f"fit the model's context of {model.context:,}; lower max_tokens, or pass "
                "keep_first to let the context slide"
            )
