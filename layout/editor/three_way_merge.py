"""Three-way merge of layouts: applies the edits that were made on one layout to a later version of it."""

from dataclasses import fields, replace
from typing import NamedTuple

from ..messages import Message, format_list
from ..regions import Box, Layout, Region, build_layout
from .region_matching import is_editor_id, match_regions

BOX_TOLERANCE = 0.002
"""The maximum difference between the coordinates of equal boxes, in fractions of the image: 1 pixel in 500."""


class MergeResult(NamedTuple):
    layout: Layout
    warnings: list[Message]
    """One for each modified or deleted region that has another phrase in the source, and so may be another object."""


def merge_layouts(base: Layout, edited: Layout, source: Layout) -> MergeResult:
    """Return `source` with every change from `base` to `edited`. In a conflict, `edited` takes precedence."""
    caption = source.caption if edited.caption == base.caption else edited.caption
    if source.regions == base.regions and all(old.id in ("", new.id) for old, new in zip(base, source, strict=True)):
        return MergeResult(build_layout(_fill_missing_ids(edited, base, source), caption), [])
    base_to_edited, source_to_base = match_regions(base, edited), match_regions(source, base)
    regions, warnings = [], []
    added_by_source = set()
    # The indices in `edited` of the regions that are not appended: those that are unchanged or merged.
    consumed_indices = {index for base_index, index in base_to_edited.items() if edited[index] == base[base_index]}
    for source_index, region in enumerate(source):
        if source_index not in source_to_base:
            added_by_source.add(region)
            regions.append(region)
            continue
        base_index = source_to_base[source_index]
        base_region, edited_index = base[base_index], base_to_edited.get(base_index)
        if (
            region.phrase != base_region.phrase
            and edited_index not in consumed_indices
            and not is_editor_id(region.id or base_region.id)
        ):
            warnings.append(_create_rename_warning(base_region, region))
        if edited_index is not None:
            consumed_indices.add(edited_index)
            regions.append(_apply_field_changes(region, base_region, edited[edited_index]))
    used_ids = {region.id for region in regions}
    for index, region in enumerate(edited):
        if index not in consumed_indices and not _is_duplicate(region, added_by_source):
            regions.append(replace(region, id="") if region.id in used_ids else region)
    return MergeResult(build_layout(regions, caption), warnings)


def create_source_changed_warning(source: Layout, merged: Layout) -> Message:
    """Return a warning that names the regions and the caption in which `merged` differs from the new `source`."""
    source_regions = set(source)
    region_note: Message | str = ""
    caption_note: Message | str = ""
    if phrases := format_list(region.phrase for region in merged if region not in source_regions):
        region_note = Message("edited_regions_kept", " These edited regions were kept: {phrases}.", phrases=phrases)
    if source.caption and merged.caption != source.caption:
        caption_note = Message(
            "edited_caption_kept",
            " The edited caption {caption!r} replaces the incoming caption {source_caption!r}.",
            caption=merged.caption,
            source_caption=source.caption,
        )
    return Message(
        "editor_source_changed",
        "The layout in `start_from` has changed since it was edited here, and the edits were applied to it."
        "{region_note}{caption_note} To use the new layout unchanged, press Discard changes.",
        region_note=region_note,
        caption_note=caption_note,
    )


def _fill_missing_ids(edited: Layout, base: Layout, source: Layout) -> list[Region]:
    """Return the regions of `edited`, in its order, with the ids of `source`, which has the regions of `base`."""
    regions = list(edited)
    for base_index, index in match_regions(base, edited).items():
        regions[index] = replace(regions[index], id=regions[index].id or source[base_index].id)
    return regions


def _create_rename_warning(base: Region, source: Region) -> Message:
    return Message(
        "edit_applied_to_renamed_region",
        "The edit or deletion of {old_phrase!r} was applied to {new_phrase!r}, which has its id or shape in "
        "`start_from`. If that is another object, correct it in the editor or press Discard changes.",
        old_phrase=base.phrase,
        new_phrase=source.phrase,
    )


def _is_duplicate(region: Region, candidates: set[Region]) -> bool:
    """Boxes are compared within `BOX_TOLERANCE`, because pixel conversion and the editor round coordinates."""
    if region in candidates:
        return True
    box = region.shape
    return isinstance(box, Box) and any(
        candidate.phrase == region.phrase
        and isinstance(candidate.shape, Box)
        and all(abs(a - b) <= BOX_TOLERANCE for a, b in zip(box.corners, candidate.shape.corners, strict=True))
        and replace(candidate, shape=box) == region
        for candidate in candidates
    )


def _apply_field_changes(region: Region, base: Region, edited: Region) -> Region:
    """The id of `region` is replaced only if it is empty."""
    names = (field.name for field in fields(Region) if field.compare)
    changes = {name: getattr(edited, name) for name in names if getattr(edited, name) != getattr(base, name)}
    return replace(region, **changes, id=region.id or edited.id)
