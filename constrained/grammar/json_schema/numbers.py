"""Scanners for JSON numbers within bounds. Digits are compared with a bound's as they come."""

from __future__ import annotations

import math
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from constrained.grammar.json_schema.shapes import Number
from constrained.grammar.patterns import FREE
from constrained.grammar.scanner import Scanner
from constrained.grammar.terminal import whole_matches

EXACT_DIGITS = 15  # that a float keeps, so that a validator sees a fraction as it was written
_UNSIGNED = r"(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
Digits = tuple[str, str]  # before and after the point


def decimal(value: Fraction) -> str:
    """In full, with no exponent."""
    places = _places(value)
    return format(Decimal(f"{int(value * 10**places)}e-{places}"), "f")


def _places(value: Fraction) -> int:
    return next(places for places in range(2000) if 10**places % value.denominator == 0)


class _Range(NamedTuple):
    """For a number without its sign. `steps` are whole once the point is moved by `places`."""

    low: Digits
    high: Digits | None
    places: int
    step: int  # 0 for none
    not_steps: tuple[int, ...]
    is_integer: bool

    @property
    def modulus(self) -> int:
        return math.lcm(self.step or 1, *self.not_steps)


class _Digits(Scanner):
    """`count` digits into the whole part or, after the point, into the fraction.

    `above` and `below` compare those with the bounds' digits: 1 inside, 0 level, -1 outside.
    `rest` is the number so far, without its point, modulo the steps; None if it has outrun them.
    """

    is_free = True

    def __init__(
        self,
        limits: _Range,
        whole: int | None,
        count: int,
        above: int,
        below: int,
        rest: int | None,
    ) -> None:
        self._limits, self._whole, self._count = limits, whole, count
        self._above, self._below, self._rest = above, below, rest
        if count and self._is_valid():
            self.ends = (FREE,)
        if (
            limits.is_integer and rest and not limits.places
        ):  # the digits that it takes to reach a multiple
            while -rest * 10**self.at_least % limits.step >= 10**self.at_least:
                self.at_least += 1

    def __str__(self) -> str:
        return "a number"

    def _compared(self) -> tuple[int, int]:
        """As they stand if the whole part ends here."""
        (low, _), high, count = self._limits.low, self._limits.high, abs(self._count)
        if self._whole is not None:
            return self._above, self._below
        return _sign(count - len(low)) or self._above, (
            _sign(len(high[0]) - count) or self._below
        ) if high else 1

    def _is_valid(self) -> bool:
        limits, (above, below) = self._limits, self._compared()
        read = 0 if self._whole is None else self._count
        if below < 0 or above < 0 or (not above and limits.low[1][read:]):
            return False
        if self._rest is None:
            return not limits.step
        scaled = self._rest * 10 ** max(limits.places - read, 0)
        return (not limits.step or scaled % limits.step == 0) and all(
            scaled % s for s in limits.not_steps
        )

    def _moves(self) -> dict[int, Scanner]:
        limits, count = self._limits, self._count
        has_steps = bool(limits.step or limits.not_steps)
        if self._whole is not None:
            is_full = has_steps and self._whole + count >= EXACT_DIGITS
            steps = {} if is_full else {digit: self._in_fraction(digit) for digit in range(10)}
            return {ord("0") + digit: state for digit, state in steps.items() if state}
        moves: dict[int, Scanner] = {}
        if count >= 0 and not (limits.high and count >= len(limits.high[0])):  # -1 is a lone 0
            moves = {ord("0") + digit: self._in_whole(digit) for digit in range(10)}
        if count and not limits.is_integer and min(compared := self._compared()) >= 0:
            moves[ord(".")] = _Digits.of(limits, abs(count) * has_steps, 0, *compared, self._rest)
        return moves

    def _in_whole(self, digit: int) -> Scanner:
        limits, at = self._limits, self._count
        low, high = limits.low[0], limits.high[0] if limits.high else ""
        above = self._above or _sign(digit - int(low[at : at + 1] or 0))
        below = self._below or _sign(int(high[at : at + 1] or 0) - digit) if high else 1
        is_counted = (limits.step or limits.not_steps) and not limits.is_integer
        count = (
            min(at + 1, max(len(low) + 1, len(high), EXACT_DIGITS * bool(is_counted)))
            if at or digit
            else -1
        )
        rest = ((self._rest or 0) * 10 + digit) % limits.modulus
        return _Digits.of(limits, None, count, 1 if count > len(low) else above, below, rest)

    def _in_fraction(self, digit: int) -> Scanner | None:
        limits, at, rest = self._limits, self._count, self._rest
        low, high = limits.low[1], limits.high[1] if limits.high else ""
        above = self._above or _sign(digit - int(low[at : at + 1] or 0))
        below = self._below or _sign(int(high[at : at + 1] or 0) - digit)
        if rest is not None:
            rest = (
                (rest * 10 + digit) % limits.modulus
                if at < limits.places
                else None
                if digit
                else rest
            )
        if min(above, below) < 0 or (rest is None and limits.step):
            return None
        level = max(len(low) * (not above), len(high) * (not below))
        count = at + 1 if limits.step or limits.not_steps else min(at + 1, level + 1)
        return _Digits.of(limits, self._whole, count, above, below, rest if self._whole else None)


class _Signed(Scanner):
    is_free = True

    def __init__(self, positive: Scanner | None, negative: Scanner | None) -> None:
        self.moves = {
            **(positive.moves if positive else {}),
            **({ord("-"): negative} if negative else {}),
        }

    def __str__(self) -> str:
        return "a number"


def _sign(value: int) -> int:
    return (value > 0) - (value < 0)


@lru_cache(maxsize=4096)
def number_scanner(shape: Number) -> Scanner | None:
    """None if no number fits. Only one that its sign alone bounds can have an exponent."""
    low, high = _included(shape.low, 1, shape.step), _included(shape.high, -1, shape.step)
    positive = _unsigned(shape, max(low or Fraction(0), Fraction(0)), high)
    negative = None
    if low is None or low < 0:
        negative = _unsigned(shape, max(-(high or Fraction(0)), Fraction(0)), low and -low)
    return _Signed(positive, negative) if positive or negative else None


def _included(
    bound: tuple[Fraction, bool] | None, inwards: int, step: Fraction | None
) -> Fraction | None:
    """The last value inside a bound, as a validator that reads floats sees it."""
    if bound is None:
        return None
    value, is_strict = bound
    if step:
        return (
            inwards * math.ceil(inwards * value / step) + inwards * (is_strict and not value % step)
        ) * step
    if is_strict and abs(value) < 1e300:
        return Fraction(repr(math.nextafter(value, inwards * math.inf)))
    return value + inwards * is_strict


def _unsigned(shape: Number, low: Fraction, high: Fraction | None) -> Scanner | None:
    if high is not None and high < low:
        return None
    if not low and high is None and not shape.step and not shape.not_steps:
        return whole_matches(_UNSIGNED)
    places = max(map(_places, filter(None, [shape.step, *shape.not_steps])), default=0)
    limits = _Range(
        _split(low),
        None if high is None else _split(high),
        places,
        int((shape.step or 0) * 10**places),
        tuple(int(step * 10**places) for step in shape.not_steps),
        bool(shape.step and shape.step.denominator == 1),
    )
    first = _Digits.of(limits, None, 0, 0, 0, 0)
    return first if not shape.not_steps or first.shortest is not None else None


def _split(value: Fraction) -> Digits:
    whole, _, fraction = decimal(value).partition(".")
    return whole, fraction
