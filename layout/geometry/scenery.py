"""Distinguishes scenery, such as a sky or a floor, from objects."""

from ..regions import Shape
from .rasterization import WORKING_SIDE, rasterize_shape

MIN_SCENERY_AREA = 2 / 3
MIN_SCENERY_WIDTH = 0.9
"""Sky, ground and rivers span the image's width. A region that spans its height is more often a person."""


def is_scenery(shape: Shape) -> bool:
    bitmap = rasterize_shape(shape, WORKING_SIDE, WORKING_SIDE)
    return bool(bitmap.mean() >= MIN_SCENERY_AREA or bitmap.any(0).mean() >= MIN_SCENERY_WIDTH)
