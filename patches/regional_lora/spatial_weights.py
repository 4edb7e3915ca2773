"""The weight of each regional LoRA at each latent position. Pure tensor functions."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layout.geometry.size import Size
from ...layout.regions import Box, Layout
from ...layout.selection import rasterize_phrase_mask
from .layer_delta import LayerDelta

FEATHER_FRACTION = 1 / 64
"""The feather radius, as a fraction of the latent's shorter side."""


@dataclass(frozen=True, eq=False)
class RegionalLoRA:
    """All LoRAs for the regions with one phrase. Their outputs are summed, as in core's loader."""

    layout: Layout
    phrase: str
    deltas: tuple[tuple[LayerDelta, float], ...]
    """Each with its strength."""


def compute_spatial_weights(loras: Sequence[RegionalLoRA], size: Size, crop_box: Box) -> Tensor:
    """Return (loras, height, width) weights. Where regions of equal depth overlap, their weights sum to at most 1."""
    masks = torch.stack(
        [torch.from_numpy(rasterize_phrase_mask(lora.layout, lora.phrase, size, crop_box)) for lora in loras]
    )
    radius = max(1, round(FEATHER_FRACTION * min(size)))
    padded, kernel_size = F.pad(masks, (radius,) * 4, "replicate"), 2 * radius + 1
    # Feather only outward, so that an object that fills its region gets the full weight.
    feathered = (2 * F.avg_pool2d(padded, kernel_size, stride=1)).clamp(
        masks, F.max_pool2d(padded, kernel_size, stride=1)
    )
    return feathered / feathered.sum(0).clamp(min=1)
