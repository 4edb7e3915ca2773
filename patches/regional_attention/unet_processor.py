"""Regional attention for a UNet: a cross-attention bias per phrase, and a self-attention mask between subjects."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layout.geometry.size import Size
from ...layout.regions import Box
from ..comfyui.attention_backend import AttentionFn
from ..comfyui.instance_cache import cache_per_instance
from ..models.base import AttentionCallInfo, AttentionType
from .config import StepState
from .cross_attention_bias import (
    CrossAttentionBias,
    compute_cross_attention_bias,
    compute_padding_bias,
    compute_phrase_bias,
    compute_regional_prompt_bias,
)
from .grouped_attention import GroupedAttention, GroupingLimits
from .regional_prompt import RegionalPromptData
from .self_attention_mask import CLASSIFICATION_GRID, SubjectRelations, build_self_attention_mask, classify_subjects

GROUPING_LIMITS = GroupingLimits(max_dense_pair_count=1024 * 1024)
"""Up to this many query-key pairs, one masked call is faster than one call per subject."""
LOGIT_BOOST = 0.4
"""One of paint-with-words-sd's published settings."""
SD_MAX_SIGMA = 14.6


class _MaskSpec(NamedTuple):
    """What a cached mask depends on, besides the prompts."""

    strength: float
    tile_box: Box
    grid: Size
    key_count: int
    device: torch.device
    dtype: torch.dtype


class UNetRegionalAttnProcessor:
    def compute_logit_boost(self, sigma: float) -> float:
        """Return a fraction of the sample's maximum logit."""
        return LOGIT_BOOST * math.log1p(min(sigma, SD_MAX_SIGMA))

    def needs_masks(self, state: StepState, prompt: RegionalPromptData | None) -> bool:
        if state.config.mask_phrases:
            return bool(prompt or state.positive_prompts)
        return prompt is not None and (prompt.is_negative or any(prompt.prompt_indices))

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attend: AttentionFn,
        *,
        state: StepState,
        prompt: RegionalPromptData | None,
        tile_box: Box,
        call_info: AttentionCallInfo,
    ) -> Tensor:
        spec = _MaskSpec(state.config.strength, tile_box, call_info.grid, k.shape[2], q.device, q.dtype)
        if call_info.attention_type is AttentionType.SELF and state.config.mask_phrases and state.positive_prompts:
            # In both branches of CFG, as in Bounded Attention.
            is_isolating = state.isolation_policy is not None
            return self._build_self_attention(state.positive_prompts, is_isolating, spec)(q, k, v, attend)
        if call_info.attention_type is AttentionType.CROSS and prompt:
            mask_phrases = state.config.mask_phrases or prompt.is_negative
            bias = self._build_cross_attention_bias(prompt, mask_phrases, spec)
            logit_boost = state.logit_boost if mask_phrases else 0.0
            return attend(
                q, k, v, compute_cross_attention_bias(bias, logit_boost, q, k[:, :, : prompt.global_token_count])
            )
        return attend(q, k, v)

    @cache_per_instance
    def _classify_subjects(self, prompts: tuple[RegionalPromptData, ...]) -> SubjectRelations:
        return classify_subjects(
            torch.cat([prompt.rasterize_full_image_masks(CLASSIFICATION_GRID) for prompt in prompts])
        )

    @cache_per_instance
    def _build_self_attention(
        self, prompts: tuple[RegionalPromptData, ...], is_isolating: bool, spec: _MaskSpec
    ) -> GroupedAttention:
        mask = build_self_attention_mask(
            torch.cat([prompt.rasterize_masks(spec.grid, spec.tile_box) for prompt in prompts]),
            self._classify_subjects(prompts),
            strengths=spec.strength * torch.cat([prompt.strengths for prompt in prompts]).clamp(max=1),
            is_isolating=is_isolating,
            key_count=spec.key_count,
        )
        return GroupedAttention(mask, spec.device, spec.dtype, GROUPING_LIMITS)

    @cache_per_instance
    def _build_cross_attention_bias(
        self, prompt: RegionalPromptData, mask_phrases: bool, spec: _MaskSpec
    ) -> CrossAttentionBias:
        device = spec.device
        region_masks = prompt.rasterize_masks(spec.grid, spec.tile_box).flatten(1).to(device, torch.float32)
        strengths, regional_tokens = prompt.strengths.to(device), prompt.regional_token_mask.to(device)
        prompt_weights = spec.strength * strengths.clamp(max=1) * regional_tokens.amax(1)
        mask = compute_regional_prompt_bias(region_masks, regional_tokens, prompt_weights)
        boost = torch.zeros_like(mask)
        if mask_phrases:
            phrase_mask, boost = compute_phrase_bias(
                region_masks,
                mention_mask=prompt.mention_mask.to(device),
                boosted_token_mask=prompt.boosted_token_mask.to(device),
                strengths=strengths,
                scale=spec.strength,
            )
            mask = mask + phrase_mask + compute_padding_bias(region_masks, prompt_weights, prompt.word_mask.to(device))
        padding = 0, spec.key_count - prompt.token_count  # an adapter's task prompts follow the text
        return CrossAttentionBias(F.pad(mask, padding).to(spec.dtype), F.pad(boost, padding).to(spec.dtype))
