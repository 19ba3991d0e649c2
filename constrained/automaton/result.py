"""A finished sequence, with the places where the constraint overruled the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate


@dataclass
class Answer:
    """`tokens` include the end token, and `pieces` are each one's bytes in `text`.

    `finish_reason` is "stop" if the model ended the answer itself, and otherwise "budget" or a
    guard's reason, such as "runaway". `overruled` maps a position in `tokens` to what forbade the
    model's first choice there: "grammar", "budget" or a guard's reason, such as "geometry".
    """

    tokens: list[int]
    pieces: list[bytes] = field(repr=False)
    finish_reason: str | None
    overruled: dict[int, str] = field(default_factory=dict)
    logprobs: list[float] = field(default_factory=list, repr=False)  # unmasked, where known

    @property
    def text(self) -> str:
        return b"".join(self.pieces).decode(errors="replace")

    @property
    def offsets(self) -> list[int]:
        """Where each token starts in the text's bytes, and where the last one ends."""
        return list(accumulate(map(len, self.pieces), initial=0))


def finish_reason(
    reason: str | None, overruled: Mapping[int, str], tokens: Sequence[int]
) -> str | None:
    """Sharpen a state's reason with what the model wanted."""
    last = overruled.get(len(tokens) - 1)
    if reason is None or reason not in ("stop", "budget"):
        return reason
    if last not in (None, "grammar"):
        return last
    return "budget" if "budget" in overruled.values() else "stop"
