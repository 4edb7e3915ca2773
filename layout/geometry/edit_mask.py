"""The inpainting mask that changes an image from one layout to another (LayoutDiffuse, appendix B)."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from scipy import ndimage

from ..regions import Bitmap, Layout, Region, get_enabled_regions
from .rasterization import rasterize_guidance_area, resize_bitmap
from .region_masks import REFERENCE_SIDE, rasterize_region_masks
from .size import Size

type DepthsByRegion = dict[Region, list[float | None]]


def compute_edit_mask(before: Layout, after: Layout, size: Size, margin: int = 0) -> Bitmap:
    """Return a (height, width) mask of the differences between two layouts, dilated by `margin` pixels.

    It covers the old and new areas of each added, removed or modified region, and each overlap whose order changed.
    """
    height, width = size
    old_depths, new_depths = _group_depths_by_region(before), _group_depths_by_region(after)
    mask = _rasterize_occlusion_changes(old_depths, new_depths, height, width)
    for region in old_depths.keys() | new_depths.keys():
        if len(old_depths.get(region, ())) != len(new_depths.get(region, ())):
            mask |= rasterize_guidance_area(region.shape, height, width)
    return np.asarray(ndimage.maximum_filter(mask, 2 * margin + 1))


def _group_depths_by_region(layout: Layout) -> DepthsByRegion:
    """Return the depths of each enabled region. Keys have no depth, since a depth matters only relative to others."""
    depths: DepthsByRegion = defaultdict(list)
    for region in get_enabled_regions(layout):
        depths[replace(region, depth=None)].append(region.depth)
    return depths


def _rasterize_occlusion_changes(old: DepthsByRegion, new: DepthsByRegion, height: int, width: int) -> Bitmap:
    """Return the pixels at which a region that is in both layouts becomes visible or occluded."""
    shapes, old_depths, new_depths = [], [], []
    for region in old:
        for old_depth, new_depth in zip(old[region], new.get(region, ()), strict=False):
            shapes.append(region.shape)
            old_depths.append(old_depth)
            new_depths.append(new_depth)
    if old_depths == new_depths:
        return np.zeros((height, width), np.bool_)
    size = Size(min(height, REFERENCE_SIDE), min(width, REFERENCE_SIDE))
    old_masks = rasterize_region_masks(shapes, old_depths, size, rasterizer=rasterize_guidance_area)
    new_masks = rasterize_region_masks(shapes, new_depths, size, rasterizer=rasterize_guidance_area)
    return resize_bitmap(np.asarray((old_masks != new_masks).any(0)), height, width)
