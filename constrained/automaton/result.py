"""A finished sequence, with the places where the constraint overruled the model."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate


@dataclass
class Result:
    """`tokens` include the end token, and `pieces` are each one's bytes in `text`.

    `finish_reason` is "stop" if the model ended the answer itself, and otherwise "budget" or a
    guard's reason, such as "runaway". `overruled` maps a position in `tokens` to what forbade the
    model's first choice there: "grammar", "budget" or a guard's reason, such as "geometry".

    A request that did not run to its end has the reason "cancelled", or "error" beside `error`.
    """

    tokens: list[int]
    pieces: list[bytes] = field(repr=False)
    finish_reason: str | None
    overruled: dict[int, str] = field(default_factory=dict)
    logprobs: list[float] = field(default_factory=list, repr=False)  # unmasked, where known
    id: Hashable = None
    passes: int = 0  # forward passes that the request took part in
    weight: float = 1.0  # differs from 1 only for the particles of `sample(method="smc")`
    error: Exception | None = None

    @property
    def logprob(self) -> float:
        """The unmasked model's log-probability of the tokens."""
        return math.fsum(self.logprobs) if self.logprobs or not self.tokens else math.nan

    def copy(self) -> Result:
        """A finished sample again, sharing no list with it."""
        overruled, logprobs = dict(self.overruled), self.logprobs[:]
        return Result(self.tokens[:], self.pieces[:], self.finish_reason, overruled, logprobs)

    @property
    def text(self) -> str:
        return b"".join(self.pieces).decode(errors="replace")

    @property
    def offsets(self) -> list[int]:
        """Where each token starts in the text's bytes, and where the last one ends."""
        return list(accumulate(map(len, self.pieces), initial=0))


def finish_reason(
    reason: str | None, overruled: Mapping[int, str], pieces: Sequence[bytes]
) -> str | None:
    """Sharpen a state's reason with what the model wanted."""
    last = overruled.get(len(pieces) - 1)
    if reason not in ("stop", "budget") or pieces[-1]:  # only an end token has no text
        return reason
    if last not in (None, "grammar"):
        return last
    return "budget" if "budget" in overruled.values() else "stop"
