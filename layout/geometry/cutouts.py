"""Cutouts: RGBA images with a position on the canvas, and their composite at any resolution."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..regions import Bitmap, Box, Region
from .region_masks import FULL_IMAGE, rasterize_region_masks
from .size import Size

SCALE_TOLERANCE = 0.01
"""A scale within this distance of 1 is a translation, and the difference is the rounding of the boxes."""


class Cutout(NamedTuple):
    image: Image.Image
    """RGBA, at the source's resolution."""
    bounds: tuple[float, float, float, float]
    """(x0, y0, x1, y1) in fractions of the canvas. Unlike a `Box`, it may extend beyond the canvas."""

    def render(self, size: Size, crop_box: Box = FULL_IMAGE) -> Image.Image:
        """Return the cutout on a transparent image of `size` that covers `crop_box` of the canvas."""
        extent = np.array([size.width, size.height])
        scale = extent / (crop_box.width, crop_box.height)
        start = np.round((np.array(self.bounds[:2]) - crop_box.corners[:2]) * scale).astype(int)
        sides = np.maximum(np.round(np.subtract(self.bounds[2:], self.bounds[:2]) * scale), 1).astype(int)
        visible = np.clip([start, start + sides], 0, extent)
        layer = Image.new("RGBA", (size.width, size.height))
        if (visible[1] > visible[0]).all():
            source_box = tuple(((visible - start) * self.image.size / sides).ravel())
            resized = self.image.resize(tuple(visible[1] - visible[0]), Image.Resampling.LANCZOS, source_box)
            layer.paste(resized, tuple(visible[0]))
        return layer


def fit_cutout(image: Image.Image, source_box: Box, target_box: Box, canvas: Size, stride: int = 1) -> Cutout:
    """Return RGBA `image` under the largest uniform scale that fits its `source_box` in `target_box`, centered.

    A translation is rounded to a multiple of `stride` pixels, because a VAE is not equivariant to a smaller shift.
    """
    source = np.reshape(source_box.corners, (2, 2)) * image.size
    target = np.reshape(target_box.corners, (2, 2)) * (canvas.width, canvas.height)
    scale = ((target[1] - target[0]) / (source[1] - source[0])).min()
    if abs(scale - 1) < SCALE_TOLERANCE:
        scale, offset = 1, np.round((target.mean(0) - source.mean(0)) / stride) * stride
    else:
        offset = target.mean(0) - scale * source.mean(0)
    pixel_bounds = image.getbbox() or (0, 0, *image.size)
    x0, y0, x1, y1 = ((np.reshape(pixel_bounds, (2, 2)) * scale + offset) / (canvas.width, canvas.height)).flat
    return Cutout(image.crop(pixel_bounds), (x0, y0, x1, y1))


class Composite(NamedTuple):
    image: Image.Image
    """RGBA."""
    top_indices: NDArray[np.int16]
    """(height, width): the index in `layers` of the frontmost cutout at each pixel, or -1."""
    is_occluded: Bitmap
    """(height, width): true where an occluder hides a cutout."""


def composite_cutouts(
    layers: Sequence[tuple[Region, Cutout]], occluders: Sequence[Region], size: Size, crop_box: Box = FULL_IMAGE
) -> Composite:
    """Draw each region's cutout, except inside the `occluders` that have a lower depth.

    A cutout without a depth is behind those that have one. At equal depths, the smaller cutout is in front.
    """

    def get_sort_key(index: int) -> tuple[float, float]:
        region, cutout = layers[index]
        x0, y0, x1, y1 = cutout.bounds
        return np.inf if region.depth is None else region.depth, (x1 - x0) * (y1 - y0)

    occluder_depths = np.full(size, np.inf)
    for occluder in occluders:
        if occluder.depth is not None:
            (mask,) = rasterize_region_masks([occluder.shape], [None], size, crop_box)
            np.minimum(occluder_depths, occluder.depth, out=occluder_depths, where=mask)
    image, top_indices = Image.new("RGBA", (size.width, size.height)), np.full(size, -1, np.int16)
    is_occluded = np.zeros(size, np.bool_)
    for index in sorted(range(len(layers)), key=get_sort_key, reverse=True):
        region, cutout = layers[index]
        layer = cutout.render(size, crop_box)
        if region.depth is not None:
            is_hidden = (occluder_depths < region.depth) & (np.asarray(layer.getchannel("A")) > 0)
            layer.paste(0, mask=Image.fromarray(is_hidden))
            is_occluded |= is_hidden
        image.alpha_composite(layer)
        top_indices[np.asarray(layer.getchannel("A")) > 0] = index
    return Composite(image, top_indices, is_occluded)
