"""Drives a transformers network through its attention interface, with a cache of our own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import signature
from threading import RLock
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, DynamicCache

from constrained.automaton.arrays import Array, ranges
from constrained.errors import ModelError
from constrained.models.attention import Pass, Row, Span, Store
from constrained.models.model import BlockShape, Feed, Prompt

_BACKEND = "constrained"
_RUNNING = RLock()  # a pass borrows the network's attention setting
_passes: list[Pass] = []


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    if options.get("s_aux") is not None:
        raise ModelError("its attention has sinks")
    scale, window = options.get("scaling"), options.get("sliding_window")
    return _passes[-1].attend(query, key, value, scale, window), None


AttentionInterface.register(_BACKEND, _attend)


class NetworkCache:
    """The `Cache` of a transformers network."""

    def __init__(self, network: Any, blocks: BlockShape | None) -> None:
        self._network, self._blocks, self._store = network, blocks, Store()
        self._config = network.config.get_text_config()

    def prompt_inputs(self, prompt: Prompt) -> Mapping[str, Any]:
        """The keywords with which the network's own forward pass reads the fixed tokens."""
        device, dtype = self._network.device, self._network.dtype
        return {
            name: value.to(device, dtype if value.is_floating_point() else None)
            for name, value in prompt.media.items()
        }

    def own_cache(self, cache: Any = None) -> dict[str, Any]:
        """The keywords with which the network fills a cache of transformers' own."""
        is_renamed = "cache" in signature(self._network.forward).parameters  # transformers 5 did
        cache = DynamicCache() if cache is None else cache
        return {"cache" if is_renamed else "past_key_values": cache, "use_cache": True}

    @torch.inference_mode()
    def reserve(self, rows: int, length: int) -> None:
        self._store.reserve(length, rows)

    @torch.inference_mode()
    def add(self, prompt: Prompt) -> Row:
        if not prompt.fixed:
            return self._store.add()
        # Each family has its own way with pictures, masks and positions, so it does this part.
        cache, seen = DynamicCache(), dict[str, Any]()
        with _RUNNING, self._keeping(slice(-1, None)), self._watching(seen):
            self._network(**self.prompt_inputs(prompt), **self.own_cache(cache))
        row = self._store.add()
        row.length = prompt.fixed
        if (positions := seen.get("position_ids")) is not None:
            row.shift = int(positions[-1, ..., -1].max()) + 1 - row.length
        self._store.reserve(row.length)
        for number, layer in enumerate(cache.layers):
            keys, values = self._store.layer(number, layer.keys, layer.values)
            keys[row.slot, :, : row.length] = layer.keys[0]
            values[row.slot, :, : row.length] = layer.values[0]
        return row

    @torch.inference_mode()
    def fork(self, row: Row, length: int) -> Row:
        return self._store.fork(row, length)

    def cut(self, row: Row, length: int) -> None:
        row.length = length

    @torch.inference_mode()
    def drop(self, row: Row) -> None:
        self._store.drop(row)

    @torch.inference_mode()
    def forward(self, feeds: Sequence[Feed]) -> Array:
        ids: list[int] = []
        spans = []
        for row, tokens, _, draft in feeds:
            block = []
            if draft and self._blocks:
                block = [tokens[-1], *[self._blocks.placeholder] * (self._blocks.width - 1)]
            ids += *tokens, *block
            spans.append(Span(row, len(tokens), len(block)))
        work, device = Pass(self._store, spans), self._network.device
        keep = np.array([feed.keep for feed in feeds])
        firsts = work.starts + [span.causal for span in spans] - keep
        wanted = ranges(firsts, keep + [span.block for span in spans])
        with _RUNNING, self._packing(work), self._keeping(torch.from_numpy(wanted)):
            output = self._network(
                input_ids=torch.tensor([ids], device=device),
                position_ids=torch.from_numpy(work.positions)[None].to(device),
                use_cache=False,
            )
        if work.layers_run < self._config.num_hidden_layers:
            raise ModelError("not all of its layers use transformers' attention interface")
        logits: Array = output.logits[0].float().cpu().numpy()
        self._store.holds_nan |= bool(np.isnan(logits[:, 0]).any())
        for span in spans:
            span.row.length += span.causal
        return logits

    @contextmanager
    def _packing(self, work: Pass) -> Iterator[None]:
        usual, self._config._attn_implementation = self._config._attn_implementation, _BACKEND
        _passes.append(work)
        try:
            yield
        finally:
            _passes.pop()
            self._config._attn_implementation = usual

    def _keeping(self, tokens: Tensor | slice) -> Any:
        """Run the output layer for some tokens only."""
        head = self._network.get_output_embeddings()
        return head.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, tokens],))

    def _watching(self, seen: dict[str, Any]) -> Any:
        """Note the keywords that the text decoder is called with."""
        embeddings = self._network.get_input_embeddings()
        decoder = next(m for m in self._network.modules() if embeddings in m.children())
        return decoder.register_forward_pre_hook(
            lambda _, __, keywords: seen.update(keywords), with_kwargs=True
        )
