"""The shapes that both toy models are trained on: their vocabulary, boxes and silhouettes."""

import random
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

type PixelBox = tuple[int, int, int, int]
"""(left, top, right, bottom) in pixels. Right and bottom are exclusive."""
type WidthHeight = tuple[int, int]
"""An image size in pixels, in Pillow's order."""
type RGB = tuple[int, int, int]
type BoolMask = NDArray[np.bool_]

PLURALS = {"circle": "circles", "square": "squares", "triangle": "triangles", "cross": "crosses"}
KINDS = tuple(PLURALS)
COLORS = {
    "red": (230, 30, 30),
    "yellow": (240, 215, 25),
    "green": (25, 205, 35),
    "cyan": (25, 215, 225),
    "blue": (30, 55, 235),
    "purple": (195, 30, 225),
}
COUNT_WORDS = ("a", "two", "three", "four")
DUPLICATE_PROBABILITY = 0.15
# In pixels.
MIN_SIDE = 52
MIN_GAP = 12
IMAGE_MARGIN = 4


@dataclass(frozen=True)
class SceneObject:
    kind: str
    color: str
    box: PixelBox

    @property
    def phrase(self) -> str:
        return f"{self.color} {self.kind}"


def sample_kind_and_color(rng: random.Random, previous: list[tuple[str, str]]) -> tuple[str, str]:
    """Return a random (kind, color), which repeats one of `previous` with `DUPLICATE_PROBABILITY`."""
    if previous and rng.random() < DUPLICATE_PROBABILITY:
        return rng.choice(previous)
    return rng.choice(KINDS), rng.choice(list(COLORS))


def sample_box(rng: random.Random, image_size: WidthHeight, max_side: float) -> PixelBox:
    """Return a nearly square box at least `IMAGE_MARGIN` from the image border."""
    image_width, image_height = image_size
    side = rng.uniform(MIN_SIDE, max_side)
    stretch = rng.uniform(0.93, 1.07)
    width, height = round(side * stretch), round(side / stretch)
    left = rng.randint(IMAGE_MARGIN, image_width - width - IMAGE_MARGIN)
    top = rng.randint(IMAGE_MARGIN, image_height - height - IMAGE_MARGIN)
    return left, top, left + width, top + height


def compute_gap(a: PixelBox, b: PixelBox) -> int:
    """Return the larger of the horizontal and vertical gaps in pixels, which is negative if the boxes overlap."""
    return max(a[0] - b[2], b[0] - a[2], a[1] - b[3], b[1] - a[3])


def compute_area(box: PixelBox) -> int:
    left, top, right, bottom = box
    return (right - left) * (bottom - top)


def compute_intersection_area(a: PixelBox, b: PixelBox) -> int:
    return max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))


def draw_shape(draw: ImageDraw.ImageDraw, kind: str, box: PixelBox, fill: int | RGB) -> None:
    # Pillow's right and bottom coordinates are inclusive.
    left, top, right, bottom = box[0], box[1], box[2] - 1, box[3] - 1
    if kind == "circle":
        draw.ellipse((left, top, right, bottom), fill)
    elif kind == "square":
        draw.rectangle((left, top, right, bottom), fill)
    elif kind == "triangle":
        draw.polygon([((left + right) / 2, top), (right, bottom), (left, bottom)], fill)
    else:
        third_width, third_height = (right - left) / 3, (bottom - top) / 3
        draw.rectangle((left + third_width, top, right - third_width, bottom), fill)
        draw.rectangle((left, top + third_height, right, bottom - third_height), fill)


def render_silhouette(scene_object: SceneObject, image_size: WidthHeight) -> Image.Image:
    """Return a 1-bit image of the object's shape."""
    image = Image.new("1", image_size)
    draw_shape(ImageDraw.Draw(image), scene_object.kind, scene_object.box, 1)
    return image


def rasterize_shape(kind: str, box: PixelBox, image_size: WidthHeight) -> BoolMask:
    """Return the silhouette of a shape as a (height, width) mask."""
    return np.asarray(render_silhouette(SceneObject(kind, "", box), image_size)) > 0
