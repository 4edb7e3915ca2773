"""Locates a prompt's words in the output of any text encoder, without knowledge of its chat template.

The template is what the prompt's token ids have in common with those of two probe texts. The output ends with the last
token, so its length shows whether the encoder trimmed a prefix (Qwen-Image) or prepended CLIP's tokens (SD3).
"""

import unicodedata
from collections.abc import Collection, Iterable
from functools import cache, partial
from itertools import takewhile
from typing import Any, NamedTuple

from comfy.sd import CLIP
from comfy.sd1_clip import SDTokenizer
from torch import Tensor

from ...layout.prompt.lexer import tokenize_prompt
from ...layout.text_normalization import normalize_phrase
from .character_alignment import DecodedText, IndexedTokens, align_lexer_tokens, decode_tokens
from .clip_token_alignment import CLIP_KEYS, extract_token_ids, list_clip_word_tokens
from .layout_conditioning import ConditioningEntry, TokenIndices

PROBE_TEXTS = ("cat", "dog")
"""Two texts with no token in common."""
WHITESPACE_MARKERS = "▁ĠĊ"
"""SentencePiece's space, and byte-level BPE's space and newline."""


class _EncoderTokens(NamedTuple):
    """The tokens of a prompt's text for one encoder: no start, end, padding or template tokens."""

    key: str
    """The encoder's key in a `clip.tokenize` result."""
    tokens: IndexedTokens


def find_text_tokens(clip: CLIP, tokenized: object, entry: ConditioningEntry) -> TokenIndices:
    """Return the indices of the text's tokens in `entry`, the encoding of `tokenized`, or () if they are unknown."""
    return tuple(index for _, tokens in _locate_encoder_tokens(clip, tokenized, entry) for index, _ in tokens)


def find_object_and_word_tokens(
    clip: CLIP, text: str, phrase: str, mention: Collection[int], entry: ConditioningEntry
) -> tuple[TokenIndices, TokenIndices]:
    """Return the indices in `entry`, the encoding of `text`, of `phrase` and of all words, or () if unknown.

    `mention` has the indices of the lexer tokens of `text` that name the object.
    """
    lexer_tokens = tokenize_prompt(text)
    object_tokens: set[int] = set()
    word_tokens: set[int] = set()
    for key, tokens in _locate_encoder_tokens(clip, clip.tokenize(text), entry):
        decoded = decode_tokens(_get_tokenizer(clip, key), tokens)
        aligned = list(align_lexer_tokens(text, lexer_tokens, decoded, cache(partial(_decode_text, clip, key))))
        # A word that T5's vocabulary cannot represent still has tokens, which alignment does not find.
        words = set().union(*aligned) if all(aligned) else {index for index, _ in tokens}
        word_tokens |= words
        mention_tokens = {
            index for lexer_index, indices in enumerate(aligned) if lexer_index in mention for index in indices
        }
        object_tokens |= _find_east_asian_phrase(phrase, decoded) or mention_tokens or words
    return tuple(sorted(object_tokens)), tuple(sorted(word_tokens))


def _find_east_asian_phrase(phrase: str, decoded: DecodedText) -> set[int]:
    """Return the tokens of a Chinese, Japanese or Korean `phrase`, which can be part of a longer lexer token."""
    characters = normalize_phrase(phrase).replace(" ", "")
    start = decoded.characters.find(characters)
    if start < 0 or not any(unicodedata.east_asian_width(character) == "W" for character in characters):
        return set()
    return set().union(*decoded.tokens_by_character[start : start + len(characters)])


def _locate_encoder_tokens(clip: CLIP, tokenized: object, entry: ConditioningEntry) -> list[_EncoderTokens]:
    """Return the tokens of each encoder whose output the model attends to, or [] for an unknown arrangement."""
    if not isinstance(tokenized, dict):
        return []
    embeddings, extras = entry
    lengths = {key: sum(map(len, chunks)) for key, chunks in tokenized.items() if _has_encoder(clip, key)}
    clip_key = next((key for key in CLIP_KEYS if key in lengths), None)
    # Anima's adapter replaces the embeddings with one row for each of the token ids in the extras.
    reembedded_keys = [key for key in lengths if f"{key}_ids" in extras]
    key = next((key for key in (*reembedded_keys, *lengths) if key not in CLIP_KEYS), clip_key)
    if key is None:
        return []
    offset = len(extras.get(f"{key}_ids", embeddings[0])) - lengths[key]
    tokens = [(index + offset, token_id) for index, token_id in _list_text_tokens(clip, key, tokenized)]
    if offset <= 0:
        return [_EncoderTokens(key, tokens)] if all(index >= 0 for index, _ in tokens) else []
    if clip_key and clip_key != key and offset == lengths[clip_key]:
        return [_EncoderTokens(clip_key, _list_text_tokens(clip, clip_key, tokenized)), _EncoderTokens(key, tokens)]
    return []


def _list_text_tokens(clip: CLIP, key: str, tokenized: dict[str, Any]) -> IndexedTokens:
    """Return the tokens of the text in `tokenized[key]`, indexed from the start of that sequence."""
    tokenizer = _get_tokenizer(clip, key)
    if key in CLIP_KEYS:
        return list_clip_word_tokens(extract_token_ids(tokenized[key]), tokenizer.end_token)

    def list_unpadded_tokens(tokenized: dict[str, Any]) -> IndexedTokens:
        # The encoder drops an embedding vector of another model's size, and pads the end instead.
        token_ids = (
            token if isinstance(token, int) else None
            for chunk in tokenized[key]
            for token, *_ in chunk
            if not isinstance(token, Tensor) or token.shape[-1] == tokenizer.embedding_size
        )
        return [(index, token_id) for index, token_id in enumerate(token_ids) if token_id != tokenizer.pad_token]

    tokens = list_unpadded_tokens(tokenized)
    sequences = [tokens, *(list_unpadded_tokens(clip.tokenize(text)) for text in PROBE_TEXTS)]
    start, stop = _count_common_prefix(sequences), len(tokens) - _count_common_prefix(map(reversed, sequences))
    return [
        (index, token_id)
        for index, token_id in tokens[start:stop]
        if token_id is None or tokenizer.inv_vocab[token_id].strip(WHITESPACE_MARKERS)
    ]


def _count_common_prefix(sequences: Iterable[Iterable[tuple[int, int | None]]]) -> int:
    """Return the number of leading token ids that all `sequences` share."""
    columns = ({token_id for _, token_id in column} for column in zip(*sequences, strict=False))
    return sum(1 for _ in takewhile(lambda token_ids: len(token_ids) == 1, columns))


def _decode_text(clip: CLIP, key: str, text: str) -> str:
    return decode_tokens(_get_tokenizer(clip, key), _list_text_tokens(clip, key, clip.tokenize(text))).characters


def _has_encoder(clip: CLIP, key: str) -> bool:
    """SD3 tokenizes for all three of its encoders, and sets those that are not loaded to None."""
    encoders = getattr(clip, "cond_stage_model", None)
    is_loaded = getattr(encoders, _get_attribute_name(clip, key), True) is not None
    return is_loaded and isinstance(_get_tokenizer(clip, key), SDTokenizer)


def _get_tokenizer(clip: CLIP, key: str) -> SDTokenizer:
    return getattr(getattr(clip, "tokenizer", None), _get_attribute_name(clip, key), None)


def _get_attribute_name(clip: CLIP, key: str) -> str:
    """ComfyUI stores the tokenizer and the encoder of `key` under that name, with or without a prefix."""
    return key if hasattr(getattr(clip, "tokenizer", None), key) else f"clip_{key}"
