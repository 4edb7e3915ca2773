"""The adapter's layers. Their attribute names are the state-dict keys of the original implementation.

`operations` supplies `Linear` and `GroupNorm`. It is `torch.nn` or one of the classes in `comfy.ops`.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .instance_masks import InstanceMasks

NORM_GROUP_COUNT = 32


class Operations(Protocol):
    @property
    def Linear(self) -> type[nn.Linear]: ...

    @property
    def GroupNorm(self) -> type[nn.GroupNorm]: ...


class LayoutBlock(nn.Module):
    """Single-head self-attention within each instance, with the instance's class embedding added to q, k and v."""

    def __init__(self, channels: int, embedding_dim: int, operations: Operations) -> None:
        super().__init__()
        self.norm = operations.GroupNorm(NORM_GROUP_COUNT, channels)
        self.qkv = operations.Linear(channels, 3 * channels)
        self.attention = nn.ModuleDict({"to_prompt_token": operations.Linear(embedding_dim, 3 * channels, bias=False)})
        self.proj_out = operations.Linear(channels, channels)

    def forward(
        self, hidden_states: Tensor, class_embeddings: Tensor, batch_masks: Sequence[tuple[slice, InstanceMasks]]
    ) -> Tensor:
        """Return the residual for `hidden_states`, (batch, channels, height, width).

        `batch_masks` pairs consecutive slices of the batch with the masks of their layouts.
        """
        qkv = self.qkv(self.norm(hidden_states).flatten(2).mT.contiguous())
        outputs = []
        for batch_slice, masks in batch_masks:
            embeddings = self.attention["to_prompt_token"](class_embeddings[masks.class_ids])
            outputs.append(_compute_layout_attention(qkv[batch_slice], embeddings, masks))
        return self.proj_out(torch.cat(outputs)).mT.reshape(hidden_states.shape)


def _compute_single_head_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None])[:, 0]


def _compute_layout_attention(qkv: Tensor, embeddings: Tensor, masks: InstanceMasks) -> Tensor:
    """Return (batch, positions, channels). `embeddings` has one row for each of `masks.class_ids`."""

    def add_class_embeddings() -> Tensor:
        return torch.baddbmm(qkv, masks.class_weights.expand(len(qkv), -1, -1), embeddings.expand(len(qkv), -1, -1))

    background_qkv = add_class_embeddings() if masks.background_attends_to_classes else qkv + embeddings[-1]
    q, k, v = background_qkv.chunk(3, -1)
    if not masks.instance_attentions:
        return _compute_single_head_attention(q, k, v)
    instance_qkv = background_qkv if masks.background_attends_to_classes else add_class_embeddings()
    output = reduce(torch.add, (attend(instance_qkv) for attend in masks.instance_attentions))
    if len(positions := masks.background_positions):
        output.index_add_(1, positions, _compute_single_head_attention(q.index_select(1, positions), k, v))
    return output


class TaskPrompt(nn.Module):
    """Learned tokens that a cross-attention layer attends to after the text.

    With `image_channels`, a projection of the layer's input follows them.
    """

    def __init__(
        self, token_count: int, embedding_dim: int, context_dim: int, image_channels: int | None, operations: Operations
    ) -> None:
        super().__init__()
        self.prompt = nn.Parameter(torch.empty(1, token_count, embedding_dim))
        self.prompt_to_context_dim = operations.Linear(embedding_dim, context_dim, bias=False)
        self.image_to_context_dim = (
            operations.Linear(image_channels, context_dim, bias=False) if image_channels else None
        )

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Return (batch, tokens, context_dim) for `hidden_states`, (batch, positions, channels)."""
        tokens = self.prompt_to_context_dim(self.prompt.to(hidden_states)).expand(len(hidden_states), -1, -1)
        if self.image_to_context_dim is None:
            return tokens
        return torch.cat([tokens, self.image_to_context_dim(hidden_states)], 1)
