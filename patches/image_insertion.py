"""Holds the regions' cutouts during sampling, by compositing their latent over each denoised prediction.

The cutouts are encoded for each run, at that run's resolution and crop, before the diffusion model is loaded.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage
from torch import Tensor

from ..layout.errors import LayoutError
from ..layout.geometry.cutouts import composite_cutouts
from ..layout.geometry.region_masks import FULL_IMAGE, rasterize_region_masks
from ..layout.geometry.size import Size
from ..layout.messages import Message, format_list
from ..layout.region_images import has_same_aspect_ratio
from ..layout.regions import Bitmap, Box, Region
from .comfyui import keys
from .comfyui.crop_detection import infer_crop_box, read_crop_box
from .comfyui.memory import CondGroups
from .comfyui.notifications import notify_user
from .comfyui.run_wrappers import insert_wrapper
from .comfyui.sampling_context import Cond, SamplingContext, create_sampler_wrapper
from .comfyui.sigmas import percent_to_sigma_threshold
from .comfyui.wrappers import Options
from .conditioning.layout_conditioning import RegionImage, get_layout_conditioning

MIN_COVERAGE = 0.05
"""A latent position of which the cutouts cover less is background, and one that lacks less is opaque."""
EDGE_END_PERCENT = 0.8
"""Partly covered positions are released here at the latest. A blend of two latents does not decode to a sharp edge."""
GUARD_WIDTH = 3
"""In latent positions. This band around a cutout takes the prediction of the nearest position beyond it, because at
high noise the model would extend the object past its silhouette."""
GUARD_END_PERCENT = 0.7

type RegionImages = dict[Region, RegionImage]


class _EncodedImages(NamedTuple):
    latent: Tensor
    """The VAE's output, with a batch size of 1."""
    coverage: NDArray[np.float32]
    """(height, width), from 0 to 1."""
    image_indices: NDArray[np.int16]
    """(height, width): an index into the run's `RegionImages`, or -1 in the background."""
    is_occluded: Bitmap
    """(height, width): true where a region without an image is in front of a cutout."""


def install_image_insertion(cond_groups: CondGroups, model_options: Options) -> None:
    """Change `model_options`, the guider's copy for this run, if a positive cond has a region with an image."""
    positive = [cond for name, group in cond_groups.items() if "negative" not in name for cond in group]
    negative = [cond for name, group in cond_groups.items() if "negative" in name for cond in group]
    images = _collect_images(positive)
    if unused_regions := [region for region in _collect_images(negative) if region not in images]:
        notify_user(
            Message(
                "region_image_on_negative",
                "The images of {phrases} had no effect in this sampler. Connect Region Image to `positive`.",
                phrases=format_list(region.phrase for region in unused_regions),
            )
        )
    if images:
        insert_wrapper(
            model_options, WrappersMP.OUTER_SAMPLE, keys.REGION_IMAGE, partial(_encode_and_sample, positive, images)
        )


def _collect_images(conds: Sequence[Cond]) -> RegionImages:
    return {
        entry.region: entry.image
        for cond in conds
        if keys.LAYOUT in cond
        for entry in cond[keys.LAYOUT].regions
        if entry.image and get_layout_conditioning(cond)
    }


