"""Adapts a layout to a canvas with another aspect ratio.

In fractions of the canvas, objects keep their extent on one axis and shrink on the other, where the gaps between them
grow. One increasing map moves every coordinate of that axis, so order, overlap and nesting are preserved.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..regions import Box, Layout, Mask, Scribble, Shape, Stroke
from .rasterization import bitmap_to_box, get_bounding_box, resize_bitmap
from .region_masks import REFERENCE_SIDE
from .scenery import MIN_SCENERY_WIDTH
from .size import Size

X_AXIS, Y_AXIS = 0, 1
MIN_MASK_SIDE = 512
"""In pixels, along the axis that shrinks, so that rounding does not change a coarse mask's aspect ratio."""
BORDER_MARGIN = 1 - MIN_SCENERY_WIDTH
"""An edge of scenery that is this near to the canvas's border does not move away from it."""
MIN_GAP_LENGTH = 1e-6


class Interval(NamedTuple):
    start: float
    stop: float


def fit_layout(layout: Layout, source_size: Size, target_size: Size) -> Layout:
    """Return `layout` on `target_size`. Regions that span the canvas's width stretch, and the others do not."""
    ratio = source_size.width * target_size.height / (source_size.height * target_size.width)
    if ratio == 1:
        return layout
    axis, scale = (X_AXIS, ratio) if ratio < 1 else (Y_AXIS, 1 / ratio)
    boxes = [_get_bounds(region.shape, source_size) for region in layout]
    intervals = [Interval(*box.corners[axis::2]) for box in boxes]
    # The area is not a criterion, as it is in `is_scenery`: a close-up has to keep its aspect ratio.
    is_stretched = [round(box.width, 6) >= MIN_SCENERY_WIDTH for box in boxes]
    object_intervals = [interval for interval, stretches in zip(intervals, is_stretched, strict=True) if not stretches]
    source_knots, target_knots = _compute_knots(object_intervals, scale)
    regions = []
    for region, source, stretches in zip(layout, intervals, is_stretched, strict=True):
        start, stop = np.interp(source, source_knots, target_knots).clip(0, 1).tolist()
        if stretches and source.start <= BORDER_MARGIN:
            start = min(start, source.start)
        if stretches and source.stop >= 1 - BORDER_MARGIN:
            stop = max(stop, source.stop)
        regions.append(replace(region, shape=_transform_shape(region.shape, axis, source, Interval(start, stop))))
    return Layout(tuple(regions), layout.caption)


def _get_bounds(shape: Shape, size: Size) -> Box:
    if isinstance(shape, Mask):
        return bitmap_to_box(shape.bitmap)
    height, width = (max(1, round(side * REFERENCE_SIDE / max(size))) for side in size)
    return get_bounding_box(shape, height, width)


def _compute_knots(intervals: Sequence[Interval], scale: float) -> tuple[list[float], list[float]]:
    """Return the knots of a piecewise linear map of [0, 1], with slope `scale` on `intervals` and one slope elsewhere.

    If `intervals` leave no gap, the map centers them.
    """
    knots = np.unique([0.0, 1.0, *(value for interval in intervals for value in interval)])
    is_covered = np.zeros(len(knots) - 1, np.bool_)
    for interval in intervals:
        is_covered[slice(*np.searchsorted(knots, interval))] = True
    lengths = np.diff(knots)
    gap_length = lengths[~is_covered].sum()
    if gap_length < MIN_GAP_LENGTH:
        return [0.0, 1.0], [(1 - scale) / 2, (1 + scale) / 2]
    gap_scale = (1 - scale * (1 - gap_length)) / gap_length
    target_knots = np.cumsum(lengths * np.where(is_covered, scale, gap_scale))
    return knots.tolist(), [0.0, *target_knots[:-1].tolist(), 1.0]


def _transform_shape(shape: Shape, axis: int, source: Interval, target: Interval) -> Shape:
    """Return `shape`, whose extent on `axis` is `source`, scaled and translated to `target`."""
    if source == target:
        return shape
    if isinstance(shape, Box):
        corners = list(shape.corners)
        corners[axis::2] = target
        return Box(*corners)
    if isinstance(shape, Mask):
        return _transform_mask(shape, axis, source, target)
    scale = (target.stop - target.start) / (source.stop - source.start)
    strokes = []
    for stroke in shape.strokes:
        points = np.array(stroke.points, np.float64)
        points[:, axis] = (target.start + (points[:, axis] - source.start) * scale).clip(0, 1)
        width = min(stroke.width * scale, 1) if axis == X_AXIS else stroke.width
        strokes.append(Stroke(tuple((x, y) for x, y in points.tolist()), width))
    return Scribble(tuple(strokes))


def _transform_mask(mask: Mask, axis: int, source: Interval, target: Interval) -> Mask:
    bitmap = mask.bitmap if axis == X_AXIS else mask.bitmap.T
    row_count, source_length = bitmap.shape
    content = bitmap[:, round(source.start * source_length) : round(source.stop * source_length)]
    length = max(source_length, MIN_MASK_SIDE)
    start = min(round(target.start * length), length - 1)
    stop = max(round(target.stop * length), start + 1)
    result = np.pad(resize_bitmap(content, row_count, stop - start), ((0, 0), (start, length - stop)))
    return Mask.from_bitmap(result if axis == X_AXIS else result.T)
