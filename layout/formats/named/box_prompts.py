"""The prompts with boxes that ComfyUI builds from elements, for Ideogram, FLUX 3 and MOSS-Image."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ...errors import error_context
from ..annotations import PIXELS, AnnotationFile, Convention, ImageAnnotations
from ..coordinates import CORNERS, Y_FIRST
from ..fields.region_attributes import AttributeReader, reject_geometry_key
from ..parsing.validation import parse_string, require_list, require_mapping
from .comfyui_elements import is_element_list, read_elements

COMPOSITION_KEY = "compositional_deconstruction"
IDEOGRAM_KEYS = (COMPOSITION_KEY, "high_level_description", "style_description", "background", "elements")
STYLE_KEYS = ("aesthetics", "lighting", "photo", "medium", "art_style")
SIZE_KEYS = ("width", "height")

MOSS_KEYS = ("summary", "items", "bbox_coord_space", "bbox_format")
MOSS_COORDINATE_SPACE = "abs_centralized"
MOSS_ORDERS = {"yxyx": Y_FIRST, "xyxy": CORNERS}
MOSS_ITEM_TYPES = ("object", "character", "text")

FLUX_ID_PATTERN = re.compile(r"(?:obj|box)_\d+")
"""FLUX 3 Image Layout Prompt writes "obj", and the FLUX 3 Image API node writes "box"."""
FLUX_TABLE_PATTERN = re.compile(rf'\[\s*\{{\s*"id"\s*:\s*"{FLUX_ID_PATTERN.pattern}"')
CODE_FENCE_PATTERN = re.compile(r"^[ \t]*+```\w*+[ \t\r]*+$", re.MULTILINE)
FLUX_CITATION_PATTERN = re.compile(f"<({FLUX_ID_PATTERN.pattern})>")
FLUX_LEADING_LETTERING_PATTERN = re.compile(r'the text "(?P<text>.*?)"(?:, (?P<desc>.*))?', re.DOTALL)


def is_ideogram_prompt(document: dict[str, Any]) -> bool:
    """Language models also write the composition's keys at the top level."""
    if isinstance(document.get(COMPOSITION_KEY), dict):
        return True
    return document.keys() <= {*IDEOGRAM_KEYS, *SIZE_KEYS} and is_element_list(document.get("elements"))


def read_ideogram_prompt(document: dict[str, Any]) -> AnnotationFile:
    """The caption is the high-level description, the background and the style."""
    reader = AttributeReader(("aspect_ratio",))
    document = document | require_mapping(document.get(COMPOSITION_KEY) or {})
    reader.read_image_keys(document, (*IDEOGRAM_KEYS, *SIZE_KEYS), has_caption=True)
    style = document.get("style_description")
    if isinstance(style, dict):
        style = require_mapping(style)
        reader.record_unread(style, STYLE_KEYS)
        style = ", ".join(_parse_nonblank_strings(map(style.get, STYLE_KEYS)))
    sentences = _parse_nonblank_strings([document.get("high_level_description"), document.get("background"), style])
    annotations = read_elements(require_list(document.get("elements", []), '"elements"'), reader)
    image = ImageAnnotations(
        annotations,
        raw_size=(document.get("width"), document.get("height")),
        caption=_join_sentences(list(dict.fromkeys(sentences))),
        warnings=reader.create_warnings(),
        is_back_to_front=True,
    )
    return AnnotationFile("ComfyUI elements", [image])


def _parse_nonblank_strings(values: Iterable[Any]) -> list[str]:
    return [text for value in values if (text := parse_string(value, "a caption").strip())]


def _join_sentences(sentences: list[str]) -> str:
    """Add a period between two sentences if the first has no closing punctuation."""
    terminated = [sentence if sentence[-1] in ".!?,;:。" else f"{sentence}." for sentence in sentences[:-1]]
    return " ".join([*terminated, *sentences[-1:]])


def is_moss_prompt(document: dict[str, Any]) -> bool:
    return "bbox_coord_space" in document and "items" in document


