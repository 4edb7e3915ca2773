"""Writes one image's boxes in ComfyUI's BOUNDING_BOX type, in pixels and from back to front.

comfyui_elements.py reads them, because their "metadata" has an element's keys.
"""

from typing import Any

from ...geometry.rasterization import get_bounding_box
from ...regions import Layout
from ..conversion.stacking_order import sort_back_to_front
from .comfyui_elements import create_element_fields, round_interval


def layout_to_bounding_boxes(layout: Layout, width: int, height: int) -> list[dict[str, Any]]:
    """ComfyUI's detection nodes read "label". Its layer nodes and Create Bounding Boxes read "metadata"."""
    boxes = []
    for region in sort_back_to_front(layout):
        box = get_bounding_box(region.shape, height, width)
        (x0, x1), (y0, y1) = round_interval(box.x0, box.x1, width), round_interval(box.y0, box.y1, height)
        metadata = {"name": region.phrase} | create_element_fields(region, layout)
        boxes.append(
            {"x": x0, "y": y0, "width": x1 - x0, "height": y1 - y0, "label": region.phrase, "metadata": metadata}
        )
    return boxes


def layout_to_layer_boxes(layout: Layout, width: int, height: int) -> list[dict[str, Any]]:
    """Layers From Bounding Boxes scales each image into its box, so a full-size cutout needs a full-size box."""
    return [
        {"x": 0, "y": 0, "width": width, "height": height, "metadata": {"name": region.phrase}}
        for region in sort_back_to_front(layout)
    ]
