"""Finds the regions that represent the same object in two versions of a layout."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Sequence

from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from ..geometry.rasterization import get_bounding_box
from ..regions import Layout, Region
from ..selection import get_phrase_key

type MatchKey = Callable[[Region], Hashable | None]

SEQUENTIAL_ID = re.compile(r"(\D{2,})?\d+")
"""An id such as "2" or "object_2", which passes to another region when rows are inserted or removed."""
RANDOM_ID = re.compile(r"lc-[0-9a-f]{8}")
"""The id that the editor gives a new region. No other object has it."""
FORMER_PHRASE_PREFIX = "was:"
"""If the editor renames a region that has no id, the id becomes this prefix and the start of the former phrase."""
MAX_FORMER_PHRASE_LENGTH = 190


def _get_original_phrase(region: Region) -> str:
    """Return the start of the phrase that `region` had before any rename in the editor."""
    is_renamed = region.id.startswith(FORMER_PHRASE_PREFIX)
    return region.id.removeprefix(FORMER_PHRASE_PREFIX) if is_renamed else region.phrase[:MAX_FORMER_PHRASE_LENGTH]


MATCH_KEYS: tuple[MatchKey, ...] = (
    lambda region: (region.id, region) if region.id else None,
    lambda region: region.id if RANDOM_ID.fullmatch(region.id) else None,
    lambda region: (region.id, region.phrase) if region.id and not SEQUENTIAL_ID.fullmatch(region.id) else None,
    lambda region: region,
    lambda region: (region.phrase, region.shape),
    lambda region: (region.id, region.phrase) if region.id else None,
    lambda region: (region.id, region.shape) if region.id else None,
    lambda region: region.shape,
    _get_original_phrase,
    lambda region: region.phrase,
)
"""The most specific key is first. A region whose key is None is skipped."""
RASTER_SIDE = 128
"""The resolution at which the bounding boxes of masks and scribbles are compared."""


def match_regions(first: Layout, second: Layout) -> dict[int, int]:
    """Return a one-to-one mapping from indices in `first` to indices in `second`. Ties are resolved by distance."""
    matches: dict[int, int] = {}
    for match_key in MATCH_KEYS:
        first_groups = _group_unmatched_indices(first, match_key, set(matches))
        second_groups = _group_unmatched_indices(second, match_key, set(matches.values()))
        for key, first_indices in first_groups.items():
            if second_indices := second_groups.get(key):
                pairs = _match_by_distance(first, first_indices, second, second_indices)
                matches.update(pair for pair in pairs if not _are_distinct_objects(first[pair[0]], second[pair[1]]))
    return matches | _match_by_id_alone(first, second, matches)


def match_regions_by_phrase(first: Sequence[Region], second: Sequence[Region]) -> dict[int, int]:
    """Return `match_regions` within each phrase, among the enabled regions. A renamed region has no match."""

    def get_key(region: Region) -> str | None:
        return get_phrase_key(region.phrase) if region.strength else None

    matches: dict[int, int] = {}
    second_groups = _group_unmatched_indices(second, get_key, ())
    for key, first_indices in _group_unmatched_indices(first, get_key, ()).items():
        second_indices = second_groups.get(key, [])
        pairs = match_regions(
            Layout(tuple(first[index] for index in first_indices)),
            Layout(tuple(second[index] for index in second_indices)),
        )
        matches |= {first_indices[index]: second_indices[other] for index, other in pairs.items()}
    return matches


def is_editor_id(region_id: str) -> bool:
    """Return whether the editor assigned `region_id`, so that it identifies an object across a rename."""
    return bool(RANDOM_ID.fullmatch(region_id)) or region_id.startswith(FORMER_PHRASE_PREFIX)


def _are_distinct_objects(first: Region, second: Region) -> bool:
    return bool(first.id and second.id) and first.id != second.id and first.phrase != second.phrase


def _match_by_id_alone(first: Layout, second: Layout, matches: dict[int, int]) -> dict[int, int]:
    """Return the pairs that were both renamed and moved, or none if `second` may be another scene with the same ids.

    Each pair needs one other region with an unchanged id, phrase and shape. A changed caption needs one more, and one
    fewer is needed if none of the pairs has a sequential id.
    """
    second_indices = _index_unique_ids(second, set(matches.values()))
    pairs = {
        index: second_indices[region_id]
        for region_id, index in _index_unique_ids(first, matches).items()
        if region_id in second_indices
    }
    required_count = len(pairs)
    if first.caption != second.caption:
        required_count += 1
    if not any(SEQUENTIAL_ID.fullmatch(first[index].id) for index in pairs):
        required_count -= 1
    unchanged_count = sum(_is_unchanged(first[index], second[other_index]) for index, other_index in matches.items())
    return pairs if unchanged_count >= required_count else {}


def _is_unchanged(first: Region, second: Region) -> bool:
    return (first.id, first.phrase, first.shape) == (second.id, second.phrase, second.shape)


def _index_unique_ids(layout: Layout, matched_indices: Container[int]) -> dict[str, int]:
    """Return the index of each unmatched region, by an id that no other region of `layout` has."""
    id_counts = Counter(region.id for region in layout)
    return {
        region.id: index
        for index, region in enumerate(layout)
        if region.id and id_counts[region.id] == 1 and index not in matched_indices
    }


def _group_unmatched_indices(
    layout: Sequence[Region], match_key: MatchKey, matched_indices: Container[int]
) -> dict[Hashable, list[int]]:
    groups = defaultdict(list)
    for index, region in enumerate(layout):
        if index not in matched_indices and (key := match_key(region)) is not None:
            groups[key].append(index)
    return groups


def _match_by_distance(
    first: Layout, first_indices: list[int], second: Layout, second_indices: list[int]
) -> list[tuple[int, int]]:
    """Return the index pairs that minimize the total squared distance between bounding box corners."""
    # A single candidate needs no rasterization.
    if len(first_indices) == len(second_indices) == 1:
        return [(first_indices[0], second_indices[0])]
    costs = cdist(_compute_corners(first, first_indices), _compute_corners(second, second_indices), "sqeuclidean")
    rows, columns = linear_sum_assignment(costs)
    return [(first_indices[row], second_indices[column]) for row, column in zip(rows, columns, strict=True)]


def _compute_corners(layout: Layout, indices: list[int]) -> list[tuple[float, ...]]:
    return [get_bounding_box(layout[index].shape, RASTER_SIDE, RASTER_SIDE).corners for index in indices]
