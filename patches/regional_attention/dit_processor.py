"""Regional attention for a diffusion transformer: one prompt per region, masked by the family's policy."""

import torch
from torch import Tensor

from ...layout.regions import Box
from ..comfyui.attention_backend import AttentionFn
from ..comfyui.instance_cache import cache_per_instance, clear_instance_cache, pause_memory_compiler
from ..models.base import ENTITY_POLICY, OPEN_POLICY, AttentionCallInfo, AttentionMaskPolicy, AttentionType
from .config import StepState
from .grouped_attention import GroupedAttention, GroupedAttentionMask, GroupingLimits
from .joint_attention_mask import build_joint_attention_mask
from .regional_prompt import RegionalPromptData
from .word_boost import WordBoost

LOGIT_BOOST = 5.0
"""At sigma 1. This value and its decay with the cube of sigma are MIS_DiT's."""
GROUPING_LIMITS = GroupingLimits(min_group_count=10, max_dense_pair_count=2**23)
"""Four regions that do not overlap form ten groups, so they need no mask. Further groups are mostly small overlaps."""


class _BoostedAttention:
    """Attention under one mask. Its indices are rebuilt only when the boost's integer weights change."""

    def __init__(
        self,
        mask: GroupedAttentionMask,
        boost: WordBoost | None,
        strengths: Tensor,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._device, self._dtype = device, dtype
        self._mask, self._boost, self._strengths = mask, boost, strengths.numpy()
        self._weights: tuple[int, ...] = ()
        self._attention: GroupedAttention | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, attend: AttentionFn, logit_boost: float) -> Tensor:
        weights = self._boost.compute_weights(logit_boost * self._strengths) if self._boost else ()
        if self._attention is None or weights != self._weights:
            mask = self._boost.build_mask(weights) if self._boost else self._mask
            with pause_memory_compiler():
                self._attention = GroupedAttention(mask, self._device, self._dtype, GROUPING_LIMITS)
            self._weights = weights
        return self._attention(q, k, v, attend)


class DiTRegionalAttnProcessor:
    def __init__(self, family_policy: AttentionMaskPolicy) -> None:
        self._family_policy = family_policy
        self._isolation_policy: AttentionMaskPolicy | None = None

    def compute_logit_boost(self, sigma: float) -> float:
        return LOGIT_BOOST * min(sigma, 1) ** 3

    def needs_masks(self, state: StepState, prompt: RegionalPromptData | None) -> bool:
        return prompt is not None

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
        if prompt is None:
            return attend(q, k, v)
        if state.isolation_policy != self._isolation_policy:  # no later step uses the isolation's masks
            clear_instance_cache(self)
            self._isolation_policy = state.isolation_policy
        policy, token_counts = self._select_policy(state, call_info), (q.shape[2], k.shape[2])
        call_info = call_info._replace(is_masked=True)  # so that blocks with one policy share a cache entry
        attention = self._build_attention(
            prompt, policy, state.config.strength, tile_box, call_info, token_counts, q.device, q.dtype
        )
        return attention(q, k, v, attend, state.logit_boost)

    def _select_policy(self, state: StepState, call_info: AttentionCallInfo) -> AttentionMaskPolicy | None:
        if state.isolation_policy:
            return state.isolation_policy
        if not state.config.placement:
            return self._family_policy if call_info.is_masked else None
        if not call_info.is_masked:  # Without a mask, the background would draw the regional prompts' objects itself.
            return ENTITY_POLICY
        # Regions that were isolated merge more cleanly if they then attend to each other.
        return OPEN_POLICY if self._family_policy.isolation_end_percent else self._family_policy

    @cache_per_instance
    def _build_attention(
        self,
        prompt: RegionalPromptData,
        policy: AttentionMaskPolicy | None,
        strength: float,
        tile_box: Box,
        call_info: AttentionCallInfo,
        token_counts: tuple[int, int],
        device: torch.device,
        dtype: torch.dtype,
    ) -> _BoostedAttention:
        region_masks = prompt.rasterize_masks(call_info.grid, tile_box)
        if policy and (~region_masks.numpy().any(0)).mean() < policy.min_background_fraction:
            policy = ENTITY_POLICY
        query_count, key_count = token_counts
        mask = build_joint_attention_mask(
            policy,
            call_info,
            region_masks,
            prompt_lengths=[embedding.shape[1] for embedding in prompt.embeddings],
            strengths=strength * prompt.strengths.clamp(max=1),
            query_count=query_count,
            key_count=key_count,
        )
        has_text = call_info.attention_type is not AttentionType.SELF
        boost = WordBoost(mask, region_masks, prompt.boosted_token_mask, call_info.text_offset) if has_text else None
        return _BoostedAttention(mask, boost, strength * prompt.strengths, device, dtype)
