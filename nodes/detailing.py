"""The nodes before and after a detailer's sampler. Both take lists, in which a crop refers to its images by index."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import comfy.model_management
import torch
import torch.nn.functional as F
from comfy_api.latest import io
from torch import Tensor

from ..layout.errors import LayoutError, validate_count
from ..layout.evaluation.skipped_regions import exclude_skipped_regions, generate_skip_warnings
from ..layout.formats import split_nonempty_lines
from ..layout.geometry.size import Size
from ..layout.messages import Message, format_list
from ..layout.prompt.prompt_selection import select_global_prompt
from ..layout.region_crops import (
    DEFAULT_PADDING,
    MIN_PADDING,
    SIZE_STEP,
    RegionCrop,
    create_empty_crop,
    plan_crops,
)
from ..layout.regions import Layout
from .common import EDITING_CATEGORY, LayoutSocket, create_layout_input, create_warning_output
from .list_inputs import assign_layout_indices, get_list_item

MAX_AUTO_RESOLUTION = 1024
MAX_CROP_PIXELS = 2**29
"""For all crops together. With their masks they take 8 GiB."""
PlacementSocket = io.Custom("LAYOUT_CONTROL_PLACEMENT")

NO_CROPS = Message(
    "no_regions_to_crop",
    "`layout` has no enabled region outside `skip`. The output is one small crop with an empty mask, and Paste Regions "
    "returns the image unchanged.",
)


class ImageRange(NamedTuple):
    """The samples of one batch that have one layout."""

    list_index: int
    batch_slice: slice
    layout_index: int


class Placement(NamedTuple):
    crop: RegionCrop
    source: ImageRange
    image_shapes: list[tuple[int, ...]]
    """The (batch, height, width) of each item of Crop Regions' `image`."""


class LayoutControlCropRegions(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutControlCropRegions",
            display_name="Crop Regions",
            category=EDITING_CATEGORY,
            description="Enlarges each region of an image, so that a sampler can detail it with its own prompt.",
            search_aliases=["detailer", "adetailer", "face detailer", "inpaint crop"],
            inputs=[
                create_layout_input("The image's layout. Layout Check's follows where the objects were drawn."),
                io.Image.Input("image", tooltip="The image to detail."),
                io.Int.Input(
                    "resolution",
                    default=0,
                    min=0,
                    max=4096,
                    step=SIZE_STEP,
                    optional=True,
                    tooltip="The model's native size, such as 512 or 1024. 0 gives a crop as many pixels as the "
                    f"image, up to {MAX_AUTO_RESOLUTION} x {MAX_AUTO_RESOLUTION}.",
                ),
                io.Float.Input(
                    "padding",
                    default=DEFAULT_PADDING,
                    min=MIN_PADDING,
                    max=4.0,
                    step=0.05,
                    optional=True,
                    advanced=True,
                    tooltip="The context on each side of a region, as a fraction of its longer side. "
                    "Lower enlarges the region more.",
                ),
                io.String.Input(
                    "skip",
                    multiline=True,
                    dynamic_prompts=False,
                    optional=True,
                    tooltip="Phrases of regions that get no crop, one per line.",
                ),
                io.String.Input(
                    "text",
                    optional=True,
                    force_input=True,
                    tooltip="The image's main prompt, if it is not the layout's caption. Each crop's caption is this "
                    "prompt without the other regions' objects.",
                ),
            ],
            outputs=[
                io.Image.Output(display_name="crops", is_output_list=True, tooltip="One for each region."),
                io.Mask.Output(display_name="masks", is_output_list=True, tooltip="For Set Latent Noise Mask."),
                LayoutSocket.Output(
                    display_name="layouts",
                    is_output_list=True,
                    tooltip="Each crop's layout, for a Layout Text Encode with a blank text.",
                ),
                PlacementSocket.Output(display_name="placements", is_output_list=True, tooltip="For Paste Regions."),
            ],
            is_input_list=True,
        )

    @classmethod
    def execute(
        cls,
        layout: list[Layout],
        image: list[Tensor],
        resolution: Sequence[int] = (0,),
        padding: Sequence[float] = (DEFAULT_PADDING,),
        skip: Sequence[str] = (),
        text: Sequence[str] = ("",),
    ) -> io.NodeOutput:
        skipped_phrases = split_nonempty_lines("\n".join(skip))
        warnings = list(generate_skip_warnings(layout, skipped_phrases))
        sources, image_shapes = _list_image_ranges(len(layout), image), _list_image_shapes(image)
        placements, pixel_count = [], 0
        for source in sources:
            comfy.model_management.throw_exception_if_processing_interrupted()
            index, images = source.layout_index, image[source.list_index][source.batch_slice]
            size = Size(*images.shape[1:3])
            crop_resolution = get_list_item(resolution, index) or min(math.isqrt(math.prod(size)), MAX_AUTO_RESOLUTION)
            region_indices = exclude_skipped_regions(layout[index], skipped_phrases)
            pixel_count += len(images) * len(region_indices) * crop_resolution**2
            validate_count(pixel_count, MAX_CROP_PIXELS, "pixels of crops (images x regions x `resolution` squared)")
            caption, _ = select_global_prompt(layout[index], get_list_item(text, index))
            crops, crop_warnings = plan_crops(
                replace(layout[index], caption=caption),
                region_indices,
                size,
                crop_resolution,
                get_list_item(padding, index),
            )
            placements += [Placement(crop, source, image_shapes) for crop in crops]
            warnings += crop_warnings
        if not placements:
            # ComfyUI fails on an empty list, and a blocker would also skip Paste Regions.
            empty_crop = create_empty_crop(layout[0], Size(*image[0].shape[1:3]))
            placements, warnings = [Placement(empty_crop, sources[0], image_shapes)], [*warnings, NO_CROPS]
        return io.NodeOutput(
            [_resize_images(_get_window(image, item), item.crop.size).clamp(0, 1) for item in placements],
            [_resize_weights(item.crop, item.crop.size) for item in placements],
            [item.crop.layout for item in placements],
            placements,
            ui=create_warning_output(warnings),
        )


