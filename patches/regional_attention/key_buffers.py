"""Gathers the keys and values of several groups of queries at once, so that each group's are a view of one buffer.

A buffer holds a prefix, the keys that most groups share, and then each other group's own keys. A group that uses the
shared keys has its own copied into the prefix just before its call. So the shared keys are copied once per buffer.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..comfyui.attention_backend import AttentionFn

MAX_BUFFER_GROWTH = 2
"""A buffer for several groups has at most this many times the tokens of the keys."""

type Indices = NDArray[np.intp]


class KeyWindow(NamedTuple):
    """One group's keys in a buffer."""

    group_index: int
    span: slice | None
    """None if the group attends to the original keys."""
    source: slice | None = None
    """The tokens to copy to the start of `span` first."""


class KeyBuffer(NamedTuple):
    key_indices: Tensor
    windows: list[KeyWindow]

    def compute_outputs(
        self, group_queries: Sequence[Tensor], k: Tensor, v: Tensor, attend: AttentionFn
    ) -> list[Tensor]:
        """Return one output per window. `group_queries` starts with the first window's queries."""
        buffer = k.new_empty(2, *k.shape[:2], len(self.key_indices), k.shape[3])
        torch.index_select(k, 2, self.key_indices, out=buffer[0])
        torch.index_select(v, 2, self.key_indices, out=buffer[1])
        outputs = []
        for queries, (_, span, source) in zip(group_queries, self.windows, strict=False):
            if span and source:
                buffer[..., span.start : span.start + source.stop - source.start, :] = buffer[..., source, :]
            keys, values = buffer[..., span, :] if span else (k, v)
            outputs.append(attend(queries, keys, values))
        return outputs


class _GroupKeys(NamedTuple):
    group_index: int
    own_indices: Indices
    uses_shared_keys: bool
    uses_original_keys: bool


def plan_key_buffers(key_counts: Indices, upload_array: Callable[[Indices], Tensor]) -> list[KeyBuffer]:
    """`key_counts` is (groups, keys): the number of copies of each key that a group attends to."""
    key_count, is_shared = key_counts.shape[1], _find_shared_keys(key_counts > 0)
    shared_indices, groups = np.flatnonzero(is_shared), []
    for index, counts in enumerate(key_counts):
        uses_original_keys = bool((counts == 1).all())
        uses_shared_keys = bool(is_shared.any() and counts[is_shared].all() and not uses_original_keys)
        own_counts = 0 if uses_original_keys else counts - (is_shared & uses_shared_keys)
        groups.append(_GroupKeys(index, np.arange(key_count).repeat(own_counts), uses_shared_keys, uses_original_keys))
    groups.sort(key=lambda group: (not group.uses_shared_keys, -len(group.own_indices)))

    batches: list[list[_GroupKeys]] = []
    length = 0
    for group in groups:
        length += len(group.own_indices)
        if not batches or (length > MAX_BUFFER_GROWTH * key_count and len(group.own_indices)):
            batches.append([])
            length = len(group.own_indices) + len(shared_indices) * group.uses_shared_keys
        batches[-1].append(group)
    plans = (_plan_windows(batch, shared_indices) for batch in batches)
    return [KeyBuffer(upload_array(indices), windows) for indices, windows in plans]


def _find_shared_keys(key_masks: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return a mask of the keys common to all groups that use over half of the keys."""
    is_wide = ~key_masks.all(1) & (2 * key_masks.sum(1) > key_masks.shape[1])
    return np.logical_and(key_masks[is_wide].all(0), is_wide.sum() > 1)


def _plan_windows(groups: Sequence[_GroupKeys], shared_indices: Indices) -> tuple[Indices, list[KeyWindow]]:
    """`groups` starts with those that use the shared keys, longest first. The first two adjoin them with no copy."""
    first, *others = groups
    parts = [first.own_indices, shared_indices] if first.uses_shared_keys else [first.own_indices]
    shared_start = len(first.own_indices)
    stop = shared_stop = sum(map(len, parts))
    windows = [KeyWindow(first.group_index, None if first.uses_original_keys else slice(0, stop))]
    for index, own_indices, uses_shared_keys, uses_original_keys in others:
        start, stop = stop, stop + len(own_indices)
        parts.append(own_indices)
        if not uses_shared_keys:
            windows.append(KeyWindow(index, None if uses_original_keys else slice(start, stop)))
        elif start == shared_stop:
            windows.append(KeyWindow(index, slice(shared_start, stop)))
        else:
            source = slice(start, stop) if len(own_indices) else None
            windows.append(KeyWindow(index, slice(shared_start - len(own_indices), shared_stop), source))
    return np.concatenate(parts), windows
