"""Patches a model with a LayoutDiffuse adapter and a layout, for any sampler node."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...layout.errors import LayoutError, error_context, format_region_label
from ...layout.evaluation.skipped_regions import exclude_skipped_regions
from ...layout.geometry.region_masks import FULL_IMAGE, compose_crop_boxes, validate_region_visibility
from ...layout.messages import Message
from ...layout.prompt.class_matching import ClassMatcher
from ...layout.regions import Box, Layout
from ..comfyui import keys
from ..comfyui.batch_metadata import track_batch_segments
from ..comfyui.crop_detection import infer_positive_crop_box
from ..comfyui.forward_context import get_forward_context
from ..comfyui.notifications import notify_user
from ..comfyui.sampling_context import SamplingContext, create_sampler_wrapper
from ..comfyui.wrappers import ApplyModelFn, ModelCall, Options, add_apply_model_wrapper
from ..diagnostics import UNKNOWN_CROP
from ..models.registry import require_unet
from ..models.unet.hooks import add_unet_input_transform
from ..models.unet.introspection import SpatialTransformerInfo, list_spatial_transformers
from .adapter import Adapter, Weights
from .instance_masks import Instance
from .unet_hooks import InstanceMaskCache, add_adapter_hooks


def layout_to_instances(layout: Layout, class_names: Sequence[str], skip: Sequence[str] = ()) -> list[Instance]:
    """Return one instance per enabled region whose phrase is not in `skip`, with the phrase mapped to a class id."""
    validate_region_visibility(layout)
    find_class_id = cache(partial(_find_class_id, ClassMatcher(class_names)))
    instances = []
    for index, region in exclude_skipped_regions(layout, skip).items():
        with error_context(format_region_label(index, region.phrase)):
            instances.append(Instance(find_class_id(region.phrase), region.shape, region.strength, region.depth))
    return instances


def _find_class_id(matcher: ClassMatcher, phrase: str) -> int:
    try:
        return matcher.find_class_id(phrase)
    except LayoutError as error:
        if error.code != "unknown_class":
            raise
        raise LayoutError(
            "adapter_class_unknown",
            "{cause} Alternatively, add the phrase to `skip` and use Layout Apply for that region.",
            cause=error.message,
        ) from None


def apply_adapter(
    model: ModelPatcher,
    adapter: Adapter,
    instances: Sequence[Instance],
    strength: float = 1,
    start_percent: float = 0,
    end_percent: float = 1,
) -> ModelPatcher:
    require_unet(model, "LayoutDiffuse")
    transformers = list_spatial_transformers(model)
    adapter.validate_compatibility(model, transformers)
    model = model.clone()
    if not strength:
        return model
    if model.get_additional_models_with_key(keys.LAYOUTDIFFUSE):
        raise LayoutError(
            "adapter_already_applied",
            "`model` already has a LayoutDiffuse adapter. Put all regions in one layout and apply it once.",
        )
    if start_percent >= end_percent:
        raise LayoutError(
            "empty_percent_range",
            "`start_percent` ({start_percent}) must be below `end_percent` ({end_percent}), or the adapter never runs.",
            start_percent=start_percent,
            end_percent=end_percent,
        )
    patch = _AdapterPatch(adapter, transformers, instances, strength, start_percent, end_percent)
    _replace_projections(model, adapter.projections)
    model.set_additional_models(keys.LAYOUTDIFFUSE, [adapter.patcher])
    model.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, keys.LAYOUTDIFFUSE, create_sampler_wrapper(patch.run_sampler))
    return model


@dataclass(frozen=True)
class _AdapterPatch:
    adapter: Adapter
    transformers: list[SpatialTransformerInfo]
    instances: Sequence[Instance]
    strength: float
    start_percent: float
    end_percent: float

    def run_sampler(self, sampling: SamplingContext) -> Tensor:
        crop_box = infer_positive_crop_box(sampling)
        min_sigma = sampling.model_sampling.percent_to_sigma(self.end_percent)
        max_sigma = sampling.model_sampling.percent_to_sigma(self.start_percent)
        is_always_active = self.start_percent <= 0 and self.end_percent >= 1  # saves a synchronization per pass
        has_active_step = any(min_sigma <= sigma <= max_sigma for sigma in sampling.sigmas[:-1])
        self._warn_if_inactive(crop_box, has_active_step or sampling.is_continuation)
        positive_cond_ids = {id(cond) for cond in sampling.iter_conds()}
        get_mask_cache = cache(self._create_mask_cache)

        def run_adapter(model: BaseModel, call: ModelCall, apply_model: ApplyModelFn) -> Tensor:
            if not crop_box or not (is_always_active or min_sigma <= float(call.sigma[0]) <= max_sigma):
                return apply_model(call)
            segment_masks = []
            for batch_slice, cond, tile_box, _ in get_forward_context(call.options).segments:
                box = compose_crop_boxes(crop_box, tile_box) if tile_box and id(cond) in positive_cond_ids else None
                segment_masks.append((batch_slice, get_mask_cache(box)))
            return apply_model(self._insert_adapter(model, call, segment_masks))

        model_options = add_apply_model_wrapper(track_batch_segments(sampling), keys.LAYOUTDIFFUSE, run_adapter)
        return sampling.replace_model_options(model_options).run_sampler_uncompiled()

    def _warn_if_inactive(self, crop_box: Box | None, has_active_step: bool) -> None:
        if crop_box is None:
            notify_user(UNKNOWN_CROP)
        elif not self.instances:
            notify_user(
                Message(
                    "adapter_without_regions",
                    "The layout had no effect in this sampler: LayoutDiffuse Apply has no regions. "
                    "Draw a region, or remove a phrase from `skip`.",
                )
            )
        elif not has_active_step:
            notify_user(
                Message(
                    "adapter_without_steps",
                    "The layout had no effect in this sampler: it has no step between LayoutDiffuse Apply's "
                    "`start_percent` ({start_percent:g}) and `end_percent` ({end_percent:g}). Widen that range.",
                    start_percent=self.start_percent,
                    end_percent=self.end_percent,
                )
            )

    def _create_mask_cache(self, box: Box | None) -> InstanceMaskCache:
        """Return the masks for `box` of the full image. None selects the empty layout, for negative conds."""
        return InstanceMaskCache(
            self.instances if box else (), len(self.adapter.class_names), self.adapter.config, box or FULL_IMAGE
        )

    def _insert_adapter(
        self, model: BaseModel, call: ModelCall, segment_masks: list[tuple[slice, InstanceMaskCache]]
    ) -> ModelCall:
        # With several GPUs, each copy of the model has its own copy of the adapter.
        copies = (
            model.current_patcher.get_additional_models_with_key(keys.LAYOUTDIFFUSE) if model.current_patcher else []
        )
        network = (copies or [self.adapter.patcher])[0].model

        def add_hooks(context: Tensor, options: Options) -> tuple[Tensor, Options]:
            return context, add_adapter_hooks(options, network, self.transformers, segment_masks, self.strength)

        return add_unet_input_transform(call, keys.LAYOUTDIFFUSE, add_hooks)


def _replace_projections(model: ModelPatcher, projections: Weights) -> None:
    patches = {}
    for key, weight in projections.items():
        shape = model.get_model_object(f"diffusion_model.{key}").shape
        patches[f"diffusion_model.{key}"] = ("set", (weight.reshape(shape),))
    for key in model.add_patches(patches) if patches else ():
        # Move the replacement first, so that a LoRA that was loaded earlier still adds to it.
        model.patches[key].insert(0, model.patches[key].pop())
