"""Selection of regions by phrase."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .errors import LayoutError
from .geometry.region_masks import FULL_IMAGE, dilate_thin_shapes, rasterize_region_masks
from .geometry.size import Size
from .messages import format_list
from .regions import Box, Layout, Region, get_enabled_regions
from .text_normalization import normalize_phrase, strip_article


def get_phrase_key(phrase: str) -> str:
    """Return `phrase` without its case, accents, separators and leading article."""
    return strip_article(normalize_phrase(phrase))


def has_phrase(region: Region, phrase: str) -> bool:
    return get_phrase_key(region.phrase) == get_phrase_key(phrase)


def select_regions(layout: Sequence[Region], phrase: str) -> tuple[Region, ...]:
    """Return the regions with `phrase`, including disabled ones. Raise `LayoutError` if there are none."""
    if regions := tuple(region for region in layout if has_phrase(region, phrase)):
        return regions
    if not layout:
        raise LayoutError(
            "phrase_in_empty_layout",
            "`phrase` is {phrase!r}, but the layout has no regions. Add a region with that phrase.",
            phrase=phrase,
        )
    raise LayoutError(
        "phrase_not_in_layout",
        "No region has the phrase {phrase!r}. Use one of {available}.",
        phrase=phrase,
        available=format_list(region.phrase for region in layout),
    )


def rasterize_phrase_mask(layout: Layout, phrase: str, size: Size, crop_box: Box = FULL_IMAGE) -> NDArray[np.float32]:
    """Return (height, width) weights: the strength, at most 1, of the regions with `phrase` where they are visible."""
    enabled_regions = get_enabled_regions(layout)
    selected = [region for region in enabled_regions if has_phrase(region, phrase)]
    max_depth = max((region.depth for region in selected if region.depth is not None), default=-np.inf)
    occluders = [region for region in enabled_regions if region.depth is not None and region.depth < max_depth]
    regions = selected + occluders
    shapes = dilate_thin_shapes([region.shape for region in regions], size, crop_box)
    masks = rasterize_region_masks(shapes, [region.depth for region in regions], size, crop_box)
    weights = np.zeros(size, np.float32)
    for region, mask in zip(selected, masks[: len(selected)], strict=True):
        np.maximum(weights, min(region.strength, 1), out=weights, where=mask)
    return weights
