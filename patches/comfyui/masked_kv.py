"""Cross-attention in which some image tokens also use each regional LoRA's keys and values. Pure tensor functions.

The LoRAs are the outer part of the batch dimension, so the operator count does not depend on their number.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class QuerySelection:
    """Each LoRA's image tokens, padded to one count, and the weights with which their results are blended."""

    def __init__(self, weights: Tensor, device: torch.device, dtype: torch.dtype) -> None:
        """`weights` is (batch or 1, image tokens, LoRAs), on the CPU."""
        is_used = weights.any(0).long()
        query_count, overlap_count = int(is_used.sum(0).max()), int(is_used.sum(1).max())
        self._query_indices = is_used.T.argsort(descending=True, stable=True)[:, :query_count].to(device)
        # Each token gathers its LoRAs' results. A scatter would add them in an arbitrary order on a GPU.
        token_loras = is_used.argsort(descending=True, stable=True)[:, :overlap_count]
        positions = (is_used.cumsum(0) - 1).clamp(min=0).gather(1, token_loras)
        self._result_indices = (token_loras * query_count + positions).flatten().to(device)
        self._result_weights = weights.take_along_dim(token_loras[None], 2)[..., None].to(device, dtype)
        self._base_weights = (1 - weights.sum(2, keepdim=True)).to(device, dtype)

    def gather_queries(self, tokens: Tensor) -> Tensor:
        """Map (LoRAs * batch, image tokens, ...) to (LoRAs * batch, queries, ...)."""
        rows = tokens.flatten(2).unflatten(0, (len(self._query_indices), -1))
        indices = self._query_indices[:, None, :, None].expand(-1, rows.shape[1], -1, rows.shape[3])
        return rows.gather(2, indices).flatten(0, 1).unflatten(2, tokens.shape[2:])

    def blend_results(self, base: Tensor, results: Tensor) -> Tensor:
        """`base` is (batch, image tokens, channels), and `results` is (batch, LoRAs, queries, channels)."""
        selected = results.flatten(1, 2).index_select(1, self._result_indices).unflatten(1, (base.shape[1], -1))
        return selected.mul_(self._result_weights).sum(2).addcmul_(base, self._base_weights)


class MaskedKV(NamedTuple):
    selection: QuerySelection
    projections: list[Tensor]
    """The keys, and the values if they were given, under each LoRA: (LoRAs, batch, text tokens, channels)."""
