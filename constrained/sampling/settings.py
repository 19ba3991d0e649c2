"""How to choose a token."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from constrained.errors import InputError, real_number, whole_number

TRANSFORMERS_ORDER = "temperature", "top_k", "top_p", "min_p", "tail_free", "typical_p"
LLAMA_CPP_ORDER = "top_k", "tail_free", "typical_p", "top_p", "min_p", "temperature"

_RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "tail_free": (0, 1),
    "typical_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
    "presence_penalty": (-1e6, 1e6),
    "mirostat_tau": (0, 100),
    "mirostat_eta": (0, 100),
}


@dataclass(frozen=True)
class Sampling:
    """The mask comes first, then bias and penalties, then the steps in `order`, then Mirostat.

    Temperature 0 is greedy. No filter leaves fewer than `min_keep` tokens. The three penalties
    look at the last `penalty_window` tokens, prompt included, or at all of them if it is None.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    min_p: float = 0.0
    tail_free: float = 1.0
    typical_p: float = 1.0
    min_keep: int = 1
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    penalty_window: int | None = None
    mirostat: int = 0  # the version, 1 or 2
    mirostat_tau: float = 5.0  # the surprise to aim for, in bits
    mirostat_eta: float = 0.1
    order: tuple[str, ...] = TRANSFORMERS_ORDER

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            real_number(name, getattr(self, name), least, most)
        for name, least in ("top_k", 0), ("min_keep", 1), ("mirostat", 0):
            whole_number(name, getattr(self, name), least)
        for name in "seed", "penalty_window":
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 0)
        if self.mirostat > 2:
            raise InputError(f"mirostat must be 0, 1 or 2, not {self.mirostat}")
        if sorted(self.order) != sorted(TRANSFORMERS_ORDER):
            raise InputError(f"order must name each of these once: {', '.join(TRANSFORMERS_ORDER)}")
        for token, bias in self.logit_bias.items():
            whole_number("a token in logit_bias", token, 0)
            real_number("a bias in logit_bias", bias, -math.inf, 1e30)

    @classmethod
    def llama_cpp(cls, **settings: Any) -> Sampling:
        """llama.cpp's classic order and defaults. As there, Mirostat replaces top-k and top-p."""
        defaults = {"temperature": 0.8, "repetition_penalty": 1.1, "penalty_window": 64}
        filters = {} if settings.get("mirostat") else {"top_k": 40, "top_p": 0.95}
        return cls(**{"order": LLAMA_CPP_ORDER, **defaults, **filters, **settings})

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


GREEDY = Sampling(temperature=0)
