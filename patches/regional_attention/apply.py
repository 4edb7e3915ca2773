"""Patches a model so that it follows the layout on its conditioning, under any sampler node."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...layout.errors import LayoutError
from ...layout.geometry.region_masks import FULL_IMAGE
from ...layout.messages import Message
from ..comfyui import keys
from ..comfyui.batch_metadata import disable_batching, track_batch_segments
from ..comfyui.crop_detection import infer_crop_box
from ..comfyui.memory import create_memory_reservation_wrapper
from ..comfyui.notifications import notify_user
from ..comfyui.sampling_context import Cond, SamplingContext, create_sampler_wrapper
from ..comfyui.wrappers import add_apply_model_wrapper
from ..conditioning.layout_conditioning import LayoutConditioning, get_layout_conditioning
from ..diagnostics import (
    LAYOUT_ON_NEGATIVE,
    UNKNOWN_CROP,
    GuidanceSkipped,
    warn_if_boxes_too_small,
    warn_if_conds_start_late,
)
from ..models.dit.memory_estimation import estimate_inference_bytes
from ..models.incompatible_nodes import reject_seamless_tiling, reject_view_grid
from ..models.registry import create_backbone
from .config import RegionalAttentionConfig
from .controller import RegionalAttentionController
from .regional_prompt import apply_plural_expansion, create_regional_prompt

LAYOUT_MISSING = Message(
    "layout_missing", "`positive` has no layout. Encode it with Layout Text Encode instead of CLIP Text Encode."
)


class _LayoutCond(NamedTuple):
    cond: Cond
    conditioning: LayoutConditioning
    is_negative: bool


def apply_layout(model: ModelPatcher, config: RegionalAttentionConfig) -> ModelPatcher:
    backbone = create_backbone(model)
    model = clone_with_sampler_wrapper(model, "Layout Apply", partial(_run_sampler, config))
    if backbone.mask_policy and config.strength:
        wrapper = create_memory_reservation_wrapper(partial(estimate_inference_bytes, backbone))
        model.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, keys.REGIONAL_ATTENTION, wrapper)
    return model


def clone_with_sampler_wrapper(
    model: ModelPatcher, node_name: str, sample: Callable[[SamplingContext], Tensor]
) -> ModelPatcher:
    """Return a clone that samples through `sample`, which replaces any earlier Layout Apply or BoxDiff."""
    replaced_name = model.get_attachment(keys.REGIONAL_ATTENTION)
    model = model.clone()
    model.set_attachments(keys.REGIONAL_ATTENTION, node_name)

    def warn_and_sample(sampling: SamplingContext) -> Tensor:
        if replaced_name:
            notify_user(
                Message(
                    "node_replaced",
                    "The settings of {replaced_name} had no effect in this sampler, because the downstream node "
                    "{node_name} overrides them. Remove one of the two nodes.",
                    replaced_name=replaced_name,
                    node_name=node_name,
                )
            )
        return sample(sampling)

    for wrapper_type in (WrappersMP.SAMPLER_SAMPLE, WrappersMP.PREPARE_SAMPLING):
        model.remove_wrappers_with_key(wrapper_type, keys.REGIONAL_ATTENTION)
    model.add_wrapper_with_key(
        WrappersMP.SAMPLER_SAMPLE, keys.REGIONAL_ATTENTION, create_sampler_wrapper(warn_and_sample)
    )
    return model


def _run_sampler(config: RegionalAttentionConfig, sampling: SamplingContext) -> Tensor:
    try:
        if not (config.strength and config.end_percent):
            raise GuidanceSkipped(
                Message(
                    "layout_apply_disabled",
                    "The layout had no effect in this sampler: Layout Apply's `{parameter}` is 0. Increase it.",
                    parameter="end_percent" if config.strength else "strength",
                )
            )
        controller, sampling = install_regional_attention(sampling, lambda: config, requires_positive_layout=False)
    except GuidanceSkipped as skipped:
        notify_user(skipped.notice)
        return sampling.run_sampler()
    has_warned = warn_if_conds_start_late(sampling, [prompt.cond for prompt in controller.positive_prompts])
    if float(sampling.sigmas[0]) <= controller.end_sigma and not (has_warned or sampling.is_continuation):
        notify_user(
            Message(
                "run_starts_after_end_percent",
                "The layout had no effect in this sampler: it starts after Layout Apply's `end_percent` of "
                "{end_percent:g}. Increase `end_percent` or `denoise`. In a second pass this is harmless.",
                end_percent=config.end_percent,
            )
        )
    return sampling.run_sampler_uncompiled()


def install_regional_attention(
    sampling: SamplingContext, get_config: Callable[[], RegionalAttentionConfig], *, requires_positive_layout: bool
) -> tuple[RegionalAttentionController, SamplingContext]:
    """Return the run's controller, and a context whose model options call it.

    Raises `GuidanceSkipped` if there is nothing to mask, so that the caller can run the sampler unchanged.
    """
    layout_conds = [
        _LayoutCond(cond, conditioning, is_negative)
        for is_negative in (False, True)
        for cond in sampling.iter_conds(negative=is_negative)
        if (conditioning := get_layout_conditioning(cond))
    ]
    _validate_layout_conds(sampling, layout_conds, requires_positive_layout)
    _warn_if_negative_unused(sampling, layout_conds)

    backbone, prompts = create_backbone(sampling.guider.model_patcher), []
    for cond, conditioning, is_negative in layout_conds:
        if not conditioning.regions:
            continue
        if (crop_box := infer_crop_box(cond, sampling)) is None:
            raise GuidanceSkipped(UNKNOWN_CROP)
        if get_config().mask_phrases:
            conditioning = apply_plural_expansion(cond, conditioning, sampling)
        prompts.append(
            create_regional_prompt(
                cond,
                conditioning,
                crop_box,
                sampling,
                is_negative=is_negative,
                has_prompt_per_region=backbone.mask_policy is not None,
            )
        )
    reject_seamless_tiling(sampling)
    reject_view_grid(sampling, "Layout Apply")
    if not backbone.should_batch_prompts(sampling.model_options["transformer_options"]):
        for prompt in prompts:
            disable_batching(prompt.cond)
    controller = RegionalAttentionController(backbone, sampling.model_sampling, get_config, prompts)
    # In a crop or a second pass, the input latent already determines the objects.
    if sampling.starts_from_noise and all(prompt.crop_box == FULL_IMAGE for prompt in prompts):
        regions = [region for prompt in controller.positive_prompts for region in prompt.layout]
        warn_if_boxes_too_small(sampling, backbone, regions, is_gradient_only=not get_config().mask_phrases)
    model_options = add_apply_model_wrapper(track_batch_segments(sampling), keys.REGIONAL_ATTENTION, controller)
    return controller, sampling.replace_model_options(model_options)


def _validate_layout_conds(
    sampling: SamplingContext, layout_conds: Sequence[_LayoutCond], requires_positive_layout: bool
) -> None:
    if all(entry.is_negative for entry in layout_conds):
        if not layout_conds and any(keys.MASKED_CONDITIONING in cond for cond in sampling.iter_conds()):
            raise GuidanceSkipped(
                Message(
                    "masked_conditioning_not_guided",
                    "`positive` comes from Layout to Conditioning, which already masks each region. Remove Layout "
                    "Apply or BoxDiff, which have no effect on it, from this sampler's `model`.",
                )
            )
        cause = LAYOUT_ON_NEGATIVE if layout_conds else LAYOUT_MISSING
        if layout_conds and not requires_positive_layout:
            notify_user(cause)
        elif sampling.starts_from_noise:
            raise LayoutError.from_message(cause)
        else:  # a detailer often has a prompt without a layout
            raise GuidanceSkipped(
                Message(
                    "second_pass_without_layout",
                    "The layout had no effect in this sampler. {cause} In a second pass this is harmless.",
                    cause=cause,
                )
            )
    if not any(entry.conditioning.regions for entry in layout_conds):
        raise GuidanceSkipped(
            Message(
                "no_enabled_regions",
                "The layout had no effect in this sampler: it has no region with a `strength` above 0. "
                "Draw a region, or increase a region's `strength`.",
            )
        )


def _warn_if_negative_unused(sampling: SamplingContext, layout_conds: Sequence[_LayoutCond]) -> None:
    if getattr(sampling.guider, "cfg", None) != 1 or sampling.model_options.get("disable_cfg1_optimization"):
        return
    positive_ids = {id(entry.conditioning) for entry in layout_conds if not entry.is_negative}
    if any(entry.conditioning.regions and id(entry.conditioning) not in positive_ids for entry in layout_conds):
        notify_user(
            Message(
                "negative_layout_unused",
                "The layout on `negative` had no effect, because `cfg` is 1 and ComfyUI skips the negative prompt. "
                "Increase `cfg`, or remove that layout.",
            )
        )
