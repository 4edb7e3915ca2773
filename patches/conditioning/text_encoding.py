"""Encodes a prompt and its layout into a conditioning."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import comfy.model_management
from comfy.sd import CLIP

from ...layout.errors import LayoutError, validate_count
from ...layout.geometry.region_masks import validate_region_visibility
from ...layout.messages import Message, format_value
from ...layout.prompt.grounding import PhraseQuery, ground_phrases, ground_regional_prompt, ground_tagged_text
from ...layout.prompt.grounding_warnings import create_grounding_warnings
from ...layout.prompt.plural_expansion import expand_plurals
from ...layout.prompt.prompt_selection import build_regional_prompts, select_global_prompt
from ...layout.prompt.region_tags import strip_region_tags
from ...layout.regions import Layout
from ..comfyui import keys
from .clip_token_alignment import (
    AlignedPrompt,
    align_prompt,
    align_regional_prompt,
    create_word_lookup,
    has_only_clip_encoders,
)
from .layout_conditioning import (
    Conditioning,
    ConditioningEntry,
    EncodedRegionalPrompt,
    LayoutConditioning,
    PluralExpansion,
    RegionConditioning,
    TokenIndices,
    attach_layout_conditioning,
)
from .word_tokens import find_object_and_word_tokens

MAX_REGIONAL_TOKENS = 32768
"""The limit on the total length of all regional prompts."""

type _EncodeFn = Callable[[str], ConditioningEntry]


class EncodingResult(NamedTuple):
    conditioning: Conditioning
    text: str
    """The main prompt as it was encoded."""
    matches: str
    """The main prompt and then each regional prompt, one per line, with region tags."""
    warnings: list[Message]


class _PromptSpec(NamedTuple):
    """A prompt to encode. The token indices are those of `EncodedRegionalPrompt`."""

    text: str
    object_tokens: TokenIndices = ()
    word_tokens: TokenIndices = ()


class _EncodingPlan(NamedTuple):
    main_prompt: _PromptSpec
    regions: list[tuple[RegionConditioning, _PromptSpec | None]]
    """Each enabled region and its regional prompt."""
    matches: list[str]
    main_token_count: int | None = None
    """Known for CLIP only."""
    plural_expansion: "_EncodingPlan | None" = None
    warnings: Sequence[Message] = ()


def encode_layout(
    clip: CLIP, layout: Layout, text: str, main_conditioning: Conditioning | None = None
) -> EncodingResult:
    """Encode `text` or the caption, and the regional prompts. Each conditioning entry gets a `LayoutConditioning`.

    `main_conditioning` is a main prompt that another node has encoded.
    """
    validate_region_visibility(layout)
    if main_conditioning is None:
        text, warnings = select_global_prompt(layout, text)
    else:
        _validate_main_conditioning(clip, text)
        warnings = []
    disabled_regions = tuple(region for region in layout if not region.strength)

    @cache
    def encode_text(text: str) -> Conditioning:
        """A CLIP with scheduled hooks returns one entry per interval of the schedule."""
        comfy.model_management.throw_exception_if_processing_interrupted()
        return list(clip.encode_from_tokens_scheduled(clip.tokenize(text)))

    regional_row_count = 0

    def encode_regional_text(text: str) -> ConditioningEntry:
        """Call this once per region. It stops at the limit, before any further prompt is encoded."""
        nonlocal regional_row_count
        entry = encode_text(text)[0]
        if main_conditioning and (actual_dim := main_conditioning[0][0].shape[-1]) != entry[0].shape[-1]:
            raise LayoutError(
                "main_conditioning_dim_mismatch",
                "`main_conditioning` has embedding dimension {actual_dim}, but `clip` has {expected_dim}. Connect the "
                "same text encoder to both nodes.",
                actual_dim=actual_dim,
                expected_dim=entry[0].shape[-1],
            )
        regional_row_count += entry[0].shape[1]
        validate_count(regional_row_count, MAX_REGIONAL_TOKENS, "tokens in the regions' prompts")
        return entry

    create_plan = _plan_grounded_prompt if has_only_clip_encoders(clip) else _plan_separate_prompts
    plan = create_plan(clip, layout, text, encode_regional_text)

    @cache
    def encode_prompt(prompt: _PromptSpec, entry_index: int) -> EncodedRegionalPrompt:
        """Cached, so that equal prompts share one object: `EncodedRegionalPrompt` compares by identity."""
        entries = encode_text(prompt.text)
        # Each prompt that is combined in `main_conditioning` has one entry per interval.
        return EncodedRegionalPrompt(entries[entry_index % len(entries)], prompt.object_tokens, prompt.word_tokens)

    main_entries = main_conditioning or encode_text(plan.main_prompt.text)
    rows_per_token = max(1, main_entries[0][0].shape[1] // plan.main_token_count) if plan.main_token_count else 1

    def build_layout_conditioning(plan: _EncodingPlan, entry_index: int) -> LayoutConditioning:
        return LayoutConditioning(
            regions=tuple(
                replace(region, regional_prompt=encode_prompt(prompt, entry_index)) if prompt else region
                for region, prompt in plan.regions
            ),
            word_tokens=plan.main_prompt.word_tokens,
            disabled_regions=disabled_regions,
            rows_per_token=rows_per_token,
        )

    conditioning = []
    for entry_index, (embeddings, extras) in enumerate(main_entries):
        layout_conditioning = build_layout_conditioning(plan, entry_index)
        if expanded_plan := plan.plural_expansion:
            expansion = PluralExpansion(
                embeddings,
                encode_prompt(expanded_plan.main_prompt, entry_index),
                build_layout_conditioning(expanded_plan, entry_index),
            )
            layout_conditioning = replace(layout_conditioning, plural_expansion=expansion)
        if existing_layout := extras.get(keys.LAYOUT):
            layout_conditioning = existing_layout.merge_regions(layout_conditioning)
        conditioning.append([embeddings, attach_layout_conditioning(extras, layout_conditioning)])
    return EncodingResult(conditioning, plan.main_prompt.text, "\n".join(plan.matches), [*warnings, *plan.warnings])


def _validate_main_conditioning(clip: CLIP, text: str) -> None:
    if has_only_clip_encoders(clip):
        raise LayoutError(
            "main_conditioning_with_clip",
            "`clip` is for SD or SDXL, where the regions' phrases must be found in `text`. Disconnect "
            "`main_conditioning`, and write the prompt in `text`.",
        )
    if text.strip():
        raise LayoutError(
            "main_conditioning_with_text",
            "`main_conditioning` and `text` ({text}) are both a main prompt. Clear `text`, or disconnect "
            "`main_conditioning`.",
            text=format_value(text),
        )


def _plan_grounded_prompt(clip: CLIP, layout: Layout, text: str, encode_regional_text: _EncodeFn) -> _EncodingPlan:
    """Return the plan for CLIP, in which each region has the tokens of its phrase in the main prompt."""
    regions_by_number = {number: region for number, region in enumerate(layout, 1) if region.strength}
    queries = []
    regional_prompts: list[_PromptSpec | None] = []
    regional_matches = []
    for number, region in regions_by_number.items():
        has_regional_prompt = bool(region.prompt or region.text)
        queries.append(PhraseQuery(number, region.phrase, is_optional=has_regional_prompt))
        if has_regional_prompt:
            aligned = align_regional_prompt(clip, region.prompt or region.phrase, region.phrase, number, region.text)
            encode_regional_text(aligned.text)
            regional_prompts.append(_PromptSpec(aligned.text, aligned.tokens[0], aligned.word_tokens))
            regional_matches.append(aligned.matches)
        else:
            regional_prompts.append(None)

    def create_plan(main_prompt: AlignedPrompt) -> _EncodingPlan:
        regions = map(RegionConditioning, regions_by_number.values(), main_prompt.tokens, main_prompt.modifier_tokens)
        return _EncodingPlan(
            main_prompt=_PromptSpec(main_prompt.text, word_tokens=main_prompt.word_tokens),
            regions=list(zip(regions, regional_prompts, strict=True)),
            matches=[main_prompt.matches, *regional_matches],
            main_token_count=main_prompt.token_count,
        )

    grounding = ground_phrases(text, queries, len(layout), create_word_lookup(clip))
    plan = create_plan(align_prompt(clip, grounding, queries))
    plan = plan._replace(warnings=create_grounding_warnings(text, queries, grounding))
    if expanded_text := expand_plurals(grounding):
        expanded_prompt = align_prompt(clip, ground_tagged_text(expanded_text, grounding.queries), queries)
        return plan._replace(plural_expansion=create_plan(expanded_prompt))
    return plan


def _plan_separate_prompts(clip: CLIP, layout: Layout, text: str, encode_regional_text: _EncodeFn) -> _EncodingPlan:
    """Return the plan for T5 and language models, in which each region's prompt or phrase is encoded separately.

    These encoders mix each word into the other tokens, so masking a phrase's tokens would not confine it to its region.
    """
    main_text = strip_region_tags(text, len(layout))
    plan = _EncodingPlan(_PromptSpec(main_text), regions=[], matches=[main_text])
    for number, regional_text in build_regional_prompts(layout).items():
        region = layout[number - 1]
        entry = encode_regional_text(regional_text)
        # The description is a prefix of `regional_text`, so their lexer tokens have the same indices.
        (mention,) = ground_regional_prompt(region.prompt or region.phrase, region.phrase, number).mentions
        prompt = _PromptSpec(
            regional_text, *find_object_and_word_tokens(clip, regional_text, region.phrase, mention, entry)
        )
        plan.regions.append((RegionConditioning(region), prompt))
        plan.matches.append(f"[{number}: {regional_text}]")
    return plan
