"""Finds the cond and the latent tile of each sample in a model's batch.

A sample's batch index identifies neither: dual CFG and SAG reorder the conds, and tiling nodes add samples. So each
cond carries its index as a model input, which ComfyUI batches with it. Set Area and tiling nodes do not report their
offsets, so a tile is located by the values at its first position, which are unique in a noisy latent.
"""

from dataclasses import replace
from functools import cache
from itertools import groupby

import comfy.conds
import torch
from comfy.model_base import BaseModel
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor

from ...layout.geometry.region_masks import FULL_IMAGE
from ...layout.messages import Message
from ...layout.regions import Box
from . import keys
from .forward_context import BatchSegment, get_forward_context, set_forward_context
from .notifications import notify_user
from .sampling_context import Cond, SamplingContext
from .wrappers import ApplyModelFn, ModelCall, Options, add_apply_model_wrapper, add_wrapper

UNKNOWN_TILE_OFFSET = Message(
    "unknown_tile_offset",
    "The layout had no effect on some tiles in this sampler, because their offsets in the latent are unknown. "
    "In Tiled Diffusion, set `method` to MultiDiffusion or Mixture of Diffusers. In Context Windows, set `dim` to 0.",
)


def track_batch_segments(sampling: SamplingContext) -> Options:
    """Return model options under which every forward context has `segments`.

    This adds an index to each of the run's conds, which ComfyUI copies for every run. A second call changes nothing.
    """
    conds = [cond for group in sampling.guider.conds.values() for cond in group]
    latent_size = sampling.noise.shape[-2:]
    if keys.COND_INDEX in conds[0]["model_conds"]:
        return dict(sampling.model_options)
    for index, cond in enumerate(conds):
        cond["model_conds"] = {**cond["model_conds"], keys.COND_INDEX: comfy.conds.CONDRegular(torch.tensor([index]))}
    notify_once = cache(notify_user)

    def record_full_latent(
        executor: WrapperExecutor,
        model: BaseModel,
        cond_groups: list[list[Cond]],
        x: Tensor,
        sigma: Tensor,
        model_options: Options,
    ) -> list[Tensor]:
        options = model_options["transformer_options"]
        context = replace(get_forward_context(options), full_latent=x if x.shape[-2:] == latent_size else None)
        options = set_forward_context(options, context)
        return executor(model, cond_groups, x, sigma, {**model_options, "transformer_options": options})

    def record_segments(_: BaseModel, call: ModelCall, apply_model: ApplyModelFn) -> Tensor:
        context, extras, batch_size = get_forward_context(call.options), dict(call.extras), len(call.x)
        extras.pop(keys.NO_BATCHING, None)
        index_tensor = extras.pop(keys.COND_INDEX, ())
        cond_indices = index_tensor.tolist() if len(index_tensor) == batch_size else [None] * batch_size
        is_full_size = call.x.shape[-2:] == latent_size
        tile_boxes = (
            [FULL_IMAGE] * batch_size if is_full_size else [_locate_tile(tile, context.full_latent) for tile in call.x]
        )
        if None in tile_boxes:
            notify_once(UNKNOWN_TILE_OFFSET)
        segments, start = [], 0
        for (cond_index, tile_box), samples in groupby(zip(cond_indices, tile_boxes, strict=True)):
            stop = start + len(list(samples))
            segments.append(
                BatchSegment(slice(start, stop), None if cond_index is None else conds[cond_index], tile_box)
            )
            start = stop
        options = set_forward_context(call.options, replace(context, segments=segments))
        return apply_model(call._replace(options=options, extras=extras))

    model_options = add_apply_model_wrapper(sampling.model_options, keys.BATCH_SEGMENTS, record_segments)
    options = model_options["transformer_options"]
    options = add_wrapper(options, WrappersMP.CALC_COND_BATCH, keys.BATCH_SEGMENTS, record_full_latent)
    return {**model_options, "transformer_options": options}


def _locate_tile(tile: Tensor, full_latent: Tensor | None) -> Box | None:
    """Return the normalized box of one sample's `tile` in `full_latent`, or None unless exactly one offset matches."""
    if full_latent is None:
        return None
    is_equal = full_latent == tile[..., :1, :1].to(full_latent.device)
    offsets = is_equal.flatten(1, -3).all(1).any(0).nonzero().tolist()
    if len(offsets) != 1:
        return None
    top, left = offsets[0]
    height, width = full_latent.shape[-2:]
    right, bottom = left + tile.shape[-1], top + tile.shape[-2]
    if right > width or bottom > height:  # SpotDiffusion's tiles can wrap around the edge
        return None
    return Box(left / width, top / height, right / width, bottom / height)


def disable_batching(cond: Cond) -> None:
    """Give `cond` a unique constant. ComfyUI batches only conds whose constants are equal."""
    cond["model_conds"] = {**cond["model_conds"], keys.NO_BATCHING: comfy.conds.CONDConstant(id(cond))}
