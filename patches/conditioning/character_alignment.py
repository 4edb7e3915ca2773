"""Aligns a prompt's lexer tokens with a text encoder's tokens.

Alignment is by character, because token boundaries differ: in CLIP, `),` is one token and `42` is two.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from comfy.sd1_clip import SDTokenizer

from ...layout.prompt.lexer import EMBEDDING_PREFIX, Token
from ...layout.text_normalization import normalize_text
from .layout_conditioning import TokenIndices

type IndexedTokens = Sequence[tuple[int, int | None]]
"""(index in the embeddings, token id) pairs. The id of an embedding vector is None."""

WORD_END_SUFFIX = "</w>"
EMBEDDING_PLACEHOLDER = "\ufffc"
"""The decoded text of one vector of a textual inversion embedding."""
INCOMPLETE_CHARACTER = "\ufffd"
MAX_PENDING_TOKENS = 64
"""Bounds the decoding of a word that contains `INCOMPLETE_CHARACTER` itself."""
MAX_SKIPPED_CHARACTERS = 24
"""How far alignment searches ahead where a tokenizer keeps text that the lexer drops, such as a bad weight."""


class DecodedText(NamedTuple):
    characters: str
    """The normalized text of the tokens, without whitespace."""
    tokens_by_character: list[TokenIndices]


def decode_tokens(tokenizer: SDTokenizer, tokens: IndexedTokens) -> DecodedText:
    fragments = list(_decode_fragments(tokenizer, tokens))
    return DecodedText(
        characters="".join(fragment for fragment, _ in fragments),
        tokens_by_character=[indices for fragment, indices in fragments for _ in fragment],
    )


def align_lexer_tokens(
    text: str, lexer_tokens: Sequence[Token], decoded: DecodedText, decode_embedding: Callable[[str], str]
) -> Iterator[set[int]]:
    """Yield the encoder's tokens for each lexer token of `text`, or an empty set if `decoded` lacks it.

    `decode_embedding` returns the `DecodedText.characters` of an `embedding:name` reference.
    """
    cursor = previous_stop = unmatched_length = 0
    for token in lexer_tokens:
        if token.text.startswith(EMBEDDING_PREFIX):
            expected = decode_embedding(text[token.start : token.stop])
        else:
            expected = _remove_whitespace(token.text)
        # The tokenizers of language models keep weight syntax as text.
        weight_syntax = _remove_whitespace(text[previous_stop : token.start])
        previous_stop = token.stop
        if decoded.characters.startswith(weight_syntax + expected, cursor):
            cursor += len(weight_syntax)
        max_skipped = MAX_SKIPPED_CHARACTERS + unmatched_length if token.is_word or token.is_syntax else 0
        start = decoded.characters.find(expected, cursor, cursor + len(expected) + max_skipped)
        if start < 0:
            # T5 drops the characters that its vocabulary lacks, and keeps the rest of the word.
            unmatched_length += len(expected)
            yield set()
        else:
            cursor, unmatched_length = start + len(expected), 0
            yield {index for indices in decoded.tokens_by_character[start:cursor] for index in indices}


def _decode_fragments(tokenizer: SDTokenizer, tokens: IndexedTokens) -> Iterator[tuple[str, TokenIndices]]:
    """Yield (text, indices) for each token, or for each run of tokens that split a character's UTF-8 bytes."""
    pending_ids: dict[int, int] = {}
    for index, token_id in tokens:
        if token_id is None:
            yield EMBEDDING_PLACEHOLDER, (index,)
            continue
        pending_ids[index] = token_id
        vocabulary_entry = tokenizer.inv_vocab[token_id]
        text = vocabulary_entry.removesuffix(WORD_END_SUFFIX)
        if len(pending_ids) > 1 or not (text.isascii() and text.isalnum()):
            text = tokenizer.decode(list(pending_ids.values()))
        is_complete = INCOMPLETE_CHARACTER not in text or vocabulary_entry.endswith(WORD_END_SUFFIX)
        if is_complete or len(pending_ids) == MAX_PENDING_TOKENS:
            yield _remove_whitespace(normalize_text(text)), tuple(pending_ids)
            pending_ids = {}


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())
