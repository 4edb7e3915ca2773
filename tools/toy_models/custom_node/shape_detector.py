"""A detector node for the toy UNet's images, with the output format of the core RT-DETR node.

It segments by hue and classifies each component within its bounding box. It has no code in common with the benchmark's
detector, so that each can validate the other.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage
from torch import Tensor

type BoundingBox = dict[str, Any]
"""`x`, `y`, `width` and `height` in pixels, with a `label` and a `score`."""

HUE_DEGREES = {"red": 0, "yellow": 53, "green": 123, "cyan": 183, "blue": 233, "purple": 291}
MIN_CHROMA = 0.4
MIN_COMPONENT_AREA = 100
MAX_ASPECT_RATIO = 1.4
MIN_SHAPE_IOU = {"circle": 0.92, "square": 0.8, "triangle": 0.8, "cross": 0.8}
"""Higher for a circle, which has a high IoU with any rounded blob."""


def _classify_shape(mask: NDArray[np.bool_]) -> tuple[float, str]:
    """Return the IoU and the kind of the template that best matches `mask`, which is cropped to its bounding box."""
    height, width = mask.shape
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    templates = {
        "circle": x**2 + y**2 <= 1,
        "square": np.ones_like(mask),
        "triangle": abs(x) <= (y + 1.1) / 2,
        "cross": np.minimum(abs(x), abs(y)) <= 1 / 3,
    }
    return max((float((mask & template).sum() / (mask | template).sum()), kind) for kind, template in templates.items())


def _detect_objects(pixels: NDArray[np.uint8]) -> list[BoundingBox]:
    hue, saturation, value = np.asarray(Image.fromarray(pixels).convert("HSV")).transpose(2, 0, 1) / 255
    hue_indices = abs((360 * hue[..., None] - list(HUE_DEGREES.values()) + 180) % 360 - 180).argmin(-1)
    is_chromatic = saturation * value > MIN_CHROMA
    detections = []
    for hue_index, color in enumerate(HUE_DEGREES):
        labels, _ = ndimage.label(ndimage.binary_opening((hue_indices == hue_index) & is_chromatic))
        for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
            mask = labels[rows, columns] == label
            if mask.sum() < MIN_COMPONENT_AREA:
                continue
            height, width = mask.shape
            iou, kind = _classify_shape(mask)
            is_well_formed = iou >= MIN_SHAPE_IOU[kind] and max(mask.shape) <= MAX_ASPECT_RATIO * min(mask.shape)
            box = {"x": columns.start, "y": rows.start, "width": width, "height": height}
            detections.append(box | {"label": f"{color} {kind if is_well_formed else 'blot'}", "score": iou})
    return detections


class SmallShapeFinder:
    CATEGORY = "testing"
    DESCRIPTION = "Detects the shapes in the small test model's images, for Layout Check."
    FUNCTION = "detect_shapes"
    RETURN_TYPES = ("BOUNDING_BOX",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"image": ("IMAGE",)}}

    def detect_shapes(self, image: Tensor) -> tuple[list[list[BoundingBox]]]:
        """Return one list of detections per sample of `image`, which is (batch, height, width, channels) in [0, 1]."""
        return ([_detect_objects(pixels) for pixels in (image[..., :3] * 255).round().byte().cpu().numpy()],)
