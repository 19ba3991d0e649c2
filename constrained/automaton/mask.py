"""A set of token ids, kept in the forms that are cheapest to apply."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import lru_cache
from threading import Lock
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from constrained.arrays import NOTHING, Array, Ints

if TYPE_CHECKING:
    import torch

Blank: TypeAlias = Callable[[Array, float], object]
Fill: TypeAlias = Callable[[Array, Blank], object]

FEW = 64
SPARSE = 24  # a set is handled id by id below one part in this many of the vocabulary
MAX_FORM_BYTES = 64 << 20
_NEGATIVE_INFINITY = -np.inf
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CAPS = np.where(_BITS, np.nan, -np.inf).astype(np.float32)  # for the eight tokens of a byte


class _Forms:
    """Derived forms can be a hundred times a mask's size, so only the newest are kept."""

    def __init__(self) -> None:
        self._holders: deque[tuple[Mask, int]] = deque()
        self._bytes = 0
        self._lock = Lock()

    def charge(self, mask: Mask, size: int) -> None:
        size += mask.nbytes + 500  # the entry keeps the mask itself alive, too
        with self._lock:
            self._holders.append((mask, size))
            self._bytes += size
            while self._bytes > MAX_FORM_BYTES:
                oldest, size = self._holders.popleft()
                oldest.drop_forms()
                self._bytes -= size


_forms = _Forms()


class Mask:
    """Immutable. `data` is the sorted ids if `is_sparse`, and else one bit a token.

    A dense mask can be known as a `base` mask and a few `extra` ids. Hundreds of masks allow any
    name and a little else, and then they share the one large array that applies the base.
    """

    __slots__ = (
        *("size", "count", "data", "is_sparse", "nbytes", "base", "extra"),
        *("words", "_span", "_ids", "_members", "_fill", "_on_device"),
    )

    def __init__(self, size: int, count: int, data: bytes) -> None:
        self.size, self.count, self.data, self.nbytes = size, count, data, len(data)
        self.is_sparse = count * SPARSE < size
        self.base: Mask | None = None
        self.extra = NOTHING
        self.drop_forms()

    def drop_forms(self) -> None:
        self.words: Array | None = None if self.is_sparse else np.frombuffer(self.data, np.int32)
        self._span: tuple[Array, slice, Array] | None = None
        self._ids: Ints | None = np.frombuffer(self.data, np.intp) if self.is_sparse else None
        self._members: frozenset[int] | None = None
        self._fill: Fill | None = None
        self._on_device: dict[object, torch.Tensor] = {}

    @property
    def ids(self) -> Ints:
        ids = self._ids
        if ids is None:
            ids = self._ids = self.flags().nonzero()[0]
            ids.flags.writeable = False
            _forms.charge(self, ids.nbytes)
        return ids

    def flags(self) -> Array:
        """A new array of booleans, one a token."""
        if not self.is_sparse:
            bits = np.frombuffer(self.data, np.uint8)
            return np.unpackbits(bits, count=self.size, bitorder="little").view(bool)
        flags = np.zeros(self.size, bool)
        flags[self.ids] = True
        return flags

    def write_bits(self, out: Array) -> None:
        """Token i is bit i % 32 of word i // 32."""
        span = self._span
        if span is None and (words := self.words) is None:
            words = pack(self.flags())
            used = words.nonzero()[0]
            if self.count > FEW and used[-1] - used[0] < FEW:
                # There are thousands of ranges of coordinates. Whole, they would leave the cache.
                place = slice(int(used[0]), int(used[-1]) + 1)
                span = self._span = _zeros(len(words)), place, words[place].copy()
            else:
                self.words = words
            _forms.charge(self, 0 if span else words.nbytes)
        if span is None:
            out[...] = words
        else:
            out[...] = span[0]
            out[span[1]] = span[2]

    def __contains__(self, token: int) -> bool:
        members = self._members
        if members is not None:
            return token in members
        if not self.is_sparse:
            return 0 <= token < self.size and bool(self.data[token >> 3] >> (token & 7) & 1)
        ids = self.ids
        if self.count <= FEW:
            members = self._members = frozenset(ids.tolist())
            return token in members
        at = ids.searchsorted(token)
        return bool(at < self.count and ids[at] == token)

    def apply(self, row: Array, blank: Blank) -> None:
        """Set a row's other entries to -inf. `blank` fills a whole row with a value."""
        fill = self._fill
        if fill is None:
            fill = self._fill = self._plan()
        fill(row, blank)

    def _plan(self) -> Fill:
        if self.is_sparse:
            ids = self.ids
            is_range = self.count and ids[-1] - ids[0] + 1 == self.count
            return _keep_range(int(ids[0]), int(ids[-1]) + 1) if is_range else _keep_ids(ids)
        if (self.size - self.count) * SPARSE < self.size:
            forbidden = (~self.flags()).nonzero()[0]
            _forms.charge(self, forbidden.nbytes)
            return lambda row, _: row.__setitem__(forbidden, _NEGATIVE_INFINITY)
        if self.base:
            return _keep_also(self.extra, self.base)
        # fmin passes over a NaN, so this is one pass that keeps whatever an allowed entry holds.
        caps = _CAPS.take(np.frombuffer(self.data, np.uint8), axis=0).ravel()[: self.size]
        _forms.charge(self, caps.nbytes)
        return lambda row, _: np.fmin(row, caps, out=row)

    def forbidden_on(self, device: torch.device) -> torch.Tensor:
        tensor = self._on_device.get(device)
        if tensor is None:
            import torch

            tensor = self._on_device[device] = torch.from_numpy(~self.flags()).to(device)
            _forms.charge(self, self.size)
        return tensor

    def best(self, row: Array) -> int:
        """The member with the highest entry in a row."""
        if not self.is_sparse and (top := int(row.argmax())) in self:
            return top
        ids = self.ids
        return int(ids[row[ids].argmax()])


def _keep_range(start: int, stop: int) -> Fill:
    place = start if stop == start + 1 else slice(start, stop)

    def fill(row: Array, blank: Blank) -> None:
        kept = row[place] if place is start else row[place].copy()
        blank(row, _NEGATIVE_INFINITY)
        row[place] = kept

    return fill


def _keep_ids(ids: Ints) -> Fill:
    def fill(row: Array, blank: Blank) -> None:
        kept = row[ids]
        blank(row, _NEGATIVE_INFINITY)
        row[ids] = kept

    return fill


def _keep_also(ids: Ints, base: Mask) -> Fill:
    def fill(row: Array, blank: Blank) -> None:
        kept = row[ids]
        base.apply(row, blank)
        row[ids] = kept

    return fill


@lru_cache(maxsize=8)
def _zeros(count: int) -> Array:
    return np.zeros(count, np.int32)


def pack(flags: Array) -> Array:
    words = np.zeros((len(flags) + 31) // 32, np.int32)
    bits = np.packbits(flags, bitorder="little")
    words.view(np.uint8)[: len(bits)] = bits
    return words
