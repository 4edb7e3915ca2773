"""Detects shapes in the toy UNet's images. It is exact on the training scenes."""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ..detection import (
    MIN_COMPONENT_AREA,
    MIN_SHAPE_IOU,
    Detection,
    DetectionResult,
    classify_pixels,
    compute_moments,
    has_artifacts,
    has_color,
    has_valid_aspect_ratio,
    is_ellipse,
)
from ..shapes import COLORS, KINDS, BoolMask, rasterize_shape
from .scenes import BACKGROUNDS

PALETTE = np.array([*COLORS.values(), *BACKGROUNDS.values()], np.float32)


@cache
def _get_template(kind: str) -> tuple[BoolMask, NDArray[np.float64], NDArray[np.float64]]:
    """Return the mask of an ideal shape, with its center and standard deviation."""
    mask = rasterize_shape(kind, (4, 4, 252, 252), (256, 256))
    return mask, *compute_moments(mask)


def _compute_template_iou(kind: str, mask: BoolMask) -> float:
    """Return the IoU of `mask` and an ideal shape with the same center and standard deviation.

    Aligning their bounding boxes would be inaccurate, because the autoencoder rounds off a triangle's vertices.
    """
    mask = np.pad(mask, max(mask.shape) // 2)
    template, template_center, template_std = _get_template(kind)
    center, std = compute_moments(mask)
    scale = template_std / std
    aligned = ndimage.affine_transform(template, np.diag(scale), template_center - scale * center, mask.shape, order=0)
    return float((mask & aligned).sum() / (mask | aligned).sum())


def _find_secondary_backgrounds(palette_indices: NDArray[np.intp]) -> BoolMask:
    """Return the mask of the pixels that have a background color other than the most frequent one."""
    pixel_counts = np.bincount(palette_indices.ravel(), minlength=len(PALETTE))
    background_index = pixel_counts[len(COLORS) :].argmax() + len(COLORS)
    return (palette_indices >= len(COLORS)) & (palette_indices != background_index)


def detect_shapes(pixels: NDArray[np.uint8]) -> DetectionResult:
    """Classify each connected component of an object color in a (height, width, 3) image."""
    palette_indices, outlier_mask = classify_pixels(pixels, PALETTE)
    detections = []
    malformed_count = 0
    for color_index, color in enumerate(COLORS):
        labels, _ = ndimage.label(palette_indices == color_index)
        for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
            mask = labels[rows, columns] == label
            # Erosion discards the thin strips where a blurred edge passes through other palette colors.
            if ndimage.binary_erosion(mask).sum() < MIN_COMPONENT_AREA:
                continue
            iou, kind = max((_compute_template_iou(kind, mask), kind) for kind in KINDS)
            box = (columns.start, rows.start, columns.stop, rows.stop)
            has_valid_shape = iou >= MIN_SHAPE_IOU[kind] and (kind != "circle" or is_ellipse(mask))
            if has_valid_shape and has_valid_aspect_ratio(box) and has_color(pixels[rows, columns][mask], color):
                detections.append(Detection(f"{color} {kind}", box, iou, labels == label))
            else:
                malformed_count += 1
    outlier_mask |= _find_secondary_backgrounds(palette_indices)
    return DetectionResult(detections, malformed_count, has_artifacts(outlier_mask))
