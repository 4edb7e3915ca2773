"""Reports the phrases that a prompt spells differently or does not mention."""

from collections.abc import Sequence

from ..messages import Message, format_list
from .grounding import GroundingResult, PhraseQuery


def create_grounding_warnings(text: str, queries: Sequence[PhraseQuery], grounding: GroundingResult) -> list[Message]:
    """`grounding` is the result for `text` and `queries`. Appending to a blank `text` is not reported."""
    warnings = []
    if regions := grounding.respelled_regions:
        warnings.append(
            Message(
                "phrase_matched_near_spelling",
                "The prompt does not contain {phrases}, so the near spelling {spellings} was used instead. Correct "
                "the misspelled one. If they are different objects, add the region's phrase to the prompt.",
                phrases=format_list(queries[region].phrase for region in regions),
                spellings=format_list(grounding.queries[region].phrase for region in regions),
            )
        )
    if grounding.appended_regions and text.strip():
        warnings.append(
            Message(
                "phrase_appended",
                "The prompt does not mention {phrases}, so that was added to its end. The model also draws every "
                "other object in the prompt, so remove those that you do not want. If the prompt has other words for "
                "a region's object, mark them with its number: [{number}: words].",
                phrases=format_list(queries[region].phrase for region in grounding.appended_regions),
                number=queries[grounding.appended_regions[0]].region_number,
            )
        )
    return warnings
