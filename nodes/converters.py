"""Nodes that convert other nodes' boxes, masks and SEGS to layouts."""

from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..layout.errors import AmbiguousInputError
from ..layout.formats import parse_import_options, read_layout, split_nonempty_lines
from ..layout.formats.class_names import parse_name_lines
from ..layout.formats.masks_and_segs import masks_to_layout, segs_to_layout
from ..layout.formats.options import AUTO
from .common import (
    LAYOUTS_CATEGORY,
    create_index_input,
    create_layout_output,
    create_size_inputs,
    create_warning_output,
)
from .layout_import import create_coordinates_input, create_units_input
from .tensor_conversion import masks_to_bitmaps


def _create_phrases_input(tooltip: str) -> io.String.Input:
    return io.String.Input("phrases", multiline=True, dynamic_prompts=False, tooltip=tooltip)


class LayoutControlFromBoxes(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        socket_types = [io.Custom(name) for name in ("BOUNDING_BOX", "ARRAY", "JSON", "DICT")]
        return io.Schema(
            node_id="LayoutControlFromBoxes",
            display_name="Layout from Boxes",
            category=LAYOUTS_CATEGORY,
            description="Creates a layout from bounding boxes, such as a detector's or Florence-2's.",
            search_aliases=["bounding box", "florence", "detections"],
            inputs=[
                io.MultiType.Input(
                    "boxes",
                    socket_types,
                    tooltip="Bounding boxes, elements, an Ideogram prompt, or Florence-2's data.",
                ),
                _create_phrases_input("Names for boxes without labels, one per line, in the order of the boxes."),
                *create_size_inputs(
                    "The {} of the image that the boxes were measured on. Elements do not need it.", default=0
                ),
                create_index_input(),
                create_coordinates_input(),
                create_units_input(),
            ],
            outputs=[create_layout_output()],
        )

    @classmethod
    def execute(
        cls,
        boxes: Any,
        phrases: str,
        width: int = 0,
        height: int = 0,
        index: int = 0,
        coordinates: str = AUTO,
        units: str = AUTO,
    ) -> io.NodeOutput:
        options = parse_import_options(
            width=width,
            height=height,
            index=index,
            classes=parse_name_lines(phrases),
            coordinates=coordinates,
            units=units,
        )
        try:
            result = read_layout(boxes, options)
        except AmbiguousInputError as error:
            if error.fields["needs"] != "names":
                raise
            # ComfyUI formats an exception with the default option labels, which are Layout Import's input names.
            raise AmbiguousInputError(
                "boxes_require_phrases",
                "Cannot name the boxes. {cause} In this node, `class_names` is the input `phrases`.",
                cause=error.message,
                needs="names",
            ) from None
        return io.NodeOutput(result.layout, ui=create_warning_output(result.warnings))


class LayoutControlFromMasks(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutControlFromMasks",
            display_name="Layout from Masks",
            category=LAYOUTS_CATEGORY,
            description="Creates a layout with one region for each mask in a batch.",
            search_aliases=["segmentation", "mask batch"],
            inputs=[
                io.Mask.Input("masks", tooltip="A batch of masks, one for each region."),
                _create_phrases_input("A name for each mask, one per line, in the order of the batch."),
            ],
            outputs=[create_layout_output()],
        )

    @classmethod
    def execute(cls, masks: Tensor, phrases: str) -> io.NodeOutput:
        return io.NodeOutput(masks_to_layout(masks_to_bitmaps(masks), split_nonempty_lines(phrases)))


class LayoutControlFromSEGS(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutControlFromSEGS",
            display_name="Layout from SEGS",
            category=LAYOUTS_CATEGORY,
            description="Creates a layout from Impact Pack's SEGS, with one region for each segment.",
            search_aliases=["impact", "detections"],
            inputs=[
                io.SEGS.Input("segs", tooltip="The SEGS from an Impact Pack detector."),
                io.Boolean.Input(
                    "as_boxes", default=False, tooltip="Uses each segment's bounding box instead of its mask."
                ),
            ],
            outputs=[create_layout_output()],
        )

    @classmethod
    def execute(cls, segs: Any, as_boxes: bool) -> io.NodeOutput:
        return io.NodeOutput(segs_to_layout(segs, as_boxes))


NODES = [LayoutControlFromBoxes, LayoutControlFromMasks, LayoutControlFromSEGS]