def _encode_and_sample(
    conds: Sequence[Cond], images: RegionImages, executor: WrapperExecutor, noise: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    regions = dict.fromkeys(region for cond in conds if keys.LAYOUT in cond for region in cond[keys.LAYOUT].layout)
    other_regions = [region for region in regions if region not in images]
    cond = next(cond for cond in conds if _collect_images([cond]))
    encoded = _encode_images(images, other_regions, noise.shape, read_crop_box(cond, noise) or FULL_IMAGE)
    wrapper = create_sampler_wrapper(partial(_run_sampler, cond, images, other_regions, encoded))
    insert_wrapper(executor.class_obj.model_options, WrappersMP.SAMPLER_SAMPLE, keys.REGION_IMAGE, wrapper)
    return executor(noise, *args, **kwargs)


def _encode_images(
    images: RegionImages, occluders: Sequence[Region], latent_shape: Sequence[int], crop_box: Box
) -> _EncodedImages:
    vae = next(iter(images.values())).vae
    if len(latent_shape) < 4 or vae.latent_channels != latent_shape[1]:
        raise LayoutError(
            "region_image_latent_mismatch",
            "Region Image's `vae` has {channel_count} latent channels, but this sampler's latent has the shape "
            "{shape}. Connect the VAE of this model, and use a model that generates no audio.",
            channel_count=vae.latent_channels,
            shape=tuple(latent_shape),
        )
    stride, (height, width) = vae.spacial_compression_encode(), latent_shape[-2:]
    layers = [(region, image.cutout) for region, image in images.items()]
    composite = composite_cutouts(layers, occluders, Size(height * stride, width * stride), crop_box)
    mean_colors = np.asarray(composite.image.reduce(stride))
    coverage = mean_colors[..., 3].astype(np.float32) / 255
    is_covered = coverage >= MIN_COVERAGE
    # The cutouts' colors are extended outward, because the VAE would encode any other fill into their edges.
    fill = Image.fromarray(mean_colors[..., :3].reshape(-1, 3)[_find_nearest_indices(is_covered)])
    pixels = fill.resize(composite.image.size, Image.Resampling.NEAREST)
    pixels.paste(composite.image, mask=composite.image)
    image_indices = composite.top_indices.reshape(height, stride, width, stride).max((1, 3))
    is_occluded = composite.is_occluded.reshape(height, stride, width, stride).any((1, 3))
    latent = vae.encode(torch.from_numpy(np.array(pixels))[None] / 255)
    return _EncodedImages(latent, coverage, np.where(is_covered, image_indices, -1), np.asarray(is_occluded))


def _find_nearest_indices(mask: Bitmap) -> NDArray[np.intp]:
    """Return, for each position, the flat index of the nearest position that is set in `mask`."""
    indices = ndimage.distance_transform_edt(~mask, return_distances=False, return_indices=True)
    return np.asarray(np.ravel_multi_index(tuple(indices), mask.shape, mode="clip"))


def _run_sampler(
    cond: Cond,
    images: RegionImages,
    other_regions: Sequence[Region],
    encoded: _EncodedImages,
    sampling: SamplingContext,
) -> Tensor:
    if (crop_box := infer_crop_box(cond, sampling)) is None:
        notify_user(
            Message(
                "region_image_unknown_crop",
                "The regions' images had no effect in this sampler: its input image may be a crop, and the crop's "
                "offset is unknown. For a full image, remove Set Mask from `positive`, or increase `denoise`.",
            )
        )
        return sampling.run_sampler()
    if crop_box == FULL_IMAGE:
        _validate_aspect_ratio(images, sampling)
        _warn_if_images_hidden(images, encoded.image_indices, sampling.noise_mask)
        _warn_if_regions_covered(other_regions, encoded.image_indices >= 0)
    _warn_if_run_starts_late(images, sampling)
    insert_wrapper(
        sampling.guider.model_options,
        WrappersMP.PREDICT_NOISE,
        keys.REGION_IMAGE,
        _PredictionCompositor(images, encoded, sampling),
    )
    return sampling.run_sampler()


class _PredictionCompositor:
    """A PREDICT_NOISE wrapper. A post-CFG function would not do, because some guiders never call one."""

    def __init__(self, images: RegionImages, encoded: _EncodedImages, sampling: SamplingContext) -> None:
        noise, is_covered = sampling.noise, encoded.image_indices >= 0
        is_opaque = encoded.coverage > 1 - MIN_COVERAGE
        # In img2img, the input image already determines the surroundings.
        is_held = ndimage.distance_transform_edt(~is_covered) <= (0 if sampling.is_img2img else GUARD_WIDTH)
        is_held = is_covered | (is_held & ~encoded.is_occluded & is_covered.any())
        to_sigma = partial(percent_to_sigma_threshold, sampling.model_sampling)
        image_end_sigmas = np.array([to_sigma(image.end_percent) for image in images.values()])
        end_sigmas = np.maximum(
            image_end_sigmas[encoded.image_indices.flat[_find_nearest_indices(is_covered)]],
            np.select(
                [is_opaque, is_covered, is_held], [0, to_sigma(EDGE_END_PERCENT), to_sigma(GUARD_END_PERCENT)], np.inf
            ),
        )
        self._end_sigmas = torch.from_numpy(end_sigmas).to(noise)
        self._alpha = torch.from_numpy(np.select([is_opaque, is_covered], [1, encoded.coverage], 0)).to(noise)
        # A 5-D latent's single frame broadcasts over the frames of a video.
        self._latent = sampling.guider.inner_model.process_latent_in(encoded.latent.to(noise))
        self._background_indices = torch.from_numpy(_find_nearest_indices(~is_held)).to(noise.device)

    def __call__(self, executor: WrapperExecutor, x: Tensor, sigma: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        denoised = executor(x, sigma, *args, **kwargs)
        if denoised.shape[-2:] != self._alpha.shape:  # Some samplers add model calls on a resized latent.
            return denoised
        # A position's own prediction already contains the cutout, so blending with it would grow the cutout each step.
        background = denoised.flatten(-2)[..., self._background_indices].to(self._latent)
        return torch.where(sigma[0] > self._end_sigmas, torch.lerp(background, self._latent, self._alpha), denoised)


def _validate_aspect_ratio(images: RegionImages, sampling: SamplingContext) -> None:
    """In a second pass, a cutout is stretched as the input image was."""
    for image in images.values():
        size = Size(*(side * image.vae.spacial_compression_encode() for side in sampling.noise.shape[-2:]))
        if sampling.starts_from_noise and not has_same_aspect_ratio(image.canvas, size):
            raise LayoutError(
                "region_image_canvas_mismatch",
                "Region Image's `width` and `height` are {width} x {height}, but this sampler's image is "
                "{image_width} x {image_height} px, which would stretch the cutout. Set them to the image's size.",
                width=image.canvas.width,
                height=image.canvas.height,
                image_width=size.width,
                image_height=size.height,
            )


def _warn_if_images_hidden(images: RegionImages, image_indices: NDArray[np.int16], noise_mask: Tensor | None) -> None:
    if noise_mask is not None:
        image_indices = image_indices[noise_mask.flatten(0, -3).any(0).cpu().numpy()]
    visible_indices = set(np.unique(image_indices))
    if phrases := [region.phrase for index, region in enumerate(images) if index not in visible_indices]:
        notify_user(
            Message(
                "region_image_hidden",
                "The images of {phrases} had no effect in this sampler: each is occluded, outside the inpainting mask "
                "or too small. Lower its region's `depth`, extend the mask, or enlarge the region.",
                phrases=format_list(phrases),
            )
        )


def _warn_if_regions_covered(regions: Sequence[Region], is_covered: Bitmap) -> None:
    masks = rasterize_region_masks([region.shape for region in regions], [None] * len(regions), Size(*is_covered.shape))
    if phrases := [region.phrase for region, mask in zip(regions, masks, strict=True) if is_covered[mask].all()]:
        notify_user(
            Message(
                "region_covered_by_image",
                "The regions {phrases} had no effect in this sampler, because another region's image covers them. "
                "Give each a lower `depth` than that region's.",
                phrases=format_list(phrases),
            )
        )


def _warn_if_run_starts_late(images: RegionImages, sampling: SamplingContext) -> None:
    for end_percent in sorted({image.end_percent for image in images.values()}):
        end_sigma = percent_to_sigma_threshold(sampling.model_sampling, end_percent)
        if sampling.sigmas[0] <= end_sigma and not sampling.is_continuation:
            notify_user(
                Message(
                    "run_starts_after_image_end_percent",
                    "A region's image had no effect in this sampler: it starts after Region Image's `end_percent` of "
                    "{end_percent:g}. Increase `end_percent` or `denoise`. In a second pass this is harmless.",
                    end_percent=end_percent,
                )
            )
