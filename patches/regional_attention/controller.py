"""Applies one run's attention masks in each forward pass."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from comfy.model_base import BaseModel
from torch import Tensor

from ...layout.geometry.region_masks import FULL_IMAGE
from ..comfyui.attention_backend import AttentionFn
from ..comfyui.forward_context import get_forward_context, set_forward_context
from ..comfyui.instance_cache import cache_per_instance
from ..comfyui.sampling_context import is_cond_active
from ..comfyui.sigmas import ModelSampling, percent_to_sigma_threshold, timestep_to_sigma_threshold
from ..comfyui.wrappers import ApplyModelFn, ModelCall
from ..diagnostics import verify_mask_coverage
from ..models.base import ISOLATED_POLICY, SEPARATE_POLICY, AttentionCallInfo, AttentionType, Backbone
from .config import RegionalAttentionConfig, StepState
from .dit_processor import DiTRegionalAttnProcessor
from .regional_prompt import RegionalPromptData
from .unet_processor import UNetRegionalAttnProcessor
from .unpadded_prompt import UnpaddedPrompt


class RegionalAttentionController:
    """An `ApplyModelWrapper`. It calls `get_config` in every pass, but reads the schedule's bounds only once."""

    def __init__(
        self,
        backbone: Backbone,
        model_sampling: ModelSampling,
        get_config: Callable[[], RegionalAttentionConfig],
        prompts: Sequence[RegionalPromptData],
    ) -> None:
        self.positive_prompts = [prompt for prompt in prompts if not prompt.is_negative]
        self.has_applied_masks = False
        self._backbone, self._get_config = backbone, get_config
        self._prompts_by_cond_id = {id(prompt.cond): prompt for prompt in prompts}
        self._rows_per_token = max(prompt.conditioning.rows_per_token for prompt in prompts)
        self._is_coverage_verified = False
        self._processor: DiTRegionalAttnProcessor | UNetRegionalAttnProcessor = (
            DiTRegionalAttnProcessor(backbone.mask_policy) if backbone.mask_policy else UNetRegionalAttnProcessor()
        )

        config = get_config()
        self.end_sigma = percent_to_sigma_threshold(model_sampling, config.end_percent)
        # On a crop, the input latent already fixes object positions, and the boost can split an object in two.
        is_crop = any(prompt.crop_box != FULL_IMAGE for prompt in prompts)
        self._boost_end_sigma = (
            math.inf if is_crop else timestep_to_sigma_threshold(model_sampling, config.boost_min_timestep)
        )
        isolation_end_percent = config.isolation_end_percent
        self._isolation_policy = SEPARATE_POLICY if config.isolate_background else ISOLATED_POLICY
        if backbone.mask_policy and not (isolation_end_percent or is_crop):
            isolation_end_percent = backbone.mask_policy.isolation_end_percent * min(config.placement, 1)
            self._isolation_policy = SEPARATE_POLICY
        self._isolation_end_sigma = percent_to_sigma_threshold(model_sampling, isolation_end_percent)

    def _create_step_state(self, sigma: float) -> StepState:
        config = self._get_config()
        return StepState(
            config=config,
            positive_prompts=tuple(prompt for prompt in self.positive_prompts if is_cond_active(prompt.cond, sigma)),
            logit_boost=config.placement * self._processor.compute_logit_boost(sigma) * (sigma > self._boost_end_sigma),
            isolation_policy=self._isolation_policy if sigma > self._isolation_end_sigma else None,
        )

    @cache_per_instance
    def _remove_padding(self, prompt: RegionalPromptData) -> UnpaddedPrompt:
        return UnpaddedPrompt(prompt)

    def __call__(self, model: BaseModel, call: ModelCall, apply_model: ApplyModelFn) -> Tensor:
        sigma, forward = float(call.sigma.flatten()[0]), get_forward_context(call.options)
        state = self._create_step_state(sigma)
        prompts = [self._prompts_by_cond_id.get(id(segment.cond)) for segment in forward.segments]
        needs_masks = any(self._processor.needs_masks(state, prompt) for prompt in prompts)
        if sigma <= self.end_sigma or not needs_masks or not all(segment.tile_box for segment in forward.segments):
            return apply_model(call)

        omits_padding = forward.is_gradient_pass and self._backbone.mask_policy is not None
        segments = [
            segment._replace(prompt=self._remove_padding(prompt) if prompt and omits_padding else prompt)
            for segment, prompt in zip(forward.segments, prompts, strict=True)
        ]
        forward = replace(forward, segments=segments, rows_per_token=self._rows_per_token)
        call = call._replace(options=set_forward_context(call.options, forward))
        if forward.is_gradient_pass:
            return self._backbone.apply_model(model, call, None, apply_model)

        masked_block_counts: Counter[RegionalPromptData | None] = Counter()

        def process_attention(
            index: int, call_info: AttentionCallInfo, q: Tensor, k: Tensor, v: Tensor, attend: AttentionFn
        ) -> Tensor:
            self.has_applied_masks = True
            if call_info.attention_type is not AttentionType.SELF:
                masked_block_counts[prompts[index]] += 1
            tile_box = segments[index].tile_box or FULL_IMAGE
            return self._processor(
                q, k, v, attend, state=state, prompt=prompts[index], tile_box=tile_box, call_info=call_info
            )

        output = self._backbone.apply_model(model, call, process_attention, apply_model)
        # A caching node may skip any block in a later pass, but none in the first.
        if not self._is_coverage_verified and (prompt := next(filter(None, prompts), None)):
            self._is_coverage_verified = True
            verify_mask_coverage(masked_block_counts[prompt] // prompts.count(prompt), self._backbone.block_count)
        return output
