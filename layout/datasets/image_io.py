"""Loads a dataset's images with their EXIF orientation applied, and transforms layouts to match."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ..errors import LayoutError
from ..formats.coordinates import Canvas
from ..geometry.size import Size
from ..regions import Box, Layout, Mask, Point, Scribble, Shape, build_layout

TRANSPOSING_ORIENTATIONS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}
"""For each EXIF orientation that swaps the axes: whether x and y are flipped after the swap."""
MAX_UINT16 = 65535
ASPECT_RATIO_TOLERANCE = 0.02
"""The relative difference between two aspect ratios that rounding can cause."""


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Yield the image at `path`. Pillow decodes lazily, so errors in the block are translated too."""
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise LayoutError(
            "image_unreadable",
            "The file {file_name} cannot be read as an image ({reason}). Replace or remove it.",
            file_name=path.name,
            reason=str(error),
        ) from None


def validate_image_file(path: Path) -> None:
    """Decode the image, so that a truncated or corrupt file raises a `LayoutError`."""
    with _open_image(path) as image:
        image.draft(None, (1, 1))  # Decode a JPEG at 1/8 scale, which is faster.
        image.load()


def compute_pixel_digest(image: Image.Image) -> str:
    """Return a hash that identifies the image regardless of its file's name, compression and metadata."""
    return hashlib.sha256(repr(image.size).encode() + image.convert("RGBA").tobytes()).hexdigest()[:32]


def read_pixel_digest(path: Path) -> str:
    """Return `compute_pixel_digest` of the file, or an empty string if it is not a readable image."""
    with suppress(LayoutError), _open_image(path) as image:
        return compute_pixel_digest(image)
    return ""


def load_rgb_image(path: Path) -> Image.Image:
    """Return the image in 8-bit RGB, with its EXIF orientation applied and transparency composited over white."""
    with _open_image(path) as stored_image:
        image = ImageOps.exif_transpose(stored_image)
        if image.mode.startswith(("I", "F")):
            image = _convert_to_uint8(image)
        background = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def _convert_to_uint8(image: Image.Image) -> Image.Image:
    """Rescale an integer or float image to 0-255. Only 16-bit modes imply a range; otherwise it is inferred."""
    values = np.asarray(image, np.float32)
    if image.mode.startswith("I;16"):
        white_level = MAX_UINT16
    else:
        white_level = next((level for level in (1, 255) if values.max() <= level), MAX_UINT16)
    return Image.fromarray((values * (255 / white_level)).round().clip(0, 255).astype(np.uint8))


def read_oriented_size(path: Path) -> tuple[Size, int | None]:
    """Return `get_oriented_size` of the image file."""
    with _open_image(path) as image:
        return get_oriented_size(image)


def get_oriented_size(image: Image.Image) -> tuple[Size, int | None]:
    """Return the image's size after its EXIF orientation is applied, and that orientation if it swaps the axes."""
    orientation = image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else None
    if orientation in TRANSPOSING_ORIENTATIONS:
        return Size(height=image.width, width=image.height), orientation
    return Size(height=image.height, width=image.width), None


def is_transposed(canvas: Canvas, image_size: Size) -> bool:
    """Return whether `canvas` has the aspect ratio of the transposed image, and not that of the image."""
    height, width = image_size
    canvas_ratio = canvas.width / canvas.height
    matches_image = math.isclose(canvas_ratio, width / height, rel_tol=ASPECT_RATIO_TOLERANCE)
    return not matches_image and math.isclose(canvas_ratio, height / width, rel_tol=ASPECT_RATIO_TOLERANCE)


def apply_exif_orientation(layout: Layout, orientation: int) -> Layout:
    """Map `layout` from the stored pixels to the oriented image. `orientation` must be one that swaps the axes."""
    flip_x, flip_y = TRANSPOSING_ORIENTATIONS[orientation]

    def transform_point(x: float, y: float) -> Point:
        return 1 - y if flip_x else y, 1 - x if flip_y else x

    def transform_shape(shape: Shape) -> Shape:
        if isinstance(shape, Mask):
            return Mask.from_bitmap(shape.bitmap.T[:: -1 if flip_y else 1, :: -1 if flip_x else 1])
        if isinstance(shape, Scribble):
            strokes = (
                replace(stroke, points=tuple(transform_point(x, y) for x, y in stroke.points))
                for stroke in shape.strokes
            )
            return Scribble(tuple(strokes))
        x0, y0 = transform_point(shape.x0, shape.y0)
        x1, y1 = transform_point(shape.x1, shape.y1)
        return Box(min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1))

    return build_layout((replace(region, shape=transform_shape(region.shape)) for region in layout), layout.caption)
