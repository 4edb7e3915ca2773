"""Naive DiT attention masks: computed for one pair of tokens at a time, and applied densely to an unpatched model.

Each token has a label: `GLOBAL_TEXT`, `PADDING`, `REFERENCE`, a region's one-based number for a token of its prompt,
or, for an image token, the frozenset of the numbers of the regions that cover it.
"""

import math
from contextlib import ExitStack, nullcontext
from unittest.mock import patch

import torch
from helpers.dit import (
    BOXES,
    GRID,
    SIGMA,
    TEXT,
    VIDEO_FAMILIES,
    compute_context,
    create_grid_layout,
    create_reference_extras,
    encode_layout_prompt,
    encode_prompt,
    get_tiny_dit,
    set_attention_override,
)
from helpers.sampling import predict_denoised
from layout_control.patches.comfyui import keys

GLOBAL_TEXT = "global text"
PADDING = "padding"
REFERENCE = "reference"
BACKGROUND = frozenset()

DEFAULT_POLICY = "restricted"
FAMILY_POLICIES = {"Qwen-Image": "entity"} | dict.fromkeys(
    ("Z-Image", "Anima", "Qwen-Image 2.1", "MiniMax H3 Image", *VIDEO_FAMILIES), "open"
)
ISOLATING_FAMILIES = ("Flux.1", "Chroma", "SD3")
FAMILIES_MASKED_IN_EVERY_BLOCK = ("Flux.2", "Qwen-Image", *VIDEO_FAMILIES)
"""The other families are masked in the even blocks of each list, and by "entity" in the others."""
CROSS_ATTENTION_FAMILIES = ("Anima", *VIDEO_FAMILIES)
BLOCK_LIST_NAMES = ("double_blocks", "single_blocks", "layers", "blocks", "transformer_blocks", "joint_blocks")
Z_IMAGE_PAD_MULTIPLE = 32


def can_attend(policy, query, key):
    """Return whether a token with the label `query` attends to one with the label `key`."""
    if PADDING in (query, key):
        return query == PADDING
    if key == REFERENCE:
        return True
    is_image_key = isinstance(key, frozenset)
    if isinstance(query, int):
        return key == query or (is_image_key and query in key)
    if query == REFERENCE:
        return key == GLOBAL_TEXT or is_image_key
    if policy == "isolated" and query in (GLOBAL_TEXT, BACKGROUND):
        return True
    if query == GLOBAL_TEXT:
        return key in (GLOBAL_TEXT, BACKGROUND) or (policy == "entity" and is_image_key)
    if key == GLOBAL_TEXT:
        return query == BACKGROUND or policy == "entity"
    if isinstance(key, int):
        return key in query
    has_common_region = bool(query & key)
    if policy == "separate":
        return has_common_region or query == key
    return (
        query == BACKGROUND
        or has_common_region
        or policy in ("open", "entity")
        or (policy == "restricted" and key == BACKGROUND)
    )


def build_dense_mask(policy, query_labels, key_labels):
    """Return a boolean mask of shape (queries, keys)."""
    unique_labels = list(dict.fromkeys([*query_labels, *key_labels]))
    table = torch.tensor([[can_attend(policy, query, key) for key in unique_labels] for query in unique_labels])
    return table[list(map(unique_labels.index, query_labels))][:, list(map(unique_labels.index, key_labels))]


def compute_blended_bias(mask, labels, strength):
    """Return a logit bias that interpolates to `mask` from the unpatched model, which has no regional prompts."""
    is_regional_text = torch.tensor([isinstance(label, int) for label in labels])
    masked_weights = mask.float()
    unpatched_weights = torch.where(is_regional_text[:, None], masked_weights, ~is_regional_text)
    return ((1 - strength) * unpatched_weights + strength * masked_weights).log()


def compute_boost_bias(query_labels, word_labels, image_labels, logit_boost):
    """Return (queries, keys). `word_labels` has a region's number for each word of its prompt, and otherwise None."""
    bias = torch.zeros(len(query_labels), len(word_labels))
    areas = {
        number: sum(number in label for label in image_labels) / len(image_labels)
        for number in frozenset().union(*image_labels)
    }
    for query_index, query in enumerate(query_labels):
        for number in query if isinstance(query, frozenset) else ():
            if areas[number] <= 2 * min(areas[other] for other in query):
                weight = round(math.exp(logit_boost * (1 - areas[number])))
                bias[query_index, [label == number for label in word_labels]] = math.log(weight)
    return bias


