"""Warns the user when a layout has no effect in a sampler. The notices that several methods share are here too."""

import math
from collections.abc import Sequence

from ..layout.errors import LayoutError
from ..layout.geometry.size import Size
from ..layout.messages import Message, format_list, format_value
from ..layout.regions import Box, Region
from .comfyui import keys
from .comfyui.notifications import notify_user
from .comfyui.sampling_context import Cond, SamplingContext, is_cond_active
from .conditioning.layout_conditioning import get_layout_conditioning
from .models.base import Backbone
from .models.incompatible_nodes import has_seamless_tiling
from .models.unet.introspection import get_downsampled_size, list_spatial_transformers

COMPOSITION_END_PERCENT = 0.5
"""The fraction of the noise range after which an image's composition no longer changes."""
MIN_BOX_SIDE_TOKENS = 2
"""A box needs the area of a square with this side, in image tokens."""

LAYOUT_ON_NEGATIVE = Message(
    "layout_only_on_negative",
    "`negative` has a layout, but `positive` has none. Connect Layout Text Encode to `positive`.",
)
UNKNOWN_CROP = Message(
    "unknown_crop",
    "The layout had no effect in this sampler: its input image may be a crop, and the crop's offset is unknown. "
    "That is harmless in an upscaler or a detailer. For a full image, connect `positive` to Layout Text Encode with "
    "no Set Mask in between, or set `denoise` to 0.9 or more.",
)


class GuidanceSkipped(Exception):
    """The run is to proceed without guidance. `notice` gives the reason."""

    def __init__(self, notice: Message) -> None:
        super().__init__(notice)
        self.notice = notice


def verify_mask_coverage(masked_count: int, block_count: int) -> None:
    """`masked_count` is the number of blocks in one pass whose image-to-text attention went through the masks."""
    if not masked_count:
        raise LayoutError(
            "masks_not_applied",
            "The layout's masks reached the image tokens in none of this model's {block_count} blocks, because another "
            "node or loader replaces its attention, as Nunchaku does. Remove that node, or use Layout to Conditioning "
            "instead of Layout Text Encode and Layout Apply.",
            block_count=block_count,
        )
    if masked_count < block_count:
        notify_user(
            Message(
                "masks_partly_applied",
                "The layout's masks reached the image tokens in only {masked_count} of this model's {block_count} "
                "blocks, because another node skips or replaces the others. If objects leave their regions, remove "
                "that node.",
                masked_count=masked_count,
                block_count=block_count,
            )
        )


def warn_if_conds_start_late(sampling: SamplingContext, conds: Sequence[Cond]) -> bool:
    """Warn if none of `conds` is active in a step that determines the composition. Return whether it warned."""
    threshold = sampling.model_sampling.percent_to_sigma(COMPOSITION_END_PERCENT)
    early_sigmas = [sigma for sigma in sampling.sigmas[:-1].tolist() if sigma > threshold]
    if not (sampling.starts_from_noise and conds and early_sigmas):
        return False
    if any(is_cond_active(cond, sigma) for cond in conds for sigma in early_sigmas):
        return False
    notify_user(
        Message(
            "timestep_range_starts_late",
            "The layout's prompt is inactive in the first {percent:.0%} of the noise range, which determines object "
            "positions. Set the `start` of its timestep range to 0.",
            percent=COMPOSITION_END_PERCENT,
        )
    )
    return True


def warn_if_boxes_too_small(
    sampling: SamplingContext, backbone: Backbone, regions: Sequence[Region], *, is_gradient_only: bool
) -> None:
    """Warn of the boxes below the minimum area. Scribbles and masks are exempt, because they are dilated."""
    latent_size = Size(*sampling.noise.shape[-2:])
    grid = _select_token_grid(sampling, backbone, is_gradient_only)
    downscale_ratio = sampling.guider.inner_model.latent_format.spacial_downscale_ratio
    image_height, image_width = (side * downscale_ratio for side in latent_size)
    token_side = math.ceil(max(latent_size) / max(grid)) * downscale_ratio
    min_side = MIN_BOX_SIDE_TOKENS * token_side

    def compute_mask_area(box: Box) -> int:
        """In pixels. Rasterization widens each side to at least one token."""
        sides = box.height * grid.height, box.width * grid.width
        return math.prod(round(max(side, 1) * token_side) for side in sides)

    labels = [
        f"{format_value(region.phrase)} ({box.width * image_width:.0f} x {box.height * image_height:.0f} px)"
        for region in regions
        if isinstance(box := region.shape, Box) and compute_mask_area(box) < min_side**2
    ]
    if labels:
        notify_user(
            Message(
                "boxes_too_small",
                "These regions are too small for the model's grid of {token_side} px, so their objects may be missing: "
                "{regions}. The minimum is {min_side} x {min_side} px, or an equal area. Enlarge them, sample at more "
                "than {width} x {height} px, or inpaint their objects afterward.",
                token_side=token_side,
                regions=format_list(labels, str),
                min_side=min_side,
                width=image_width,
                height=image_height,
            )
        )


def _select_token_grid(sampling: SamplingContext, backbone: Backbone, is_gradient_only: bool) -> Size:
    """Return the finest grid on which objects are positioned.

    On a UNet, the masks act in every attention layer, and the gradient in the coarsest outside the middle block.
    """
    transformers = list_spatial_transformers(sampling.guider.model_patcher)
    levels = [transformer.downsample_level for transformer in transformers if transformer.block[0] != "middle"]
    select_level = max if is_gradient_only else min
    return get_downsampled_size(select_level(levels, default=0), backbone.get_token_grid(sampling.noise.shape))


def _has_regions(cond: Cond) -> bool:
    conditioning = get_layout_conditioning(cond)
    return bool(conditioning and conditioning.regions)


def warn_if_model_unpatched(sampling: SamplingContext, *, has_adapter: bool, has_regional_loras: bool) -> None:
    """Warn of whatever part of a layout is lost on a model without regional attention."""
    conds = list(filter(_has_regions, sampling.iter_conds()))
    if not conds:
        if any(map(_has_regions, sampling.iter_conds(negative=True))):
            notify_user(LAYOUT_ON_NEGATIVE)
        return
    if has_seamless_tiling(sampling):
        remedy = Message(
            "use_masked_conditioning_with_tiling",
            "With Seamless Tiling, use Layout to Conditioning instead of Layout Text Encode.",
        )
    else:
        remedy = Message("add_layout_apply", "Put Layout Apply between the model and this sampler.")
    if not has_adapter and any(entry.image for cond in conds for entry in cond[keys.LAYOUT].regions):
        notify_user(
            Message(
                "only_region_images_applied",
                "The regions' images were inserted in this sampler, but `model` does not come through "
                "Layout Apply, so it may draw their objects again. {remedy}",
                remedy=remedy,
            )
        )
    elif has_regional_loras and not has_adapter:
        notify_user(
            Message(
                "only_regional_loras_applied",
                "The LoRAs were confined to their regions in this sampler, but `model` does not come through "
                "Layout Apply, which positions the objects. {remedy}",
                remedy=remedy,
            )
        )
    elif not (has_adapter or any("gligen" in cond for cond in conds)):
        notify_user(
            Message(
                "model_not_patched",
                "The layout had no effect in this sampler: its `model` does not come through Layout Apply. {remedy}",
                remedy=remedy,
            )
        )
    elif any(region.regional_prompt for cond in conds for region in cond[keys.LAYOUT].regions):
        notify_user(
            Message(
                "regional_prompts_ignored",
                "The regional prompts had no effect in this sampler. {remedy}",
                remedy=remedy,
            )
        )