def read_moss_prompt(document: dict[str, Any]) -> AnnotationFile:
    """The boxes are in pixels from the center of the image, whose size the prompt does not state."""
    if _normalize_keyword(document["bbox_coord_space"]) != MOSS_COORDINATE_SPACE:
        reject_geometry_key("bbox_coord_space", document["bbox_coord_space"])
    box_format = document.get("bbox_format", "yxyx")
    order = MOSS_ORDERS.get(_normalize_keyword(box_format)) or reject_geometry_key("bbox_format", box_format)
    reader = AttributeReader()
    reader.read_image_keys(document, (*MOSS_KEYS, *SIZE_KEYS), has_caption=True)
    with error_context('"summary"'):
        caption = reader.read_image_keys(require_mapping(document.get("summary") or {}))
    elements = [_moss_item_to_element(item) for item in require_list(document["items"], '"items"')]
    annotations = read_elements(elements, reader, Convention(has_centered_origin=True))
    image = ImageAnnotations(
        annotations,
        raw_size=(document.get("width"), document.get("height")),
        caption=caption,
        order=order,
        units=PIXELS,
        warnings=reader.create_warnings(),
        assumptions=["Origin: the center of the image, as the file says."],
        is_back_to_front=True,
    )
    return AnnotationFile("MOSS-Image prompt", [image])


def _normalize_keyword(value: Any) -> str:
    return str(value).strip().lower()


def _moss_item_to_element(item: Any) -> dict[str, Any]:
    element = require_mapping(item)
    if _normalize_keyword(element.get("label")) in MOSS_ITEM_TYPES:
        del element["label"]
    element["desc"] = element.pop("caption", None) or element.pop("label", None)
    return element


def read_flux_prompt(text: str) -> AnnotationFile | None:
    """Read a caption that is followed by a JSON list of rows with FLUX 3's ids. Return None for any other text."""
    text = CODE_FENCE_PATTERN.sub("", text)
    if not (table_start := FLUX_TABLE_PATTERN.search(text)):
        return None
    try:
        rows = json.loads(text[table_start.start() :])
    except ValueError:
        return None
    return read_flux_table(rows, text[: table_start.start()]) if is_flux_table(rows) else None


def is_flux_table(rows: Sequence[Any]) -> bool:
    has_row_keys = all(isinstance(row, dict) and row.keys() <= {"id", "bbox", "desc"} for row in rows)
    return has_row_keys and bool(FLUX_ID_PATTERN.fullmatch(str(rows[0].get("id"))))


def read_flux_table(rows: Sequence[Any], caption: str = "") -> AnnotationFile:
    reader = AttributeReader()
    annotations = read_elements(list(map(_split_flux_lettering, rows)), reader)
    phrases_by_id = {annotation.id: annotation.label for annotation in annotations}
    caption = FLUX_CITATION_PATTERN.sub(lambda citation: str(phrases_by_id.get(citation[1]) or citation[0]), caption)
    image = ImageAnnotations(
        annotations, caption=parse_string(caption).strip(), warnings=reader.create_warnings(), is_back_to_front=True
    )
    return AnnotationFile("FLUX 3 prompt", [image])


def _split_flux_lettering(row: dict[str, Any]) -> dict[str, Any]:
    """The API node writes `the text "LETTERING", DESCRIPTION`, and the prompt builder `DESCRIPTION "LETTERING"`."""
    description = parse_string(row.get("desc"), "a description")
    match = FLUX_LEADING_LETTERING_PATTERN.fullmatch(description)
    leading, trailing = match.groupdict() if match else {}, _split_trailing_lettering(description)
    return row | ((leading or trailing) if str(row.get("id")).startswith("box") else (trailing or leading))


def _split_trailing_lettering(description: str) -> dict[str, str]:
    """Return "desc" and "text", or nothing if `description` does not end in a quotation.

    Both may contain quotes. The lettering is the shortest quotation whose inner quotes are paired, if there is one.
    """
    if not description.endswith('"') or description.endswith(' ""'):
        return {}
    parts = f" {description[:-1]}".split('"')
    start_indices = [index for index in range(len(parts) - 1, 0, -1) if parts[index - 1].endswith(" ")]
    if not start_indices:
        return {}
    start_index = next((index for index in start_indices if (len(parts) - index) % 2), start_indices[0])
    return {"desc": '"'.join(parts[:start_index]), "text": '"'.join(parts[start_index:])}
