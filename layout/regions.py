"""The layout data model: an immutable sequence of regions. Coordinates are fractions of the image's size.

The class and field names are stored: `.resume` files contain checksums of each shape's `repr`.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import overload

import numpy as np
from numpy.typing import NDArray

from .errors import LayoutError, validate_count
from .limits import (
    MAX_CAPTION_LENGTH,
    MAX_LETTERING_LENGTH,
    MAX_MASK_SIDE,
    MAX_PHRASE_LENGTH,
    MAX_POINTS,
    MAX_REGION_ID_LENGTH,
    MAX_REGION_PROMPT_LENGTH,
    MAX_REGIONS,
    MAX_STRENGTH,
)

type Point = tuple[float, float]
"""(x, y)."""
type Bitmap = NDArray[np.bool_]


@dataclass(frozen=True)
class Box:
    x0: float
    y0: float
    x1: float
    y1: float

    def __post_init__(self) -> None:
        if not (0 <= self.x0 < self.x1 <= 1 and 0 <= self.y0 < self.y1 <= 1):
            raise LayoutError(
                "empty_box",
                "The box has no area inside the image: x is {x0:g} to {x1:g} and y is {y0:g} to {y1:g}, as fractions "
                "of the image size. Give it a positive width and height between 0 and 1.",
                x0=self.x0,
                y0=self.y0,
                x1=self.x1,
                y1=self.y1,
            )

    @property
    def corners(self) -> tuple[float, float, float, float]:
        return self.x0, self.y0, self.x1, self.y1

    @property
    def width(self) -> float:
        return self.x1 - self.x0

    @property
    def height(self) -> float:
        return self.y1 - self.y0


@dataclass(frozen=True)
class Stroke:
    points: tuple[Point, ...]
    width: float
    """A fraction of the image's width."""

    def __post_init__(self) -> None:
        if not self.points:
            raise LayoutError(
                "empty_stroke", "A stroke's `points` is empty. Add at least one point, or remove the stroke."
            )
        if not 0 < self.width <= 1:
            raise LayoutError(
                "stroke_width_out_of_range",
                "A stroke's `width` is {width:g} times the image width. Use a value above 0 and at most 1.",
                width=self.width,
            )


@dataclass(frozen=True)
class Scribble:
    strokes: tuple[Stroke, ...]

    def __post_init__(self) -> None:
        if not self.strokes:
            raise LayoutError(
                "empty_scribble", "The scribble has no strokes. Add at least one stroke, or remove the region."
            )


@dataclass(frozen=True)
class Mask:
    """A bitmap that is scaled to the full image. `bits` is row-major, with one bit per pixel."""

    height: int
    width: int
    bits: bytes = field(repr=False)

    @staticmethod
    def from_bitmap(bitmap: Bitmap) -> "Mask":
        """Return `bitmap` as a mask, with each side max-pooled to at most `MAX_MASK_SIDE` pixels."""
        if not bitmap.any():
            raise LayoutError(
                "empty_mask", "The mask is empty: all of its pixels are 0. Paint the object's area in white."
            )
        for axis, side in enumerate(bitmap.shape):
            if side > MAX_MASK_SIDE:
                bitmap = _max_pool_axis(bitmap, axis)
        return Mask(bitmap.shape[0], bitmap.shape[1], np.packbits(bitmap).tobytes())

    @property
    def bitmap(self) -> Bitmap:
        pixels = np.unpackbits(np.frombuffer(self.bits, np.uint8), count=self.height * self.width)
        return pixels.reshape(self.height, self.width).view(np.bool_)


def _max_pool_axis(bitmap: Bitmap, axis: int) -> Bitmap:
    """Return `bitmap` reduced to `MAX_MASK_SIDE` pixels along `axis`. Max pooling preserves thin lines.

    `np.logical_or.reduceat` gives the same result and is several times slower.
    """
    bin_edges = np.arange(MAX_MASK_SIDE + 1) * bitmap.shape[axis] // MAX_MASK_SIDE
    pooled = bitmap.take(bin_edges[:-1], axis)
    for offset in range(1, np.diff(bin_edges).max()):
        pooled |= bitmap.take(np.minimum(bin_edges[:-1] + offset, bin_edges[1:] - 1), axis)
    return pooled


