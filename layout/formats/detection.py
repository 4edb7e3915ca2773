"""Detects the format of a text or value and dispatches to its reader.

An import has two stages. A reader extracts labels and raw coordinates into an `AnnotationFile` (annotations.py), and
interprets nothing. conversion/ then resolves class names, units, canvas and coordinate order for every format.

To add an import format, add a module with a predicate and a reader to named/ (voc.py is an example), and register it:

- JSON: add a row to `JSON_FORMATS`.
- XML: add a row to `XML_FORMATS`, and the root tag to `ROOT_TAG_PATTERN` in parsing/xml_document.py.
- Other text: add a row to `TEXT_FORMATS`.
- New key or column names for a plain list of boxes need no module. Add them to fields/field_aliases.py.

Input in no registered format goes to the readers in generic/, which account for every number, tag, key and column.
What they do not use is reported, and is an error if it could change a box or a name.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from ..errors import LayoutError, UnknownFormatError, validate_count
from ..limits import MAX_JSON_LENGTH, MAX_TEXT_LENGTH
from ..messages import Message, format_value
from .annotations import EMPTY_FILE, AnnotationFile
from .conversion.normalization import ImportResult, normalize_annotations
from .fields.field_aliases import find_scene_keys, normalize_record
from .generic.delimited_text import read_table, starts_with_header
from .generic.generic_json import is_box_entry, read_box_list
from .generic.json_containers import read_nested_list, read_nested_mapping
from .generic.parallel_lists import read_parallel_lists
from .generic.region_lines import read_lines
from .named import (
    box_prompts,
    coco,
    comfyui_elements,
    cvat,
    forge_couple,
    grounding_tags,
    keras_yolo,
    label_studio,
    labelme,
    layout_json,
    layout_json_legacy,
    retinanet_csv,
    voc,
)
from .options import ImportOptions
from .parsing.embedded_json import (
    EmbeddedValue,
    create_nesting_error,
    find_embedded_values,
    parse_json,
    validate_json_size,
)
from .parsing.model_replies import extract_answer, validate_closed_fences
from .parsing.text_lines import CAPTION_LINE_PATTERN, count_numbers
from .parsing.validation import parse_string, require_mapping
from .parsing.xml_document import ROOT_TAG_PATTERN, parse_root_element


class JsonFormat(NamedTuple):
    """Both functions take a JSON object whose keys are in lowercase."""

    is_match: Callable[[dict[str, Any]], bool]
    read_document: Callable[[dict[str, Any]], AnnotationFile]


class XmlFormat(NamedTuple):
    """Both functions take the root element."""

    is_match: Callable[[Element], bool]
    read_document: Callable[[Element], AnnotationFile]


class TextFormat(NamedTuple):
    """Both functions take the text, without a model's reasoning."""

    is_match: Callable[[str], bool]
    read_document: Callable[[str], AnnotationFile]


# In each table, the first match is used.
JSON_FORMATS = (
    JsonFormat(layout_json.is_document, layout_json.read_document),
    JsonFormat(labelme.is_document, labelme.read_document),
    JsonFormat(coco.is_document, coco.read_document),
    JsonFormat(label_studio.is_task, label_studio.read_task),
    JsonFormat(box_prompts.is_ideogram_prompt, box_prompts.read_ideogram_prompt),
    JsonFormat(box_prompts.is_moss_prompt, box_prompts.read_moss_prompt),
    JsonFormat(comfyui_elements.is_element, comfyui_elements.read_element),
)
XML_FORMATS = (
    XmlFormat(voc.is_document, voc.read_document),
    XmlFormat(cvat.is_document, cvat.read_document),
)
TEXT_FORMATS = (
    TextFormat(grounding_tags.is_document, grounding_tags.read_document),
    TextFormat(keras_yolo.is_document, keras_yolo.read_document),
    TextFormat(retinanet_csv.is_document, retinanet_csv.read_document),
)

CHARACTERS_PER_SEARCHED_VALUE = 320
"""In a text of at most `limit` characters, `limit` divided by this many values may be searched for boxes."""
DEFAULT_OPTIONS = ImportOptions()
NEGATIVE_PROMPT_PATTERN = re.compile(r"^negative\sprompt:[^\S\n]*+(\S.*)", re.IGNORECASE | re.MULTILINE)
CODE_LINE_PATTERN = re.compile(r"^[ \t]*+(?:```|[\[{])", re.MULTILINE)


