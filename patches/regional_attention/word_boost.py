"""A transformer's logit boost from a region's image tokens to its prompt's words. Pure tensor functions."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .cross_attention_bias import select_boosted_regions
from .grouped_attention import GroupedAttentionMask, classify_image_tokens

MAX_BOOSTED_KEY_COUNT = 1024
"""The limit on a region's word tokens times their weight. Beyond it, a long prompt would displace the image's keys."""


class WordBoost:
    """Adds the boost to `mask`, whose last classes are the image tokens'. Its strength changes at every step."""

    def __init__(self, mask: GroupedAttentionMask, region_masks: Tensor, token_mask: Tensor, text_offset: int) -> None:
        """`token_mask` is (regions, text tokens): 1 on the words of each region's prompt."""
        membership, areas = classify_image_tokens(region_masks)[0], region_masks.float().mean((1, 2))
        self._is_boosted = select_boosted_regions(membership.T, areas).T.numpy() > 0
        self._areas, is_word = areas.numpy(), token_mask.numpy() > 0
        self._max_weights = MAX_BOOSTED_KEY_COUNT // is_word.sum(1).clip(min=1)
        # As keys, each region's words get a class of their own, which starts as a copy of their prompt's.
        bias, key_classes = mask.bias.numpy(), mask.key_classes.numpy().copy()
        self._word_bias = bias[:, key_classes[text_offset + is_word.argmax(1)]]
        region_indices, token_indices = is_word.nonzero()
        key_classes[text_offset + token_indices] = bias.shape[1] + region_indices
        self._mask = mask._replace(key_classes=torch.from_numpy(key_classes))

    def compute_weights(self, logits: NDArray[np.float32]) -> tuple[int, ...]:
        """Return each region's factor on its words' attention. An integer lets `GroupedAttention` repeat keys.

        `logits` has the bias that each region would get if it were very small. A full-image region gets none.
        """
        weights = np.exp(np.minimum(logits * (1 - self._areas), np.log(MAX_BOOSTED_KEY_COUNT))).round()
        return tuple(np.minimum(weights, self._max_weights).clip(min=1).astype(int).tolist())

    def build_mask(self, weights: tuple[int, ...]) -> GroupedAttentionMask:
        word_bias = self._word_bias.copy()
        word_bias[-len(self._is_boosted) :] += self._is_boosted * np.log(weights)
        return self._mask._replace(bias=torch.from_numpy(np.concatenate([self._mask.bias.numpy(), word_bias], 1)))
