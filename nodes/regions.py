"""Nodes that add one box or painted mask to a layout."""

from comfy_api.latest import io
from torch import Tensor

from ..layout.errors import error_context, format_region_label
from ..layout.formats.parsing.validation import parse_depth, parse_float
from ..layout.geometry.rasterization import fill_outlines
from ..layout.limits import MAX_STRENGTH
from ..layout.regions import EMPTY_LAYOUT, Box, Layout, Mask, Region, build_layout
from .common import LAYOUTS_CATEGORY, LayoutSocket, create_layout_output
from .tensor_conversion import masks_to_bitmaps


def _create_phrase_input() -> io.Input:
    return io.String.Input("phrase", tooltip="A short name for the object in this region, such as: a rabbit")


def _create_region_inputs() -> list[io.Input]:
    """Return the inputs that follow the shape's inputs in both nodes."""
    strength_tooltip = "Below 1 weakens this region, and 0 turns it off. Above 1 constrains its object more strongly."
    prompt_tooltip = "An optional description for this region alone, such as: a white rabbit with long ears"
    depth_tooltip = "An optional number. Where regions overlap, the one with the lower depth is in front."
    text_tooltip = "Optional lettering that this region must show, such as the words on a sign."
    return [
        io.Float.Input("strength", default=1.0, min=0.0, max=MAX_STRENGTH, step=0.05, tooltip=strength_tooltip),
        LayoutSocket.Input("layout", optional=True, tooltip="A layout to add this region to."),
        io.String.Input("prompt", multiline=True, dynamic_prompts=True, optional=True, tooltip=prompt_tooltip),
        # A text widget, because a number widget cannot be left blank.
        io.MultiType.Input(
            io.String.Input("depth", default="", optional=True, tooltip=depth_tooltip), [io.Float, io.Int]
        ),
        io.String.Input("text", default="", optional=True, tooltip=text_tooltip),
    ]


class LayoutControlBox(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        coordinates = (
            ("x", 0.25, "left edge"),
            ("y", 0.25, "top edge"),
            ("width", 0.5, "width"),
            ("height", 0.5, "height"),
        )
        return io.Schema(
            node_id="LayoutControlBox",
            display_name="Layout Box",
            category=LAYOUTS_CATEGORY,
            description="Adds one named box to a layout.",
            search_aliases=["bounding box", "region"],
            inputs=[
                _create_phrase_input(),
                *(
                    io.Float.Input(
                        name,
                        default=default,
                        min=0.0,
                        max=1.0,
                        step=0.01,
                        round=0.0001,
                        tooltip=f"The box's {description}, as a fraction of the image.",
                    )
                    for name, default, description in coordinates
                ),
                *_create_region_inputs(),
            ],
            outputs=[create_layout_output()],
        )

    @classmethod
    def execute(
        cls,
        phrase: str,
        x: float,
        y: float,
        width: float,
        height: float,
        strength: float,
        layout: Layout = EMPTY_LAYOUT,
        prompt: str = "",
        depth: str | float | None = None,
        text: str = "",
    ) -> io.NodeOutput:
        with error_context(format_region_label(len(layout), phrase)):
            box = Box(x, y, min(parse_float(x + width), 1), min(parse_float(y + height), 1))
            region = Region(phrase, box, strength, prompt, parse_depth(depth), text)
        return io.NodeOutput(build_layout((*layout, region), layout.caption))


class LayoutControlScribble(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        mask_tooltip = "Paint where the object belongs, or draw an outline around that area."
        return io.Schema(
            node_id="LayoutControlScribble",
            display_name="Layout Scribble",
            category=LAYOUTS_CATEGORY,
            description="Adds a painted mask to a layout, as one named region.",
            search_aliases=["mask region", "sketch"],
            inputs=[_create_phrase_input(), io.Mask.Input("mask", tooltip=mask_tooltip), *_create_region_inputs()],
            outputs=[create_layout_output()],
        )

    @classmethod
    def execute(
        cls,
        phrase: str,
        mask: Tensor,
        strength: float,
        layout: Layout = EMPTY_LAYOUT,
        prompt: str = "",
        depth: str | float | None = None,
        text: str = "",
    ) -> io.NodeOutput:
        for bitmap in masks_to_bitmaps(mask):
            with error_context(format_region_label(len(layout), phrase)):
                # The first conversion rejects an empty mask, and limits the resolution at which outlines are filled.
                painted_mask = Mask.from_bitmap(bitmap)
                filled_mask = Mask.from_bitmap(fill_outlines(painted_mask.bitmap))
                region = Region(phrase, filled_mask, strength, prompt, parse_depth(depth), text)
            layout = build_layout((*layout, region), layout.caption)
        return io.NodeOutput(layout)


NODES = [LayoutControlBox, LayoutControlScribble]
