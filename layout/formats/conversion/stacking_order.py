"""Converts between regions' depths and a list order from back to front."""

from dataclasses import replace

import numpy as np

from ...geometry.rasterization import get_bounding_box, rasterize_shape
from ...messages import Message
from ...regions import Layout, Region, get_enabled_regions

RASTER_SIDE = 200
MIN_VISIBLE_FRACTION = 0.5
OVERLAP_TOLERANCE = 1 / 250
"""As a fraction of a side. MOSS-Image rounds boxes outward, so adjacent ones may share a row of pixels."""


def sort_back_to_front(layout: Layout) -> list[Region]:
    """Return the enabled regions. Those with a depth are sorted among themselves, and the others keep their indices."""
    regions = get_enabled_regions(layout)
    stacked = [region for region in regions if region.depth is not None]
    sorted_regions = iter(sorted(stacked, key=lambda region: -(region.depth or 0)))
    return [region if region.depth is None else next(sorted_regions) for region in regions]


def assign_depths(layout: Layout) -> tuple[Layout, list[Message]]:
    """Return `layout` with depths that put each region in front of the earlier ones, and any warning.

    It is unchanged if it has depths, if no regions overlap, or if a region would be mostly occluded. Authors often
    list a part, such as a hat, before its object, and such a list is not in stacking order.
    """
    if any(region.depth is not None for region in layout) or not _has_overlap(layout):
        return layout, []
    covered = np.zeros((RASTER_SIDE, RASTER_SIDE), np.bool_)
    for region in reversed(layout.regions):
        bitmap = rasterize_shape(region.shape, RASTER_SIDE, RASTER_SIDE)
        visible_fraction = np.count_nonzero(bitmap & ~covered) / np.count_nonzero(bitmap)
        if visible_fraction < MIN_VISIBLE_FRACTION:
            warning = Message(
                "stacking_order_ignored",
                "No depths were set, because later elements would cover most of {phrase!r}. "
                "To get depths, list the elements from back to front.",
                phrase=region.phrase,
            )
            return layout, [warning]
        covered |= bitmap
    regions = (replace(region, depth=float(len(layout) - index)) for index, region in enumerate(layout))
    return replace(layout, regions=tuple(regions)), []


def _has_overlap(layout: Layout) -> bool:
    """Return whether two bounding boxes overlap on both axes by `OVERLAP_TOLERANCE`, or by half of the smaller one."""
    boxes = [get_bounding_box(region.shape, RASTER_SIDE, RASTER_SIDE).corners for region in layout]
    starts, ends = np.hsplit(np.reshape(boxes, (-1, 4)), 2)
    overlaps = np.minimum(ends[:, None], ends) - np.maximum(starts[:, None], starts)
    tolerances = np.minimum((ends - starts) / 2, OVERLAP_TOLERANCE)
    is_overlapping = (overlaps > np.minimum(tolerances[:, None], tolerances)).all(axis=-1)
    return bool(np.triu(is_overlapping, 1).any())
