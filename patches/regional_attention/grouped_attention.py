"""Attention under a mask with few distinct rows. Pure tensor functions.

Queries with the same row form a group, which attends to its own keys with no mask. So flash and sage attention still
apply, and memory is linear in the number of tokens. A bias of `log(n)` becomes `n` copies of its key. The indices are
computed with NumPy, so that a new mask costs no operator on the device but their upload.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..comfyui.attention_backend import AttentionFn
from .key_buffers import plan_key_buffers

MASKED_LOGIT = -1e4
MAX_GROUP_COUNT = 48
"""Beyond this, the calls cost more than a dense mask, so the smallest groups share one masked call."""
MAX_MASK_ELEMENTS = 2**24
"""A larger dense mask is built one chunk of queries at a time."""
MASK_ROW_ALIGNMENT = 16
"""PyTorch's CUDA attention copies a mask in every call unless its row stride is a multiple of this."""


class GroupedAttentionMask(NamedTuple):
    """The dense mask is `bias[query_classes][:, key_classes]`."""

    query_classes: Tensor
    key_classes: Tensor
    bias: Tensor


class GroupingLimits(NamedTuple):
    """A small group's call is mostly launch overhead, so the smallest groups share one masked call."""

    min_group_count: int = 0
    """This many of the largest groups always have a call of their own."""
    max_dense_pair_count: int = 0
    """The limit on the query-key pairs of the shared call."""


def weights_to_logit_bias(weights: Tensor) -> Tensor:
    """Return the logit bias that multiplies an unnormalized attention weight by `weights`, from 0 to 1."""
    return weights.clamp(0, 1).log().clamp(min=MASKED_LOGIT)


def classify_image_tokens(region_masks: Tensor) -> tuple[Tensor, Tensor]:
    """Group the image tokens of (regions, height, width) masks by the set of regions that cover them.

    Returns the (classes, regions) membership, 0 or 1, and each token's class.
    """
    membership, classes = _find_unique_rows(region_masks.flatten(1).T.numpy())
    return torch.from_numpy(membership).float(), torch.from_numpy(classes)


def _find_unique_rows[Scalar: np.generic](table: NDArray[Scalar]) -> tuple[NDArray[Scalar], NDArray[np.intp]]:
    """Return the unique rows and the inverse indices. Comparing rows as byte strings is faster than `axis=0`."""
    rows = np.ascontiguousarray(table)
    _, first_indices, inverse = np.unique(rows.view(f"V{rows[0].nbytes}")[:, 0], return_index=True, return_inverse=True)
    return table[first_indices], inverse


def _select_groups(
    rows: NDArray[np.float32], query_counts: NDArray[np.intp], key_count: int, limits: GroupingLimits
) -> NDArray[np.intp]:
    """Return the indices of the `rows` that get an unmasked call, largest group first."""
    # Only a row of integer weights can be replaced by a selection of keys.
    has_integer_weights = np.isclose(np.exp(rows), np.exp(rows).round(), atol=0).all(1)
    candidates = np.flatnonzero(has_integer_weights & (query_counts > 0))
    candidates = candidates[np.argsort(-query_counts[candidates], kind="stable")]
    remaining_pair_counts = query_counts[candidates][::-1].cumsum() * key_count
    group_count = max(limits.min_group_count, int((remaining_pair_counts > limits.max_dense_pair_count).sum()))
    return candidates[: min(group_count, MAX_GROUP_COUNT)]


class GroupedAttention:
    """The indices for one mask, built once and used in every call."""

    def __init__(
        self,
        mask: GroupedAttentionMask,
        device: torch.device,
        dtype: torch.dtype,
        limits: GroupingLimits = GroupingLimits(),  # noqa: B008
    ) -> None:
        def upload_array(array: NDArray[np.generic]) -> Tensor:
            return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")

        used_classes, key_classes = np.unique(mask.key_classes.numpy(), return_inverse=True)
        rows, class_rows = _find_unique_rows(mask.bias.numpy()[:, used_classes])
        query_rows = class_rows[mask.query_classes.numpy()]
        query_counts = np.bincount(query_rows, minlength=len(rows))
        self.is_unmasked = not rows[query_counts > 0].any()

        grouped_rows = _select_groups(rows, query_counts, len(key_classes), limits)
        key_counts = np.exp(rows[grouped_rows]).round().astype(np.intp)[:, key_classes]
        self._buffers = plan_key_buffers(key_counts, upload_array)
        grouped_rows = grouped_rows[[window.group_index for buffer in self._buffers for window in buffer.windows]]
        ranks = np.full(len(rows), len(grouped_rows))
        ranks[grouped_rows] = np.arange(len(grouped_rows))
        order = ranks[query_rows].argsort(kind="stable")
        self._query_order, self._inverse_order = upload_array(np.stack([order, order.argsort()]))
        dense_rows = query_rows[order[query_counts[grouped_rows].sum() :]]
        self._query_counts = [*query_counts[grouped_rows].tolist(), len(dense_rows)]

        self._key_count, self._dense_mask = len(key_classes), None
        if len(dense_rows):
            aligned_key_classes = np.pad(key_classes, (0, -len(key_classes) % MASK_ROW_ALIGNMENT))
            self._dense_rows, self._key_classes = upload_array(dense_rows), upload_array(aligned_key_classes)
            self._bias = upload_array(rows).to(dtype)
            if len(dense_rows) * len(key_classes) <= MAX_MASK_ELEMENTS:
                self._dense_mask = self._build_dense_mask(self._dense_rows)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, attend: AttentionFn) -> Tensor:
        if self.is_unmasked:
            return attend(q, k, v)
        if not self._buffers:
            return self._compute_dense_attention(q, k, v, attend)
        return torch.cat(self._attend_by_group(q, k, v, attend), 1).index_select(1, self._inverse_order)

    def _attend_by_group(self, q: Tensor, k: Tensor, v: Tensor, attend: AttentionFn) -> list[Tensor]:
        # With tokens before heads in memory, each output has the layout that the backend returns, and is not copied.
        sorted_q = q.transpose(1, 2).index_select(1, self._query_order).transpose(1, 2)
        *group_queries, dense_queries = sorted_q.split(self._query_counts, 2)
        outputs: list[Tensor] = []
        for buffer in self._buffers:
            outputs += buffer.compute_outputs(group_queries[len(outputs) :], k, v, attend)
        if self._query_counts[-1]:
            outputs.append(self._compute_dense_attention(dense_queries, k, v, attend))
        return outputs

    def _build_dense_mask(self, query_rows: Tensor) -> Tensor:
        return self._bias[query_rows][None, :, self._key_classes][..., : self._key_count]

    def _compute_dense_attention(self, q: Tensor, k: Tensor, v: Tensor, attend: AttentionFn) -> Tensor:
        if self._dense_mask is not None:
            return attend(q, k, v, self._dense_mask)
        chunk_size = max(1, MAX_MASK_ELEMENTS // k.shape[2])
        chunks = zip(q.split(chunk_size, 2), self._dense_rows.split(chunk_size), strict=True)
        return torch.cat([attend(queries, k, v, self._build_dense_mask(rows)) for queries, rows in chunks], 1)
