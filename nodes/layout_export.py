"""The Layout Export node."""

from comfy_api.latest import io, ui
from torch import Tensor

from ..layout.formats import parse_class_names, split_nonempty_lines
from ..layout.formats.named.coco import serialize_coco
from ..layout.formats.named.comfyui_boxes import layout_to_bounding_boxes, layout_to_layer_boxes
from ..layout.formats.named.comfyui_elements import layout_to_elements, strip_valid_tags
from ..layout.formats.named.layout_json import serialize_layout
from ..layout.messages import Message
from ..layout.regions import Layout
from .common import LAYOUTS_CATEGORY, create_layout_input, create_size_inputs, create_warning_output


def _parse_file_names(text: str, batch_size: int) -> tuple[list[str], list[Message]]:
    """Return one name for each image, or "" for each if `text` does not have that many lines, and any warning."""
    names = split_nonempty_lines(text)
    if len(names) == batch_size:
        return names, []
    warning = Message(
        "file_name_count_mismatch",
        "The name count of `file_name` is {name_count}, but the batch size is {batch_size}, so the COCO output has no "
        "file names. Connect one name per line, or clear `file_name`.",
        name_count=len(names),
        batch_size=batch_size,
    )
    return [""] * batch_size, [warning] if names else []


class LayoutControlExport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutControlExport",
            display_name="Layout Export",
            category=LAYOUTS_CATEGORY,
            description="Converts a layout to layout JSON, COCO, elements for box prompts, and bounding boxes.",
            search_aliases=["save layout", "coco", "bounding boxes", "layers", "ideogram", "moss", "flux 3"],
            inputs=[
                create_layout_input(),
                *create_size_inputs("The image's {} in COCO and the bounding boxes, if no image is connected."),
                io.String.Input(
                    "file_name",
                    default="",
                    optional=True,
                    tooltip="The image's file name in the COCO output. For a batch, connect one name per line.",
                ),
                io.Image.Input(
                    "image",
                    optional=True,
                    tooltip="If connected, its size is used, and COCO and the bounding boxes list each image.",
                ),
                io.String.Input(
                    "class_names",
                    optional=True,
                    force_input=True,
                    tooltip="The COCO categories, one per line, numbered from 1. Every phrase must be in the list.",
                ),
            ],
            outputs=[
                io.String.Output(display_name="json"),
                io.String.Output(display_name="coco"),
                io.Array.Output(
                    display_name="elements", tooltip="For the box prompts of Ideogram, FLUX 3 and MOSS-Image."
                ),
                io.String.Output(display_name="caption", tooltip="The layout's global prompt, if it has one."),
                io.BoundingBox.Output(
                    display_name="bounding_boxes",
                    tooltip="Each region's box in pixels, from back to front, for nodes such as SAM3 Detect.",
                ),
                io.BoundingBox.Output(
                    display_name="layer_boxes",
                    tooltip="For Layers From Bounding Boxes: one named, full-size layer per bounding box.",
                ),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls,
        layout: Layout,
        width: int = 512,
        height: int = 512,
        file_name: str = "",
        image: Tensor | None = None,
        class_names: str = "",
    ) -> io.NodeOutput:
        batch_size = 1
        if image is not None:
            batch_size, height, width = image.shape[:3]
        file_names, warnings = _parse_file_names(file_name, batch_size)
        text = serialize_layout(layout)
        return io.NodeOutput(
            text,
            serialize_coco(layout, width, height, file_names, parse_class_names(class_names).names),
            layout_to_elements(layout, width, height),
            strip_valid_tags(layout.caption, layout),
            [layout_to_bounding_boxes(layout, width, height)] * batch_size,
            [layout_to_layer_boxes(layout, width, height)],
            ui=ui.PreviewText(text).as_dict() | create_warning_output(warnings),
        )


NODES = [LayoutControlExport]
