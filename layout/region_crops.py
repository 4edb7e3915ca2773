"""Plans a detailer's crops: each region's window in the image, its blend weights and its layout."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from .geometry.rasterization import (
    CroppedMask,
    bitmap_to_box,
    rasterize_guidance_area,
    rasterize_shape,
    resize_bitmap,
)
from .geometry.region_masks import FULL_IMAGE
from .geometry.size import Size
from .messages import Message, format_list
from .prompt.grounding import PhraseQuery, ground_phrases
from .prompt.mention_removal import remove_deleted_mentions
from .regions import Bitmap, Box, CroppedRegion, Layout, Mask, Region, Scribble, Shape

SIZE_STEP = 32
"""A multiple of every supported VAE's stride. VAE Encode would trim any other size, and so shift the crop."""
MIN_WINDOW_SIDE = 32
DEFAULT_PADDING = 0.5
MIN_PADDING = 0.1
FEATHER_FRACTION = 0.08
"""Of the geometric mean of a region's sides. Below `MIN_PADDING`, so that the weights are 0 at a window's edge."""
WEIGHT_RESOLUTION = 256
"""The geometric mean of the sides of the grid on which the weights are computed."""


class Window(NamedTuple):
    """The part of the image that a crop shows, in pixels."""

    rows: slice
    columns: slice


class RegionCrop(NamedTuple):
    window: Window
    size: Size
    """The size at which the window is sampled."""
    weights: NDArray[np.float32]
    """A grid over the window: the opacity of the reworked crop."""
    layout: Layout
    paste_order: int
    """A higher value is in front."""


def plan_crops(
    layout: Layout, indices: Collection[int], image_size: Size, resolution: int, padding: float = DEFAULT_PADDING
) -> tuple[list[RegionCrop], list[Message]]:
    """Return a crop for each visible region in `indices`, which must be enabled, and warnings.

    A crop has about `resolution` squared pixels. `padding` is a fraction of the region's longer side.
    """
    areas = {index: _rasterize_area(region.shape, image_size) for index, region in enumerate(layout) if region.strength}
    paste_orders = {index: order for order, index in enumerate(_sort_back_to_front(layout, areas), 1)}
    front_orders = np.zeros(image_size, np.int16)
    for index, order in paste_orders.items():
        area = areas[index]
        front_orders[area.top : area.bottom, area.left : area.right][area.bitmap] = order

    crops, occluded_phrases = [], []
    for index in indices:
        area, order = areas[index], paste_orders[index]
        window, size = _select_window(area, image_size, resolution, padding)
        is_visible = front_orders[window] == order
        if not is_visible.any():
            occluded_phrases.append(layout[index].phrase)
            continue
        feather = FEATHER_FRACTION * math.sqrt((area.bottom - area.top) * (area.right - area.left))
        weights = _compute_weights(is_visible, front_orders[window] > order, feather)
        shape = bitmap_to_box(is_visible) if isinstance(layout[index].shape, Box) else Mask.from_bitmap(is_visible)
        crops.append(RegionCrop(window, size, weights, _create_crop_layout(layout, index, shape), order))
    if not occluded_phrases:
        return crops, []
    warning = Message(
        "crop_regions_occluded",
        "These regions have no crop, because other regions cover them completely: {phrases}. Lower their `depth`.",
        phrases=format_list(occluded_phrases),
    )
    return crops, [warning]


def create_empty_crop(layout: Layout, image_size: Size) -> RegionCrop:
    """Return a small crop with no enabled region and with weights of 0, which leaves the image unchanged."""
    window = Window(slice(0, image_size.height), slice(0, image_size.width))
    size = Size(2 * SIZE_STEP, 2 * SIZE_STEP)
    return RegionCrop(window, size, np.zeros(size, np.float32), Layout(_create_outside_regions(layout)), 0)


def _rasterize_area(shape: Shape, size: Size) -> CroppedMask:
    """A scribble is dilated, as it was for sampling. A mask is not, because it may be a detected silhouette."""
    rasterize = rasterize_guidance_area if isinstance(shape, Scribble) else rasterize_shape
    return CroppedMask.from_bitmap(rasterize(shape, *size))


def _sort_back_to_front(layout: Layout, areas: dict[int, CroppedMask]) -> list[int]:
    """Return the keys of `areas` by decreasing area, with the regions that have a depth permuted into depth order."""
    indices = sorted(areas, key=lambda index: -np.count_nonzero(areas[index].bitmap))
    depths = {index: depth for index in indices if (depth := layout[index].depth) is not None}
    indices_by_depth = iter(sorted(depths, key=lambda index: -depths[index]))
    return [next(indices_by_depth) if index in depths else index for index in indices]


def _select_window(area: CroppedMask, image_size: Size, resolution: int, padding: float) -> tuple[Window, Size]:
    """Return a window around `area` that is inside the image, and its sampled size, which has the same aspect ratio."""
    start, stop = np.array([area.top, area.left]), np.array([area.bottom, area.right])
    padded_sides = np.maximum(stop - start + 2 * padding * (stop - start).max(), MIN_WINDOW_SIDE)
    sides = np.minimum(padded_sides, image_size)
    size = np.maximum(np.round(sides * resolution / math.sqrt(sides.prod()) / SIZE_STEP), 1).astype(int) * SIZE_STEP
    sides = np.minimum(np.ceil(size * (sides / size).max()), image_size).astype(int)
    offsets = ((start + stop - sides) // 2).clip(0, image_size - sides)
    rows, columns = map(slice, offsets.tolist(), (offsets + sides).tolist())
    return Window(rows, columns), Size(*size.tolist())


def _compute_weights(is_visible: Bitmap, is_in_front: Bitmap, feather: float) -> NDArray[np.float32]:
    """Return weights that fade out over `feather` pixels, both beyond `is_visible` and toward `is_in_front`."""
    scale = WEIGHT_RESOLUTION / math.sqrt(is_visible.size)
    height, width = (max(1, round(side * scale)) for side in is_visible.shape)

    def feather_bitmap(bitmap: Bitmap) -> NDArray[np.float32]:
        if not bitmap.any():
            return np.zeros((height, width), np.float32)
        # The first position beyond the edge keeps full weight, to cover the error of resampling.
        distances = ndimage.distance_transform_edt(~resize_bitmap(bitmap, height, width)) - 1
        return np.asarray((1 + np.cos(np.pi * (distances / (feather * scale)).clip(0, 1))) / 2, np.float32)

    return feather_bitmap(is_visible) * (1 - feather_bitmap(is_in_front))


def _create_crop_layout(layout: Layout, index: int, shape: Shape) -> Layout:
    """Return a layout in which only region `index` is enabled, and whose caption mentions no other region."""
    region = replace(CroppedRegion(**vars(layout[index])), shape=shape)
    caption = remove_deleted_mentions(layout.caption, layout, {index: 0})
    # A plural that the region shared was removed, and Layout Text Encode would append the phrase with a warning.
    grounding = ground_phrases(caption, [PhraseQuery(1, region.phrase, is_optional=bool(region.prompt))], 1)
    if grounding.appended_regions:
        caption = grounding.text
    others = (other for other in _create_outside_regions(layout) if other.phrase != region.phrase)
    return Layout((region, *others), caption)


def _create_outside_regions(layout: Layout) -> tuple[Region, ...]:
    phrases = dict.fromkeys(region.phrase for region in layout)
    return tuple(CroppedRegion(phrase, FULL_IMAGE, strength=0) for phrase in phrases)
