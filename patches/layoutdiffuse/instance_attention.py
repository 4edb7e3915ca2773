"""Self-attention within each of many instances, in a fixed number of padded batches. Pure tensor functions."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

MAX_BATCH_COUNT = 3
"""Instances of similar size share a batch, so that little of it is padding."""
MAX_OVERLAP_COUNT = 16
"""The number of instances that one `InstanceAttention` has at a position. Its memory is proportional to this."""


class InstanceAttention:
    """The indices for one set of instances, built once and used in every call."""

    def __init__(
        self, masks: NDArray[np.bool_], weights: NDArray[np.float32], device: torch.device, dtype: torch.dtype
    ) -> None:
        """`masks` is (instances, positions), with no empty row. `weights` scales each position's sum of outputs."""
        masks = masks[np.argsort(masks.sum(1), kind="stable")]
        sizes = masks.sum(1)
        lengths = _compute_padded_lengths(sizes)
        positions = [np.resize(np.flatnonzero(mask), length) for mask, length in zip(masks, lengths, strict=True)]
        self._positions = torch.tensor(np.concatenate(positions), device=device)
        self._key_biases = []
        for length in np.unique(lengths):
            bias = np.where(np.arange(length) < sizes[lengths == length, None], 0, -np.inf)
            self._key_biases.append(torch.tensor(bias[None, :, None], device=device, dtype=dtype))

        # Each position gathers its instances' outputs. A scatter would add them in an arbitrary order on a GPU.
        instances = np.argsort(~masks, axis=0, kind="stable")[: masks.sum(0).max()]
        is_used = np.take_along_axis(masks, instances, 0)
        indices = (lengths.cumsum() - lengths)[instances] + np.take_along_axis(masks.cumsum(1) - 1, instances, 0)
        self._output_indices = torch.tensor(np.where(is_used, indices, 0).T.flatten(), device=device)
        self._output_weights = torch.tensor(np.where(is_used, weights, 0).T[:, None].copy(), device=device, dtype=dtype)

    def __call__(self, qkv: Tensor) -> Tensor:
        """Map (batch, positions, 3 * channels) to (batch, positions, channels), which is 0 outside the instances."""
        outputs = torch.cat(list(self._attend_batches(qkv)), 1)
        selected = outputs.index_select(1, self._output_indices).unflatten(1, (qkv.shape[1], -1))
        return (self._output_weights @ selected)[:, :, 0]

    def _attend_batches(self, qkv: Tensor) -> Iterator[Tensor]:
        batches = qkv.index_select(1, self._positions).split([bias.numel() for bias in self._key_biases], 1)
        for batch, bias in zip(batches, self._key_biases, strict=True):
            q, k, v = batch.unflatten(1, (bias.shape[1], -1)).chunk(3, -1)  # each instance is one head
            yield F.scaled_dot_product_attention(q, k, v, bias).flatten(1, 2)


def split_instances(masks: NDArray[np.bool_]) -> Iterator[NDArray[np.bool_]]:
    """Yield the nonempty rows of (instances, positions), in groups that stay within `MAX_OVERLAP_COUNT`."""
    masks = masks[masks.any(1)]
    while len(masks):
        count = (masks.cumsum(0, dtype=np.int32).max(1) <= MAX_OVERLAP_COUNT).sum()
        yield masks[:count]
        masks = masks[count:]


def _compute_padded_lengths(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Round each size up to one of `MAX_BATCH_COUNT` lengths, chosen greedily for the fewest query-key pairs."""

    def round_sizes(lengths: list[int]) -> NDArray[np.int64]:
        return np.sort(lengths)[np.searchsorted(sorted(lengths), sizes)]

    lengths = [int(sizes.max())]
    for _ in range(MAX_BATCH_COUNT - 1):
        lengths.append(min(np.unique(sizes).tolist(), key=lambda size: (round_sizes([*lengths, size]) ** 2).sum()))
    return round_sizes(lengths)
