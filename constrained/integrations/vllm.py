"""A logits processor for vLLM's Model Runner V2. docs/integrations.md shows its use."""

from __future__ import annotations

from typing import Any

import torch
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from constrained.integrations.serving import KEY, RequestStates, grammar_for
from constrained.vocabulary.vocabulary import Vocabulary


class GrammarProcessor(LogitsProcessor):  # type: ignore[misc]
    """Constrains each request that has `extra_args={"constrained": {...}}`."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._config, self._requests = vllm_config.model_config, req_states
        tokenizer = cached_tokenizer_from_config(self._config)
        ends = self._config.try_get_generation_config().get("eos_token_id")
        eos = [tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        eos = [token for token in eos if token is not None]
        self._slots = RequestStates(
            Vocabulary.from_tokenizer(tokenizer, size=req_states.vocab_size, eos=eos)
        )

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        if (spec := _spec(sampling_params)) is None:
            return
        grammar_for(spec)
        for name in "min_tokens", "ignore_eos", "allowed_token_ids", "bad_words":
            if getattr(sampling_params, name, None):
                raise ValueError(f"{name} cannot be used with a grammar")

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        return self._slots.open(req_idx, _spec(sampling_params), sampling_params.max_tokens)

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        requests, slots = self._requests, ctx.expanded_idx_mapping.tolist()
        if not any(slot in self._slots for slot in slots):
            return logits
        totals, inputs = requests.total_len.gpu.tolist(), ctx.input_ids.tolist()
        rows = zip(slots, ctx.expanded_local_pos.tolist(), strict=True)
        for row, (slot, drafted) in enumerate(rows):
            if slot in self._slots:
                start = int(requests.prompt_len.np[slot]) + self._slots.length(slot)
                if start < totals[slot]:
                    self._slots.commit(
                        slot, requests.all_token_ids.gpu[slot, start : totals[slot]].tolist()
                    )
                self._slots.apply(slot, inputs[row - drafted + 1 : row + 1], logits[row])
        return logits


def _spec(sampling_params: Any) -> Any:
    return (sampling_params.extra_args or {}).get(KEY)
