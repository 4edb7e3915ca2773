"""The user's settings for an import."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import AmbiguousInputError, LayoutError, error_context
from ..limits import MAX_CANVAS_SIDE
from .annotations import UNITS
from .class_names import ClassList, parse_class_names
from .coordinates import ORDERS
from .parsing.validation import parse_float, parse_string

AUTO = "as the format says"
"""The default of `coordinates` and `units`. It is a combo value, which workflows store."""


@dataclass(frozen=True)
class ImportOptions:
    width: int = 0
    height: int = 0
    """With `width`, the canvas that pixel coordinates refer to. It is unset if either is 0."""
    index: int = 0
    """The zero-based index of the image to import."""
    classes: ClassList = ClassList()
    order: str | None = None
    """One of `coordinates.ORDERS`. It overrides the file's coordinate order."""
    units: str | None = None
    """One of `annotations.UNITS`. It overrides the file's units."""
    polygons_as_boxes: bool = False
    size_overrides_file: bool = False
    """Whether `width` and `height` were set for this input. If not, as in an editor, they are only a fallback."""

    def select_image[T](self, images: Sequence[T]) -> T:
        if not 0 <= self.index < len(images):
            raise LayoutError(
                "image_index_out_of_range",
                "The value of {@index} is {index}, but the image count is {count:,}. Use a zero-based index below it.",
                index=self.index,
                count=len(images),
            )
        return images[self.index]


def parse_import_options(
    *,
    width: Any = 0,
    height: Any = 0,
    index: Any = 0,
    class_names: Any = "",
    classes: ClassList | None = None,
    coordinates: Any = AUTO,
    units: Any = AUTO,
    polygons_as_boxes: Any = False,
    size_overrides_file: bool = True,
) -> ImportOptions:
    """Validate Layout Import's inputs, from a node or a request. A number may be a string, and a choice may be None.

    `classes` is an already parsed list, which replaces `class_names`.
    """
    with error_context("`width`, `height` and `index`"):
        width, height, index = (int(parse_float(value)) for value in (width, height, index))
    _validate_size(width, height)
    if coordinates and coordinates not in (AUTO, *ORDERS):
        raise LayoutError(
            "invalid_coordinate_order",
            "The value of {@coordinates} is {order!r}; expected one of {orders}.",
            order=coordinates,
            orders=", ".join(map(repr, ORDERS)),
        )
    if units and units not in (AUTO, *UNITS):
        raise LayoutError(
            "invalid_coordinate_units",
            "The value of {@units} is {units!r}; expected one of {choices}.",
            units=units,
            choices=", ".join(map(repr, UNITS)),
        )
    return ImportOptions(
        width=width,
        height=height,
        index=index,
        classes=classes or parse_class_names(parse_string(class_names, "`class_names`")),
        order=coordinates if coordinates in ORDERS else None,
        units=units if units in UNITS else None,
        polygons_as_boxes=bool(polygons_as_boxes),
        size_overrides_file=size_overrides_file,
    )


def _validate_size(width: int, height: int) -> None:
    if not (0 <= width <= MAX_CANVAS_SIDE and 0 <= height <= MAX_CANVAS_SIDE):
        raise LayoutError(
            "import_size_out_of_range",
            "The size from {@width} and {@height} is {width} x {height}; expected sides of 0 to {limit}.",
            width=width,
            height=height,
            limit=MAX_CANVAS_SIDE,
        )
    if bool(width) != bool(height):
        raise AmbiguousInputError(
            "incomplete_import_size",
            "The size from {@width} and {@height} is {width} x {height}. Set both, or leave both at 0.",
            width=width,
            height=height,
            needs="canvas",
        )
