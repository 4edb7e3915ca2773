"""Selects the text to encode for the full image and for each region."""

from ..errors import validate_count
from ..limits import MAX_CAPTION_LENGTH, MAX_REGIONS
from ..messages import Message
from ..regions import CroppedRegion, Layout
from ..text_normalization import normalize_phrase
from .lettering import join_lettering
from .mention_removal import remove_deleted_mentions
from .region_tags import strip_region_tags


def select_global_prompt(layout: Layout, text: str) -> tuple[str, list[Message]]:
    """Return `text`, or the caption if `text` is blank, and a warning if that leaves the caption unused.

    For a detailer's crop, `text` may be the full image's prompt, so the other regions' mentions are removed from it.
    """
    validate_count(len(text), MAX_CAPTION_LENGTH, "characters in a prompt")
    if layout and isinstance(layout[0], CroppedRegion):
        text = remove_deleted_mentions(strip_region_tags(text, MAX_REGIONS), layout, {0: 0})
    if not text.strip():
        return layout.caption or text, []
    caption = normalize_phrase(layout.caption).rstrip(".,")
    if any(caption in normalize_phrase(prompt) for prompt in (text, strip_region_tags(text, len(layout)))):
        return text, []
    warning = Message(
        "caption_replaced",
        "`text` replaced the layout's caption {caption!r}. To use the caption, clear `text` or include it there.",
        caption=layout.caption,
    )
    return text, [warning]


def build_regional_prompts(layout: Layout, *, use_prompts: bool = True) -> dict[int, str]:
    """Return each enabled region's prompt, or else its phrase, with its lettering and without region tags.

    The keys are region numbers. With `use_prompts` False, every region uses its phrase.
    """
    prompts = {}
    for number, region in enumerate(layout, 1):
        if region.strength:
            description = region.prompt if use_prompts and region.prompt else region.phrase
            prompts[number] = join_lettering(
                strip_region_tags(description, MAX_REGIONS), region.text, escape_syntax=True
            )
    return prompts