def label_words(family, boxes, contexts):
    """Return a region's number for each word token of its prompt, and None for the other tokens of `contexts`."""
    ((_, extras),) = encode_layout_prompt(family, create_grid_layout(GRID, boxes), TEXT)
    word_indices = [(), *(region.regional_prompt.word_tokens for region in extras[keys.LAYOUT].regions)]
    assert all(word_indices[1:])
    return [
        number if index in word_indices[number] else None
        for number, context in enumerate(contexts)
        for index in range(context.shape[1])
    ]


def label_image_tokens(boxes):
    """Return the label of each token of `GRID`, in row-major order. `boxes` is as for `create_grid_layout`."""
    return [
        frozenset(number for number, (x0, y0, x1, y1) in enumerate(boxes.values(), 1) if x0 <= x < x1 and y0 <= y < y1)
        for y in range(GRID.height)
        for x in range(GRID.width)
    ]


def pad_z_image_tokens(values, pad_value):
    return values + [pad_value] * (-len(values) % Z_IMAGE_PAD_MULTIPLE)


def label_joint_sequence(family, text_labels, image_labels, token_count, reference_count):
    """Return `token_count` labels in the family's order. Tokens other than text and image are `REFERENCE`."""
    reference_labels = [REFERENCE] * (token_count - len(text_labels) - len(image_labels))
    if family == "MiniMax H3 Image":
        return text_labels + reference_labels + image_labels
    if family != "Z-Image":
        return text_labels + image_labels + reference_labels
    # Z-Image gives each reference a caption, and puts the references before the image.
    prefix = [REFERENCE] * Z_IMAGE_PAD_MULTIPLE * reference_count + pad_z_image_tokens(text_labels, PADDING)
    suffix = pad_z_image_tokens(image_labels, PADDING)
    return prefix + [REFERENCE] * (token_count - len(prefix) - len(suffix)) + suffix


def splice_references(labels, references, slots, reference_label=REFERENCE):
    """Return Qwen-Image 2.1's order: each reference is at its index in `slots`."""
    labels = list(labels)
    for reference, slot in reversed(list(zip(references, slots, strict=True))):
        labels[slot:slot] = [reference_label] * math.prod(reference.shape[-2:])
    return labels


def build_causal_text_mask(labels, query_count, key_count):
    """For the last `query_count` of the first `key_count` labels. A regional prompt attends only to itself."""
    return torch.tensor(
        [
            [key <= query and (labels[query] in (labels[key], GLOBAL_TEXT)) for key in range(key_count)]
            for query in range(key_count - query_count, key_count)
        ]
    )


def align_prompt_positions(family, network, labels):
    """Return a context in which each prompt ends at the position before the image, as a single prompt does.

    `labels` has the tokens that precede the image on Qwen-Image 2.1, and the text on MiniMax.
    """
    prompts = [[index for index, label in enumerate(labels) if label == number] for number in set(labels) - {REFERENCE}]

    def align_qwen_positions(_, args):
        position_ids = args[0].clone()
        position_ids[0, len(labels) :, 0] -= sum(isinstance(label, int) for label in labels)
        for indices in prompts:
            if labels[indices[0]] != GLOBAL_TEXT:
                position_ids[0, indices] = torch.arange(float(len(indices)))[:, None]
                position_ids[0, indices, 0] += position_ids[0, -1, 0] - len(indices)
        return position_ids

    def compute_minimax_angles(position_ids, device):
        position_ids = position_ids.clone()
        position_ids[len(labels) :, 0] -= len(labels)
        for indices in prompts:
            position_ids[indices, 0] = torch.arange(-len(indices), 0).double()
        return type(network).rope_freqs(network, position_ids, device)

    if family == "Qwen-Image 2.1":
        return network.pe_embedder.register_forward_pre_hook(align_qwen_positions)
    return (
        patch.object(network, "rope_freqs", compute_minimax_angles) if family == "MiniMax H3 Image" else nullcontext()
    )


