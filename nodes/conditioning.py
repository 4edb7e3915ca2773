"""Nodes that add a layout to a conditioning, or modify the layout in one."""

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP
from comfy_api.latest import io, ui
from torch import Tensor

from ..layout.geometry.size import Size
from ..layout.prompt.prompt_selection import select_global_prompt
from ..layout.regions import Layout
from ..patches.conditioning.gligen import add_gligen_boxes
from ..patches.conditioning.layout_conditioning import Conditioning
from ..patches.conditioning.masked_conditioning import create_masked_conditioning
from ..patches.conditioning.region_override import list_conditioning_regions, override_regional_prompt
from ..patches.conditioning.text_encoding import encode_layout
from .common import (
    CATEGORY,
    PLACEMENT_CATEGORY,
    REGIONS_CATEGORY,
    create_layout_input,
    create_phrase_selector_input,
    create_size_inputs,
    create_warning_output,
)
from .list_selection import record_list_item, should_skip_list_item

MASK_LONG_SIDE = 512
"""In pixels, for the masks of Layout to Conditioning. ComfyUI resizes them to the latent."""


class LayoutControlTextEncode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        text_tooltip = (
            "The prompt for the whole image. On SD and SDXL, mention the regions' objects here, and "
            "on Flux and similar models describe only the setting. If blank, the layout's caption is used."
        )
        return io.Schema(
            node_id="LayoutControlTextEncode",
            display_name="Layout Text Encode",
            category=CATEGORY,
            description="Replaces CLIP Text Encode, and attaches a layout to the conditioning.",
            search_aliases=["clip text encode", "regional prompt"],
            inputs=[
                io.Clip.Input("clip", tooltip="The checkpoint's text encoder."),
                create_layout_input(),
                io.String.Input("text", multiline=True, dynamic_prompts=True, tooltip=text_tooltip),
                io.Conditioning.Input(
                    "main_conditioning",
                    optional=True,
                    tooltip="Use this in place of text if the model has its own encoder node for reference images, "
                    "such as Text Encode Qwen Image 2.1. Not for SD or SDXL.",
                ),
            ],
            outputs=[
                io.Conditioning.Output(display_name="conditioning"),
                io.String.Output(
                    display_name="prompt", tooltip="The prompt as it was encoded, with any phrases that were added."
                ),
                io.String.Output(
                    display_name="matches",
                    tooltip="The prompt with each region's words tagged, such as [1: cat] for region 1.",
                ),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls, clip: CLIP, layout: Layout, text: str, main_conditioning: Conditioning | None = None
    ) -> io.NodeOutput:
        result = encode_layout(clip, layout, text, main_conditioning)
        ui_output = ui.PreviewText(result.matches).as_dict() | create_warning_output(result.warnings)
        return io.NodeOutput(result.conditioning, result.text, result.matches, ui=ui_output)


class LayoutControlRegionConditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutControlRegionConditioning",
            display_name="Region Conditioning",
            category=REGIONS_CATEGORY,
            description="Replaces the prompt of the regions that you name with any conditioning.",
            search_aliases=["regional redux", "regional style", "reference image"],
            inputs=[
                io.Conditioning.Input("conditioning", tooltip="From Layout Text Encode."),
                create_phrase_selector_input(),
                io.Conditioning.Input(
                    "region_conditioning",
                    tooltip="The conditioning for those regions, such as from CLIP Text Encode or Apply Style Model.",
                ),
            ],
            outputs=[io.Conditioning.Output(display_name="conditioning")],
        )

    @classmethod
    def check_lazy_status(cls, conditioning: Conditioning, **_: object) -> list[str]:
        record_list_item(list_conditioning_regions(conditioning))
        return []

    @classmethod
    def execute(cls, conditioning: Conditioning, phrase: str, region_conditioning: Conditioning) -> io.NodeOutput:
        if should_skip_list_item(list_conditioning_regions(conditioning), phrase):
            return io.NodeOutput(conditioning)
        return io.NodeOutput(override_regional_prompt(conditioning, phrase, region_conditioning))


class LayoutControlToConditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutControlToConditioning",
            display_name="Layout to Conditioning (other models)",
            category=PLACEMENT_CATEGORY,
            description="Turns a layout into masked conditioning, for models that Layout Apply does not "
            "support. Each region makes sampling slower.",
            search_aliases=["set mask", "regional prompt", "wan", "hidream"],
            inputs=[
                io.Clip.Input("clip", tooltip="The model's text encoder."),
                create_layout_input(),
                io.String.Input(
                    "text",
                    multiline=True,
                    dynamic_prompts=True,
                    tooltip="The prompt for everything outside the regions. If blank, the layout's caption is used.",
                ),
                *create_size_inputs("The image's {}. Only the aspect ratio matters."),
            ],
            outputs=[io.Conditioning.Output(display_name="conditioning")],
        )

    @classmethod
    def execute(cls, clip: CLIP, layout: Layout, text: str, width: int = 512, height: int = 512) -> io.NodeOutput:
        scale = MASK_LONG_SIDE / max(width, height)
        mask_size = Size(max(1, round(height * scale)), max(1, round(width * scale)))
        text, warnings = select_global_prompt(layout, text)
        conditioning = create_masked_conditioning(clip, layout, text, mask_size)
        return io.NodeOutput(conditioning, ui=create_warning_output(warnings))


class LayoutControlGLIGEN(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutControlGLIGEN",
            display_name="Layout to GLIGEN",
            category=PLACEMENT_CATEGORY,
            description="Adds every region to a conditioning as a GLIGEN text box.",
            search_aliases=["gligen textbox"],
            inputs=[
                io.Conditioning.Input("conditioning", tooltip="The positive prompt."),
                io.Clip.Input("clip", tooltip="The checkpoint's text encoder."),
                io.Gligen.Input("gligen", tooltip="From Load GLIGEN Model."),
                create_layout_input(),
                io.Latent.Input("latent", tooltip="The latent that you will sample. Only its size is used."),
            ],
            outputs=[io.Conditioning.Output(display_name="conditioning")],
        )

    @classmethod
    def execute(
        cls, conditioning: Conditioning, clip: CLIP, gligen: ModelPatcher, layout: Layout, latent: dict[str, Tensor]
    ) -> io.NodeOutput:
        latent_size = Size(*latent["samples"].shape[-2:])
        return io.NodeOutput(add_gligen_boxes(conditioning, clip, gligen, layout, latent_size))


NODES = [LayoutControlTextEncode, LayoutControlRegionConditioning, LayoutControlToConditioning, LayoutControlGLIGEN]
