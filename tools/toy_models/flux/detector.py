"""Detects shapes (including partly occluded ones), background colors and seams in the toy Flux's images."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ..detection import (
    MIN_COMPONENT_AREA,
    MIN_SHAPE_IOU,
    Detection,
    DetectionResult,
    classify_pixels,
    has_artifacts,
    has_color,
    has_valid_aspect_ratio,
    is_ellipse,
)
from ..shapes import COLORS, BoolMask, rasterize_shape
from .background_metric import compute_background_outlier_fraction
from .scenes import GROUND_COLORS, MAX_BRIGHTNESS_OFFSET, MAX_GRADIENT, SKY_COLORS
from .shape_fitting import ShapeFit, fit_shape

BRIGHTNESS_OFFSETS = np.linspace(-1, 1, 5) * (MAX_BRIGHTNESS_OFFSET + MAX_GRADIENT)
BACKGROUND_SHADES = [
    (name, np.add(rgb, offset)) for name, rgb in (SKY_COLORS | GROUND_COLORS).items() for offset in BRIGHTNESS_OFFSETS
]
PALETTE_NAMES = np.array([*COLORS, *(name for name, _ in BACKGROUND_SHADES)])
PALETTE = np.array([*COLORS.values(), *(rgb for _, rgb in BACKGROUND_SHADES)], np.float32)
OPENING_KERNEL = np.ones((4, 4), bool)
"""Removes the thin strips where a blurred edge passes through other palette colors."""
MAX_OCCLUDED_FRACTION = 0.75
MIN_BACKGROUND_FRACTION = 0.04
"""The fraction of an image that a sky or a ground must cover to be detected."""


@dataclass(frozen=True)
class SceneDetectionResult(DetectionResult):
    """Adds the color names of the background. Each is None if it covers less than `MIN_BACKGROUND_FRACTION`."""

    sky: str | None
    ground: str | None


def _segment_by_color(palette_indices: NDArray[np.intp]) -> dict[str, BoolMask]:
    """Return a (height, width) mask for each object color."""
    return {
        color: ndimage.binary_opening(palette_indices == index, OPENING_KERNEL) for index, color in enumerate(COLORS)
    }


def _is_valid_shape_fit(fit: ShapeFit) -> bool:
    return (
        fit.iou >= MIN_SHAPE_IOU[fit.kind]
        and fit.occluded_fraction <= MAX_OCCLUDED_FRACTION
        and has_valid_aspect_ratio(fit.box)
    )


def _fit_components(color_mask: BoolMask, occluder_mask: BoolMask) -> list[tuple[ShapeFit, BoolMask]]:
    """Return a fitted shape and its visible mask for each object in `color_mask`.

    An occluder can split a shape into several components, so components are merged if one shape fits them together.
    """
    height, width = color_mask.shape
    labels, label_count = ndimage.label(color_mask)
    components = [mask for label in range(1, label_count + 1) if (mask := labels == label).sum() >= MIN_COMPONENT_AREA]
    shapes: list[tuple[ShapeFit, BoolMask]] = []
    for component in sorted(components, key=np.count_nonzero, reverse=True):
        for index, (fit, visible_mask) in enumerate(shapes):
            merged_mask = visible_mask | component
            merged_fit = fit_shape(merged_mask, occluder_mask)
            silhouette = rasterize_shape(merged_fit.kind, merged_fit.box, (width, height))
            covered_fraction = component[silhouette].sum() / component.sum()
            if _is_valid_shape_fit(merged_fit) and covered_fraction > 0.7 and merged_fit.score > fit.score - 0.05:
                shapes[index] = merged_fit, merged_mask
                break
        else:
            shapes.append((fit_shape(component, occluder_mask), component))
    return shapes


def _find_dominant_color(color_names: Iterable[str], palette_indices: NDArray[np.intp]) -> str | None:
    fractions = np.bincount(palette_indices.ravel(), minlength=len(PALETTE)) / palette_indices.size
    fraction, name = max((fractions[name == PALETTE_NAMES].sum(), name) for name in color_names)
    return name if fraction >= MIN_BACKGROUND_FRACTION else None


def detect_shapes(pixels: NDArray[np.uint8]) -> SceneDetectionResult:
    """Fit shapes to the object colors of a (height, width, 3) image, and identify its sky and ground."""
    palette_indices, outlier_mask = classify_pixels(pixels, PALETTE)
    masks_by_color = _segment_by_color(palette_indices)
    detections = []
    malformed_count = 0
    for color, color_mask in masks_by_color.items():
        other_masks = [mask for other_color, mask in masks_by_color.items() if other_color != color]
        occluder_mask = ndimage.binary_dilation(np.any(other_masks, axis=0), iterations=3)
        for fit, visible_mask in _fit_components(color_mask, occluder_mask):
            if ndimage.binary_erosion(visible_mask, iterations=2).sum() < MIN_COMPONENT_AREA:
                continue
            # Only an unoccluded circle is tested, because an occluder's edge adds corners to the visible mask.
            is_polygon = fit.kind == "circle" and fit.occluded_fraction == 0 and not is_ellipse(visible_mask)
            if _is_valid_shape_fit(fit) and not is_polygon and has_color(pixels[visible_mask], color):
                detections.append(Detection(f"{color} {fit.kind}", fit.box, fit.iou, visible_mask))
            else:
                malformed_count += 1
    return SceneDetectionResult(
        detections,
        malformed_count,
        has_artifacts(outlier_mask),
        sky=_find_dominant_color(SKY_COLORS, palette_indices),
        ground=_find_dominant_color(GROUND_COLORS, palette_indices),
    )


def get_occluding_detection(first: Detection, second: Detection) -> Detection | None:
    """Return the detection that is visible where both shapes overlap, or None if the overlap is too small to decide."""
    assert first.mask is not None and second.mask is not None
    height, width = first.mask.shape
    first_silhouette = rasterize_shape(first.phrase.split()[-1], first.box, (width, height))
    second_silhouette = rasterize_shape(second.phrase.split()[-1], second.box, (width, height))
    intersection = first_silhouette & second_silhouette
    visible_difference = int(first.mask[intersection].sum()) - int(second.mask[intersection].sum())
    if abs(visible_difference) < 2 * MIN_COMPONENT_AREA:
        return None
    return first if visible_difference > 0 else second


def measure_seam_fraction(pixels: NDArray[np.uint8]) -> float:
    """Return the fraction of the visible background that deviates from one smooth sky above one smooth ground."""
    palette_indices, _ = classify_pixels(pixels, PALETTE)
    object_mask = np.any(list(_segment_by_color(palette_indices).values()), axis=0)
    return compute_background_outlier_fraction(pixels, object_mask)
