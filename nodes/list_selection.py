"""Selection by phrase in a node that ComfyUI maps over a list of layouts.

`execute` receives one item at a time, but ComfyUI first calls `check_lazy_status` for every item, so a node records
the regions there. With `is_input_list`, one blocked item would block the entire list.
"""

from collections.abc import Sequence
from functools import lru_cache

from comfy_execution.utils import get_executing_context

from ..layout.messages import Message
from ..layout.regions import CroppedRegion, Region
from ..layout.selection import has_phrase, select_regions
from ..patches.comfyui.notifications import notify_user

MAX_RECORDED_NODES = 8


@lru_cache(maxsize=MAX_RECORDED_NODES)
def _get_recorded_regions(prompt_id: str, node_id: str) -> dict[str, Region]:
    """Return the node's mutable record, which has one region per distinct phrase."""
    return {}


def record_list_item(regions: Sequence[Region]) -> None:
    """Call this from `check_lazy_status`."""
    if context := get_executing_context():
        recorded_regions = _get_recorded_regions(context.prompt_id, context.node_id)
        if not context.list_index:
            recorded_regions.clear()
        recorded_regions.update((region.phrase, region) for region in regions)


def should_skip_list_item(regions: Sequence[Region], phrase: str) -> bool:
    """Return True, with a notice, if only other items of the list have `phrase`. Raise `LayoutError` if none has it.

    The crop of another region is skipped without a notice.
    """
    if matches := [region for region in regions if has_phrase(region, phrase)]:
        return all(isinstance(region, CroppedRegion) and not region.strength for region in matches)
    if not (context := get_executing_context()):
        return False
    recorded_regions = _get_recorded_regions(context.prompt_id, context.node_id)
    if not recorded_regions:
        return False
    select_regions(list(recorded_regions.values()), phrase)
    notify_user(
        Message(
            "phrase_missing_from_some_layouts",
            "Some layouts in the list have no region with the phrase {phrase!r}, so this node has no effect on them.",
            phrase=phrase,
        )
    )
    return True
