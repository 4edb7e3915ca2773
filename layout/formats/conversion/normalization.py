"""Converts one image's raw annotations, from any format, to a layout."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ...errors import AmbiguousInputError, LayoutError, error_context, format_region_label, validate_count
from ...geometry.rasterization import get_bounding_box
from ...limits import MAX_REGIONS
from ...messages import Message, format_list
from ...regions import Box, Layout, Mask, Region, Shape, build_layout
from ..annotations import (
    FRACTIONS,
    PERCENT,
    PIXELS,
    THOUSANDTHS,
    Annotation,
    BoxedSegmentation,
    CoordinateGeometry,
    ImageAnnotations,
    MaskCrop,
    PoseOrPolygon,
    Rectangle,
    SkippedGeometry,
)
from ..class_names import ClassList
from ..coordinates import CORNERS, X_RANGE_FIRST, Canvas, convert_to_corners
from ..options import ImportOptions
from ..parsing.validation import parse_depth, parse_float, parse_string
from .coordinate_resolver import MIN_PIXEL_COORDINATE, UNIT_RANGES, CoordinateResolver, CoordinateSystem
from .shape_conversion import compute_overshoot, geometry_to_shape, has_zero_area, merge_shapes
from .stacking_order import assign_depths

FALLBACK_CANVAS = Canvas(1024, 1024)
"""Used to merge shapes and to detect sub-pixel boxes if the image size is unknown."""
ROUNDING_TOLERANCE = 1 / 500
"""The equivalent of one pixel, as a fraction of a side, for coordinates in other units that may have been rounded."""
MIN_PERCENTAGE_CANVAS_SIDE = 256
"""On a canvas of at least this size, boxes that all end within 100 pixels are more likely percentages."""
SKIPPED_ZERO_AREA = SkippedGeometry(Message("zero_area_annotation", "Its width or height inside the image is 0."))


class ImportResult(NamedTuple):
    layout: Layout
    canvas: Canvas | None
    """The image size in pixels, if it is known."""
    assumptions: list[str]
    """Report lines that state how the input was interpreted."""
    warnings: list[Message]
    """Input that was ignored, overridden or clipped. A skipped annotation has the code "region_left_out"."""


def normalize_annotations(
    image: ImageAnnotations,
    options: ImportOptions,
    *,
    skip_empty_boxes: bool = False,
    check_interrupted: Callable[[], None] = lambda: None,
) -> ImportResult:
    """A box or polygon with zero area is an error, or is left out with a warning if `skip_empty_boxes` is set.

    `check_interrupted` runs before each annotation, and raises to cancel.
    """
    validate_count(len(image.annotations), MAX_REGIONS, "regions")
    builder = _LayoutBuilder(image, options, skip_empty_boxes)
    labels = _fill_missing_labels(image.annotations, options.classes.names)
    for index, (annotation, label) in enumerate(zip(image.annotations, labels, strict=True)):
        check_interrupted()
        builder.add_annotation(index, annotation, label)
    return builder.build_result()


class _RegionParts(NamedTuple):
    """The shapes of one region, with the location of its first annotation."""

    location: str
    phrase: str
    annotations: list[Annotation]
    shapes: list[Shape]


class _LayoutBuilder:
    """Accumulates the regions, assumptions and warnings of one image."""

    def __init__(self, image: ImageAnnotations, options: ImportOptions, skip_empty_boxes: bool) -> None:
        self._image = image
        self._options = options
        self._skip_empty_boxes = skip_empty_boxes
        self._resolver = CoordinateResolver(image, options)
        self._image_canvas = self._resolver.image_canvas
        self._parts_by_group: dict[Hashable, _RegionParts] = {}
        self._first_location_by_units: dict[str, str] = {}
        self._assumptions = list(image.assumptions)
        self._warnings = list(image.warnings)
        self._left_out_warnings: list[Message] = []
        self._clipped_locations: list[str] = []
        self._has_stated_units = bool(options.units or image.units or image.has_pixel_format)

    def add_annotation(self, index: int, annotation: Annotation, label: str | int | None) -> None:
        location = annotation.location or format_region_label(index, label if isinstance(label, str) else None)
        with error_context(location):
            shape = self._read_shape(annotation, location)
            if annotation.fifth_value is not None:
                annotation = self._apply_fifth_value(annotation, annotation.fifth_value)
            if isinstance(shape, SkippedGeometry):
                warning = Message("region_left_out", "The region was left out. {reason}", reason=shape.reason)
                self._left_out_warnings.append(warning.add_location(location))
                return
            phrase = _label_to_phrase(label, self._options.classes)
        if isinstance(label, int):
            self._assumptions.append("Names: by class id, counted from 0.")
        group = index if annotation.group is None else (phrase, str(annotation.group))
        parts = self._parts_by_group.setdefault(group, _RegionParts(location, phrase, [], []))
        parts.annotations.append(annotation)
        parts.shapes.append(shape)

    def build_result(self) -> ImportResult:
        self._validate_consistent_units()
        canvas = self._image_canvas or FALLBACK_CANVAS
        regions = (self._build_region(parts, canvas) for parts in self._parts_by_group.values())
        layout = build_layout(regions, self._image.caption)
        units = self._first_location_by_units.keys()
        if layout and not (self._image.annotations[0].convention.is_exact and units <= {FRACTIONS}):
            _validate_minimum_box_size(layout, canvas, has_percentages=PERCENT in units)
        if units == {PIXELS} and not self._has_stated_units:
            self._warnings += _check_percentage_range(layout, canvas)
        if self._image.is_back_to_front:
            stacked_layout, stacking_warnings = assign_depths(layout)
            self._warnings += stacking_warnings
            if stacked_layout != layout:
                self._assumptions.append("Depths: from the order of the elements, with the last in front.")
            layout = stacked_layout
        warnings = [*self._left_out_warnings, *dict.fromkeys(self._warnings)]
        if self._clipped_locations:
            warnings.append(_create_clipping_warning(self._clipped_locations))
        return ImportResult(layout, self._image_canvas, list(dict.fromkeys(self._assumptions)), warnings)

    def _apply_fifth_value(self, annotation: Annotation, value: float) -> Annotation:
        """The value is a weight in Forge Couple's order, and otherwise a detector's score or a class id."""
        if (self._options.order or self._image.order) == X_RANGE_FIRST:
            return annotation._replace(strength=value)
        if not 0 < value < 1:
            raise LayoutError(
                "ambiguous_fifth_value",
                "The fifth number, {value:g}, may be a class id, a score or a weight. Remove it, name it with a key, "
                "or set {@coordinates} to {order!r} if it is a weight.",
                value=value,
                order=X_RANGE_FIRST,
            )
        self._warnings.append(Message("score_ignored", "The fifth number of each box was ignored as a score."))
        return annotation

    def _read_shape(self, annotation: Annotation, location: str) -> Shape | SkippedGeometry:
        geometry = self._select_geometry(annotation)
        if isinstance(geometry, Mask) and self._options.polygons_as_boxes and not annotation.convention.is_exact:
            return get_bounding_box(geometry, geometry.height, geometry.width)
        if isinstance(geometry, Mask | SkippedGeometry):
            return geometry
        return self._convert_coordinates(geometry, annotation, location)

    def _select_geometry(self, annotation: Annotation) -> CoordinateGeometry | Mask | SkippedGeometry:
        """Read the geometry. If it has two alternatives, the options select one."""
        geometry = annotation.read_geometry()
        if isinstance(geometry, BoxedSegmentation):
            return geometry.box if self._options.polygons_as_boxes else geometry.read_segmentation()
        if isinstance(geometry, PoseOrPolygon):
            if self._options.classes.has_keypoints:
                return geometry.box
            self._assumptions.append(
                "Long lines are polygons. If they have keypoints, paste data.yaml into `class_names`."
            )
            return geometry.polygons
        return geometry

    def _convert_coordinates(
        self, geometry: CoordinateGeometry, annotation: Annotation, location: str
    ) -> Shape | SkippedGeometry:
        """Return the shape in fractions of the image, and record how its coordinates were interpreted."""
        system = self._resolver.resolve_coordinates(geometry, annotation.convention)
        self._assumptions += system.assumptions
        self._warnings += system.warnings
        if annotation.convention.has_centered_origin and isinstance(geometry, Rectangle):
            geometry, system = _move_origin_to_corner(geometry, system), system._replace(order=CORNERS)
        if isinstance(geometry, MaskCrop) or geometry.units or annotation.convention.units == PIXELS:
            self._has_stated_units = True
        is_in_pixels = system.units == PIXELS
        if is_in_pixels:
            self._image_canvas = system.canvas
        if self._skip_empty_boxes and has_zero_area(geometry, system.canvas, system.order):
            return SKIPPED_ZERO_AREA
        tolerance = 1 if is_in_pixels else ROUNDING_TOLERANCE * UNIT_RANGES[system.units]
        if compute_overshoot(geometry, system.canvas, system.order) > tolerance:
            self._clipped_locations.append(location)
        self._first_location_by_units.setdefault(system.units, location)
        return geometry_to_shape(
            geometry, system.canvas, system.order, is_in_pixels=is_in_pixels, as_box=self._options.polygons_as_boxes
        )

    def _validate_consistent_units(self) -> None:
        locations = self._first_location_by_units
        other_units = [units for units in locations if units in (PIXELS, THOUSANDTHS)]
        if FRACTIONS in locations and other_units:
            with error_context(locations[FRACTIONS]):
                raise AmbiguousInputError(
                    "mixed_coordinate_units",
                    "The coordinates are fractions, but {other_location} uses {other_units}. "
                    "Use the same units for every region, or set {@units}.",
                    other_location=locations[other_units[0]],
                    other_units=other_units[0],
                    needs="units",
                )

    def _merge_fields(self, parts: _RegionParts) -> Annotation:
        """Return the first annotation, with each field from the first part that sets it."""
        annotation = parts.annotations[0]
        if len(parts.annotations) == 1:
            return annotation
        for field in ("strength", "prompt", "depth", "text"):
            values = [getattr(part, field) for part in parts.annotations]
            values = [value for value in values if value != Annotation._field_defaults[field]]
            if values:
                annotation = annotation._replace(**{field: values[0]})
            if values and values.count(values[0]) < len(values):
                warning = Message(
                    "group_field_conflict",
                    "The parts of the region differ in `{field}`. Only the first value, {value!r}, was imported.",
                    field=field,
                    value=values[0],
                )
                self._warnings.append(warning.add_location(parts.location))
        return annotation

    def _build_region(self, parts: _RegionParts, canvas: Canvas) -> Region:
        annotation = self._merge_fields(parts)
        with error_context(parts.location):
            shape = merge_shapes(parts.shapes, canvas, as_box=self._options.polygons_as_boxes)
            return Region(
                parts.phrase,
                shape,
                strength=parse_float(annotation.strength),
                prompt=parse_string(annotation.prompt, "a prompt"),
                depth=parse_depth(annotation.depth),
                text=parse_string(annotation.text, "lettering"),
                id=parse_string(annotation.id, "an id"),
            )


def _move_origin_to_corner(box: Rectangle, system: CoordinateSystem) -> Rectangle:
    """Return the corners of a box whose origin is the center of the canvas. The center is a whole pixel."""
    x0, y0, x1, y1 = convert_to_corners(box.values, system.order)
    center_x, center_y = system.canvas.width // 2, system.canvas.height // 2
    return Rectangle([x0 + center_x, y0 + center_y, x1 + center_x, y1 + center_y])


def _fill_missing_labels(annotations: Sequence[Annotation], names: Sequence[str]) -> Sequence[str | int | None]:
    """Return one label per annotation. If any annotation is unlabeled, `names` replaces all labels, in order."""
    labels = [annotation.label for annotation in annotations]
    if None not in labels or not names:
        return labels
    if len(names) != len(labels):
        raise AmbiguousInputError(
            "name_count_mismatch",
            "The box count is {box_count}, but the name count in {@class_names} is {name_count}. "
            "List one name per line for each box.",
            box_count=len(labels),
            name_count=len(names),
            needs="names",
        )
    return names


def _label_to_phrase(label: str | int | None, classes: ClassList) -> str:
    if label is None:
        raise AmbiguousInputError(
            "missing_box_label", "The box has no label. List one phrase per line in {@class_names}.", needs="names"
        )
    return label if isinstance(label, str) else classes.get_name(label)


def _validate_minimum_box_size(layout: Layout, canvas: Canvas, has_percentages: bool) -> None:
    """Reject a layout in which every region is degenerate, which indicates wrong units."""

    def is_degenerate(region: Region) -> bool:
        # A 2 x 2 grid suffices: a mask or scribble covers at least one pixel of it, so only a box can be degenerate.
        box = get_bounding_box(region.shape, 2, 2)
        # Fractions that are declared as percentages all fall in the top left corner.
        is_in_corner = has_percentages and max(box.corners) * UNIT_RANGES[PERCENT] < MIN_PIXEL_COORDINATE
        return is_in_corner or max(box.width * canvas.width, box.height * canvas.height) < 1

    if all(map(is_degenerate, layout)):
        raise LayoutError(
            "degenerate_boxes",
            "On a {width:g} x {height:g} image, every box is smaller than a pixel or lies within 2% of the top left "
            "corner. Check {@units}, {@coordinates}, {@width} and {@height}.",
            width=canvas.width,
            height=canvas.height,
        )


def _check_percentage_range(layout: Layout, canvas: Canvas) -> list[Message]:
    """Return a warning if boxes that were read as pixels all end within 100 of the origin of a much larger canvas."""
    extents = (
        max(shape.x1 * canvas.width, shape.y1 * canvas.height) if isinstance(shape, Box) else math.inf
        for shape in (region.shape for region in layout)
    )
    if min(canvas.width, canvas.height) < MIN_PERCENTAGE_CANVAS_SIDE or max(extents) > UNIT_RANGES[PERCENT] + 0.5:
        return []
    warning = Message(
        "pixels_may_be_percentages",
        "The boxes were read as pixels, and all lie in the top left 100 x 100 of the {width:g} x {height:g} canvas. "
        "Set {@units} to {percent!r} if they are percentages, or to {pixels!r} to hide this warning.",
        width=canvas.width,
        height=canvas.height,
        percent=PERCENT,
        pixels=PIXELS,
    )
    return [warning]


def _create_clipping_warning(locations: Sequence[str]) -> Message:
    return Message(
        "regions_clipped",
        "Regions clipped to the canvas bounds: {regions} ({count:,} in total). "
        "If this is unintended, check the coordinates, {@units}, {@width} and {@height}.",
        regions=format_list(locations, str),
        count=len(locations),
    )