Shape = Box | Scribble | Mask


@dataclass(frozen=True)
class Region:
    phrase: str
    shape: Shape
    strength: float = 1.0
    """0 disables the region."""
    prompt: str = ""
    """The regional prompt, which is encoded separately from all other text."""
    depth: float | None = None
    """Where two regions with different depths overlap, the one with the lower depth is in front."""
    text: str = ""
    """Lettering that the region must show."""
    id: str = field(default="", compare=False)
    """Identifies the region across renames and moves. It has no effect on the image, so `==` ignores it."""

    def __post_init__(self) -> None:
        validate_count(len(self.phrase), MAX_PHRASE_LENGTH, "characters in a phrase")
        object.__setattr__(self, "phrase", " ".join(self.phrase.split()))
        if not self.phrase:
            raise LayoutError("empty_phrase", "The phrase is empty. Set `phrase` to the name of the region's object.")
        if not 0 <= self.strength <= MAX_STRENGTH:
            raise LayoutError(
                "region_strength_out_of_range",
                "`strength` is {strength}. Use a number from 0 to {limit:g}.",
                strength=self.strength,
                limit=MAX_STRENGTH,
            )
        validate_count(len(self.prompt), MAX_REGION_PROMPT_LENGTH, "characters in a region's prompt")
        validate_count(len(self.text), MAX_LETTERING_LENGTH, "characters in a region's text")
        validate_count(len(self.id), MAX_REGION_ID_LENGTH, "characters in a region's id")
        for name in ("prompt", "text"):
            if getattr(self, name).isspace():
                object.__setattr__(self, name, "")
        if self.depth is not None and not math.isfinite(self.depth):
            raise LayoutError(
                "region_depth_not_finite",
                "`depth` is {depth}. Use a finite number, or leave it empty.",
                depth=self.depth,
            )


class CroppedRegion(Region):
    """A region in a detailer's crop. The crop's own is first, and the image's other phrases follow, disabled."""


@dataclass(frozen=True)
class Layout(Sequence[Region]):
    regions: tuple[Region, ...] = ()
    caption: str = ""
    """The global prompt."""

    def __post_init__(self) -> None:
        validate_count(len(self.caption), MAX_CAPTION_LENGTH, "characters in a caption")
        if self.caption.isspace():
            object.__setattr__(self, "caption", "")

    @overload
    def __getitem__(self, index: int) -> Region: ...
    @overload
    def __getitem__(self, index: slice) -> "Layout": ...
    def __getitem__(self, index: int | slice) -> "Region | Layout":
        return Layout(self.regions[index], self.caption) if isinstance(index, slice) else self.regions[index]

    def __iter__(self) -> Iterator[Region]:
        return iter(self.regions)

    def __len__(self) -> int:
        return len(self.regions)


EMPTY_LAYOUT = Layout()


def get_enabled_regions(regions: Iterable[Region]) -> tuple[Region, ...]:
    """Return the regions whose strength is not 0, for consumers that cannot represent a disabled region."""
    return tuple(region for region in regions if region.strength)


def build_layout(regions: Iterable[Region], caption: str = "") -> Layout:
    """Return `regions` as a layout. A limit raises as soon as it is exceeded, before the iterable is exhausted."""
    layout: list[Region] = []
    point_count = 0
    for region in regions:
        layout.append(region)
        if isinstance(region.shape, Scribble):
            point_count += sum(len(stroke.points) for stroke in region.shape.strokes)
        validate_count(len(layout), MAX_REGIONS, "regions")
        validate_count(point_count, MAX_POINTS, "stroke points")
    return Layout(tuple(layout), caption)
