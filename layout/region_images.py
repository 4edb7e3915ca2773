"""Makes the cutouts of Region Image from an image, its mask and its layout."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .editor.region_matching import match_regions_by_phrase
from .errors import LayoutError, error_context
from .geometry.cutouts import Cutout, fit_cutout
from .geometry.rasterization import bitmap_to_box, get_bounding_box, rasterize_guidance_area, rasterize_shape
from .geometry.scenery import is_scenery
from .geometry.segmentation import segment_object
from .geometry.size import Size
from .messages import Message
from .regions import Bitmap, Layout, Mask, Region, get_enabled_regions
from .selection import select_regions

MASK_MODES = ("auto", "object", "background")
"""What is white in a mask."""
MAX_ASPECT_ERROR = 0.05
"""The relative difference up to which two aspect ratios are equal. Sizes are often rounded to multiples of 64."""
MIN_ALPHA = 16
"""Of 255. Background removal leaves faint values over the entire image, which would enlarge the cutout's bounds."""

NO_EDIT = Message(
    "source_layout_unchanged",
    "`image` has no effect: `phrase` is blank, and the layout equals `source_layout`. Move or resize a region, or "
    "name one in `phrase`.",
)
NO_SILHOUETTE = Message(
    "region_image_opaque",
    "All of `image` is inserted, including its background, because it has no alpha and no `mask`. To insert only the "
    "object, connect Load Image's mask or a background remover's to `mask`.",
)


def has_same_aspect_ratio(first: Size, second: Size) -> bool:
    return abs(first.width * second.height / (first.height * second.width) - 1) <= MAX_ASPECT_ERROR


def apply_mask(image: Image.Image, mask: NDArray[np.float32] | None, mask_mode: str = "auto") -> Image.Image:
    """Return `image` as RGBA, with its alpha multiplied by the (height, width) `mask`.

    A uniform mask is ignored: Load Image gives one of 64 x 64 zeros for a file without alpha.
    """
    image = image.convert("RGBA")
    alpha = np.asarray(image.getchannel("A"), np.float32)
    if mask is not None and np.ptp(mask) * 255 >= MIN_ALPHA:
        if not has_same_aspect_ratio(Size(*mask.shape), Size(image.height, image.width)):
            raise LayoutError(
                "region_image_mask_size",
                "`mask` is {mask_width} x {mask_height} px and `image` is {width} x {height} px, which is another "
                "aspect ratio. Connect the mask of this image.",
                mask_width=mask.shape[1],
                mask_height=mask.shape[0],
                width=image.width,
                height=image.height,
            )
        mask = (mask - mask.min()) / np.ptp(mask)
        if mask_mode == "background" or (mask_mode == "auto" and _is_background_white(mask)):
            mask = 1 - mask
        alpha = np.minimum(alpha, 255 * np.asarray(Image.fromarray(mask).resize(image.size, Image.Resampling.BILINEAR)))
    if alpha.max() < MIN_ALPHA:
        raise LayoutError(
            "region_image_transparent",
            "`image` is fully transparent once `mask` is applied. Connect an image that shows the object, or change "
            "the advanced input `mask_mode`.",
        )
    image.putalpha(Image.fromarray(np.where(alpha < MIN_ALPHA, 0, alpha.round()).astype(np.uint8)))
    return image


def _is_background_white(mask: NDArray[np.float32]) -> bool:
    """The background has most of the corners, even around a tightly cropped object. The border resolves a tie."""
    is_white = mask > 0.5
    border = np.concatenate([is_white[0], is_white[-1], is_white[:, 0], is_white[:, -1]])
    corner_count = np.count_nonzero(is_white[[0, 0, -1, -1], [0, -1, 0, -1]])
    return bool(border.mean() > 0.5 if corner_count == 2 else corner_count > 2)


