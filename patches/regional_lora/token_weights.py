"""Each LoRA's weight at each token of a layer's input, and the selections of it that are kept on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...layout.geometry.size import Size
from ..comfyui.instance_cache import cache_device_tensors
from ..comfyui.masked_kv import QuerySelection


class WeightedSpan(NamedTuple):
    """The range from the first to the last token at which any of several LoRAs is nonzero."""

    token_slice: slice
    weights: Tensor
    """(batch or 1, tokens in the range, LoRAs)"""


class WeightedTokenIndices(NamedTuple):
    """The tokens at which one LoRA is nonzero."""

    indices: Tensor
    weights: Tensor
    """(batch or 1, indices, 1)"""


class WeightWindow(NamedTuple):
    """The bounding box of one LoRA's nonzero weights in a feature map."""

    y_slice: slice
    x_slice: slice
    weights: Tensor
    """(batch or 1, 1, height, width) of the box."""


class TokenWeights:
    """Each method returns None if all selected weights are 0."""

    def __init__(self, weights: Tensor) -> None:
        """`weights` is (batch or 1, tokens, LoRAs), on the CPU. A layer's input may have further tokens."""
        self._weights = weights

    @cache_device_tensors
    def select_span(
        self, lora_indices: tuple[int, ...], device: torch.device, dtype: torch.dtype
    ) -> WeightedSpan | None:
        weights = self._weights[..., list(lora_indices)]
        if not weights.any():
            return None
        token_slice = _find_bounds(weights.any((0, 2)))
        return WeightedSpan(token_slice, weights[:, token_slice].to(device, dtype))

    @cache_device_tensors
    def select_tokens(self, lora_index: int, device: torch.device, dtype: torch.dtype) -> WeightedTokenIndices | None:
        (indices,) = self._weights[..., lora_index].any(0).nonzero(as_tuple=True)
        if not len(indices):
            return None
        return WeightedTokenIndices(indices.to(device), self._weights[:, indices, lora_index, None].to(device, dtype))

    @cache_device_tensors
    def select_window(
        self, lora_index: int, grid: Size, device: torch.device, dtype: torch.dtype
    ) -> WeightWindow | None:
        weights = self._weights[..., lora_index].unflatten(1, grid)
        if not weights.any():
            return None
        y_slice, x_slice = _find_bounds(weights.any((0, 2))), _find_bounds(weights.any((0, 1)))
        return WeightWindow(y_slice, x_slice, weights[:, None, y_slice, x_slice].to(device, dtype))

    @cache_device_tensors
    def select_queries(
        self, lora_indices: tuple[int, ...], device: torch.device, dtype: torch.dtype
    ) -> QuerySelection | None:
        weights = self._weights[..., list(lora_indices)]
        return QuerySelection(weights, device, dtype) if weights.any() else None


def _find_bounds(mask: Tensor) -> slice:
    indices = mask.nonzero()
    return slice(int(indices[0]), int(indices[-1]) + 1)
