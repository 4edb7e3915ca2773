"""Resolves a free-text phrase to one of a fixed list of class names."""

import difflib
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ..errors import LayoutError
from ..text_normalization import ARTICLES, get_singular_candidates, is_same_word_sequence, normalize_text
from . import lexicon
from .coco_synonyms import SYNONYMS
from .lexer import tokenize_prompt
from .pos_tagger import Word, find_noun_phrase_start, get_neighbors, is_compound_end, tag_words
from .spelling import SpellingIndex

MAX_SUGGESTIONS = 5


class _ClassAlias(NamedTuple):
    class_id: int
    words: tuple[str, ...]
    is_canonical: bool
    """True for the class's name, and False for a synonym."""


class ClassMatcher:
    """A class id is an index into `names`. A class with an empty name never matches."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._aliases_by_last_word: dict[str, set[_ClassAlias]] = defaultdict(set)
        for class_id, name in enumerate(names):
            for words, is_canonical in _list_spellings(name) if name else ():
                for form in get_singular_candidates(words[-1]):
                    self._aliases_by_last_word[form].add(_ClassAlias(class_id, words, is_canonical))

    def find_candidate_ids(self, phrase: str) -> list[int]:
        """Return the id of every class that `phrase` could refer to."""
        if phrase in self.names:
            return [self.names.index(phrase)]
        texts = _split_without_article(phrase)
        return self._match_suffix(texts, min_length=len(texts)) or self._match_subjects(_parse_phrase(phrase))

    def find_class_id(self, phrase: str) -> int:
        """Return the only candidate's id. Raise the `LayoutError` "ambiguous_class" or "unknown_class" otherwise."""
        class_ids = self.find_candidate_ids(phrase)
        if len(class_ids) == 1:
            return class_ids[0]
        if class_ids:
            raise LayoutError(
                "ambiguous_class",
                "The phrase {phrase!r} matches more than one class. Use {candidates}.",
                phrase=phrase,
                candidates=" or ".join(repr(self.names[class_id]) for class_id in class_ids),
            )
        raise LayoutError(
            "unknown_class",
            "The phrase {phrase!r} matches no class. Use a class name; the nearest are {nearest}.",
            phrase=phrase,
            nearest=", ".join(map(repr, self._find_nearest_names(phrase))),
        )

    def _match_subjects(self, words: Sequence[Word]) -> list[int]:
        """Return the classes of the first noun phrase and of coordinated ones, or none if the first has no class."""
        head_index = _find_first_head(words, 0)
        class_ids = [] if head_index is None else self._match_noun_phrase(words, head_index)
        while class_ids and head_index is not None:
            start = _find_next_subject_start(words, head_index)
            head_index = None if start is None else _find_first_head(words, start)
            if head_index is not None:
                class_ids += self._match_noun_phrase(words, head_index)
        return list(dict.fromkeys(class_ids))

    def _match_noun_phrase(self, words: Sequence[Word], head_index: int) -> list[int]:
        start = find_noun_phrase_start(words, head_index)
        texts = tuple(word.text for word in words[start : head_index + 1])
        class_ids = self._match_suffix(texts, min_length=2 if is_compound_end(words, head_index) else 1)
        # An unlisted word after a noun may be a verb or a preposition. That noun is then the subject, not the head.
        for index in range(start, head_index - 1):
            word, following, second_following = words[index : index + 3]
            subject_ids = self._match_suffix((word.text,))
            is_known_noun = bool(subject_ids) or word.matches_word_list(lexicon.ANIMAL_NOUNS)
            is_subject_candidate = is_known_noun and not word.is_adjective and word.text != "baby"
            is_hyphenated_modifier = following.punctuation == "-" and second_following.punctuation != "-"
            is_before_modifier = following.is_adjective or is_hyphenated_modifier
            is_before_class_name = bool(self._match_suffix(texts, min_length=head_index - index))
            if class_ids and is_subject_candidate and not is_before_modifier and not is_before_class_name:
                return subject_ids + class_ids if subject_ids else []
        return class_ids

    def _match_suffix(self, words: tuple[str, ...], min_length: int = 1) -> list[int]:
        """Return the classes that best match the end of `words`: by length, then canonical name, then exact form."""
        scores: dict[int, tuple[int, bool, bool]] = {}
        forms = get_singular_candidates(words[-1]) if words else ()
        for alias in sorted(alias for form in forms for alias in self._aliases_by_last_word.get(form, ())):
            suffix = words[-len(alias.words) :]
            if len(alias.words) >= min_length and is_same_word_sequence(suffix, alias.words):
                score = len(alias.words), alias.is_canonical, suffix == alias.words
                scores[alias.class_id] = max(scores.get(alias.class_id, score), score)
        return [class_id for class_id, score in scores.items() if score == max(scores.values())]

    def _find_nearest_names(self, phrase: str) -> list[str]:
        words = _split_without_article(phrase)

        def compute_similarity(name: str) -> float:
            shared_word_count = len(set(words) & set(_split_without_article(name)))
            return shared_word_count + difflib.SequenceMatcher(None, " ".join(words), normalize_text(name)).ratio()

        return sorted(filter(None, self.names), key=compute_similarity, reverse=True)[:MAX_SUGGESTIONS]


