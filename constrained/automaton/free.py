"""Decoding with no grammar."""

from __future__ import annotations

from constrained.automaton.mask import Mask
from constrained.automaton.node import UNLIMITED
from constrained.automaton.state import State
from constrained.automaton.vocabulary import Vocabulary
from constrained.errors import TokenRejected


class FreeState(State):
    """Allows all but the padding of the logits. A spent budget ends it with no end token."""

    __slots__ = ("_reason", "_vocabulary")

    def __init__(self, vocabulary: Vocabulary, left: int, reason: str | None = None) -> None:
        self._vocabulary, self._left = vocabulary, left
        self._reason = reason or (None if left else "budget")

    @property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary

    @property
    def is_complete(self) -> bool:
        return True

    @property
    def finish_reason(self) -> str | None:
        return self._reason

    def advance(self, token: int) -> State:
        if token not in self.mask():
            raise TokenRejected(f"token {token} is not one of the tokenizer's")
        reason = "stop" if token in self._vocabulary.eos else None
        return FreeState(self._vocabulary, self._left - 1, reason)

    def is_in_number(self, token: int) -> bool:
        return False

    def mask(self) -> Mask:
        return self._vocabulary.everything

    _grammar_mask = mask

    def _with_left(self, left: int) -> State:
        return FreeState(self._vocabulary, min(left, UNLIMITED), self._reason)