class LayoutControlPasteRegions(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LayoutControlPasteRegions",
            display_name="Paste Regions",
            category=EDITING_CATEGORY,
            description="Blends the reworked crops of Crop Regions into their image, from back to front.",
            search_aliases=["detailer", "stitch", "uncrop"],
            inputs=[
                io.Image.Input("image", tooltip="The image that Crop Regions was given."),
                io.Image.Input("crops", tooltip="The reworked crops, in their original order and at any size."),
                PlacementSocket.Input("placements", tooltip="From Crop Regions."),
            ],
            outputs=[io.Image.Output(display_name="image", is_output_list=True)],
            is_input_list=True,
        )

    @classmethod
    def execute(cls, image: list[Tensor], crops: list[Tensor], placements: list[Placement]) -> io.NodeOutput:
        _validate_paste_inputs(image, crops, placements)
        results, samples = [batch.clone() for batch in image], (sample for batch in crops for sample in batch)
        samples_by_placement = [[next(samples) for _ in _get_window(image, item)] for item in placements]
        for item, reworked_samples in sorted(
            zip(placements, samples_by_placement, strict=True), key=lambda pair: pair[0].crop.paste_order
        ):
            comfy.model_management.throw_exception_if_processing_interrupted()
            originals, targets = _get_window(image, item), _get_window(results, item)
            weights = _resize_weights(item.crop, Size(*originals.shape[1:3])).movedim(0, -1).to(targets)
            for original, target, reworked in zip(originals, targets, reworked_samples, strict=True):
                target.lerp_(_restore_window(reworked[None, ..., :3].to(target), original[None])[0], weights)
        return io.NodeOutput(results)


def _list_image_ranges(layout_count: int, batches: list[Tensor]) -> list[ImageRange]:
    layout_indices = iter(assign_layout_indices(layout_count, batches, "image"))
    ranges = []
    for list_index, batch in enumerate(batches):
        start = 0
        for layout_index, group in groupby(next(layout_indices) for _ in batch):
            stop = start + len(list(group))
            ranges.append(ImageRange(list_index, slice(start, stop), layout_index))
            start = stop
    return ranges


def _list_image_shapes(batches: list[Tensor]) -> list[tuple[int, ...]]:
    return [tuple(batch.shape[:3]) for batch in batches]


def _get_window(batches: list[Tensor], placement: Placement) -> Tensor:
    """Return a (batch, height, width, 3) view, without any alpha channel."""
    rows, columns = placement.crop.window
    return batches[placement.source.list_index][placement.source.batch_slice, rows, columns, :3]


def _resize_images(images: Tensor, size: Size) -> Tensor:
    """Core's Lanczos filter quantizes to 8 bits, and its other filters alias when they reduce."""
    resized = F.interpolate(images.movedim(-1, 1).float(), size, mode="bicubic", antialias=True)
    return resized.movedim(1, -1).to(images.dtype)


def _resize_weights(crop: RegionCrop, size: Size) -> Tensor:
    """Return a (1, height, width) mask."""
    return F.interpolate(torch.from_numpy(crop.weights)[None, None], size, mode="bilinear")[0]


def _restore_window(reworked: Tensor, original: Tensor) -> Tensor:
    """Return `reworked` at the size of `original`. If that is larger, it keeps the detail that the crop lacked."""
    size, reworked_size = Size(*original.shape[1:3]), Size(*reworked.shape[1:3])
    if math.prod(reworked_size) >= math.prod(size):
        return _resize_images(reworked, size).clamp(0, 1)
    change = reworked - _resize_images(original, reworked_size).clamp(0, 1)
    return (original + _resize_images(change, size)).clamp(0, 1)


def _validate_paste_inputs(image: list[Tensor], crops: list[Tensor], placements: list[Placement]) -> None:
    def format_shapes(shapes: list[tuple[int, ...]]) -> str:
        return format_list((f"{count} of {width} x {height} px" for count, height, width in shapes), str)

    if (shapes := _list_image_shapes(image)) != placements[0].image_shapes:
        raise LayoutError(
            "paste_image_mismatch",
            "`image` has {actual}, but Crop Regions was given {expected}. Connect the same image to both nodes.",
            actual=format_shapes(shapes),
            expected=format_shapes(placements[0].image_shapes),
        )
    crop_count, expected_count = sum(map(len, crops)), sum(len(_get_window(image, item)) for item in placements)
    if crop_count != expected_count:
        raise LayoutError(
            "paste_crop_count",
            "`crops` has {crop_count} images, but Crop Regions made {expected_count}. Connect one image for each crop.",
            crop_count=crop_count,
            expected_count=expected_count,
        )


NODES = [LayoutControlCropRegions, LayoutControlPasteRegions]
