"""Where one sequence stands. A warm step is a few dict lookups; all else is done once."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, NoReturn, TypeAlias

import numpy as np

from constrained.arrays import Array, Ints
from constrained.automaton.branches import Branch
from constrained.automaton.explorer import Explorer
from constrained.automaton.guard import Guard, Parts, has_digit, number
from constrained.automaton.logits import (
    Logits,
    apply_masks,
    as_words,
    blank_for,
    on_host,
    shared_array,
)
from constrained.automaton.mask import Mask
from constrained.automaton.narrowing import follow
from constrained.automaton.node import FINISHED, NOWHERE, UNLIMITED, Move, Node
from constrained.automaton.result import Overrule
from constrained.automaton.vocabulary import Vocabulary
from constrained.errors import InputError, TokenRejected

# The latest tokens, for error messages: (token, earlier). It is cut short now and then.
History: TypeAlias = "tuple[int, History] | None"
KEPT_TOKENS = 256
_INT32 = np.dtype(np.int32)
_new = object.__new__


class State:
    """An immutable position in an automaton. Keep an old one to fork or to roll back."""

    __slots__ = ("_explorer", "_guard", "_history", "_left", "_node", "_text")

    def __init__(
        self,
        explorer: Explorer,
        node: Node,
        guard: Guard,
        text: bytes,
        left: int,
        history: History,
    ) -> None:
        self._explorer = explorer
        self._node = node
        self._guard = guard
        self._text = text  # of the guarded part in progress
        self._left = left  # tokens, the end token included
        self._history = history

    @property
    def vocabulary(self) -> Vocabulary:
        return self._explorer.vocabulary

    @property
    def parts(self) -> Parts:
        """The terminals that the grammar's guard sees."""
        return self._explorer.parts

    @property
    def place(self) -> Hashable:
        """Equal where the parser and the guard's present limits are."""
        return self._node, self._guard.limits

    @property
    def is_complete(self) -> bool:
        """Whether the text so far is a sentence."""
        eos = self._explorer.vocabulary.eos[0]
        return self._node.is_complete and (not self._text or not self._outcomes(eos)[1])

    @property
    def finish_reason(self) -> str | None:
        """None until the end token. Then "stop", "budget", or a guard's reason, as "runaway"."""
        return None

    @property
    def tokens_left(self) -> int | None:
        """What remains of the budget, the end token included."""
        return self._left if self._left < UNLIMITED // 2 else None

    def advance(self, token: int) -> State:
        """The state after a token. Raises TokenRejected if the token is not allowed."""
        node, guard, left = self._node, self._guard, self._left
        if left < node.need or not left & 1023:  # now and then, to trim the history
            return self._advance_slowly(token)
        target: Node | None
        step = node.numbers
        if step is not None and (value := step.values.get(token)) is not None:
            _, part, target = step
            limit = guard.limits.ranges.get(part)
            if limit is not None and value not in limit:
                self._reject(token)
            guard, text = guard.advance(part, value), b""
        else:
            move = node.moves.get(token) or self._learn(token)
            target, is_checked, part, piece, text, _, _ = move
            if target is None or (is_checked and token not in self.mask()):
                return self._advance_slowly(token)
            if part:
                piece = self._text + piece
                is_number = part in self._explorer.numbers
                guard = guard.advance(part, number(piece) if is_number else piece)
            elif text:
                text = self._text + text
        state = _new(State)  # a third quicker than a call of the class
        state._explorer, state._node, state._guard = self._explorer, target, guard
        state._text, state._left, state._history = text, left - 1, (token, self._history)
        return state

    def mask(self) -> Mask:
        """The allowed tokens."""
        node = self._node
        if self._left >= node.need:
            mask = node.masks.get(self._guard.limits)
            if mask is not None:
                return mask
            if choices := node.choices:
                return choices.select(self._guard, self._text)
        return self._explorer.mask(node, self._guard, self._text, self._left)

    def allowed(self) -> Ints:
        """The allowed token ids, sorted, in a read-only array. It is never empty."""
        return self.mask().ids

    def apply(self, logits: Logits) -> None:
        """Set the forbidden tokens' logits to -inf, in place."""
        mask, row = self.mask(), shared_array(logits)
        if row is not None and row.shape == (mask.size,) and row.dtype.kind == "f":
            mask.apply(row, blank_for(logits))
        elif logits.ndim == 2:
            apply_masks([mask] * len(logits), logits, mask.size)
        else:
            apply_masks([mask], logits[None], mask.size)

    def fill_bitmask(self, out: Array) -> None:
        """Write the mask as int32 words: token i is bit i % 32 of word i // 32."""
        mask = self.mask()
        words = mask.words
        if out.dtype is not _INT32 or out.shape != self._explorer.bitmask_shape:
            out = as_words(out, (mask.size + 31) // 32)
        if words is None:
            mask.write_bits(out)
        else:
            out[...] = words

    def why_not(self, token: int) -> str | None:
        """What forbids a token: "grammar", "budget" or a guard's reason. None if nothing does."""
        if token in self.mask():
            return None
        states, reason = self._outcomes(token)
        return "budget" if states else reason

    def overrule(self, logits: Logits) -> Overrule | None:
        """What forbids the model's first choice in a row of unmasked logits, as in `why_not`.

        If that is the grammar, the first choice among the grammar's tokens is judged as well, so
        that a guard or a budget is named whenever it changes the outcome.
        """
        row, mask = on_host(logits), self.mask()
        top = int(row.argmax())
        if top in mask:
            return None
        whole = self._grammar_mask()
        reason = (whole is not mask and self.why_not(whole.best(row))) or "grammar"
        return Overrule.of(reason, row, mask.ids)

    def is_in_number(self, token: int) -> bool:
        """Whether a token holds digits of one of the guard's numbers here."""
        numbers = self.parts.numbers
        paths = (p for n, _, _ in self._positions() for p in self._explorer.move(n, token).paths)
        return any(n in numbers and has_digit(data) for p in paths for n, data, _ in p.events)

    def with_budget(self, max_tokens: int) -> State | None:
        """This state with a new budget. None if no sentence is sure to fit it."""
        state = self._with_left(min(max_tokens, UNLIMITED))
        return state if max_tokens > 0 and state.mask().count else None

    def without_budget(self) -> State:
        return self._with_left(UNLIMITED)

    def branches(self) -> list[Branch]:
        """The allowed tokens, in groups that each have one future."""
        return self._explorer.branches(self._node, self.mask())

    def value_of(self, token: int) -> int | None:
        """A token's value if it is a whole number of the guard's here."""
        if (step := self._node.numbers) and token in step.values:
            return step.values[token]
        return (self._node.moves.get(token) or self._explorer.move(self._node, token)).number

    def valid_prefix(self, tokens: Iterable[int]) -> list[State]:
        """The state after each draft token, up to the first that is not allowed."""
        states, state = [], self
        for token in tokens:
            if state.finish_reason:
                break
            try:
                states.append(state := state.advance(token))
            except TokenRejected:
                break
        return states

    def forced_text(self) -> str:
        """The text that every continuation starts with, in whole characters."""
        return self._explorer.forced_text(self._positions())

    def _positions(self) -> list[tuple[Node, Guard, bytes]]:
        return [(self._node, self._guard, self._text)]

    def _with_left(self, left: int) -> State:
        return State(self._explorer, self._node, self._guard, self._text, left, self._history)

    def _grammar_mask(self) -> Mask:
        return self._node.mask or self._explorer.grammar_mask(self._node)

    def _outcomes(self, token: int) -> tuple[list[tuple[Node, Guard, bytes]], str]:
        """Where a token leads, budget aside, and if nowhere then why."""
        found, reason = [], "grammar"
        for node, guard, text in self._positions():
            move = node.moves.get(token) or self._explorer.move(node, token)
            taken = set()
            for events, target, group in move.paths:
                outcome = follow(guard, text, events, self._explorer.numbers)
                if isinstance(outcome, str):
                    reason = outcome
                elif group not in taken:
                    taken.add(group)
                    found.append((target, *outcome))
        return found, "" if found else reason

    def _learn(self, token: Any) -> Move:
        if self._node is NOWHERE or type(token) is not int or not 0 <= token < self._explorer.size:
            return Move.general(())  # which sends it the slow way
        return self._explorer.move(self._node, token)

    def _advance_slowly(self, token: Any) -> State:
        explorer, left, history = self._explorer, self._left, self._history
        if type(token) is not int:
            return self.advance(token.__index__())
        if not 0 <= token < explorer.size:
            raise TokenRejected(f"token {token} lies outside the {explorer.size:,} tokens")
        found, _ = self._outcomes(token)
        is_tight = left < UNLIMITED // 2 and left < self._node.need
        if not found or (is_tight and token not in self.mask()):
            self._reject(token)
        if not left & 1023:
            history = _chain(self._recent())
            left = left if left < UNLIMITED // 2 else UNLIMITED
        history = token, history
        if len(found) > 1 and found[0][0] is not FINISHED:
            return _Ambiguous([State(explorer, *place, left - 1, history) for place in found])
        node, guard, text = found[0]
        if node is not FINISHED:
            return State(explorer, node, guard, text, left - 1, history)
        reason = guard.limits.reason if guard.limits.is_stop else "stop"
        if (
            reason == "stop"
            and is_tight
            and self.mask().count < self._with_left(UNLIMITED).mask().count
        ):
            reason = "budget"
        return _Finished(self._with_left(left - 1), reason)

    def _recent(self) -> list[int]:
        tokens: list[int] = []
        link = self._history
        while link and len(tokens) < KEPT_TOKENS:
            token, link = link
            tokens.append(int(token))
        return tokens[::-1]

    def _reject(self, token: int) -> NoReturn:
        explorer, recent = self._explorer, self._recent()
        vocabulary, reason = explorer.vocabulary, self.why_not(token)
        text = ("..." if len(recent) == KEPT_TOKENS else "") + vocabulary.decode(recent)
        if reason == "grammar":
            readings = [r for node, _, _ in self._positions() for r in node.readings]
            cause = "expected " + explorer.expectation(readings)
        elif reason == "budget":
            cause = f"the sentence would not fit the {self._left} tokens left in the budget"
        else:
            cause = f"the rule on {reason} forbids it"
        if reason != "grammar":
            ids = self.allowed()
            shown = [explorer.show(int(i)) for i in (ids if len(ids) < 5 else ids[[0, 1, -1]])]
            cause += f"; expected {'one of' if len(ids) < 5 else 'such as'} {', '.join(shown)}"
        raise TokenRejected(
            f"token {token}, {explorer.show(token)}, cannot follow {text!r}: {cause}"
        )


class _Ambiguous(State):
    """Several states at once, while it is open which guarded part the last bytes belong to."""

    __slots__ = ("_branches",)

    def __init__(self, branches: list[State]) -> None:
        first = branches[0]
        super().__init__(first._explorer, NOWHERE, first._guard, b"", first._left, first._history)
        self._branches = branches

    @property
    def is_complete(self) -> bool:
        return any(branch.is_complete for branch in self._branches)

    def mask(self) -> Mask:
        return self._explorer.union([branch.mask() for branch in self._branches])

    @property
    def place(self) -> Hashable:
        return self

    def branches(self) -> list[Branch]:
        raise InputError("block decoding needs a grammar whose guarded parts are unambiguous")

    def _grammar_mask(self) -> Mask:
        return self._explorer.union([branch._grammar_mask() for branch in self._branches])

    def _positions(self) -> list[tuple[Node, Guard, bytes]]:
        return [(branch._node, branch._guard, branch._text) for branch in self._branches]

    def _with_left(self, left: int) -> State:
        return _Ambiguous([branch._with_left(left) for branch in self._branches])


class _Finished(State):
    """After the end token. It takes more of them, as the padding of a batch."""

    __slots__ = ("_reason",)

    def __init__(self, last: State, reason: str) -> None:
        super().__init__(last._explorer, NOWHERE, last._guard, b"", last._left, last._history)
        self._reason = reason

    @property
    def is_complete(self) -> bool:
        return True

    @property
    def finish_reason(self) -> str:
        return self._reason

    def advance(self, token: int) -> State:
        if token not in self.mask():
            raise TokenRejected(f"token {token} cannot follow the end token")
        return self

    def mask(self) -> Mask:
        return self._explorer.eos

    _grammar_mask = mask

    def _positions(self) -> list[tuple[Node, Guard, bytes]]:
        return []

    def _with_left(self, left: int) -> State:
        return self


def _chain(tokens: list[int]) -> History:
    history: History = None
    for token in tokens:
        history = token, history
    return history
