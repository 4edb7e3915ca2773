"""Infers which part of the full image a run samples.

Upscalers and detailers do not report their crop, but they crop a conditioning's `mask` to match. So the conditioning
carries a coordinate grid as its `mask`. The grid is detached before ComfyUI can apply it as a mask.
"""

import math
import statistics

import torch
from torch import Tensor

from ...layout.geometry.region_masks import FULL_IMAGE
from ...layout.regions import Box
from . import keys
from .monkeypatches import PREPARE_MODEL_PATCHER, has_post_hook
from .sampling_context import Cond, SamplingContext

GRID_SIDE = 512
COORDINATE_TOLERANCE = 0.01
"""An edge within this distance of the image's is the image's."""

_X_COORDINATES = ((torch.arange(GRID_SIDE) + 0.5) / GRID_SIDE).expand(GRID_SIDE, GRID_SIDE)
COORDINATE_GRID = torch.stack([torch.ones(GRID_SIDE, GRID_SIDE), _X_COORDINATES, _X_COORDINATES.T])
"""(3, height, width): ones, x and y. The first plane masks nothing, in case another pack reads it."""


def attach_coordinate_grid(extras: Cond) -> Cond:
    """Attach the grid only if the hook that detaches it is installed. ComfyUI would otherwise apply it as a mask."""
    if "mask" in extras or not has_post_hook(PREPARE_MODEL_PATCHER):
        return extras
    return {**extras, "mask": COORDINATE_GRID, keys.COORDINATE_GRID: None}


def detach_coordinate_grid(cond: Cond) -> None:
    """Move the grid out of `cond["mask"]`, unless a real mask has replaced it."""
    mask = cond.get("mask")
    if keys.COORDINATE_GRID not in cond or mask is None or "mask_strength" in cond:
        return
    if len(mask) == 3 and mask[0].eq(1).all():
        cond[keys.COORDINATE_GRID] = cond.pop("mask")


def infer_crop_box(cond: Cond, sampling: SamplingContext) -> Box | None:
    """Return the latent's normalized box in the full image, or None if it may be a crop at an unknown offset."""
    if cond.get(keys.COORDINATE_GRID) is None:
        return None if sampling.is_img2img else FULL_IMAGE
    return read_crop_box(cond, sampling.noise)


def read_crop_box(cond: Cond, latent: Tensor) -> Box | None:
    """Return the box that the cond's coordinate grid gives, or None if it has no valid grid."""
    if (grid := cond.get(keys.COORDINATE_GRID)) is None or min(grid.shape) < 2:
        return None
    # An upscaler truncates the grid to 8 bits, which lowers it by half a level on average.
    is_quantized = torch.allclose(grid[1, 0] * 255, (grid[1, 0] * 255).round(), atol=1e-3)
    bias = 0.5 / 255 if is_quantized else 0.0
    x0, x1 = _get_coordinate_range(grid[1].mean(0) + bias)
    y0, y1 = _get_coordinate_range(grid[2].mean(1) + bias)
    if x1 <= x0 or y1 <= y0:
        return None
    crop_box = Box(x0, y0, x1, y1)
    is_slice = grid.untyped_storage().nbytes() > grid.nbytes
    return None if is_slice and not _is_crop_of_square_image(grid, crop_box, latent) else crop_box


def infer_positive_crop_box(sampling: SamplingContext) -> Box | None:
    """Return the first crop box that a positive cond gives, for a model patch that holds the layout itself."""
    return next(filter(None, (infer_crop_box(cond, sampling) for cond in sampling.iter_conds())), None)


def _get_coordinate_range(centers: Tensor) -> tuple[float, float]:
    """Return the outer edges of evenly spaced pixel `centers`, snapped to 0 and 1. A fit averages out quantization."""
    step, first = statistics.linear_regression(range(len(centers)), centers.tolist())
    last, half_step = first + step * (len(centers) - 1), step / 2
    start = 0.0 if first < COORDINATE_TOLERANCE else first - half_step
    stop = 1.0 if last > 1 - COORDINATE_TOLERANCE else last + half_step
    return start, stop


def _is_crop_of_square_image(grid: Tensor, crop_box: Box, latent: Tensor) -> bool:
    """Impact Pack's detailer scales x by the image's height and y by its width, which is correct only for a square.

    For any other image, the cropped grid has another aspect ratio than the latent, or reaches the grid's far edge.
    """
    grid_height, grid_width = grid.shape[-2:]
    latent_height, latent_width = latent.shape[-2:]
    aspect_error = math.log(grid_height * latent_width / (grid_width * latent_height))
    rounding_error = sum(1 / side for side in (grid_height, grid_width, latent_height, latent_width))
    return abs(aspect_error) < rounding_error and max(crop_box.x1, crop_box.y1) < 1
