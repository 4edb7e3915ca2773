"""Region masks on a model's grid of image tokens or latent positions, with occlusion by depth and cropping."""

from collections.abc import Callable, Sequence

import numpy as np

from ..errors import LayoutError, error_context, format_region_label
from ..regions import Bitmap, Box, Layout, Shape
from .rasterization import MAX_ASPECT_RATIO, dilate_thin_shape, rasterize_shape
from .size import Size

type Rasterizer = Callable[[Shape, int, int], Bitmap]
"""Takes a shape, a height and a width."""

FULL_IMAGE = Box(0, 0, 1, 1)
REFERENCE_SIDE = 512
"""The shorter side, in pixels, of the image on which thin shapes are dilated."""
MAX_FULL_IMAGE_SIDE = 1024
"""Limits the resolution at which the full image is rasterized for a small crop."""


def compose_crop_boxes(outer: Box, inner: Box) -> Box:
    """Return `inner`, which is relative to `outer`, in fractions of the full image."""
    x0, x1 = (min(outer.x0 + x * outer.width, 1) for x in (inner.x0, inner.x1))
    y0, y1 = (min(outer.y0 + y * outer.height, 1) for y in (inner.y0, inner.y1))
    return Box(x0, y0, x1, y1)


def dilate_thin_shapes(shapes: Sequence[Shape], size: Size, crop_box: Box = FULL_IMAGE) -> list[Shape]:
    """Return `dilate_thin_shape` of each shape, on an image whose `crop_box` has the aspect ratio of `size`."""
    crop_height, crop_width = size
    full_sides = crop_height / crop_box.height, crop_width / crop_box.width
    height, width = (round(REFERENCE_SIDE * min(side / min(full_sides), MAX_ASPECT_RATIO)) for side in full_sides)
    return [dilate_thin_shape(shape, height, width) for shape in shapes]


def rasterize_region_masks(
    shapes: Sequence[Shape],
    depths: Sequence[float | None],
    size: Size,
    crop_box: Box = FULL_IMAGE,
    rasterizer: Rasterizer = rasterize_shape,
) -> Bitmap:
    """Return the visible area of each shape as (regions, height, width), on a grid of `size` that covers `crop_box`.

    A mask is empty only if its region is outside `crop_box`.
    """
    height, width = size
    full_height = min(round(height / crop_box.height), max(height, MAX_FULL_IMAGE_SIDE))
    full_width = min(round(width / crop_box.width), max(width, MAX_FULL_IMAGE_SIDE))
    unoccluded = np.array([rasterizer(shape, full_height, full_width) for shape in shapes], np.bool_)
    unoccluded = unoccluded.reshape(-1, full_height, full_width)
    visible = _apply_occlusion(unoccluded, depths)
    # On a coarse grid, a region's visible area may be smaller than one position. It then keeps its full area.
    masks = np.where(visible.any((1, 2), keepdims=True), visible, unoccluded)
    rows = (crop_box.y0 + crop_box.height * (np.arange(height) + 0.5) / height) * full_height
    columns = (crop_box.x0 + crop_box.width * (np.arange(width) + 0.5) / width) * full_width
    return masks.take(rows.astype(int), axis=1).take(columns.astype(int), axis=2)


def _apply_occlusion(masks: Bitmap, depths: Sequence[float | None]) -> Bitmap:
    """Return `masks` without the pixels covered at a lower depth. Regions without a depth are not involved."""
    visible, covered = masks.copy(), np.zeros(masks.shape[1:], np.bool_)
    for depth in sorted({depth for depth in depths if depth is not None}):
        indices = [index for index, region_depth in enumerate(depths) if region_depth == depth]
        visible[indices] &= ~covered
        covered |= masks[indices].any(0)
    return visible


def validate_region_visibility(layout: Layout) -> None:
    """Raise `LayoutError` for the first enabled region that is fully occluded."""
    regions = {index: region for index, region in enumerate(layout) if region.strength and region.depth is not None}
    if not regions:
        return
    side = REFERENCE_SIDE // 2
    masks = np.array([rasterize_shape(region.shape, side, side) for region in regions.values()])
    visible_masks = _apply_occlusion(masks, [region.depth for region in regions.values()])
    for (index, region), visible in zip(regions.items(), visible_masks, strict=True):
        if not visible.any():
            with error_context(format_region_label(index, region.phrase)):
                raise LayoutError(
                    "region_fully_occluded",
                    "The region is fully occluded by regions with a `depth` below {depth:g}. "
                    "Lower its `depth`, move it, or set its `strength` to 0.",
                    depth=region.depth,
                )
