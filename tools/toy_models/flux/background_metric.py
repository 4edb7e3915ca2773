"""Measures how much of a background deviates from one sky gradient above one ground gradient."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ..shapes import BoolMask

BLOCK_SIZE = 8
"""In pixels: the autoencoder's downscale factor. Averaging over a block removes the decoder's noise."""
COLOR_TOLERANCE = 10
"""In 8-bit levels, per channel."""
HORIZON_MARGIN = 2
"""In blocks: the extent of the decoder's ringing around the horizon."""


def _average_blocks(values: NDArray[Any]) -> NDArray[np.float64]:
    """Return block means of shape (height // 8, width // 8, channels), with one channel for a 2-D input."""
    row_count, column_count = values.shape[0] // BLOCK_SIZE, values.shape[1] // BLOCK_SIZE
    cropped = values[: row_count * BLOCK_SIZE, : column_count * BLOCK_SIZE]
    return cropped.reshape(row_count, BLOCK_SIZE, column_count, BLOCK_SIZE, -1).mean((1, 3))


def _fit_gradients(row_indices: NDArray[np.intp], row_colors: NDArray[np.float64], horizon: int) -> NDArray[np.float64]:
    """Return (rows, 3) `row_colors` with a linear fit on each side of `horizon`, outside `HORIZON_MARGIN`."""
    fitted_colors = row_colors.copy()
    for is_in_band in (row_indices < horizon - HORIZON_MARGIN, row_indices > horizon + HORIZON_MARGIN):
        if is_in_band.sum() > 2:
            slope, intercept = np.polyfit(row_indices[is_in_band], row_colors[is_in_band], 1)
            fitted_colors[is_in_band] = row_indices[is_in_band, None] * slope + intercept
    return fitted_colors


def compute_background_outlier_fraction(pixels: NDArray[np.uint8], object_mask: BoolMask) -> float:
    """Return the fraction of background blocks that deviate from the best-fitting pair of vertical gradients.

    A valid background is constant along each row, so a seam is detected even where an object covers it.
    """
    is_background = ~ndimage.binary_dilation(_average_blocks(object_mask)[..., 0] > 0, np.ones((3, 3)))
    row_indices = np.flatnonzero(is_background.any(1))
    if not len(row_indices):
        return 0.0
    blocks = _average_blocks(pixels)[row_indices]
    is_background = is_background[row_indices]
    row_colors = np.array([np.median(row[mask], 0) for row, mask in zip(blocks, is_background, strict=True)])
    outlier_fractions = []
    for horizon in range(row_indices[-1] + 1):
        fitted_colors = _fit_gradients(row_indices, row_colors, horizon)
        is_outlier = np.abs(blocks - fitted_colors[:, None]).max(-1) > COLOR_TOLERANCE
        outlier_fractions.append(float(is_outlier[is_background].mean()))
    return min(outlier_fractions)
