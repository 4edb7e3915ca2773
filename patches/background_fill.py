"""Starts an edit's inpainted background from its surroundings, by replacing the early denoised predictions there.

At high noise the model cannot resolve the unmasked image, so it would choose another horizon or draw an object.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..layout.geometry.region_masks import dilate_thin_shapes, rasterize_region_masks
from ..layout.geometry.scenery import is_scenery
from ..layout.geometry.size import Size
from ..layout.regions import Bitmap
from .comfyui import keys
from .comfyui.crop_detection import infer_crop_box
from .comfyui.sampling_context import SamplingContext
from .comfyui.sigmas import percent_to_sigma_threshold

FILL_END_PERCENT = 0.5
SAMPLE_COUNT = 25
"""A position is filled with the median of this many, so that an adjacent object does not extend into the fill."""


def sample_with_background_fill(sampling: SamplingContext) -> Tensor:
    """Run the sampler, with the fill if it inpaints and a positive cond has a source layout."""
    cond = next((cond for cond in sampling.iter_conds() if {keys.LAYOUT, keys.SOURCE_LAYOUT} <= cond.keys()), None)
    crop_box = cond and infer_crop_box(cond, sampling)
    if not (cond and crop_box) or sampling.noise_mask is None or sampling.latent is None:
        return sampling.run_sampler()
    size = Size(*sampling.noise.shape[-2:])
    shapes = [
        entry.image.silhouette if entry.image else dilate_thin_shapes([entry.region.shape], size, crop_box)[0]
        for entry in cond[keys.LAYOUT].regions
        if entry.region not in cond[keys.SOURCE_LAYOUT] or not is_scenery(entry.region.shape)
    ]
    is_background = ~rasterize_region_masks(shapes, [None] * len(shapes), size, crop_box).any(0)
    is_inpainted = sampling.noise_mask.flatten(0, -3).any(0).cpu().numpy()
    is_source, is_filled = is_background & ~is_inpainted, is_background & is_inpainted
    if np.count_nonzero(is_source) < SAMPLE_COUNT:
        return sampling.run_sampler()
    fill = _fill_from_rows(sampling.latent, is_source, is_filled)
    end_sigma = percent_to_sigma_threshold(sampling.model_sampling, FILL_END_PERCENT)
    end_sigmas = torch.from_numpy(np.where(is_filled, end_sigma, np.inf)).to(fill)

    def replace_background(args: Mapping[str, Any]) -> Tensor:
        denoised: Tensor = args["denoised"]
        return torch.where(args["sigma"][0] > end_sigmas, fill, denoised) if denoised.shape == fill.shape else denoised

    functions = [*sampling.model_options.get("sampler_post_cfg_function", ()), replace_background]
    return sampling.replace_model_options(
        {**sampling.model_options, "sampler_post_cfg_function": functions}
    ).run_sampler()


def _fill_from_rows(latent: Tensor, is_source: Bitmap, is_filled: Bitmap) -> Tensor:
    """Return `latent` with each filled position taken from the nearest sources in its row, since scenery is layered."""
    rows, columns = np.nonzero(is_source)
    fill, sources = latent.clone(), latent[..., torch.from_numpy(is_source)]
    for row in np.flatnonzero(is_filled.any(1)).tolist():
        row_distances, filled_columns = abs(rows - row), np.flatnonzero(is_filled[row])
        candidates = np.flatnonzero(row_distances <= np.partition(row_distances, SAMPLE_COUNT - 1)[SAMPLE_COUNT - 1])
        distances = row_distances[candidates] * is_source.shape[1] + abs(columns[candidates] - filled_columns[:, None])
        neighbors = torch.from_numpy(candidates[distances.argsort()[:, :SAMPLE_COUNT]])
        fill[..., row, torch.from_numpy(filled_columns)] = sources[..., neighbors].median(-1).values
    return fill
