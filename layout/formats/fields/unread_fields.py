"""Accounts for the keys and columns that a reader did not use."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ...errors import LayoutError
from ...messages import Message, format_list
from ..annotations import ImageAnnotations
from ..parsing.measurements import is_measurement, split_values
from .field_aliases import CLASS_ID_KEYS, LABEL_KEYS, NAME_KEYS, is_blank, normalize_key

ROW_NUMBER_KEYS = ("", "index", "idx", "no", "nr", "number", "row", "unnamed0")
IRRELEVANT_KEY_PATTERN = re.compile(
    r"(note|comment|remark|extra).*|.*(score|confidence)s?|conf|prob(ability)?|logits?|(predicted)?iou|area"
    r"|cent(er|re|roid)|keypoints|landmarks|(is)?(occluded|truncated|difficult)|isdepiction|isinside|version"
    r"|time(stamp)?|(track|tracker|detection|instance|annotation|inference|tag)id"
    r"|" + "|".join((*ROW_NUMBER_KEYS, *CLASS_ID_KEYS))
)
"""Keys that are known to affect neither a box nor a name."""
DESCRIPTIVE_KEYS = (
    *LABEL_KEYS,
    *("id", "type", "kind", "role", "color", "colour", "count", "isgroupof", "weight", "priority", "layer", "order"),
    *("mask", "masks", "segmentation", "polygon", "points"),
)
"""Keys that describe a region in a way that the generic readers do not use."""
TRANSFORM_KEY_PATTERN = re.compile("^scale|rotat|^angle|^theta|offset|origin$|crop|padding|grid")
OTHER_ORIGIN_PATTERN = re.compile("(top|upper|image|canvas)?(cent|mid|bottom|lower|right)")
"""Matches the normalized name of an origin other than the top left corner."""
UNREAD_CODE = "fields_unread"
MAX_INSPECTED_LENGTH = 200


def report_unread_fields(
    image: ImageAnnotations, fields: Mapping[str, Any], may_change_box: Callable[[str, Any], bool]
) -> ImageAnnotations:
    """Return `image` with a report line or a warning for each field. `fields` has the keys as the input spells them.

    `may_change_box` takes a normalized key and its value, and selects the fields that are an error.
    """
    irrelevant_titles: list[str] = []
    unread_titles: list[str] = []
    for title, value in fields.items():
        key = normalize_key(title)
        if is_blank(value):
            continue
        if IRRELEVANT_KEY_PATTERN.fullmatch(key) or (key in NAME_KEYS and is_measurement(str(value))):
            irrelevant_titles.append(title)
        elif key not in DESCRIPTIVE_KEYS and may_change_box(key, value):
            raise LayoutError(
                "unknown_field",
                "The field {key!r}, with the value {value!r}, is unknown and may affect the boxes. Rename it to one "
                'that Layout Import\'s help lists, such as "scene" or "strength", or start its name with '
                '"note" to have it ignored.',
                key=title,
                value=value,
            )
        else:
            unread_titles.append(title)
    assumptions = [f"Not used: {format_list(irrelevant_titles)}."] if irrelevant_titles else []
    warnings = create_unread_warnings(unread_titles)
    return image._replace(warnings=[*image.warnings, *warnings], assumptions=[*image.assumptions, *assumptions])


def create_unread_warnings(titles: Collection[str]) -> list[Message]:
    """Return one warning that lists `titles`, or none if there are no titles."""
    if not titles:
        return []
    warning = Message(
        "fields_unread",
        "These fields were not imported: {keys} ({count:,} in total). Layout Import's help lists the names that are "
        'read, such as "caption", "prompt", "text" and a numeric "depth".',
        keys=format_list(sorted(titles)),
        count=len(titles),
    )
    return [warning]


def is_transform(key: str, value: Any) -> bool:
    """Return whether the field moves, scales or rotates the coordinate system. `key` is normalized."""
    if key in ("origin", "anchor") and isinstance(value, str):
        return bool(OTHER_ORIGIN_PATTERN.match(normalize_key(value)))
    if key == "scale" and re.fullmatch(r"1(\.0*)?", str(value)):
        return False
    return bool(TRANSFORM_KEY_PATTERN.search(key)) and is_nonzero_number(value)


def is_nonzero_number(value: Any) -> bool:
    """Return whether `value` is a number other than 0, a string of only numbers, or a container with such a value."""
    if isinstance(value, dict):
        return any(map(is_nonzero_number, value.values()))
    if isinstance(value, list | tuple):
        return any(map(is_nonzero_number, value[:MAX_INSPECTED_LENGTH]))
    if isinstance(value, str):
        cells = split_values(re.sub(r"°|(?<=\d) ?(deg|rad)\w*", "", value[:MAX_INSPECTED_LENGTH]))
        return all(map(is_measurement, cells)) and bool(re.search("[1-9]", "".join(cells)))
    return isinstance(value, int | float) and not isinstance(value, bool) and value != 0
