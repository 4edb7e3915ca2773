"""Separates an object from its background by color, for an image that has a region but no mask."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import ConvexHull

from ..regions import Bitmap
from .rasterization import get_pixel_bounds

MARGIN_FRACTION = 0.15
"""How far an object may extend beyond its region, as a fraction of the region's shorter side."""
HISTOGRAM_BINS = 16
"""Per channel."""
MIN_DENSITY_RATIO = 2.5
"""An object's color is at least this many times more frequent in the region than in the band around it."""
MIN_OBJECT_FRACTION = 0.1
"""Of the region's area. A smaller result means that the object has the colors of its surroundings."""
MIN_SOLIDITY = 0.5
"""The result's area relative to its convex hull's. A lower value means that only fragments have distinct colors."""


def _grow_area(area: Bitmap, margin_count: int = 1) -> Bitmap:
    """Return `area` dilated by `margin_count` times the margin that `MARGIN_FRACTION` gives."""
    left, top, right, bottom = get_pixel_bounds(area)
    radius = margin_count * max(1, round(MARGIN_FRACTION * min(right - left, bottom - top)))
    return np.asarray(ndimage.maximum_filter(area, 2 * radius + 1))


def segment_object(pixels: NDArray[np.uint8], area: Bitmap, neighbor_areas: Iterable[Bitmap] = ()) -> Bitmap | None:
    """Return the object that `area` marks in (height, width, 3) `pixels`, or None if its colors are not distinct.

    No color is sampled in `neighbor_areas`, the other objects' regions, unless one is nested with `area`.
    """
    window_area = _grow_area(area, 2)
    left, top, right, bottom = get_pixel_bounds(window_area)
    window = np.s_[top:bottom, left:right]
    inside, search_area, is_sampled = area[window], _grow_area(area[window]), window_area[window].copy()
    neighbors = [neighbor for neighbor in neighbor_areas if neighbor[window].any()]
    for neighbor in neighbors:
        if 2 * np.count_nonzero(neighbor[window] & inside) < min(np.count_nonzero(neighbor), np.count_nonzero(inside)):
            is_sampled &= ~neighbor[window]
    band = is_sampled & ~search_area
    if not band.any():
        return None
    histogram_shape = (HISTOGRAM_BINS,) * 3
    bins = np.ravel_multi_index(tuple(np.moveaxis(pixels[window] // (256 // HISTOGRAM_BINS), -1, 0)), histogram_shape)

    def estimate_density(sample_mask: Bitmap) -> NDArray[np.float64]:
        counts = np.bincount(bins[sample_mask], minlength=HISTOGRAM_BINS**3) / max(int(sample_mask.sum()), 1)
        return np.asarray(ndimage.gaussian_filter(counts.reshape(histogram_shape), 0.6)).ravel()

    object_density = estimate_density(inside & is_sampled)
    is_object = (object_density > MIN_DENSITY_RATIO * estimate_density(band) + 1e-4)[bins]
    for neighbor in neighbors:  # Its object may extend into the search area, and be behind this one.
        is_neighbor_color = estimate_density(neighbor[window] & ~inside) > MIN_DENSITY_RATIO * object_density
        is_object &= ~(is_neighbor_color[bins] & (neighbor[window] | ~inside))
    # A majority filter removes isolated pixels and the thin strips along edges.
    votes = ndimage.uniform_filter(is_object.astype(np.float32), 2 * max(1, min(bins.shape) // 64) + 1)
    labels, _ = ndimage.label((votes > 0.5) & search_area)
    inside_counts = np.bincount(labels[inside & is_sampled], minlength=labels.max() + 1)
    inside_counts[0] = 0
    is_kept = inside_counts > MIN_OBJECT_FRACTION * inside_counts.max()
    found = ndimage.binary_fill_holes(is_kept[labels])
    if (
        np.count_nonzero(found) < MIN_OBJECT_FRACTION * np.count_nonzero(area)
        or _measure_solidity(found) < MIN_SOLIDITY
    ):
        return None
    silhouette = np.zeros_like(area)
    silhouette[window] = found
    return silhouette


def _measure_solidity(bitmap: Bitmap) -> float:
    """The hull is that of the dilated outline, which has an area even for a line."""
    padded = np.pad(bitmap, 1)
    outline = np.argwhere(ndimage.binary_dilation(padded) & ~padded)
    return float(np.count_nonzero(bitmap) / ConvexHull(outline).volume)