def create_cutouts(
    image: Image.Image, source_layout: Layout | None, regions: Sequence[Region], phrase: str, canvas: Size, stride: int
) -> tuple[dict[Region, Cutout], list[Message]]:
    """Return the cutout of RGBA `image` for each selected region, and warnings. `stride` is that of `fit_cutout`."""
    if source_layout is not None and not phrase.strip():
        sources = _find_moved_objects(get_enabled_regions(regions), source_layout)
        cutouts, warnings = _extract_cutouts(image, source_layout, sources, canvas, stride)
        return cutouts, [NO_EDIT] if set(regions) == set(source_layout) else warnings
    if not (targets := get_enabled_regions(select_regions(regions, phrase))):
        return {}, [
            Message(
                "region_image_disabled",
                "`image` has no effect, because the region {phrase!r} has a `strength` of 0.",
                phrase=phrase,
            )
        ]
    if source_layout is not None:
        with error_context("`source_layout`"):
            candidates = select_regions(source_layout, phrase)
        # A region that has no match is a copy.
        sources = dict.fromkeys(targets, candidates[0]) | _match_sources(targets, candidates)
        return _extract_cutouts(image, source_layout, sources, canvas, stride)
    source_box = bitmap_to_box(np.asarray(image.getchannel("A")) > 0)
    cutouts = {
        region: fit_cutout(image, source_box, get_bounding_box(region.shape, *canvas), canvas) for region in targets
    }
    return cutouts, [NO_SILHOUETTE] if _is_opaque(image) else []


def _is_opaque(image: Image.Image) -> bool:
    """A VAE with an alpha channel decodes an opaque image to values somewhat below 255."""
    return bool(np.asarray(image.getchannel("A")).min() > 127)


def _match_sources(regions: Sequence[Region], candidates: Sequence[Region]) -> dict[Region, Region]:
    """Return the source of each of `regions` that has one. A conditioning lists its regions once per entry."""
    regions = list(dict.fromkeys(regions))
    return {regions[index]: candidates[other] for index, other in match_regions_by_phrase(regions, candidates).items()}


def _find_moved_objects(regions: Sequence[Region], source_layout: Layout) -> dict[Region, Region]:
    """Return the source of each object that has another shape than in `source_layout`, but the same description."""
    return {
        region: source
        for region, source in _match_sources(regions, get_enabled_regions(source_layout)).items()
        if region.shape != source.shape
        and (region.prompt, region.text) == (source.prompt, source.text)
        and not is_scenery(source.shape)
    }


def _extract_cutouts(
    image: Image.Image, source_layout: Layout, sources: dict[Region, Region], canvas: Size, stride: int
) -> tuple[dict[Region, Cutout], list[Message]]:
    """Return each source's object, with the transform from its box to its region's, and warnings."""
    size, cutouts, warnings = Size(image.height, image.width), {}, []
    for region, source in sources.items():
        silhouette = _find_silhouette(image, source_layout, source)
        if silhouette is None:
            silhouette = rasterize_guidance_area(source.shape, *size)
            warnings.append(
                Message(
                    "source_object_not_separated",
                    "The cutout of {phrase!r} includes the background in its region, because their colors are "
                    "similar. Connect the object's silhouette from a segmentation node to `mask`.",
                    phrase=source.phrase,
                )
            )
        isolated = Image.new("RGBA", image.size)
        isolated.paste(image, mask=Image.fromarray(silhouette))
        if not isolated.getbbox():
            raise LayoutError(
                "source_region_transparent",
                "`image` is transparent in the region {phrase!r} of `source_layout`. Connect the layout of this "
                "image, or change `mask` or the advanced input `mask_mode`.",
                phrase=source.phrase,
            )
        source_box, target_box = get_bounding_box(source.shape, *size), get_bounding_box(region.shape, *canvas)
        cutouts[region] = fit_cutout(isolated, source_box, target_box, canvas, stride)
    return cutouts, warnings


def _find_silhouette(image: Image.Image, source_layout: Layout, source: Region) -> Bitmap | None:
    """Return the pixels of `image` that belong to `source` where they are opaque, or None if those are unknown."""
    size = Size(image.height, image.width)
    if isinstance(source.shape, Mask):
        return rasterize_shape(source.shape, *size)
    area = rasterize_guidance_area(source.shape, *size)
    if not _is_opaque(image):
        return area
    neighbors = (region.shape for region in source_layout if region != source and not is_scenery(region.shape))
    return segment_object(np.asarray(image)[..., :3], area, (rasterize_shape(shape, *size) for shape in neighbors))
