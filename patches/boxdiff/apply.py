"""Patches a model with BoxDiff's guidance, for any sampler node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...layout.geometry.region_masks import FULL_IMAGE
from ...layout.messages import Message
from ..comfyui import keys
from ..comfyui.memory import CondGroups, create_memory_reservation_wrapper
from ..comfyui.notifications import notify_user
from ..comfyui.sampler_guidance import LatentUpdateFn, SamplerStep, wrap_sampler_with_guidance
from ..comfyui.sampling_context import SamplingContext
from ..comfyui.wrappers import add_apply_model_wrapper
from ..diagnostics import GuidanceSkipped, warn_if_conds_start_late
from ..models.dit.memory_estimation import estimate_inference_bytes
from ..models.registry import create_backbone, get_model_family
from ..regional_attention.apply import clone_with_sampler_wrapper, install_regional_attention
from ..regional_attention.config import RegionalAttentionConfig
from .attention_logging import log_attention
from .config import DEFAULT_STEP_SIZE, BoxDiffConfig
from .context import GuidanceContext
from .latent_gradient import GradientUnavailableError
from .layer_selection import select_layers
from .loss_targets import LossTargets
from .paper_guidance import PaperGuidance
from .strict_guidance import StrictGuidance
from .visualization import GuidanceReport


class Method(NamedTuple):
    unet_attention: RegionalAttentionConfig
    dit_attention: RegionalAttentionConfig
    create_guidance: Callable[[GuidanceContext], LatentUpdateFn] | None = None


LAYOUT_APPLY_DEFAULTS = RegionalAttentionConfig()
REGIONAL_PROMPTS_ONLY = RegionalAttentionConfig(mask_phrases=False, placement=0)
METHODS = {
    "paper": Method(REGIONAL_PROMPTS_ONLY, REGIONAL_PROMPTS_ONLY, PaperGuidance),
    "fast": Method(LAYOUT_APPLY_DEFAULTS, LAYOUT_APPLY_DEFAULTS),
    # On a UNet this is a logit boost of 0.15, paint-with-words-sd's lower setting.
    "strict": Method(RegionalAttentionConfig(placement=0.375), LAYOUT_APPLY_DEFAULTS, StrictGuidance),
}


@dataclass
class _MethodState:
    """The method in effect during one run. Once the gradient is disabled, the run continues as `fast`."""

    config: BoxDiffConfig
    is_dit: bool
    is_gradient_enabled: bool = True

    def get_attention_config(self) -> RegionalAttentionConfig:
        method = METHODS[self.config.method if self.is_gradient_enabled else "fast"]
        default = method.dit_attention if self.is_dit else method.unet_attention
        placement = default.placement * self.config.step_size / DEFAULT_STEP_SIZE
        return replace(default, placement=placement, boost_min_timestep=self.config.min_timestep)


def apply_boxdiff(
    model: ModelPatcher, config: BoxDiffConfig, report: GuidanceReport | None = None, node_name: str = "BoxDiff Apply"
) -> ModelPatcher:
    """Return a guided clone. With a `report`, `fast` and `strict` also compute attention maps for it."""
    create_backbone(model, node_name)  # raises for an unsupported model
    model = clone_with_sampler_wrapper(model, node_name, partial(_run_sampler, config, report))
    if config.step_size:
        wrapper = create_memory_reservation_wrapper(partial(_estimate_peak_bytes, METHODS[config.method]))
        model.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, keys.REGIONAL_ATTENTION, wrapper)
    return model


def _estimate_peak_bytes(
    method: Method, model: ModelPatcher, latent_shape: Sequence[int], cond_groups: CondGroups
) -> float:
    """Return the larger of a denoising pass's memory, as Layout Apply reserves it, and a gradient pass's."""
    backbone = create_backbone(model)
    peak_bytes = estimate_inference_bytes(backbone, model, latent_shape, cond_groups) if backbone.mask_policy else 0.0
    if method.create_guidance:
        return max(peak_bytes, select_layers(model).estimate_checkpointed_bytes(model, latent_shape, cond_groups))
    return peak_bytes


def _run_sampler(config: BoxDiffConfig, report: GuidanceReport | None, sampling: SamplingContext) -> Tensor:
    def report_skip(notice: Message) -> None:
        notify_user(notice)
        if report:
            report.skip_reason = notice

    state = _MethodState(config, is_dit=get_model_family(sampling.guider.model_patcher) is not None)
    try:
        if not config.step_size:
            raise GuidanceSkipped(
                Message(
                    "step_size_zero",
                    "The layout had no effect in this sampler: BoxDiff's `step_size` is 0. Increase it.",
                )
            )
        controller, sampling = install_regional_attention(
            sampling, state.get_attention_config, requires_positive_layout=True
        )
    except GuidanceSkipped as skipped:
        report_skip(skipped.notice)
        return sampling.run_sampler()
    prompts, method = controller.positive_prompts, METHODS[config.method]
    targets = [LossTargets(prompt, sampling.noise.device) for prompt in prompts]
    context = GuidanceContext(
        sampling, config, select_layers(sampling.guider.model_patcher), targets, report or GuidanceReport()
    )
    if report and state.get_attention_config().mask_phrases:
        sampling = sampling.replace_model_options(
            add_apply_model_wrapper(sampling.model_options, keys.ATTENTION_LOGGING, partial(log_attention, context))
        )
    # A gradient would move a whole object into the part of its region that a crop contains.
    if any(prompt.crop_box != FULL_IMAGE for prompt in prompts):
        state.is_gradient_enabled = False
    elif method.create_guidance and targets:
        compute_update = partial(_compute_update_or_fall_back, state, method.create_guidance(context))
        sampling = replace(sampling, executor=wrap_sampler_with_guidance(sampling.executor, compute_update))
    has_warned = warn_if_conds_start_late(sampling, [prompt.cond for prompt in prompts])

    latent = sampling.run_sampler_uncompiled()

    was_guided = state.get_attention_config().mask_phrases or context.report.losses
    if not (was_guided or has_warned or sampling.is_continuation):
        report_skip(_create_no_guided_step_notice(controller.has_applied_masks))
    return latent


def _compute_update_or_fall_back(
    state: _MethodState, compute_update: LatentUpdateFn, step: SamplerStep
) -> Tensor | None:
    if not state.is_gradient_enabled:
        return None
    try:
        return compute_update(step)
    except GradientUnavailableError:
        notify_user(
            Message(
                "gradient_unavailable",
                "BoxDiff cannot compute a gradient through tiles, so this run used `fast` instead of `{method}`. "
                "Set `method` to `fast`.",
                method=state.config.method,
            )
        )
        state.is_gradient_enabled = False
        return None


def _create_no_guided_step_notice(has_regional_prompts: bool) -> Message:
    if has_regional_prompts:
        return Message(
            "only_regional_prompts_applied",
            "Only the regional prompts had an effect in this sampler: none of its steps is before BoxDiff's "
            "`guide_until`. Increase `guide_until` or `denoise`. In a second pass this is harmless.",
        )
    return Message(
        "no_guided_steps",
        "The layout had no effect in this sampler: none of its steps is before BoxDiff's `guide_until`. "
        "Increase `guide_until` or `denoise`. In a second pass this is harmless.",
    )
