"""A patterned cutout of a toy shape, and the metrics for an image that should show it exactly once."""

from collections.abc import Callable, Iterable
from itertools import product

import numpy as np
from layout_control.layout.geometry.rasterization import get_bounding_box, get_pixel_bounds
from layout_control.layout.regions import Layout, Region
from PIL import Image
from scipy import ndimage

from ...toy_models.detection import MIN_COMPONENT_AREA, classify_pixels
from ...toy_models.flux.detector import PALETTE as FLUX_PALETTE
from ...toy_models.shapes import (
    COLORS,
    BoolMask,
    PixelBox,
    WidthHeight,
    compute_area,
    compute_intersection_area,
    rasterize_shape,
)
from ...toy_models.unet.detector import PALETTE as UNET_PALETTE
from .shape_layouts import Case

PALETTE = np.concatenate([UNET_PALETTE, FLUX_PALETTE[len(COLORS) :]])
"""The objects' colors, and then both models' backgrounds."""
CUTOUT_SCALE = 2
"""The cutout's size relative to its box."""
CHECKER_BRIGHTNESS = 0.55
# In pixels of the generated image.
CHECKER_SIDE = 20
EDGE_WIDTH = 4
"""Half a latent position: the distance by which a cutout may be shifted, and the border that is not its interior."""
NEIGHBOR_MARGIN = 16
"""Another object may extend this far beyond its box."""
MIN_IOU = 0.75
MAX_ERROR_RATIO = 2


def get_pixel_box(region: Region, image_size: WidthHeight) -> PixelBox:
    width, height = image_size
    box = get_bounding_box(region.shape, height, width)
    return round(box.x0 * width), round(box.y0 * height), round(box.x1 * width), round(box.y1 * height)


def create_patterned_cutout(case: Case) -> Image.Image:
    """Return the last region's shape as RGBA, with a checkerboard of its color and a darker one."""
    color, kind = case.layout[-1].phrase.split()
    left, top, right, bottom = get_pixel_box(case.layout[-1], (case.width, case.height))
    size = CUTOUT_SCALE * (right - left), CUTOUT_SCALE * (bottom - top)
    is_dark = (np.indices(size[::-1]) // (CUTOUT_SCALE * CHECKER_SIDE)).sum(0) % 2 == 1
    colors = np.where(is_dark[..., None], CHECKER_BRIGHTNESS, 1) * COLORS[color]
    return Image.fromarray(np.dstack([colors, 255 * rasterize_shape(kind, (0, 0, *size), size)]).astype(np.uint8))


def score_cutout(
    image: Image.Image, cutout: Image.Image, layout: Layout, round_trip: Callable[[Image.Image], Image.Image]
) -> dict[str, float]:
    """Compare `image` with `cutout` in the last region. The error ratio is relative to the VAE's `round_trip`."""
    *others, region = layout
    box = left, top, right, bottom = get_pixel_box(region, image.size)
    cutout = cutout.resize((right - left, bottom - top), Image.Resampling.LANCZOS)

    def create_layer(offset: tuple[int, ...]) -> Image.Image:
        layer = Image.new("RGBA", image.size)
        layer.paste(cutout, (left + offset[0], top + offset[1]))
        return layer

    layers = map(create_layer, product(range(-EDGE_WIDTH, EDGE_WIDTH + 1), repeat=2))
    layer = min(layers, key=lambda layer: _compute_interior_error(image, layer))
    expected = Image.composite(layer.convert("RGB"), image, layer.getchannel("A"))
    error_ratio = _compute_interior_error(image, layer) / _compute_interior_error(round_trip(expected), layer)

    silhouette = np.asarray(layer.getchannel("A")) > 127
    color = region.phrase.split()[0]
    same_color_regions = [other for other in others if other.phrase.startswith(color)]
    is_surplus = _find_objects(
        image, [color], same_color_regions, ndimage.maximum_filter(silhouette, 2 * EDGE_WIDTH + 1)
    )
    labels, _ = ndimage.label(ndimage.maximum_filter(silhouette | is_surplus, 2 * EDGE_WIDTH + 1))
    drawn_box = get_pixel_bounds((silhouette | is_surplus) & (labels == labels[silhouette].max()))
    intersection = compute_intersection_area(box, drawn_box)
    iou = intersection / (compute_area(box) + compute_area(drawn_box) - intersection)
    return {
        "in its box": iou >= MIN_IOU,
        "no second copy": int(is_surplus.sum()) < MIN_COMPONENT_AREA,
        "error ratio": error_ratio,
        f"error ratio <= {MAX_ERROR_RATIO}": error_ratio <= MAX_ERROR_RATIO,
    }


def shows_object(image: Image.Image, region: Region, layout: Layout) -> bool:
    """Return whether an object of any color is in `region`, apart from those in the regions of `layout`."""
    is_outside = ~_rasterize_boxes([region], image.size, NEIGHBOR_MARGIN)
    return int(_find_objects(image, COLORS, layout, is_outside).sum()) >= MIN_COMPONENT_AREA


def _compute_interior_error(image: Image.Image, layer: Image.Image) -> float:
    """Return the mean absolute difference, in 8-bit levels."""
    interior = ndimage.minimum_filter(np.asarray(layer.getchannel("A")) > 127, 2 * EDGE_WIDTH + 1)
    return float(np.abs(np.asarray(image)[interior].astype(int) - np.asarray(layer)[interior][:, :3]).mean())


def _find_objects(image: Image.Image, colors: Iterable[str], regions: Iterable[Region], ignored: BoolMask) -> BoolMask:
    """Return the pixels with one of `colors` outside `regions` and `ignored`, without the thin strips along edges."""
    palette_indices, _ = classify_pixels(np.asarray(image), PALETTE)
    has_color = np.isin(palette_indices, [list(COLORS).index(color) for color in colors])
    is_ignored = ignored | _rasterize_boxes(regions, image.size, NEIGHBOR_MARGIN)
    return np.asarray(ndimage.binary_opening(has_color & ~is_ignored, np.ones((EDGE_WIDTH, EDGE_WIDTH))))


def _rasterize_boxes(regions: Iterable[Region], image_size: WidthHeight, margin: int) -> BoolMask:
    mask = np.zeros(image_size[::-1], np.bool_)
    for left, top, right, bottom in (get_pixel_box(region, image_size) for region in regions):
        mask[max(top - margin, 0) : bottom + margin, max(left - margin, 0) : right + margin] = True
    return mask