@torch.inference_mode()
def predict_with_dense_mask(
    family,
    x,
    forced_policy=None,
    references=(),
    boxes=BOXES,
    cond_extras=None,
    strength=1.0,
    placement=1.0,
    sigma=SIGMA,
    model=None,
):
    """Return the unpatched model's denoised latent for the concatenated prompts, under a dense mask.

    `forced_policy` replaces the family's policy, and applies in every block.
    """
    contexts = [compute_context(family, text) for text in (TEXT, *boxes)]
    text_labels = [number or GLOBAL_TEXT for number, context in enumerate(contexts) for _ in range(context.shape[1])]
    image_labels = label_image_tokens(boxes) * math.prod(x.shape[2:-2])
    model_sampling = get_tiny_dit(family).model.model_sampling
    if placement and family in ISOLATING_FAMILIES and sigma[0] > model_sampling.percent_to_sigma(0.25 * placement):
        forced_policy = forced_policy or "separate"
    word_labels = label_words(family, boxes, contexts)
    is_first_half = bool(sigma[0] > model_sampling.percent_to_sigma(0.5))
    logit_boost = 5 * float(sigma[0]) ** 3 * placement * strength * is_first_half
    running_block, model, extras = {}, (model or get_tiny_dit(family)).clone(), dict(cond_extras or {})
    if family == "Qwen-Image 2.1":
        model.model_options["transformer_options"]["qwen_image21_cache"] = {"device": "off"}
        slots = extras.setdefault("image_slots", [contexts[0].shape[1]] * len(references))
        text_labels = splice_references(text_labels, references, slots)
        word_labels = splice_references(word_labels, references, slots, None)

    def select_policy():
        if forced_policy or family in FAMILIES_MASKED_IN_EVERY_BLOCK or running_block["index"] % 2 == 0:
            is_open = placement and family in ISOLATING_FAMILIES
            return forced_policy or ("open" if is_open else FAMILY_POLICIES.get(family, DEFAULT_POLICY))
        return "entity" if placement else None

    def compute_masked_attention(backend, q, k, v, heads, mask=None, **kwargs):
        query_count, key_count = q.shape[-2], k.shape[-2]
        if not running_block:
            return backend(q, k, v, heads, mask=mask, **kwargs)
        is_self_attention = False
        if family == "Qwen-Image 2.1":
            if key_count <= len(text_labels):
                mask = None if mask is None else build_causal_text_mask(text_labels, query_count, key_count)
                return backend(q, k, v, heads, mask=mask, **kwargs)
            query_labels, key_labels, key_words = image_labels, text_labels + image_labels, word_labels + image_labels
        elif family not in CROSS_ATTENTION_FAMILIES and query_count > len(image_labels):
            query_labels, key_words = (
                label_joint_sequence(family, labels, image_labels, query_count, len(references))
                for labels in (text_labels, word_labels)
            )
            key_labels = query_labels
        else:  # Wan's reference precedes the image.
            query_labels = [REFERENCE] * (query_count - len(image_labels)) + image_labels
            is_self_attention = key_count == query_count
            key_labels, key_words = (query_labels, query_labels) if is_self_attention else (text_labels, word_labels)
            if key_count != len(key_labels):  # Wan 2.1's attention to the start image
                return backend(q, k, v, heads, mask=mask, **kwargs)
        if (policy := select_policy()) and (forced_policy or not is_self_attention):
            mask = build_dense_mask(policy, query_labels, key_labels)
            mask = compute_blended_bias(mask, key_labels, strength) if strength < 1 else mask.float().log()
            mask += compute_boost_bias(query_labels, key_words, image_labels, logit_boost)
        return backend(q, k, v, heads, mask=mask, **kwargs)

    def restart_text_positions(inputs):
        first_position = inputs["txt_ids"][:, :1]
        positions = [first_position + torch.arange(context.shape[1])[:, None] for context in contexts]
        return inputs | {"txt_ids": torch.cat(positions, 1)}

    set_attention_override(model, compute_masked_attention)
    if family == "Qwen-Image":
        model.set_model_post_input_patch(restart_text_positions)
    extras = {"pooled_output": encode_prompt(family, TEXT)[0][1]["pooled_output"], **extras}
    extras |= create_reference_extras(family, references)
    conditioning = [[torch.cat(contexts, 1), extras]]
    with ExitStack() as hooks:
        hooks.enter_context(align_prompt_positions(family, model.model.diffusion_model, text_labels))
        for name in BLOCK_LIST_NAMES:
            for index, block in enumerate(getattr(model.model.diffusion_model, name, None) or ()):
                hooks.enter_context(block.register_forward_pre_hook(lambda *_, i=index: running_block.update(index=i)))
                hooks.enter_context(block.register_forward_hook(lambda *_: running_block.clear()))
        return predict_denoised(model, conditioning, conditioning, x, sigma[: len(x)])[0]
