"""A set of token ids, kept in the forms that are cheapest to apply."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from threading import Lock
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from constrained.automaton.arrays import Array, Ints
from constrained.errors import InputError

if TYPE_CHECKING:
    import torch

Logits: TypeAlias = "torch.Tensor | Array"

SPARSE = 24  # a set is handled id by id below one part in this many of the vocabulary
MAX_FORM_BYTES = 64 << 20
_NEGATIVE_INFINITY = -np.inf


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
    """Immutable. `data` is the sorted ids if `is_sparse`, and else one bit a token."""

    __slots__ = (
        "_fill",
        "_ids",
        "_on_device",
        "count",
        "data",
        "is_sparse",
        "nbytes",
        "size",
        "words",
    )

    def __init__(self, size: int, count: int, data: bytes) -> None:
        self.size, self.count, self.data, self.nbytes = size, count, data, len(data)
        self.is_sparse = count * SPARSE < size
        self.drop_forms()

    def drop_forms(self) -> None:
        self._ids: Ints | None = np.frombuffer(self.data, np.intp) if self.is_sparse else None
        self.words: Array | None = None if self.is_sparse else np.frombuffer(self.data, np.int32)
        self._fill: Callable[[Array], object] | None = None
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

    def bits(self) -> Array:
        """Token i is bit i % 32 of word i // 32."""
        words = self.words
        if words is None:
            words = self.words = pack(self.flags())
            _forms.charge(self, words.nbytes)
        return words

    def __contains__(self, token: int) -> bool:
        if not self.is_sparse:
            return 0 <= token < self.size and bool(self.data[token >> 3] >> (token & 7) & 1)
        ids = self.ids
        at = ids.searchsorted(token)
        return bool(at < self.count and ids[at] == token)

    def apply(self, row: Array) -> None:
        """Set a row's other entries to -inf."""
        fill = self._fill
        if fill is None:
            fill = self._fill = self._plan()
        fill(row)

    def _plan(self) -> Callable[[Array], object]:
        if self.is_sparse:
            ids = self.ids
            if self.count and ids[-1] - ids[0] + 1 == self.count:
                return _keep_range(int(ids[0]), int(ids[-1]) + 1)
            return _keep_ids(ids)
        flags = self.flags()
        if (self.size - self.count) * SPARSE < self.size:
            forbidden = (~flags).nonzero()[0]
            _forms.charge(self, forbidden.nbytes)
            return lambda row: row.__setitem__(forbidden, _NEGATIVE_INFINITY)
        # fmin passes over a NaN, so this is one pass that keeps whatever an allowed entry holds.
        caps = np.array([-np.inf, np.nan], np.float32).take(flags.view(np.uint8))
        _forms.charge(self, caps.nbytes)
        return lambda row: np.fmin(row, caps, out=row)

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


def _keep_range(start: int, stop: int) -> Callable[[Array], None]:
    def fill(row: Array) -> None:
        row[:start] = _NEGATIVE_INFINITY
        row[stop:] = _NEGATIVE_INFINITY

    return fill


def _keep_ids(ids: Ints) -> Callable[[Array], None]:
    def fill(row: Array) -> None:
        kept = row[ids]
        row.fill(_NEGATIVE_INFINITY)
        row[ids] = kept

    return fill


def pack(flags: Array) -> Array:
    words = np.zeros((len(flags) + 31) // 32, np.int32)
    bits = np.packbits(flags, bitorder="little")
    words.view(np.uint8)[: len(bits)] = bits
    return words


def shared_array(logits: Any) -> Array | None:
    """The logits' own memory as a numpy array, where numpy can work on it."""
    if isinstance(logits, np.ndarray):
        return logits
    try:
        array: Array = logits.numpy()
    except (TypeError, RuntimeError):  # on an accelerator, in bfloat16, or tracked by autograd
        return None
    return array


def on_host(logits: Any) -> Array:
    """The logits as a numpy array, copied only if need be."""
    array = shared_array(logits)
    return logits.detach().float().cpu().numpy() if array is None else array


def _apply_on_device(masks: Sequence[Mask], logits: Any) -> None:
    """Two kernels for a whole batch, and no wait for the device."""
    import torch

    rows = [mask.forbidden_on(logits.device) for mask in masks]
    logits.masked_fill_(rows[0] if len(rows) == 1 else torch.stack(rows), _NEGATIVE_INFINITY)


def as_words(out: Any, count: int) -> Array:
    array = shared_array(out)
    if array is None or array.dtype.kind not in "iu" or array.itemsize != 4 or array.size != count:
        found = f"{out.dtype} of shape {tuple(out.shape)}"
        raise InputError(f"the bitmask must be {count:,} int32 words on the CPU, not {found}")
    return array.view(np.int32)


def apply_masks(masks: Sequence[Mask], logits: Any, size: int) -> None:
    if logits.ndim != 2 or len(logits) != len(masks):
        shape = tuple(logits.shape)
        raise InputError(f"expected one row of logits for each of {len(masks)} states, not {shape}")
    if logits.shape[1] != size:
        raise InputError(
            f"the logits are {logits.shape[1]:,} wide but the vocabulary has {size:,} tokens; if "
            f"the model pads its logits, use Vocabulary.from_tokenizer(..., size={logits.shape[1]})"
        )
    if "float" not in str(logits.dtype):
        raise InputError(f"logits must be floating-point numbers, not {logits.dtype}")
    rows = shared_array(logits)
    if rows is not None:
        for mask, row in zip(masks, rows, strict=True):
            mask.apply(row)
    elif masks:
        _apply_on_device(masks, logits)
