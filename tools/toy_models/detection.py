"""Result types, thresholds and pixel tests that the detectors of both toy models use."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from .shapes import COLORS, BoolMask, PixelBox

MIN_COMPONENT_AREA = 64
"""In pixels. A smaller connected component is ignored, and is not counted as malformed."""
MIN_SHAPE_IOU = {"circle": 0.92, "square": 0.92, "triangle": 0.85, "cross": 0.85}
"""Between a component and the ideal shape fitted to it. The autoencoder rounds off vertices and thin arms."""
MAX_CORNER_HARMONIC = 0.13
"""After the autoencoder, a circle measures up to 0.04, and a hexagon 0.17 or more."""
MAX_COLOR_DISTANCE = 40
"""Euclidean, in 8-bit RGB. The autoencoder shifts an object's color by up to 8; the nearest brown is 67 from red."""
MAX_ASPECT_RATIO = 1.5
MAX_PALETTE_DISTANCE = 70
"""Euclidean, in 8-bit RGB. A pixel farther than this from every palette entry is an outlier."""
MAX_OUTLIER_FRACTION = 0.02


@dataclass(frozen=True)
class Detection:
    phrase: str
    box: PixelBox
    """Of the complete shape, including any occluded part."""
    score: float
    mask: BoolMask | None = None
    """The (height, width) mask of the visible pixels."""


@dataclass(frozen=True)
class DetectionResult:
    detections: list[Detection]
    """The well-formed shapes."""
    malformed_count: int
    """The number of components that have an object's color but are not a well-formed shape."""
    has_artifacts: bool


def classify_pixels(pixels: NDArray[np.uint8], palette: NDArray[np.float32]) -> tuple[NDArray[np.intp], BoolMask]:
    """Return each pixel's nearest palette index and the outlier mask, both (height, width), for an RGB image."""
    values = pixels.astype(np.float32)
    squared_distances = (values**2).sum(-1, keepdims=True) - 2 * values @ palette.T + (palette**2).sum(-1)
    return squared_distances.argmin(-1), squared_distances.min(-1) > MAX_PALETTE_DISTANCE**2


def compute_moments(mask: BoolMask) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the mean and the standard deviation of the (row, column) coordinates of the mask's pixels."""
    coordinates = np.argwhere(mask)
    return coordinates.mean(0), coordinates.std(0)


def is_ellipse(mask: BoolMask) -> bool:
    """A regular polygon with n vertices has a strong n-th angular harmonic, whereas an ellipse has none."""
    center, std = compute_moments(mask)
    points = (np.argwhere(mask) - center) / std @ np.array([1, 1j])
    return all(abs((points**n).sum()) <= MAX_CORNER_HARMONIC * (abs(points) ** n).sum() for n in range(3, 9))


def has_valid_aspect_ratio(box: PixelBox) -> bool:
    left, top, right, bottom = box
    short_side, long_side = sorted([right - left, bottom - top])
    return long_side <= MAX_ASPECT_RATIO * short_side


def has_color(pixels: NDArray[np.uint8], color: str) -> bool:
    """Return whether the median of `pixels`, of shape (count, 3), is within `MAX_COLOR_DISTANCE` of `color`."""
    return bool(np.linalg.norm(np.median(pixels, axis=0) - COLORS[color]) <= MAX_COLOR_DISTANCE)


def has_artifacts(outlier_mask: BoolMask) -> bool:
    """Return whether outliers exceed `MAX_OUTLIER_FRACTION` of the image, once erosion has removed thin edges."""
    return bool(ndimage.binary_erosion(outlier_mask, iterations=2).mean() > MAX_OUTLIER_FRACTION)
