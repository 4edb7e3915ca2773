"""Logit biases from image tokens to text tokens, for a prompt whose phrases have known tokens. Pure tensor functions.

`region_masks` is (regions, image tokens), a token mask is (regions, text tokens), and both hold 0 or 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..models.base import concatenate_segments
from .grouped_attention import weights_to_logit_bias

MAX_PRODUCT_ELEMENTS = 2**25
"""The query-key products of as many samples as fit this limit, or else of one, are computed at a time."""


class CrossAttentionBias(NamedTuple):
    """Both are (image tokens, text tokens)."""

    mask: Tensor
    """Added to the logits."""
    boost: Tensor
    """Multiplied by the step's logit boost and the sample's maximum logit, and then added."""


def compute_regional_prompt_bias(region_masks: Tensor, regional_token_mask: Tensor, weights: Tensor) -> Tensor:
    """Mask each regional prompt outside its regions, as InvokeAI does, and scale it by `weights` inside them."""
    token_weights = (
        (region_masks.T * weights) @ regional_token_mask / (region_masks.T @ regional_token_mask).clamp(min=1)
    )
    return weights_to_logit_bias(token_weights) * regional_token_mask.amax(0)


def compute_padding_bias(region_masks: Tensor, weights: Tensor, word_mask: Tensor) -> Tensor:
    """Scale the start and padding tokens of all prompts to one prompt's total. They would dilute every word."""
    return torch.where(word_mask, 0.0, -(region_masks.T @ weights).log1p()[:, None])


def select_boosted_regions(region_masks: Tensor, areas: Tensor) -> Tensor:
    """Return `region_masks` without the regions that have over twice the area of the smallest region at a position.

    The boost of a large region would suppress a nested one.
    """
    min_areas = torch.where(region_masks > 0, areas[:, None], 1).amin(0)
    return torch.where(areas[:, None] <= 2 * min_areas, region_masks, 0.0)


def compute_phrase_bias(
    region_masks: Tensor, mention_mask: Tensor, boosted_token_mask: Tensor, strengths: Tensor, scale: float
) -> CrossAttentionBias:
    """Mask each phrase outside its regions (Bounded Attention), and boost it inside them (paint-with-words)."""
    boosted_masks = select_boosted_regions(region_masks, areas=region_masks.mean(1))
    boost = ((boosted_masks * strengths[:, None]).T @ boosted_token_mask) / (
        boosted_masks.T @ boosted_token_mask
    ).clamp(min=1)
    outside_bias = weights_to_logit_bias(1 - scale * (mention_mask * strengths[:, None]).amax(0).clamp(max=1))
    return CrossAttentionBias(torch.where(region_masks.T @ mention_mask == 0, outside_bias, 0.0), scale * boost)


def compute_cross_attention_bias(
    bias: CrossAttentionBias, logit_boost: float, q: Tensor, global_keys: Tensor
) -> Tensor:
    """Return (batch or 1, image tokens, text tokens). `logit_boost` is a fraction of each sample's maximum logit on the
    global prompt."""
    if not logit_boost:
        return bias.mask[None]
    chunk_size = max(1, MAX_PRODUCT_ELEMENTS // (q.shape[1] * q.shape[2] * global_keys.shape[2]))
    max_products = concatenate_segments(
        [
            (queries.float() @ keys.float().mT).amax((1, 2, 3))[:, None, None]
            for queries, keys in zip(q.split(chunk_size), global_keys.split(chunk_size), strict=True)
        ]
    )
    # The sum is in float32 too, because the products are unscaled and can exceed the range of float16.
    scale = logit_boost * q.shape[-1] ** -0.5
    return torch.addcmul(bias.mask, bias.boost, max_products.relu(), value=scale).to(q.dtype)
