"""Fits a complete shape to the mask of its visible part."""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..shapes import KINDS, BoolMask, PixelBox, rasterize_shape

PROFILE_ROW_COUNT = 256
BOX_EXPANSIONS = np.array(list(product((0, 0.15, 0.35, 0.7), repeat=4))) * (-1, -1, 1, 1)
"""Initial offsets of the four edges, as fractions of the visible part's longer side."""
EDGE_STEPS = np.array(list(product((0, -1, 1), repeat=4)))
# These penalties resolve the occluded part: of the shapes that fit, the most square and least occluded is selected.
MAX_UNPENALIZED_ASPECT_RATIO = 1.12
ASPECT_RATIO_PENALTY = 0.15
OCCLUSION_PENALTY = 0.04


class ShapeFit(NamedTuple):
    score: float
    """`iou` minus the penalties. It is the first field, so fits are ordered by it."""
    kind: str
    box: PixelBox
    iou: float
    """Between the shape and the visible mask, excluding pixels of occluders."""
    occluded_fraction: float


@cache
def _get_half_width_profile(kind: str) -> NDArray[np.float64]:
    """Return each row's half width as a fraction of the box width, with an empty row added at each end.

    This describes the shape completely, because every kind has one centered span per row.
    """
    side = PROFILE_ROW_COUNT
    return np.pad(rasterize_shape(kind, (0, 0, side, side), (side, side)).mean(1) / 2, 1)


def _compute_row_prefix_sums(mask: BoolMask) -> NDArray[np.int_]:
    """Return (height, width + 1) counts of the mask's pixels to the left of each column."""
    return np.pad(mask.cumsum(1), ((0, 0), (1, 0)))


def _select_best_box(
    kind: str, boxes: NDArray[np.int_], visible_sums: NDArray[np.int_], occluder_sums: NDArray[np.int_]
) -> ShapeFit:
    """Return the highest-scoring fit among (count, 4) `boxes`, given the row prefix sums of both masks."""
    left, top, right, bottom = boxes.T[..., None]
    width = np.maximum(right - left, 1)
    height = np.maximum(bottom - top, 1)
    rows = np.arange(len(visible_sums))
    profile_rows = ((rows + 0.5 - top) / height * PROFILE_ROW_COUNT + 1).clip(0, PROFILE_ROW_COUNT + 1).astype(int)
    half_widths = width * _get_half_width_profile(kind)[profile_rows]
    center = (left + right) / 2
    image_width = visible_sums.shape[1] - 1
    span_starts = (center - half_widths).round().clip(0, image_width).astype(int)
    span_stops = (center + half_widths).round().clip(0, image_width).astype(int)

    intersection = (visible_sums[rows, span_stops] - visible_sums[rows, span_starts]).sum(1)
    occluded_area = (occluder_sums[rows, span_stops] - occluder_sums[rows, span_starts]).sum(1)
    shape_area = np.maximum((span_stops - span_starts).sum(1), 1)
    iou = intersection / (shape_area - occluded_area - intersection + visible_sums[:, -1].sum())
    occluded_fraction = occluded_area / shape_area
    excess_aspect_ratio = (np.maximum(width / height, height / width)[:, 0] - MAX_UNPENALIZED_ASPECT_RATIO).clip(0)
    scores = iou - ASPECT_RATIO_PENALTY * excess_aspect_ratio - OCCLUSION_PENALTY * occluded_fraction
    index = scores.argmax()
    return ShapeFit(
        score=float(scores[index]),
        kind=kind,
        box=tuple(boxes[index].tolist()),
        iou=float(iou[index]),
        occluded_fraction=float(occluded_fraction[index]),
    )


def fit_shape(visible_mask: BoolMask, occluder_mask: BoolMask) -> ShapeFit:
    """Return the best fit of any kind, by hill climbing on the box. The shape may extend behind `occluder_mask`."""
    visible_sums = _compute_row_prefix_sums(visible_mask)
    occluder_sums = _compute_row_prefix_sums(occluder_mask & ~visible_mask)
    rows, columns = np.nonzero(visible_mask)
    visible_box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    long_side = (visible_box[2:] - visible_box[:2]).max()
    initial_boxes = (visible_box + BOX_EXPANSIONS * long_side).round().astype(int)
    fits = []
    for kind in KINDS:
        fit = _select_best_box(kind, initial_boxes, visible_sums, occluder_sums)
        for stride in (4, 2, 1):
            while True:
                neighbor = _select_best_box(kind, fit.box + stride * EDGE_STEPS, visible_sums, occluder_sums)
                if neighbor.score <= fit.score:
                    break
                fit = neighbor
        fits.append(fit)
    return max(fits)
