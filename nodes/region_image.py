"""The Region Image node."""

import node_helpers
from comfy.sd import VAE
from comfy_api.latest import io
from PIL import Image
from torch import Tensor

from ..layout.errors import LayoutError
from ..layout.geometry.size import Size
from ..layout.region_images import MASK_MODES, apply_mask, create_cutouts
from ..layout.regions import Layout
from ..patches.comfyui import keys
from ..patches.conditioning.layout_conditioning import Conditioning
from ..patches.conditioning.region_image import attach_region_images
from ..patches.conditioning.region_override import list_conditioning_regions
from .common import EDITING_CATEGORY, LayoutSocket, create_size_inputs, create_warning_output
from .list_selection import record_list_item, should_skip_list_item


class LayoutControlRegionImage(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        phrase_tooltip = (
            "The name of a region in the layout. All regions with that name are included. "
            "With source_layout, blank selects every object that was moved or resized."
        )
        return io.Schema(
            node_id="LayoutControlRegionImage",
            display_name="Region Image",
            category=EDITING_CATEGORY,
            description="Puts a cutout in the regions that you name. The model paints the scene around it.",
            search_aliases=["insert object", "move object", "product placement", "paste", "cutout"],
            inputs=[
                io.Conditioning.Input("conditioning", tooltip="From Layout Text Encode."),
                io.Vae.Input("vae", tooltip="The model's VAE."),
                io.String.Input("phrase", default="", tooltip=phrase_tooltip),
                io.Image.Input("image", tooltip="An image that shows the object."),
                *create_size_inputs("The generated image's {} in pixels.", step=8, optional=False),
                io.Mask.Input("mask", optional=True, tooltip="The object's silhouette, such as Load Image's mask."),
                LayoutSocket.Input(
                    "source_layout",
                    optional=True,
                    tooltip="The layout of image. The object is cut out of its region there.",
                ),
                io.Float.Input(
                    "end_percent",
                    default=1.0,
                    min=0.05,
                    max=1.0,
                    step=0.05,
                    optional=True,
                    tooltip="1 keeps the cutout's pixels. Lower lets the model match the light, and loses detail.",
                ),
                io.Combo.Input(
                    "mask_mode",
                    options=list(MASK_MODES),
                    default="auto",
                    optional=True,
                    advanced=True,
                    tooltip="What is white in mask. auto takes the color of the mask's corners as the background.",
                ),
            ],
            outputs=[io.Conditioning.Output(display_name="conditioning")],
        )

    @classmethod
    def check_lazy_status(cls, conditioning: Conditioning, **_: object) -> list[str]:
        record_list_item(list_conditioning_regions(conditioning))
        return []

    @classmethod
    def execute(
        cls,
        conditioning: Conditioning,
        vae: VAE,
        phrase: str,
        image: Tensor,
        width: int,
        height: int,
        mask: Tensor | None = None,
        source_layout: Layout | None = None,
        end_percent: float = 1.0,
        mask_mode: str = "auto",
    ) -> io.NodeOutput:
        if not any(keys.LAYOUT in extras for _, extras in conditioning):
            raise LayoutError(
                "region_image_without_layout", "`conditioning` has no layout. Connect Layout Text Encode to it."
            )
        regions, canvas = list_conditioning_regions(conditioning), Size(height, width)
        is_edit = source_layout is not None and not phrase.strip()
        if not is_edit and should_skip_list_item(regions, phrase):
            return io.NodeOutput(conditioning, ui=create_warning_output([]))
        source, stride = _load_source(image, mask, mask_mode), vae.spacial_compression_encode()
        cutouts, warnings = create_cutouts(source, source_layout, regions, phrase, canvas, stride)
        conditioning = attach_region_images(conditioning, cutouts, vae, canvas, end_percent)
        if is_edit:
            conditioning = node_helpers.conditioning_set_values(conditioning, {keys.SOURCE_LAYOUT: source_layout})
        return io.NodeOutput(conditioning, ui=create_warning_output(warnings))


def _load_source(image: Tensor, mask: Tensor | None, mask_mode: str) -> Image.Image:
    masks = None if mask is None else mask.reshape(-1, *mask.shape[-2:])
    for name, batch in (("image", image), ("mask", masks)):
        if batch is not None and len(batch) != 1:
            raise LayoutError(
                "region_image_batch_size",
                "`{parameter}` is a batch of {batch_size}, but a region takes exactly 1. Select one, or convert the "
                "batch to a list to sample once for each.",
                parameter=name,
                batch_size=len(batch),
            )
    pixels = (image[0].float().cpu() * 255).round_().clamp_(0, 255).byte().squeeze(-1).numpy()
    return apply_mask(Image.fromarray(pixels), None if masks is None else masks[0].float().cpu().numpy(), mask_mode)


NODES = [LayoutControlRegionImage]
