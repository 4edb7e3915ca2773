"""Fills the report of `fast` and `strict` with attention maps and losses from their denoising passes."""

from comfy.model_base import BaseModel
from torch import Tensor

from ...layout.geometry.region_masks import FULL_IMAGE
from ...layout.geometry.size import Size
from ..comfyui.forward_context import get_forward_context
from ..comfyui.sigmas import sigma_to_timestep
from ..comfyui.wrappers import ApplyModelFn, ModelCall
from .context import GuidanceContext
from .losses import compute_ratio_loss


def log_attention(context: GuidanceContext, model: BaseModel, call: ModelCall, apply_model: ApplyModelFn) -> Tensor:
    """Run the model, and record the maps and the ratio loss of a guided step. An `ApplyModelWrapper` with `context`."""
    sampling, forward_context = context.sampling, get_forward_context(call.options)
    timestep = sigma_to_timestep(sampling.model_sampling, float(call.sigma[0]))
    is_guided_step = context.config.is_guided(timestep) and timestep in sampling.timesteps
    # A copy of the model on another GPU does not have the modules in `context.layers`.
    is_primary_model = model is sampling.guider.inner_model
    if not is_guided_step or not is_primary_model or forward_context.is_gradient_pass:
        return apply_model(call)

    store = context.layers.coarse.create_store()
    denoised = store.capture_attention(call, apply_model)
    if store.is_empty:  # A caching node skipped this pass.
        return denoised

    losses = []
    for segment in forward_context.segments:
        for targets in context.targets:
            if segment.cond is targets.prompt.cond and segment.tile_box == targets.prompt.crop_box == FULL_IMAGE:
                maps = store.compute_phrase_maps(targets, segment.batch_slice)
                context.report.record_maps(targets, maps)
                masks = targets.get_region_masks(Size(*maps.shape[2:]))
                losses.append(compute_ratio_loss(maps, masks).sum(1).mean())
    if losses:
        context.report.losses.setdefault(sampling.timesteps.index(timestep), float(sum(losses)))
    return denoised
