"""Keys and values for rows of different lengths, and attention over them.

A pass packs all rows' new tokens into one sequence, so no layer works on padding. Only attention
needs to tell the rows apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from constrained.arrays import Array, ranges

FEW_TOKENS = 16  # rows that feed at most this many attend together; a longer feed goes alone


@dataclass(eq=False)
class CacheRow:
    slot: int
    length: int = 0
    shift: int = 0  # position minus index; a picture can take fewer positions than tokens


class KVCache:
    """Per layer, keys and values as [slot, head, index, channel]. Rows start at index 0."""

    def __init__(self) -> None:
        self._slots: list[CacheRow | None] = []
        self._layers: dict[int, list[Tensor]] = {}
        self._shape = 0, 0
        self.holds_nan = False

    def add(self) -> CacheRow:
        if None not in self._slots:
            self._slots.append(None)
        row = CacheRow(self._slots.index(None))
        self._slots[row.slot] = row
        return row

    def fork(self, source: CacheRow, length: int) -> CacheRow:
        row = self.add()
        row.length, row.shift = length, source.shift
        self.reserve(length)
        self._copy(source.slot, row.slot, length)
        return row

    def drop(self, row: CacheRow) -> None:
        self._slots[row.slot] = None
        for tensors in self._layers.values() if self.holds_nan else ():
            for tensor in tensors:
                tensor[row.slot] = 0  # even masked, a NaN would spoil the slot's next row
        if not any(self._slots):
            self._slots, self._layers, self._shape = [], {}, (0, 0)

    def compact(self) -> None:
        """Move the last rows into the gaps, so that attention reads no unused slot."""
        while None in self._slots:
            if row := self._slots.pop():
                gap = self._slots.index(None)
                self._copy(row.slot, gap, row.length)
                self._slots[gap], row.slot = row, gap

    def reserve(self, length: int, rows: int = 0) -> None:
        (slots, room), rows = self._shape, max(rows, len(self._slots))
        if slots >= rows and room >= length:
            return
        shape = (
            slots if slots >= rows else max(rows, slots + slots // 2),
            room if room >= length else length + length // 4 + 32,
        )
        for tensors in self._layers.values():
            for i, old in enumerate(tensors):
                tensors[i] = _allocate(old, shape)
                tensors[i][: len(old), :, : old.shape[2]] = old
        self._shape = shape

    def layer(self, number: int, keys: Tensor, values: Tensor) -> list[Tensor]:
        """A layer's two tensors, made on first use to suit some keys and values."""
        if number not in self._layers:
            self._layers[number] = [_allocate(keys, self._shape), _allocate(values, self._shape)]
        return self._layers[number]

    def _copy(self, source: int, target: int, length: int) -> None:
        for tensors in self._layers.values():
            for tensor in tensors:
                tensor[target, :, :length] = tensor[source, :, :length]


def _allocate(like: Tensor, shape: tuple[int, int]) -> Tensor:
    return like.new_zeros(shape[0], like.shape[1], shape[1], like.shape[3])


def _capped_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scale: float | None,
    cap: float,
) -> Tensor:
    """Gemma 2 bends each score into a range, which torch's kernel cannot."""
    scores = query @ keys.transpose(2, 3) * ((scale or query.shape[3] ** -0.5) / cap)
    scores = scores.tanh_().mul_(cap)
    scores = scores if mask is None else scores + mask
    return scores.softmax(-1, torch.float32).to(values.dtype) @ values


class Span(NamedTuple):
    """A row's share of a pass: `causal` new tokens, then a draft block of `block` slots."""

    row: CacheRow
    causal: int
    block: int


class _Group(NamedTuple):
    """Rows that attend in one call. `tokens` is [slot, query], with any token in the gaps."""

    slots: slice
    tokens: Array
    is_real: Array


class _Plan(NamedTuple):
    slots: slice
    tokens: Tensor
    mask: Tensor | None
    length: int