def read_layout(value: Any, options: ImportOptions = DEFAULT_OPTIONS) -> ImportResult:
    """Run both import stages for the image at `options.index`."""
    return normalize_annotations(options.select_image(extract_annotations(value).images), options)


def extract_annotations(value: Any, limit: int = MAX_JSON_LENGTH) -> AnnotationFile:
    """Return the raw annotations of every image in a text of at most `limit` characters, or in a parsed value."""
    try:
        return _read_text(value, limit) if isinstance(value, str) else _read_value(value, limit)
    except RecursionError:
        raise create_nesting_error() from None


def _read_text(text: str, limit: int) -> AnnotationFile:
    validate_json_size(text, limit)
    text = text.lstrip("\ufeff").rstrip("\x1a")  # byte order mark, DOS end-of-file marker
    try:
        value = _parse_json_or_json_lines(text, limit)
    except LayoutError:
        raise
    except ValueError as error:
        if len(text) <= MAX_TEXT_LENGTH:
            text = extract_answer(text)
        if root_tag := ROOT_TAG_PATTERN.search(text):
            return _read_xml(parse_root_element(text, root_tag))
        if len(text) > MAX_TEXT_LENGTH:
            raise LayoutError(
                "long_text_not_json",
                "The text is not valid JSON ({cause}), and its {length:,} characters exceed the limit of {limit:,} for "
                "formats other than JSON and XML. Correct the JSON, or split the text.",
                cause=str(error),
                length=len(text),
                limit=MAX_TEXT_LENGTH,
            ) from None
        return _read_free_text(text)
    return _read_value(value, limit)


