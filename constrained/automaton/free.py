"""The states that follow no grammar: free decoding, and what comes after the end token."""

from __future__ import annotations

from constrained.automaton.state import State
from constrained.errors import TokenRejected
from constrained.vocabulary.mask import Mask
from constrained.vocabulary.vocabulary import Vocabulary


class FreeState(State):
    """Allows all but the padding of the logits. A spent budget ends it with no end token."""

    def __init__(self, vocabulary: Vocabulary, left: int | None) -> None:
        self._vocabulary, self._left = vocabulary, left

    @property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary

    @property
    def is_complete(self) -> bool:
        return True

    @property
    def finish_reason(self) -> str | None:
        return "budget" if self._left == 0 else None

    @property
    def tokens_left(self) -> int | None:
        return self._left

    def advance(self, token: int) -> State:
        if token not in self.mask():
            raise TokenRejected(f"token {token} is not one of the tokenizer's")
        left = self._left and self._left - 1
        if token in self._vocabulary.eos:
            return FinishedState(self._vocabulary, left, "stop")
        return FreeState(self._vocabulary, left)

    def mask(self) -> Mask:
        return self._vocabulary.everything

    def with_tokens_left(self, left: int | None) -> State:
        return FreeState(self._vocabulary, left)


class FinishedState(FreeState):
    """After the end token. It takes more of them, as the padding of a batch."""

    def __init__(self, vocabulary: Vocabulary, left: int | None, reason: str) -> None:
        super().__init__(vocabulary, left)
        self._reason = reason

    @property
    def finish_reason(self) -> str:
        return self._reason

    def advance(self, token: int) -> State:
        if token not in self._vocabulary.eos:
            raise TokenRejected(f"token {token} cannot follow the end token")
        return self

    def mask(self) -> Mask:
        return self._vocabulary.only_eos

    def with_tokens_left(self, left: int | None) -> State:
        return self
