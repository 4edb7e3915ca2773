"""Normalization of English text for comparison: case, accents, articles and grammatical number."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

ARTICLES = frozenset(("a", "an", "the"))
LEADING_ARTICLE = re.compile(rf"(?i)^({'|'.join(sorted(ARTICLES))})[ _]+(?=[^ _])")
IRREGULAR_PLURALS = {
    "cacti": "cactus",
    "children": "child",
    "feet": "foot",
    "geese": "goose",
    "men": "man",
    "mice": "mouse",
    "oxen": "ox",
    "people": "person",
    "teeth": "tooth",
}
PLURAL_SUFFIX_RULES = (
    (r"(?<=\w[^s])s$", ""),
    (r"(?<=\w)(s|x|z|ch|sh|o)es$", r"\1"),
    (r"(?<=\w\w)ies$", "y"),
    (r"(?<=\w\w)ves$", "f"),
    (r"(?<=\wi)ves$", "fe"),
    (r"(?<=\w\w)men$", "man"),
)
SINGULAR_WITH_PLURAL_SUFFIX = re.compile(r".*(ss|us|sis)|atlas|canvas|christmas|gas|iris|lens|paris|ramen|tennis")


def normalize_text(text: str) -> str:
    """Return `text` case-folded and in NFKD form, without accents and with straight apostrophes."""
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold())).replace("’", "'")


def normalize_phrase(phrase: str, *, keep_accents: bool = False, keep_underscores: bool = False) -> str:
    """Return a comparison key: `normalize_text(phrase)` with each run of whitespace and underscores as one space.

    With `keep_accents`, the text is only case-folded. Dataset class names need that: "rose" and "rosé" are two classes.
    A leading article is kept; callers that ignore it also call `strip_article`.
    """
    phrase = phrase.casefold() if keep_accents else normalize_text(phrase)
    if not keep_underscores:
        phrase = phrase.replace("_", " ")
    return " ".join(phrase.split())


def strip_article(phrase: str) -> str:
    return LEADING_ARTICLE.sub("", phrase)


@lru_cache(maxsize=4096)
def get_singular_candidates(word: str) -> frozenset[str]:
    """Return `word` and every string that it could be the plural of. Some candidates are not English words."""
    regular_forms = (re.sub(suffix, replacement, word) for suffix, replacement in PLURAL_SUFFIX_RULES)
    return frozenset((word, IRREGULAR_PLURALS.get(word, word), *regular_forms))


@lru_cache(maxsize=4096)
def is_plural(word: str) -> bool:
    return len(get_singular_candidates(word)) > 1 and not SINGULAR_WITH_PLURAL_SUFFIX.fullmatch(word)


def is_same_word_sequence(words: Sequence[str], other_words: Sequence[str]) -> bool:
    """Return whether the sequences are equal, ignoring grammatical number."""
    return len(words) == len(other_words) and all(
        word in get_singular_candidates(other) or other in get_singular_candidates(word)
        for word, other in zip(words, other_words, strict=True)
    )
