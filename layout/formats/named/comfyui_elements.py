"""Reads and writes the elements of ComfyUI's Create Bounding Boxes node, which Ideogram's JSON prompt also uses.

An element's `bbox` is `[y0, x0, y1, x1]` on a grid of 0 to 1000. Elements are listed from back to front.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ...errors import LayoutError, error_context, format_region_label, validate_count
from ...geometry.rasterization import get_bounding_box
from ...limits import MAX_PHRASE_LENGTH, MAX_REGIONS
from ...messages import Message
from ...prompt.region_tags import strip_region_tags
from ...regions import Layout, Region
from ..annotations import (
    Annotation,
    AnnotationFile,
    Convention,
    ImageAnnotations,
    RawGeometry,
    SkippedGeometry,
)
from ..conversion.stacking_order import sort_back_to_front
from ..coordinates import CORNER_AND_SIZE
from ..fields.field_aliases import GRID_CONVENTION, NAME_KEYS, find_scene_keys, has_box, normalize_record
from ..fields.region_attributes import AttributeReader
from ..parsing.measurements import parse_rectangle
from ..parsing.validation import parse_string, require_mapping

NAME = "ComfyUI elements"
GRID_SIZE = 1000
ELEMENT_TYPES = ("obj", "text")
PIXEL_BOX_KEYS = ("x", "y", "width", "height")
"""A BOUNDING_BOX, or a box in the node's `editor_state`, has these keys, and the element's others in "metadata"."""
ELEMENT_KEYS = frozenset(("type", "bbox", "desc", "text", "color_palette", "id", "prompt", "depth", "strength"))
LETTERING_PHRASE = "text"
"""The phrase of an element that has lettering and no description."""
MAX_SHORT_PHRASE_WORDS = 12


def is_element(document: dict[str, Any]) -> bool:
    """Match a box with an element's type or description. With a label or a scene, it is a generic record."""
    if document.keys() - {"label"} == {*PIXEL_BOX_KEYS, "metadata"}:
        return isinstance(document["metadata"], dict) and not {"desc", "text"}.isdisjoint(document["metadata"])
    return isinstance(document.get("bbox"), list | tuple) and _has_element_keys(document)


def is_element_list(values: Any) -> bool:
    if not (isinstance(values, list | tuple) and values and all(isinstance(value, dict) for value in values)):
        return False
    has_element = False
    for document in map(require_mapping, values):
        if is_element(document):
            has_element = True
        elif not _has_element_keys(document) or has_box(normalize_record(document)):  # An element's box is optional.
            return False
    return has_element


def _has_element_keys(document: dict[str, Any]) -> bool:
    if "type" not in document:
        return "desc" in document and document.keys() <= ELEMENT_KEYS
    has_element_type = str(document["type"]).strip().lower() in ELEMENT_TYPES
    record = normalize_record(document)
    return has_element_type and record.keys().isdisjoint(NAME_KEYS) and not find_scene_keys(record)


def read_element(document: dict[str, Any]) -> AnnotationFile:
    return read_element_list([document])


def read_element_list(values: Sequence[Any]) -> AnnotationFile:
    reader = AttributeReader()
    annotations = read_elements(values, reader)
    image = ImageAnnotations(annotations, warnings=reader.create_warnings(), is_back_to_front=True)
    return AnnotationFile(NAME, [image])


def read_elements(
    values: Sequence[Any], reader: AttributeReader, convention: Convention = GRID_CONVENTION
) -> list[Annotation]:
    validate_count(len(values), MAX_REGIONS, "regions")
    annotations = []
    for index, value in enumerate(values):
        with error_context(format_region_label(index, None)):
            annotations.append(_read_annotation(require_mapping(value), reader, convention))
    return annotations


def _read_annotation(element: dict[str, Any], reader: AttributeReader, convention: Convention) -> Annotation:
    known_keys: tuple[str, ...] = ("type", "bbox", "desc", "text")
    name = ""
    if "metadata" in element and element.keys() >= set(PIXEL_BOX_KEYS):
        metadata = require_mapping(element["metadata"])
        # The node keeps the lettering of a box whose type was changed, and does not output it.
        element = metadata | element | ({} if metadata.get("type") == "text" else {"text": ""})
        known_keys, convention = (*known_keys, *PIXEL_BOX_KEYS, "metadata", "label", "name"), Convention()
        name = parse_string(element.get("label") or element.get("name")).strip()
    description = parse_string(element.get("desc"), "a description").strip()
    text = parse_string(element.get("text"), "lettering")
    phrase = name or " ".join(description.split())
    if len(phrase) > MAX_PHRASE_LENGTH:
        phrase = " ".join(phrase.split()[:MAX_SHORT_PHRASE_WORDS])[:MAX_PHRASE_LENGTH]
    prompt = description if description not in ("", phrase) else None
    label = phrase or (LETTERING_PHRASE if text.strip() else None)
    annotation = Annotation(label, partial(_read_geometry, element), convention, prompt=prompt, text=text)
    return reader.read_extra_keys(annotation, element, known_keys)


def _read_geometry(element: dict[str, Any]) -> RawGeometry:
    if element.get("bbox") is not None:
        return parse_rectangle(element["bbox"])
    if element.keys() >= {*PIXEL_BOX_KEYS, "metadata"}:
        return parse_rectangle([element[key] for key in PIXEL_BOX_KEYS], CORNER_AND_SIZE)
    return SkippedGeometry(Message("element_without_box", 'The element has no "bbox".'))


def layout_to_elements(layout: Layout, width: int, height: int) -> list[dict[str, Any]]:
    """Masks and scribbles are rasterized at `width` x `height` pixels to find their bounding boxes."""
    elements = []
    for region in sort_back_to_front(layout):
        box = get_bounding_box(region.shape, height, width)
        (x0, x1), (y0, y1) = round_interval(box.x0, box.x1, GRID_SIZE), round_interval(box.y0, box.y1, GRID_SIZE)
        fields = create_element_fields(region, layout)
        # Ideogram reads the element as JSON, and was trained with the keys in this order.
        elements.append({"type": fields["type"], "bbox": [y0, x0, y1, x1]} | fields)
    return elements


def create_element_fields(region: Region, layout: Layout) -> dict[str, str]:
    """Return the keys of the element for `region`, except its box."""
    description = strip_valid_tags(region.prompt, layout) or region.phrase
    if region.text:
        return {"type": "text", "text": region.text, "desc": description}
    return {"type": "obj", "desc": description}


def strip_valid_tags(text: str, layout: Layout) -> str:
    """Remove region tags, which a box prompt would pass to the model. Text with an invalid tag is literal."""
    try:
        return strip_region_tags(text, len(layout))
    except LayoutError:
        return text


def round_interval(start: float, end: float, side_length: int) -> tuple[int, int]:
    """Return two fractions of `side_length` as integers that differ by at least 1."""
    rounded_start = min(round(start * side_length), side_length - 1)
    return rounded_start, max(round(end * side_length), rounded_start + 1)