class Pass:
    """One packed forward pass: where each token is stored, and what it may see."""

    def __init__(self, store: KVCache, spans: Sequence[Span]) -> None:
        store.compact()
        slots, lengths, shifts, causal, block = np.array(
            [(s.row.slot, s.row.length, s.row.shift, s.causal, s.block) for s in spans]
        ).T
        counts, ends = causal + block, lengths + causal
        store.reserve(int((lengths + counts).max()))
        self._store, self.layers_run = store, 0
        self._slots, self._indices = slots.repeat(counts), ranges(lengths, counts)
        # A block starts with a copy of the last token, in its position. It sees itself whole,
        # and not that token.
        in_block = self._indices >= ends.repeat(counts)
        self.positions: Array = self._indices - in_block + shifts.repeat(counts)
        self._visible = np.where(in_block, (ends + block).repeat(counts), self._indices + 1)
        self._hidden = np.where(in_block, ends.repeat(counts) - 1, -1)
        self.starts: Array = counts.cumsum() - counts
        is_short = counts <= FEW_TOKENS
        members = [is_short.nonzero()[0], *(~is_short).nonzero()[0][:, None]]
        self._groups = [self._group(slots[m], self.starts[m], counts[m]) for m in members if len(m)]
        self._plans: dict[object, tuple[list[_Plan], Tensor, Tensor, Tensor]] = {}

    @staticmethod
    def _group(slots: Array, starts: Array, counts: Array) -> _Group:
        low, high = int(slots.min()), int(slots.max()) + 1
        tokens = np.full((high - low, counts.max()), -1)
        tokens[(slots - low).repeat(counts), ranges(starts * 0, counts)] = ranges(starts, counts)
        return _Group(slice(low, high), np.where(tokens < 0, starts[0], tokens), tokens >= 0)

    def _plan(
        self, like: Tensor, sharing: int, window: int | None
    ) -> tuple[list[_Plan], Tensor, Tensor, Tensor]:
        def tensor(array: Array) -> Tensor:
            return torch.from_numpy(array).to(like.device)

        plans, order, done = [], np.empty_like(self._indices), 0
        for slots, tokens, is_real in self._groups:
            visible, hidden = self._visible[tokens, None], self._hidden[tokens, None]
            indices = np.arange(visible.max())
            sees = (indices < visible) & (indices != hidden)
            if window:
                sees &= indices > self._indices[tokens, None] - window
            mask = None
            if not sees.all():
                rows = tensor(sees.repeat(sharing, axis=1)[:, None])
                mask = like.new_full(rows.shape, -torch.inf).masked_fill_(rows, 0)
            plans.append(_Plan(slots, tensor(tokens), mask, len(indices)))
            order[tokens[is_real]] = done + is_real.ravel().nonzero()[0]
            done += tokens.size
        return plans, tensor(order), tensor(self._slots), tensor(self._indices)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
        cap: float | None,
    ) -> Tensor:
        """From [1, head, token, channel] to [1, token, head, channel], for the next layer."""
        heads, kv_heads = query.shape[1], key.shape[1]
        setting = query.device, query.dtype, heads // kv_heads, window
        if setting not in self._plans:
            self._plans[setting] = self._plan(query, heads // kv_heads, window)
        plans, order, slots, indices = self._plans[setting]
        keys, values = self._store.layer(self.layers_run, key, value)
        self.layers_run += 1
        keys[slots, :, indices] = key[0].transpose(0, 1)
        values[slots, :, indices] = value[0].transpose(0, 1)
        by_token, outputs = query[0].transpose(0, 1), []
        for rows, tokens, mask, length in plans:
            # Heads that share their keys become extra queries, so the keys are never repeated.
            count, width = tokens.shape
            queries = by_token[tokens].view(count, width, kv_heads, -1, query.shape[3])
            queries = queries.transpose(1, 2).flatten(2, 3)
            inputs = queries, keys[rows, :, :length], values[rows, :, :length], mask
            if cap:
                output = _capped_attention(*inputs, scale, cap)
            else:
                output = scaled_dot_product_attention(*inputs, scale=scale)
            output = output.reshape(count, kv_heads, width, -1).transpose(1, 2)
            outputs.append(output.reshape(count * width, heads, -1))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[order][None]
