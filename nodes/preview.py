"""The Layout Preview node."""

import math
import mmap
import sys

import numpy as np
import torch
from comfy_api.latest import io, ui
from torch import Tensor

from ..layout.geometry.rasterization import CroppedMask, rasterize_shape
from ..layout.geometry.size import Size
from ..layout.regions import Layout
from ..layout.visualization.overlays import create_blank_image, draw_cropped_masks, format_overlay_label
from .common import LAYOUTS_CATEGORY, create_layout_input, create_size_inputs, validate_mask_pixel_count
from .tensor_conversion import images_to_tensor, tensor_to_image

BLANK_IMAGE_FILL_OPACITY = 0.3


def _allocate_lazy_zeros(*shape: int) -> Tensor:
    """Return float32 zeros whose pages become resident only when written. `torch.zeros` writes every page."""
    if sys.platform != "linux":
        return torch.from_numpy(np.zeros(shape, np.float32))
    # On Linux, NumPy requests 2 MB pages, so a narrow box would use as much memory as one of the full image width.
    buffer = mmap.mmap(-1, math.prod(shape) * torch.float32.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(buffer, dtype=torch.float32).view(shape)


def _build_mask_batch(layout: Layout, cropped_masks: list[CroppedMask], size: Size) -> Tensor:
    """Return (regions, height, width) masks. A disabled region, or an empty layout, gets one empty mask."""
    batch = _allocate_lazy_zeros(max(len(layout), 1), *size)
    for index, (region, mask) in enumerate(zip(layout, cropped_masks, strict=True)):
        if region.strength:
            batch[index, mask.top : mask.bottom, mask.left : mask.right] = torch.from_numpy(mask.bitmap)
    return batch


class LayoutControlPreview(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutControlPreview",
            display_name="Layout Preview",
            category=LAYOUTS_CATEGORY,
            description="Draws a layout's regions, over an image if you give one, and outputs a mask for each.",
            search_aliases=["draw boxes on image", "layout to masks"],
            inputs=[
                create_layout_input(),
                io.Image.Input("image", optional=True, tooltip="Images to draw the regions on."),
                *create_size_inputs("The preview's {}, when no image is connected."),
            ],
            outputs=[
                io.Image.Output(display_name="image"),
                io.Mask.Output(
                    display_name="masks", tooltip="One mask for each region. It is empty if the region is off."
                ),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, layout: Layout, image: Tensor | None = None, width: int = 512, height: int = 512) -> io.NodeOutput:
        size = Size(height, width) if image is None else Size(image.shape[1], image.shape[2])
        validate_mask_pixel_count(layout, size)
        masks = [CroppedMask.from_bitmap(rasterize_shape(region.shape, *size)) for region in layout]
        labels = [format_overlay_label(region) for region in layout]
        backgrounds = [create_blank_image(width, height)] if image is None else map(tensor_to_image, image)
        fill_opacity = BLANK_IMAGE_FILL_OPACITY if image is None else 0.0
        images = images_to_tensor(
            [draw_cropped_masks(background, masks, labels, fill_opacity) for background in backgrounds]
        )
        # Saving makes two temporary copies of an image. It comes before the mask batch to lower the peak memory.
        preview = ui.PreviewImage(images, cls=cls)
        return io.NodeOutput(images, _build_mask_batch(layout, masks, size), ui=preview)


NODES = [LayoutControlPreview]
