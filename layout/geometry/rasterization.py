"""Rasterization of shapes into bitmaps at any resolution. Every shape sets at least one pixel."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import ndimage

from ..regions import Bitmap, Box, Mask, Point, Scribble, Shape

MAX_LINE_THICKNESS = 1 / 8
"""A shape up to this thick, as a fraction of the image's shorter side, is a line. A thicker one is an area."""
MAX_OUTLINE_GAP = 1 / 16
"""An outline with a gap up to this wide, as a fraction of the image's shorter side, is closed."""
WORKING_SIDE = 128
"""The shorter side, in pixels, of the bitmaps on which distance transforms are computed."""
MAX_ASPECT_RATIO = 8
"""Limits the longer side of an intermediate bitmap, as a multiple of its nominal shorter side."""


def rasterize_shape(shape: Shape, height: int, width: int) -> Bitmap:
    """Return the (height, width) bitmap of `shape`. A scribble includes the area that it encloses."""
    if isinstance(shape, Box):
        bitmap = np.zeros((height, width), np.bool_)
        bitmap[_interval_to_slice(shape.y0, shape.y1, height), _interval_to_slice(shape.x0, shape.x1, width)] = True
        return bitmap
    if isinstance(shape, Mask):
        return resize_bitmap(shape.bitmap, height, width)
    supersampling = max(1, WORKING_SIDE // min(height, width))
    lines = _draw_strokes(shape, height * supersampling, width * supersampling)
    return resize_bitmap(lines | _find_enclosed_area(lines), height, width)


def _interval_to_slice(start: float, end: float, pixel_count: int) -> slice:
    """Return the pixels between two fractions of a side, rounded as in BoxDiff's reference implementation.

    An interval that rounds to zero length gets the pixel at its center.
    """
    start_index, stop_index = round(start * pixel_count), round(end * pixel_count)
    if start_index == stop_index:
        start_index = min(int((start + end) / 2 * pixel_count), pixel_count - 1)
        stop_index = start_index + 1
    return slice(start_index, stop_index)


def resize_bitmap(bitmap: Bitmap, height: int, width: int) -> Bitmap:
    """Return `bitmap` at (height, width). A pixel is set if its coverage is at least half of the maximum coverage."""
    source_height, source_width = bitmap.shape
    if (height, width) == (source_height, source_width):
        return bitmap
    if height >= source_height and width >= source_width:
        rows = _compute_nearest_indices(source_height, height)
        columns = _compute_nearest_indices(source_width, width)
        return bitmap.take(columns, axis=1).take(rows, axis=0)
    # Pillow resamples horizontally and then vertically. Most rows are empty and can skip the first pass.
    is_row_nonempty = bitmap.any(axis=1)
    row_coverage = np.zeros((source_height, width), np.float32)
    if is_row_nonempty.any():
        nonempty_rows = bitmap[is_row_nonempty].astype(np.float32)
        row_coverage[is_row_nonempty] = _resample_by_area(nonempty_rows, len(nonempty_rows), width)
    coverage = _resample_by_area(row_coverage, height, width)
    return (coverage > 0) & (coverage >= coverage.max() / 2)


def _compute_nearest_indices(source_length: int, target_length: int) -> NDArray[np.intp]:
    """Return the index of the source pixel under the center of each target pixel."""
    return ((np.arange(target_length) + 0.5) * (source_length / target_length)).astype(np.intp)


def _resample_by_area(coverage: NDArray[np.float32], height: int, width: int) -> NDArray[np.float32]:
    return np.asarray(Image.fromarray(coverage).resize((width, height), Image.Resampling.BOX))


def _draw_strokes(scribble: Scribble, height: int, width: int) -> Bitmap:
    image = Image.new("1", (width, height))
    draw = ImageDraw.Draw(image)
    for stroke in scribble.strokes:
        pixels = np.minimum(np.array(stroke.points) * (width, height), (width - 1, height - 1)).astype(int)
        differs_from_previous = np.r_[True, np.diff(pixels, axis=0).any(axis=1)]
        vertices = pixels[differs_from_previous].tolist()
        radius = max(stroke.width * width - 1, 0) / 2
        draw.line(vertices, fill=1, width=round(2 * radius + 1))
        draw.point(vertices, fill=1)
        for x, y in vertices:
            draw.ellipse((round(x - radius), round(y - radius), round(x + radius), round(y + radius)), fill=1)
    return np.array(image)


def _resize_to_working_size(bitmap: Bitmap) -> Bitmap:
    height, width = bitmap.shape
    scale = WORKING_SIDE / max(min(height, width), max(height, width) / MAX_ASPECT_RATIO)
    return resize_bitmap(bitmap, max(1, round(height * scale)), max(1, round(width * scale)))


def _find_enclosed_area(lines: Bitmap) -> Bitmap:
    """Return the area that `lines` encloses, closing gaps of up to `MAX_OUTLINE_GAP`."""
    radius = MAX_OUTLINE_GAP / 2 * WORKING_SIDE
    padding = int(radius) + 2
    padded_lines = np.pad(_resize_to_working_size(lines), padding)
    components, component_count = ndimage.label(ndimage.distance_transform_edt(~padded_lines) > radius)
    exterior = components == components[0, 0]
    interior = (ndimage.distance_transform_edt(~exterior) > radius + 1)[padding:-padding, padding:-padding]
    enclosed = resize_bitmap(interior, *lines.shape) if component_count > 1 else np.zeros_like(lines)
    # Fully closed outlines are also filled at full resolution, which covers those narrower than the closing radius.
    left, top, right, bottom = get_pixel_bounds(lines)
    background_components, _ = ndimage.label(~np.pad(lines[top:bottom, left:right], 1))
    enclosed[top:bottom, left:right] |= (background_components != background_components[0, 0])[1:-1, 1:-1]
    return enclosed


def _measure_thickness(working_bitmap: Bitmap) -> float:
    """Return the diameter of the largest inscribed circle, as a fraction of `WORKING_SIDE`."""
    return float(2 * ndimage.distance_transform_edt(np.pad(working_bitmap, 1)).max() - 1) / WORKING_SIDE


def fill_outlines(bitmap: Bitmap) -> Bitmap:
    """Return `bitmap` with its outlines filled. A hole in a thick area, as in an inverted mask, is preserved."""
    is_line = _measure_thickness(_resize_to_working_size(bitmap)) <= MAX_LINE_THICKNESS
    return bitmap | _find_enclosed_area(bitmap) if is_line else bitmap


def dilate_thin_shape(shape: Shape, height: int, width: int) -> Shape:
    """Return `shape` dilated to `MAX_LINE_THICKNESS`, so that an object fits in it. A box is returned unchanged.

    `height` and `width` give the image's aspect ratio.
    """
    if isinstance(shape, Box):
        return shape
    working_bitmap = _resize_to_working_size(rasterize_shape(shape, height, width))
    radius = (MAX_LINE_THICKNESS - _measure_thickness(working_bitmap)) / 2 * WORKING_SIDE
    return Mask.from_bitmap(ndimage.distance_transform_edt(~working_bitmap) <= max(radius, 0))


def rasterize_guidance_area(shape: Shape, height: int, width: int) -> Bitmap:
    """Return the area in which guidance may position the object: the low-resolution dilated shape and the exact one."""
    dilated_shape = dilate_thin_shape(shape, height, width)
    return rasterize_shape(shape, height, width) | rasterize_shape(dilated_shape, height, width)


def fill_polygons(polygons: Iterable[Sequence[Point]], height: int, width: int) -> Mask:
    """Return the union of `polygons`, whose vertices are fractions of the image size."""
    image = Image.new("1", (width, height))
    for polygon in polygons:
        vertices = [(min(x * width, width - 1), min(y * height, height - 1)) for x, y in polygon]
        ImageDraw.Draw(image).polygon(vertices, fill=1)
    return Mask.from_bitmap(np.array(image))


def get_pixel_bounds(bitmap: Bitmap) -> tuple[int, int, int, int]:
    """Return (left, top, right, bottom) of the set pixels. `right` and `bottom` are exclusive."""
    columns, rows = np.flatnonzero(bitmap.any(axis=0)), np.flatnonzero(bitmap.any(axis=1))
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1


class CroppedMask(NamedTuple):
    """A bitmap cropped to the bounds of its set pixels, and stored with one bit per pixel."""

    left: int
    top: int
    right: int
    bottom: int
    packed_rows: NDArray[np.uint8]

    @staticmethod
    def from_bitmap(bitmap: Bitmap) -> "CroppedMask":
        left, top, right, bottom = get_pixel_bounds(bitmap)
        return CroppedMask(left, top, right, bottom, np.packbits(bitmap[top:bottom, left:right], axis=1))

    @property
    def bitmap(self) -> Bitmap:
        """(bottom - top, right - left)."""
        return np.unpackbits(self.packed_rows, axis=1, count=self.right - self.left).view(np.bool_)

    def compute_iou(self, other: "CroppedMask") -> float:
        left, top = max(self.left, other.left), max(self.top, other.top)
        height, width = max(min(self.bottom, other.bottom) - top, 0), max(min(self.right, other.right) - left, 0)
        bitmap, other_bitmap = self.bitmap, other.bitmap
        intersection = np.count_nonzero(
            bitmap[top - self.top :, left - self.left :][:height, :width]
            & other_bitmap[top - other.top :, left - other.left :][:height, :width]
        )
        return float(intersection / (np.count_nonzero(bitmap) + np.count_nonzero(other_bitmap) - intersection))


def bitmap_to_box(bitmap: Bitmap) -> Box:
    """Return the bounding box of the set pixels, in fractions of the bitmap's size."""
    height, width = bitmap.shape
    left, top, right, bottom = get_pixel_bounds(bitmap)
    return Box(left / width, top / height, right / width, bottom / height)


def get_bounding_box(shape: Shape, height: int, width: int) -> Box:
    """Return the bounding box of `shape` when rasterized at (height, width). A box is returned unchanged."""
    return shape if isinstance(shape, Box) else bitmap_to_box(rasterize_shape(shape, height, width))
