"""Finds the words outside a mention that also describe its object: adjectives, counts and summary plurals.

A summary plural counts a group of regions, as "two circles" does in "two circles, a red circle and a blue circle".
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set

from . import lexicon
from .mention_matching import StemmedPhrase, Stemmer
from .pos_tagger import Word, find_noun_phrase_start, is_compound_end


def find_modifiers(prompt: Sequence[Word], word_indices: Sequence[int], assigned_words: Set[int]) -> list[int]:
    """Return the unassigned adjectives and counts of the heads in `word_indices`: "two white" in "two white dogs"."""
    modifier_indices: list[int] = []
    for head_index in (index for index in word_indices if prompt[index].is_head):
        start = find_modifier_start(prompt, head_index)
        modifier_indices += [index for index in range(start, head_index) if prompt[index].is_adjective]
        if prompt[head_index].count:
            modifier_indices.append(find_noun_phrase_start(prompt, head_index) - 1)
    return [index for index in modifier_indices if index not in assigned_words]


def find_modifier_start(prompt: Sequence[Word], head_index: int) -> int:
    """Return the index of the head's first modifier after the last delimiter, or `head_index` if there is none.

    In "colorful, detailed, cat", the adjectives describe the full image.
    """
    start = find_noun_phrase_start(prompt, head_index)
    return next((index for index in range(head_index, start, -1) if prompt[index].is_after_delimiter), start)


def find_summary_plurals(
    prompt: Sequence[Word],
    stemmer: Stemmer,
    phrases: Mapping[int, StemmedPhrase],
    mentions: Mapping[int, Sequence[int]],
) -> dict[int, int]:
    """Return, by region index, the first unassigned plural whose count equals the size of that region's group."""

    def get_modifier_stems(head_index: int) -> set[str]:
        return {stemmer.get_stem(word) for word in prompt[find_noun_phrase_start(prompt, head_index) : head_index]}

    regions_by_noun: dict[str, set[int]] = defaultdict(set)
    regions_by_modifier: dict[str, set[int]] = defaultdict(set)
    for region, phrase in phrases.items():
        noun = stemmer.get_stem(next((word for word in phrase.words if word.is_head), phrase.words[-1]))
        regions_by_noun[noun].add(region)
        stems = set(phrase.stems)
        for index in mentions.get(region, ()):
            if stemmer.get_stem(prompt[index]) == noun:
                stems |= get_modifier_stems(index)
                break
        for stem in stems:
            regions_by_modifier[stem].add(region)
    colored_regions = {region for color in lexicon.COLORS for region in regions_by_modifier[color]}
    assigned_words = {index for word_indices in mentions.values() for index in word_indices}
    summary_plurals: dict[int, int] = {}
    for index, word in enumerate(prompt):
        if word.count < 2 or index in assigned_words:
            continue
        noun_regions = regions_by_noun[stemmer.get_stem(word)]
        group = noun_regions
        for stem in get_modifier_stems(index):
            is_compound_part = is_compound_end(prompt, index) and stem == prompt[index - 1].text
            is_different_object = stem in lexicon.ADDITIVE_MODIFIERS or is_compound_part
            is_contrasting_color = stem in lexicon.COLORS and noun_regions & colored_regions
            # A modifier restricts the group only if it distinguishes regions: "two shiny circles" may be any two.
            if is_different_object or noun_regions & regions_by_modifier[stem] or is_contrasting_color:
                group = group & regions_by_modifier[stem]
        if len(group) == word.count:
            summary_plurals = dict.fromkeys(group, index) | summary_plurals
    return summary_plurals