def _parse_json_or_json_lines(text: str, limit: int) -> Any:
    """JSON Lines are returned as a list."""
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" or not text.lstrip().startswith(("{", "[")):
            raise
    validate_count(text.count("\n"), limit // CHARACTERS_PER_SEARCHED_VALUE, "JSON lines")
    return [parse_json(line) for line in text.split("\n") if line.strip()]


def _read_xml(root: Element) -> AnnotationFile:
    xml_format = next(xml_format for xml_format in XML_FORMATS if xml_format.is_match(root))
    return xml_format.read_document(root)


def _read_value(value: Any, limit: int = MAX_JSON_LENGTH) -> AnnotationFile:
    if not (annotation_file := _ValueSearch(limit).detect_annotations(value)):
        raise UnknownFormatError(
            "unknown_value_format",
            "The value {value!r} is not in a supported layout format. The help of Layout Import lists the formats.",
            value=value,
        )
    return annotation_file


class _ValueSearch:
    """Searches the nested containers of one JSON or Python value, and limits the number of values that it visits."""

    def __init__(self, limit: int = MAX_JSON_LENGTH) -> None:
        self._max_value_count = limit // CHARACTERS_PER_SEARCHED_VALUE
        self._value_count = 0

    def detect_annotations(self, value: Any) -> AnnotationFile | None:
        """Return None if `value` has no annotations."""
        if isinstance(value, dict):
            return self._detect_in_mapping(value)
        if not isinstance(value, list | tuple):
            return None
        if not value:
            return EMPTY_FILE
        if is_box_entry(value):
            return read_box_list([value])
        if len(value) <= self._max_value_count and all(isinstance(item, int | float) for item in value):
            return None
        # Records that name their scenes need no search, so only the text's length limits their count.
        if not (isinstance(value[0], dict) and is_box_entry(value[0]) and find_scene_keys(normalize_record(value[0]))):
            self._count_values(len(value))
        if box_prompts.is_flux_table(value):
            return box_prompts.read_flux_table(value)
        if comfyui_elements.is_element_list(value):
            return comfyui_elements.read_element_list(value)
        if forge_couple.is_mapping(value):
            return forge_couple.read_mapping(value)
        if any(map(is_box_entry, value)):
            return read_box_list(value)
        return read_nested_list(value, self.detect_annotations)

    def _detect_in_mapping(self, mapping: dict[Any, Any]) -> AnnotationFile | None:
        self._count_values(len(mapping) // 8)  # Most of a mapping's values are scalars, which are quick to skip.
        if layout_json_legacy.is_document(mapping):
            return layout_json_legacy.read_document(mapping)
        document = require_mapping(mapping)
        for json_format in JSON_FORMATS:
            if json_format.is_match(document):
                return json_format.read_document(document)
        if is_box_entry(mapping):
            return read_box_list([mapping])
        return read_parallel_lists(mapping) or read_nested_mapping(mapping, self._detect_in_field)

    def _detect_in_field(self, value: Any) -> AnnotationFile | None:
        self._count_values(1)
        return self.detect_annotations(value)

    def _count_values(self, count: int) -> None:
        self._value_count += count
        validate_count(self._value_count, self._max_value_count, "JSON values to search for boxes")


def _read_free_text(text: str) -> AnnotationFile:
    """Read a text that is neither JSON nor XML as a whole, such as a table or a chat model's reply."""
    if flux_prompt := box_prompts.read_flux_prompt(text):
        return flux_prompt
    # The cells of a table may contain brackets and tags, but a table before a JSON value may just explain it.
    is_table = starts_with_header(text) and not CODE_LINE_PATTERN.search(text)
    annotation_file = None if is_table else _read_embedded_values(text)
    if not annotation_file:
        validate_closed_fences(text)
        readers = (text_format.read_document for text_format in TEXT_FORMATS if text_format.is_match(text))
        annotation_file = read_table(text) or next(readers, read_lines)(text)
    return _add_prompt_lines(annotation_file, text)


def _add_prompt_lines(annotation_file: AnnotationFile, text: str) -> AnnotationFile:
    """Use the first line such as "Caption: ..." as the caption, and report further ones and a negative prompt."""
    caption, *other_captions = dict.fromkeys(map(str.strip, CAPTION_LINE_PATTERN.findall(text))) or [""]
    assumptions = [f"Not used as the caption: {format_value(other)}." for other in other_captions[:1]]
    warnings = []
    if match := NEGATIVE_PROMPT_PATTERN.search(text):
        warnings.append(
            Message(
                "negative_prompt_ignored",
                "The negative prompt {text!r} was not imported. Add it to the workflow's negative prompt.",
                text=match[1].strip(),
            )
        )
    images = [
        image._replace(
            caption=image.caption or parse_string(caption),
            assumptions=[*image.assumptions, *assumptions],
            warnings=[*image.warnings, *warnings],
        )
        for image in annotation_file.images
    ]
    return AnnotationFile(annotation_file.format, images)


def _read_embedded_values(text: str) -> AnnotationFile | None:
    """Return None if no JSON or Python value in `text` has annotations."""
    embedded_values = list(find_embedded_values(text))
    search = _ValueSearch()
    used_values = [embedded for embedded in embedded_values if search.detect_annotations(embedded.value)]
    layouts = [embedded.value for embedded in used_values]
    if not layouts:
        return None
    if all(map(is_box_entry, layouts)):
        # Separate boxes form one layout. Mappings without a box are included, so that they are reported.
        validate_closed_fences(text)
        used_values = [item for item in embedded_values if isinstance(item.value, dict) or is_box_entry(item.value)]
        layouts = [[embedded.value for embedded in used_values]]
    if (layout_count := len(set(map(repr, layouts)))) > 1:
        raise LayoutError(
            "multiple_embedded_layouts",
            "The text contains {count} different layouts; expected 1. Remove the others.",
            count=layout_count,
        )
    annotation_file, warnings = _read_value(layouts[0]), _create_unread_line_warnings(text, used_values)
    images = [image._replace(warnings=[*image.warnings, *warnings]) for image in annotation_file.images]
    return AnnotationFile(annotation_file.format, images)


def _create_unread_line_warnings(text: str, embedded_values: Sequence[EmbeddedValue]) -> list[Message]:
    """Return a warning for each line outside the embedded values that has enough numbers for a box."""
    gap_starts = [0, *(embedded.end for embedded in embedded_values)]
    gap_ends = [*(embedded.start for embedded in embedded_values), len(text)]
    return [
        Message(
            "line_outside_json",
            "The line {line!r} is outside the JSON value and was ignored. If it is a region, move it into the JSON.",
            line=line.strip(),
        )
        for start, end in zip(gap_starts, gap_ends, strict=True)
        for line in text[start:end].splitlines()
        if count_numbers(line) >= 4
    ]
