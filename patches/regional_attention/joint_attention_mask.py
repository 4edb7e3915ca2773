"""Builds a diffusion transformer's attention mask from an `AttentionMaskPolicy`. Pure tensor functions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..models.base import AttentionCallInfo, AttentionMaskPolicy, AttentionType
from .grouped_attention import GroupedAttentionMask, classify_image_tokens, weights_to_logit_bias

# Token classes. One class per regional prompt follows, and then the classes of image tokens.
GLOBAL_PROMPT = 0
REFERENCE = 1
PADDING = 2
FIRST_REGIONAL_PROMPT = 3


def build_joint_attention_mask(
    policy: AttentionMaskPolicy | None,
    call_info: AttentionCallInfo,
    region_masks: Tensor,
    prompt_lengths: Sequence[int],
    strengths: Tensor,
    query_count: int,
    key_count: int,
) -> GroupedAttentionMask:
    """Return the mask for one attention call. With no `policy`, every token attends to every token.

    `region_masks` is (regions, height, width). `prompt_lengths` has the global prompt's and then each region's. A
    strength below 1 interpolates toward the unpatched model, which has no regional prompts and no mask.
    """
    membership, image_classes = classify_image_tokens(region_masks)
    regional = slice(FIRST_REGIONAL_PROMPT, FIRST_REGIONAL_PROMPT + len(region_masks))
    image_classes = (image_classes + regional.stop).repeat(call_info.frame_count)
    prompt_classes = torch.tensor([GLOBAL_PROMPT, *range(regional.start, regional.stop)])
    text_classes = prompt_classes.repeat_interleave(torch.tensor(prompt_lengths))

    class_count = regional.stop + len(membership)
    allowed = (
        _build_class_mask(policy, membership.bool())
        if policy
        else torch.ones(class_count, class_count, dtype=torch.bool)
    )
    unpatched = torch.ones_like(allowed)
    unpatched[:, regional] = False
    unpatched[regional] = allowed[regional]
    image_strengths = torch.where(membership.any(1), (membership * strengths).amax(1), strengths.max())
    mask_strengths = torch.cat([strengths.max().expand(FIRST_REGIONAL_PROMPT), strengths, image_strengths])
    weights = torch.lerp(unpatched.float(), allowed.float(), torch.minimum(mask_strengths[:, None], mask_strengths))
    bias = weights_to_logit_bias(weights)

    is_cross = call_info.attention_type is AttentionType.CROSS
    classes = torch.full((query_count if is_cross else key_count,), REFERENCE)
    classes[call_info.image_offset : call_info.image_offset + len(image_classes)] = image_classes
    if call_info.attention_type is AttentionType.JOINT:
        classes[call_info.text_offset : call_info.text_offset + len(text_classes)] = text_classes
    if call_info.spliced_references:
        classes[: call_info.text_offset] = GLOBAL_PROMPT
    for token_class, spans in ((REFERENCE, call_info.spliced_references), (PADDING, call_info.padding)):
        for span in spans:
            classes[span.start : span.stop] = token_class
    query_classes = classes[call_info.query_offset : call_info.query_offset + query_count]
    return GroupedAttentionMask(query_classes, text_classes if is_cross else classes, bias)


def _build_class_mask(policy: AttentionMaskPolicy, membership: Tensor) -> Tensor:
    """Return a boolean (query classes, key classes) mask. `membership` is (image token classes, regions)."""
    regional = slice(FIRST_REGIONAL_PROMPT, FIRST_REGIONAL_PROMPT + membership.shape[1])
    image, is_background = slice(regional.stop, None), ~membership.any(1)
    class_count = regional.stop + len(membership)
    allowed = torch.zeros(class_count, class_count, dtype=torch.bool)

    is_global_prompt_shared = policy.regions_attend_to_global_prompt or (
        policy.requires_global_prompt and not is_background.any()
    )
    allowed[image, GLOBAL_PROMPT] = allowed[GLOBAL_PROMPT, image] = is_background | is_global_prompt_shared
    allowed[image, regional], allowed[regional, image] = membership, membership.T
    has_common_region = membership.float() @ membership.float().T > 0
    allowed[image, image] = has_common_region | is_background[:, None] | policy.regions_attend_to_regions
    if policy.isolates_regions:
        allowed[GLOBAL_PROMPT] = True
        allowed[image][is_background] = True
    elif policy.isolates_background:
        allowed[image, image] = has_common_region | (is_background[:, None] & is_background)
    else:
        allowed[image, image] |= is_background
    # Every token attends to a reference image, which attends to the same tokens as the background.
    allowed[:, REFERENCE] = allowed[REFERENCE, GLOBAL_PROMPT] = allowed[REFERENCE, image] = True
    allowed[:, PADDING] = False
    allowed[PADDING] = True
    return allowed.fill_diagonal_(True)
