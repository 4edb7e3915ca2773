"""Aligns the lexer tokens of a grounded prompt with CLIP's tokens."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from comfy.sd import CLIP

from ...layout.errors import LayoutError, error_context, format_region_label, validate_count
from ...layout.prompt.grounding import GroundingResult, PhraseQuery, ground_regional_prompt
from ...layout.prompt.lettering import join_lettering
from ...layout.prompt.spelling import WordPredicate
from .character_alignment import DecodedText, IndexedTokens, align_lexer_tokens, decode_tokens
from .layout_conditioning import TokenIndices

CHUNK_LENGTH = 77
CLIP_KEYS = ("l", "h", "g")
MAX_CHUNKS = 100


class AlignedPrompt(NamedTuple):
    """A `GroundingResult` with CLIP token indices instead of lexer token indices."""

    text: str
    """The text to encode: region tags removed, missing phrases appended and phrase weights applied."""
    tokens: list[TokenIndices]
    """For each query, the tokens of its mention. Only an optional query can have none."""
    modifier_tokens: list[TokenIndices]
    """For each query, the other tokens that describe its object: adjectives, a count and a summary plural."""
    word_tokens: TokenIndices
    """Every token except start, end and padding tokens."""
    token_count: int
    """The length of all chunks, including start, end and padding tokens."""
    matches: str
    """`text` with a region tag around each mention. As a prompt, it selects the same tokens."""


class _DecodedPrompt(NamedTuple):
    text: DecodedText
    word_tokens: TokenIndices
    token_count: int


def has_only_clip_encoders(clip: CLIP) -> bool:
    """Return True for SD 1.x, SD 2.x and SDXL. Flux.1 and SD3 also have T5."""
    return set(clip.tokenize("")) <= set(CLIP_KEYS)


def create_word_lookup(clip: CLIP) -> WordPredicate:
    """Return a test for whether a word is one CLIP token. Common English words are, and few misspellings are."""

    @cache
    def is_known_word(word: str) -> bool:
        return len(find_word_tokens(clip, clip.tokenize(word))) == 1

    return is_known_word


def find_word_tokens(clip: CLIP, tokenized: object) -> TokenIndices:
    """Return the indices in a `clip.tokenize` result of all but start, end and padding tokens.

    Prompts from any node pack reach this function, so it returns () for anything but standard CLIP chunks.
    """
    if not isinstance(tokenized, dict) or not tokenized or not set(tokenized) <= set(CLIP_KEYS):
        return ()
    key = next(key for key in CLIP_KEYS if key in tokenized)
    end_token = getattr(getattr(clip.tokenizer, f"clip_{key}", None), "end_token", None)
    chunks = extract_token_ids(tokenized[key])
    if end_token is None or not all(len(chunk) == CHUNK_LENGTH and end_token in chunk for chunk in chunks):
        return ()
    return tuple(index for index, _ in list_clip_word_tokens(chunks, end_token))


def align_prompt(clip: CLIP, grounding: GroundingResult, queries: Sequence[PhraseQuery]) -> AlignedPrompt:
    """Return `grounding` in CLIP tokens. Raise `LayoutError` if a non-optional phrase gets no token."""
    decoded = _decode_prompt(clip, grounding.text)
    decode_embedding = cache(lambda reference: _decode_prompt(clip, reference).text.characters)
    clip_tokens_by_lexer_token = list(
        align_lexer_tokens(grounding.text, grounding.tokens, decoded.text, decode_embedding)
    )

    def collect_clip_tokens(lexer_indices: Sequence[int]) -> TokenIndices:
        return tuple(sorted({token for index in lexer_indices for token in clip_tokens_by_lexer_token[index]}))

    mention_tokens = list(map(collect_clip_tokens, grounding.mentions))
    for query, tokens in zip(queries, mention_tokens, strict=True):
        if not tokens and not query.is_optional:
            with error_context(format_region_label(query.region_number - 1, query.phrase)):
                raise LayoutError(
                    "phrase_has_no_tokens",
                    "The text encoder produces no tokens for the phrase {phrase!r}. Change `phrase` to a word or an "
                    "installed embedding.",
                    phrase=query.phrase,
                )
    return AlignedPrompt(
        text=grounding.text,
        tokens=mention_tokens,
        modifier_tokens=list(map(collect_clip_tokens, grounding.modifier_tokens)),
        word_tokens=decoded.word_tokens,
        token_count=decoded.token_count,
        matches=grounding.matches,
    )


def align_regional_prompt(
    clip: CLIP, prompt: str, phrase: str, region_number: int, lettering: str = ""
) -> AlignedPrompt:
    """Return the alignment of one mention: the phrase in `prompt`, or else every word.

    `lettering` is appended after grounding, so it is neither a mention nor syntax.
    """
    grounding = ground_regional_prompt(prompt, phrase, region_number)
    text = join_lettering(grounding.text, lettering, escape_syntax=True)
    if text != grounding.text:
        grounding = grounding._replace(
            text=text, matches=join_lettering(grounding.matches, lettering, escape_syntax=True)
        )
    aligned = align_prompt(clip, grounding, [PhraseQuery(region_number, phrase, is_optional=True)])
    if not aligned.tokens[0]:
        with error_context(format_region_label(region_number - 1, phrase)):
            raise LayoutError(
                "regional_prompt_has_no_tokens",
                "The text encoder produces no word tokens for the regional prompt {prompt!r}. Add a word to `prompt`, "
                "or leave it empty.",
                prompt=prompt,
            )
    return aligned


def _decode_prompt(clip: CLIP, text: str) -> _DecodedPrompt:
    """Tokenize `text` with the first CLIP encoder, and decode the tokens to characters."""
    tokenized = clip.tokenize(text)
    key = next(key for key in CLIP_KEYS if key in tokenized)
    chunks = extract_token_ids(tokenized[key])
    validate_count(CHUNK_LENGTH * len(chunks), CHUNK_LENGTH * MAX_CHUNKS, "tokens in the prompt and its phrases")
    tokenizer = getattr(clip.tokenizer, f"clip_{key}")
    word_tokens = list_clip_word_tokens(chunks, tokenizer.end_token)
    return _DecodedPrompt(
        text=decode_tokens(tokenizer, word_tokens),
        word_tokens=tuple(index for index, _ in word_tokens),
        token_count=sum(map(len, chunks)),
    )


def extract_token_ids(weighted_chunks: Sequence[Sequence[Sequence[object]]]) -> list[list[int | None]]:
    """Return the token ids in chunks of (token, weight) pairs. An embedding vector becomes None."""
    return [[token if isinstance(token, int) else None for token, *_ in chunk] for chunk in weighted_chunks]


def list_clip_word_tokens(chunks: Sequence[list[int | None]], end_token: int) -> IndexedTokens:
    """Return (index in the sequence, token id) for the tokens between each chunk's start and end tokens."""
    return [
        (len(chunk) * chunk_index + position, chunk[position])
        for chunk_index, chunk in enumerate(chunks)
        for position in range(1, chunk.index(end_token))
    ]
