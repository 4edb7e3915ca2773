"""The Layout Editor's stored value: a possibly unfinished layout, and the upstream layout that it was edited from."""

from dataclasses import dataclass, replace
from typing import Any

from ..errors import LayoutError, error_context
from ..formats import ImportOptions, ImportResult, extract_annotations, normalize_annotations, read_layout
from ..formats.annotations import AnnotationFile
from ..formats.coordinates import Canvas
from ..formats.named import layout_json
from ..formats.named.layout_json_schema import EXTRA_KEY
from ..formats.parsing.embedded_json import parse_json, validate_json_size
from ..limits import MAX_JSON_LENGTH
from ..messages import Message
from ..regions import EMPTY_LAYOUT, Layout
from .backdrop import find_image_index
from .region_matching import match_regions
from .three_way_merge import MergeResult, merge_layouts

UNNAMED_PHRASE = "unnamed"
"""The placeholder for a blank phrase. web/editor/layout_json.js uses the same value."""
BASE_KEY = "start_from"
"""The key in the document's "extra" that stores the upstream regions as they were at the last edit."""
BASE_CAPTION_KEY = "start_from_caption"
"""The key in "extra" that stores the upstream caption at the last edit, unless that was empty."""


@dataclass(frozen=True)
class EditorState:
    layout: Layout
    canvas: Canvas | None
    annotation_file: AnnotationFile
    image_index: int
    """The image of `annotation_file` that `layout` and `canvas` belong to."""
    base: Layout | None
    """The merge base, from `BASE_KEY` and `BASE_CAPTION_KEY`."""
    document: dict[str, Any]
    """The parsed text if it is layout JSON of version 2 or later, and otherwise empty."""
    warnings: list[Message]

    @staticmethod
    def parse_text(text: str, options: ImportOptions, image_name: str = "") -> "EditorState":
        """Accept any import format. In layout JSON, a blank phrase becomes `UNNAMED_PHRASE`.

        `image_name` is the file name of the image to select, in place of `options.index`.
        """
        document = _parse_layout_document(text)
        annotation_file = extract_annotations(_fill_blank_phrases(document) if document else text)
        if image_name:
            options = replace(options, index=find_image_index(annotation_file.images, image_name))
        result = normalize_annotations(options.select_image(annotation_file.images), options)
        if document.get("version") not in (2, layout_json.VERSION):
            document = {}
        base_result = _read_merge_base(document, options)
        return EditorState(
            layout=result.layout,
            canvas=result.canvas,
            annotation_file=annotation_file,
            image_index=options.index,
            base=base_result.layout if base_result else None,
            document=document,
            warnings=[*result.warnings, *base_result.warnings] if base_result else result.warnings,
        )

    def apply_edits(self, source: Layout | None) -> MergeResult:
        """Return the upstream layout `source` with this state's edits, or just `layout` if there is no source."""
        if source is None:
            return MergeResult(self.layout, [])
        return merge_layouts(EMPTY_LAYOUT if self.base is None else self.base, self.layout, source)

    def is_source_changed(self, source: Layout | None) -> bool:
        """Return whether there are edits, and `source` differs from the layout that they were made on."""
        return source is not None and self.base not in (None, source, self.layout)

    def build_document(self, layout: Layout) -> dict[str, Any]:
        """Return `layout` as a layout JSON object, with the "extra" of the stored document and of its regions."""
        document = layout_json.layout_to_document(layout)
        stored_regions = self.document.get("regions", ())
        if any(EXTRA_KEY in region for region in stored_regions):
            for index, stored_index in match_regions(layout, self.layout).items():
                if EXTRA_KEY in stored_regions[stored_index]:
                    document["regions"][index][EXTRA_KEY] = stored_regions[stored_index][EXTRA_KEY]
        if EXTRA_KEY in self.document:
            document[EXTRA_KEY] = self.document[EXTRA_KEY]
        return document


def validate_region_phrases(layout: Layout) -> None:
    """Reject an enabled region that still has `UNNAMED_PHRASE`."""
    for index, region in enumerate(layout):
        if region.strength and region.phrase == UNNAMED_PHRASE:
            raise LayoutError(
                "unnamed_editor_region",
                "Region {number} has no name. Enter a phrase, or disable or delete the region.",
                number=index + 1,
            )


def _parse_layout_document(text: str) -> dict[str, Any]:
    """Return the parsed text if it is a JSON object with a list of "regions", and otherwise an empty object."""
    validate_json_size(text, MAX_JSON_LENGTH)
    try:
        value = parse_json(text) if '"regions"' in text else None
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) and isinstance(value.get("regions"), list) else {}


def _fill_blank_phrases(document: dict[str, Any]) -> dict[str, Any]:
    def fill_phrase(region: Any) -> Any:
        phrase = region.get("phrase") if isinstance(region, dict) else None
        return region | {"phrase": UNNAMED_PHRASE} if isinstance(phrase, str) and not phrase.strip() else region

    regions = document.get("regions")
    return document | {"regions": list(map(fill_phrase, regions))} if isinstance(regions, list) else document


def _read_merge_base(document: dict[str, Any], options: ImportOptions) -> ImportResult | None:
    extra = document.get(EXTRA_KEY)
    if not isinstance(extra, dict) or BASE_KEY not in extra:
        return None
    base = {"version": layout_json.VERSION, "caption": extra.get(BASE_CAPTION_KEY), "regions": extra[BASE_KEY]}
    with error_context(f'"{EXTRA_KEY}.{BASE_KEY}"'):
        return read_layout(_fill_blank_phrases(base), options)