@lru_cache(maxsize=2**16)
def matches_class(phrase: str, label: str) -> bool:
    """Return whether either resolves to the other as a class: "a brown puppy" to `dog`, `a dog on grass` to "dog"."""
    if 0 in _create_single_class_matcher(label).find_candidate_ids(phrase):
        return True
    return 0 in _create_single_class_matcher(phrase).find_candidate_ids(label)


def is_misspelled_class(phrase: str, label: str) -> bool:
    """Return whether `phrase` matches the class `label` only after a word of it is replaced by a near spelling."""
    index = SpellingIndex(_parse_phrase(label), is_known_word=SYNONYMS.__contains__)
    respelled_phrase = index.respell_phrase(phrase, keep_indexed_words=True)
    return not matches_class(phrase, label) and matches_class(respelled_phrase, label)


@lru_cache(maxsize=512)
def _create_single_class_matcher(name: str) -> ClassMatcher:
    """Return a matcher with `name` as class 0. COCO's multi-word classes keep "teddy bear" from matching "bear"."""
    return ClassMatcher([name, *(coco_name for coco_name in SYNONYMS if " " in coco_name and coco_name != name)])


@lru_cache(maxsize=4096)
def _parse_phrase(phrase: str) -> Sequence[Word]:
    return tag_words(phrase, tokenize_prompt(phrase))


def _split_without_article(phrase: str) -> tuple[str, ...]:
    texts = tuple(word.text for word in _parse_phrase(phrase))
    return texts[1:] if len(texts) > 1 and texts[0] in ARTICLES else texts


@lru_cache(maxsize=4096)
def _list_spellings(name: str) -> list[tuple[tuple[str, ...], bool]]:
    """Return (words, is_canonical) for the class name and its synonyms.

    COCO-Stuff writes "sky" as `sky-other` and "brick wall" as `wall-brick`. Both forms are canonical.
    """
    noun, _, qualifier = name.partition("-")
    canonical = (name, noun if qualifier in ("other", "stuff") else f"{qualifier} {noun}")
    spellings = (*canonical, *SYNONYMS.get(name, ()))
    return [(words, spelling in canonical) for spelling in spellings if (words := _split_without_article(spelling))]


def _find_first_head(words: Sequence[Word], start: int) -> int | None:
    """Return the index of the head at or after `start`, skipping possessors and partitives: "a herd of cows"."""
    for index in range(start, len(words)):
        word = words[index]
        previous, following = get_neighbors(words, index)
        is_close_up = ("close", "up") in ((word.text, following.text), (previous.text, word.text))
        is_partitive = following.text == "of" and (
            word.matches_word_list(lexicon.PARTITIVE_NOUNS) or word.is_determiner
        )
        if is_close_up or is_partitive or following.text == "'s" or word.text in ("'s", "of"):
            continue
        if word.is_head:
            return index
        if word.is_verb or (word.is_function_word and word.text not in lexicon.CONJUNCTIONS):
            return None
    return None


def _find_next_subject_start(words: Sequence[Word], head_index: int) -> int | None:
    """Return the start of a following noun phrase that could equally be the subject, or None."""
    next_index = head_index + 1
    if next_index == len(words):
        return None
    word = words[next_index]
    if word.text in lexicon.CONJUNCTIONS:
        return next_index + 1
    if word.is_clause_start or (not word.is_after_delimiter and word.is_nominal):
        return next_index
    # "Dog eating pizza" and "stone sleeping cat" have the same tags, so either noun could be the subject.
    _, following = get_neighbors(words, next_index)
    return next_index + 1 if word.is_verb and word.text.endswith(("ing", "ed")) and following.is_head else None
