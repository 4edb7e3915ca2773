"""Removes the mentions of deleted regions from a prompt. No mask confines them, so the model would draw them again."""

import re
from collections.abc import Container, Mapping, Sequence

from ..regions import Layout
from .grounding import PhraseQuery, ground_tagged_text, map_tokens_to_region_numbers
from .lexer import Token
from .pos_tagger import FUNCTION_WORDS
from .region_tags import insert_region_tags, parse_region_tags

MAX_MENTIONS = 4
"""Per deleted phrase."""
ATTRIBUTE_WORDS = frozenset({"with", "wearing", "holding", "carrying"})
GAP = "\ue000"
"""A private-use character that replaces each removed character, so that the tokens' offsets stay valid."""
CLEANUP_RULES = (
    (rf"{GAP}[{GAP} _-]*{GAP}(?:['’]s\b)?", GAP),
    (rf"\(+{GAP}(?::[\d. ]+)?\)+", GAP),
    (rf"\b(?:an?|the|one|\d+) *{GAP}", GAP),
    (rf" ?\b(?:and|with) +{GAP}|, *{GAP}(?= *(?:\.|$))", ""),
    (rf"{GAP} *(?:,|and\b) *", ""),
    (rf"{GAP} *", ""),
)
"""In order. They remove the weight, the article and the conjunction or comma of a removed mention."""


def remove_deleted_mentions(text: str, layout: Layout, new_indices: Mapping[int, int]) -> str:
    """Return `text`, a prompt for `layout`, without the mentions and modifiers of the regions not in `new_indices`.

    `new_indices` has each remaining region's index in the edited layout, to which the region tags are renumbered.
    """
    if all(new_indices.get(index) == index for index in range(len(layout))):
        return text
    queries = [PhraseQuery(index + 1, region.phrase, is_optional=True) for index, region in enumerate(layout)]
    # Each query is assigned another mention. Region number 0 is in no tag.
    deleted_phrases = dict.fromkeys(region.phrase for region in layout)
    for index in new_indices:
        deleted_phrases.pop(layout[index].phrase, None)
    repeated_queries = [PhraseQuery(0, phrase, is_optional=True) for phrase in deleted_phrases] * (MAX_MENTIONS - 1)
    tagged_text = parse_region_tags(text, len(layout))
    result = ground_tagged_text(tagged_text, queries)
    # This alone would miss a summary such as "two women", whose count must equal the number of queries.
    repeated_result = ground_tagged_text(tagged_text, [*queries, *repeated_queries])

    removed_tokens = {
        token
        for grounding in (result, repeated_result)
        for index, mention in enumerate(grounding.mentions)
        if index not in new_indices
        for token in (*mention, *grounding.modifier_tokens[index])
    }
    kept_tokens = {token for index in new_indices for token in result.mentions[index]}
    removed_tokens |= {
        index for last_index in removed_tokens for index in _find_attribute(result.tokens, last_index + 1, kept_tokens)
    }
    characters = list(result.text)
    for token in (result.tokens[index] for index in removed_tokens):
        characters[token.start : token.stop] = GAP * (token.stop - token.start)
    tagged_indices = sorted({n - 1 for tag in tagged_text.tags for n in tag.region_numbers} & new_indices.keys())
    region_numbers = map_tokens_to_region_numbers(
        [queries[index]._replace(region_number=new_indices[index] + 1) for index in tagged_indices],
        [tuple(set(result.mentions[index]) - removed_tokens) for index in tagged_indices],
    )
    text = insert_region_tags("".join(characters), result.tokens, region_numbers)
    for pattern, replacement in CLEANUP_RULES:
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    return text.strip()


def _find_attribute(tokens: Sequence[Token], start: int, kept_tokens: Container[int]) -> range:
    """Return the indices of a phrase such as "with red hair" at `start`, which would describe another object."""
    if start == len(tokens) or tokens[start].text not in ATTRIBUTE_WORDS:
        return range(0)
    stops = (
        index
        for index in range(start + 1, len(tokens))
        if index in kept_tokens or not tokens[index].is_word or tokens[index].text in FUNCTION_WORDS
    )
    return range(start, next(stops, len(tokens)))
