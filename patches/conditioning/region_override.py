"""Replaces the regional prompt of selected regions with an arbitrary conditioning."""

from dataclasses import replace

from comfy.sd import CLIP
from torch.utils.weak import WeakTensorKeyDictionary

from ...layout.errors import LayoutError
from ...layout.messages import Message, format_list
from ...layout.regions import Region
from ...layout.selection import has_phrase, select_regions
from ..comfyui import keys
from ..comfyui.notifications import notify_user
from .clip_token_alignment import find_word_tokens
from .layout_conditioning import Conditioning, EncodedRegionalPrompt, map_conditioning_regions
from .word_tokens import find_text_tokens

_WORD_TOKENS_BY_EMBEDDINGS = WeakTensorKeyDictionary()
"""The indices of the word tokens in each live text encoder output, keyed by tensor identity.

`region_conditioning` comes from another node, such as CLIP Text Encode, and a conditioning does not record which of its
tokens are padding. The table is process-wide because the only alternative, a key in the extras, would be added to every
conditioning in every workflow.

A node that returns a new tensor, such as Conditioning Concat, loses the entry. The conditioning is still confined to
its regions, but its word tokens are unknown: the logit boost and BoxDiff use the tokens of the region's phrase in the
main prompt instead, if it has any.
"""
ENCODER_OUTPUT_KEYS = {"pooled_output", "attention_mask", "t5xxl_ids", "t5xxl_weights", "minimax_token_tags"}
"""The extras that are part of an encoded prompt. A region uses no others."""
IMAGE_INPUT_DESCRIPTIONS = {
    "reference_latents": "a reference latent",
    "minimax_refs": "a reference latent",
    "control": "a ControlNet",
    "concat_latent_image": "an inpainting or instruction image",
    "unclip_conditioning": "an unCLIP image",
}


def record_word_tokens(conditioning: Conditioning, clip: CLIP, tokenized: object) -> None:
    """The post-hook of `CLIP.encode_from_tokens_scheduled`."""
    if word_tokens := find_word_tokens(clip, tokenized) or find_text_tokens(clip, tokenized, conditioning[0]):
        for embeddings, _ in conditioning:
            _WORD_TOKENS_BY_EMBEDDINGS[embeddings] = word_tokens


def list_conditioning_regions(conditioning: Conditioning) -> list[Region]:
    """Return the regions of every entry's layout, including disabled ones."""
    layouts = [extras[keys.LAYOUT] for _, extras in conditioning if keys.LAYOUT in extras]
    return [region for layout in layouts for region in (*layout.layout, *layout.disabled_regions)]


def override_regional_prompt(
    conditioning: Conditioning, phrase: str, region_conditioning: Conditioning
) -> Conditioning:
    """Return a copy of `conditioning` in which the regions with `phrase` use `region_conditioning` as their prompt."""
    if not any(keys.LAYOUT in extras for _, extras in conditioning):
        raise LayoutError(
            "region_override_without_layout",
            "`conditioning` has no layout. Connect Layout Text Encode to `conditioning`, and the regional prompt to "
            "`region_conditioning`.",
        )
    selected_regions = select_regions(list_conditioning_regions(conditioning), phrase)
    main_embeddings, _ = conditioning[0]
    _validate_region_conditioning(region_conditioning, expected_dim=main_embeddings.shape[-1])
    regional_prompt = _create_regional_prompt(region_conditioning)
    if lettering := [region.text for region in selected_regions if region.text and region.strength]:
        notify_user(
            Message(
                "region_lettering_replaced",
                "`region_conditioning` replaced the prompt of {phrase!r}, including its lettering {lettering}. Write "
                "the lettering in the prompt of `region_conditioning`, and clear the region's `text`.",
                phrase=phrase,
                lettering=format_list(lettering),
            )
        )
    return map_conditioning_regions(
        conditioning,
        lambda entry: replace(entry, regional_prompt=regional_prompt) if has_phrase(entry.region, phrase) else entry,
    )


def _validate_region_conditioning(conditioning: Conditioning, expected_dim: int) -> None:
    prompt_count = sum(len(embeddings) for embeddings, _ in conditioning)
    if len(conditioning) != 1 or prompt_count != 1:
        raise LayoutError(
            "region_conditioning_prompt_count",
            "`region_conditioning` has {prompt_count} prompts, but a region takes exactly 1. "
            "Join them with Conditioning Concat instead of Conditioning Combine.",
            prompt_count=prompt_count,
        )
    ((embeddings, extras),) = conditioning
    if embeddings.shape[-1] != expected_dim:
        raise LayoutError(
            "region_conditioning_dim_mismatch",
            "`region_conditioning` has embedding dimension {actual_dim}, but `conditioning` has {expected_dim}. "
            "Encode both with the same text encoder.",
            actual_dim=embeddings.shape[-1],
            expected_dim=expected_dim,
        )
    if "attention_mask_img_shape" in extras:
        raise LayoutError(
            "region_conditioning_has_attention_mask",
            "`region_conditioning` has an attention mask, which a region cannot use. "
            "In Apply Style Model, set `strength_type` to `multiply`.",
        )
    if image_inputs := [description for key, description in IMAGE_INPUT_DESCRIPTIONS.items() if key in extras]:
        raise LayoutError(
            "region_conditioning_has_image_input",
            "`region_conditioning` has {image_inputs}, which cannot be limited to one region. "
            "Apply that to `conditioning` instead, where it affects the full image.",
            image_inputs=" and ".join(image_inputs),
        )


def _create_regional_prompt(conditioning: Conditioning) -> EncodedRegionalPrompt:
    """Return the only entry as a regional prompt, in which every word names the object. Report unused extras."""
    ((embeddings, extras),) = conditioning
    if unused_keys := sorted(extras.keys() - ENCODER_OUTPUT_KEYS):
        notify_user(
            Message(
                "region_conditioning_unused_values",
                "A region uses only the encoded prompt of `region_conditioning`, so these values had no effect: "
                "{keys}. Set them on `conditioning` instead.",
                keys=", ".join(unused_keys),
            )
        )
    word_tokens = _WORD_TOKENS_BY_EMBEDDINGS.get(embeddings, ())
    return EncodedRegionalPrompt([embeddings, extras], word_tokens, word_tokens)
