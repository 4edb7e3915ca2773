"""Nodes that convert layouts to masks."""

import torch
from comfy_api.latest import io

from ..layout.editor.region_matching import match_regions_by_phrase
from ..layout.geometry.edit_mask import compute_edit_mask
from ..layout.geometry.size import Size
from ..layout.prompt.mention_removal import remove_deleted_mentions
from ..layout.prompt.prompt_selection import select_global_prompt
from ..layout.regions import Layout
from ..layout.selection import rasterize_phrase_mask, select_regions
from .common import (
    EDITING_CATEGORY,
    REGIONS_CATEGORY,
    LayoutSocket,
    create_layout_input,
    create_phrase_selector_input,
    create_size_inputs,
    validate_mask_pixel_count,
)
from .list_selection import record_list_item, should_skip_list_item


class LayoutControlEditMask(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutControlEditMask",
            display_name="Layout Edit Mask",
            category=EDITING_CATEGORY,
            description="Makes an inpainting mask of what differs between two layouts, to move, replace or "
            "remove an object.",
            search_aliases=["move object", "layout difference", "inpaint"],
            inputs=[
                LayoutSocket.Input("before", tooltip="The layout of the image as it is now."),
                LayoutSocket.Input("after", tooltip="The layout that you want the image to have."),
                *create_size_inputs("The image's {} in pixels.", step=8, optional=False),
                io.Int.Input(
                    "margin",
                    default=16,
                    min=0,
                    max=1024,
                    tooltip="Grows the mask by this many pixels. Raise it if edges or shadows are left behind.",
                ),
                io.String.Input(
                    "text",
                    optional=True,
                    force_input=True,
                    tooltip="The prompt of the image as it is now. If blank, the layout's caption is used.",
                ),
            ],
            outputs=[
                io.Mask.Output(display_name="mask"),
                io.String.Output(
                    display_name="text",
                    tooltip="The prompt without the objects that were deleted or renamed, for Layout Text Encode.",
                ),
            ],
        )

    @classmethod
    def execute(
        cls, before: Layout, after: Layout, width: int, height: int, margin: int, text: str = ""
    ) -> io.NodeOutput:
        mask = compute_edit_mask(before, after, Size(height, width), margin)
        text, _ = select_global_prompt(after, text)
        text = remove_deleted_mentions(text, before, match_regions_by_phrase(before, after))
        return io.NodeOutput(torch.from_numpy(mask).float()[None], text)


class LayoutControlRegionMask(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutControlRegionMask",
            display_name="Region Mask",
            category=REGIONS_CATEGORY,
            description="Makes a mask of the regions that you name, for IPAdapter, ControlNet or inpainting.",
            search_aliases=["layout to mask", "attn_mask"],
            inputs=[create_layout_input(), create_phrase_selector_input(), *create_size_inputs("The image's {}.")],
            outputs=[
                io.Mask.Output(
                    display_name="mask", tooltip="White inside those regions. It is empty if they are all off."
                )
            ],
        )

    @classmethod
    def check_lazy_status(cls, layout: Layout, **_: object) -> list[str]:
        record_list_item(layout)
        return []

    @classmethod
    def execute(cls, layout: Layout, phrase: str, width: int = 512, height: int = 512) -> io.NodeOutput:
        if not should_skip_list_item(layout, phrase):
            select_regions(layout, phrase)  # Raises for an unknown phrase.
        size = Size(height, width)
        validate_mask_pixel_count(layout, size)
        mask = rasterize_phrase_mask(layout, phrase, size) > 0
        return io.NodeOutput(torch.from_numpy(mask).float()[None])


NODES = [LayoutControlEditMask, LayoutControlRegionMask]
