"""The patches that a family needs in each forward pass. Each `add_` function returns new transformer options."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....layout.errors import LayoutError
from ...comfyui.forward_context import TokenLayout
from ...comfyui.wrappers import Options, add_patch
from .token_layout import list_qwen_21_reference_lengths, list_qwen_21_slots

type PatchInputs = dict[str, Any]


def add_text_locator(tokens: TokenLayout, options: Options) -> Options:
    """Record in `tokens` where the prompts are after other nodes' `post_input` patches.

    USO Style Reference prepends tokens. Any entry in `patches` also keeps Krea 2 out of ComfyUI's memory compiler and
    CUDA graphs. The compiler would leak the masks and LoRA weights that are cached during a pass, and a graph replay
    would skip Region LoRA's hooks.
    """
    other_patches = options.get("patches", {}).get("post_input", ())

    def run_patches(inputs: PatchInputs) -> PatchInputs:
        text = inputs["txt"]
        for patch in other_patches:
            inputs = patch(inputs)
        tokens.added_text_count = added_count = inputs["txt"].shape[1] - text.shape[1]
        if added_count and torch.equal(inputs["txt"][:, added_count:], text):
            tokens.text_offset = added_count
        elif added_count and not torch.equal(inputs["txt"][:, :-added_count], text):
            raise LayoutError(
                "text_stream_changed",
                "Another node changed the text from {original_length} to {patched_length} tokens, so the layout cannot "
                "locate its prompts. Remove the node that patches this model's `post_input`.",
                original_length=text.shape[1],
                patched_length=inputs["txt"].shape[1],
            )
        return inputs

    return {**options, "patches": {**options.get("patches", {}), "post_input": [run_patches]}}


def add_position_reset(tokens: TokenLayout, options: Options) -> Options:
    """Start each prompt's position ids at the first prompt's, as EliGen does, so that their order has no effect."""

    def reset_positions(inputs: PatchInputs) -> PatchInputs:
        position_ids = inputs["txt_ids"]
        return {**inputs, "txt_ids": torch.cat([position_ids[:, :length] for length in tokens.prompt_lengths], 1)}

    return add_patch(options, "post_input", reset_positions)


def add_block_indices(tokens: TokenLayout, options: Options) -> Options:
    """Set `block_index` in each block's transformer options, which SD3 does not do."""
    replacements = options.get("patches_replace", {})
    block_patches = dict(replacements.get("dit", {}))

    def run_block(index: int, other_patch: Callable[..., Any] | None, inputs: PatchInputs, extra: PatchInputs) -> Any:
        inputs = {**inputs, "transformer_options": {**inputs["transformer_options"], "block_index": index}}
        return other_patch(inputs, extra) if other_patch else extra["original_block"](inputs)

    for index in range(len(getattr(tokens.network, "joint_blocks", ()))):
        block_patches["double_block", index] = partial(run_block, index, block_patches.get(("double_block", index)))
    return {**options, "patches_replace": {**replacements, "dit": block_patches}}


def _list_qwen_21_regional_spans(tokens: TokenLayout) -> list[range]:
    global_length, *regional_lengths = tokens.prompt_lengths
    bounds = accumulate(regional_lengths, initial=global_length + sum(list_qwen_21_reference_lengths(tokens)))
    return [range(start, stop) for start, stop in pairwise(bounds)]


def get_qwen_21_inputs(tokens: TokenLayout) -> PatchInputs:
    """Keep the references before the regional prompts, to which they would otherwise attend."""
    return {"image_slots": list_qwen_21_slots(tokens)}


def isolate_qwen_21_prompts(tokens: TokenLayout, causal_mask: Tensor) -> None:
    """Limit each regional prompt to its own keys, in the (queries, keys) mask that all blocks of a pass share."""
    query_count, key_count = causal_mask.shape
    for span in _list_qwen_21_regional_spans(tokens):
        if span.stop <= key_count:
            causal_mask[span.start - (key_count - query_count) :, : span.start] = False


def add_qwen_21_position_shift(tokens: TokenLayout, options: Options) -> Options:
    """Give each prompt the position ids, relative to the image's, that it has when it is the only prompt.

    A text token's id is its position on all three axes, and the image follows the text on the first axis only. A
    `post_input` patch also disables CUDA graphs and the prefix cache, which ComfyUI sizes for the global prompt.
    """
    spans = _list_qwen_21_regional_spans(tokens)
    reference_extent = sum(max(latent.shape[-2:]) for latent in tokens.model_inputs.get("ref_latents", ()))

    def shift_positions(inputs: PatchInputs) -> PatchInputs:
        if not spans:
            return inputs
        rotations, first_index, image_offset = inputs["pe"], spans[0].start, spans[-1].stop
        shifts = torch.zeros(1, image_offset, 3, device=rotations.device)
        shifts[:, :first_index, 0] = image_offset - first_index
        for span in spans:
            position = tokens.prompt_lengths[0] + reference_extent + span.start - first_index
            shifts[:, span.start : span.stop, 0] = image_offset - span.stop
            shifts[:, span.start : span.stop, 1:] = -position
        shifted = tokens.network.pe_embedder(shifts).transpose(1, 2) @ rotations[:, :image_offset]
        return {**inputs, "pe": torch.cat([shifted, rotations[:, image_offset:]], 1)}

    return add_patch(options, "post_input", shift_positions)


def get_minimax_inputs(tokens: TokenLayout) -> PatchInputs:
    """Return a payload for the concatenated prompts, in which each ends at the position id before the first image's."""
    from comfy.ldm.minimax.model import SEG_TAG, PackedLayout  # ComfyUI 0.30 lacks these.

    payload, text_count = dict(tokens.model_inputs["minimax_payload"]), tokens.text_token_count
    height, width = (side * tokens.network.patch_size[-1] for side in tokens.grid)
    payload["layout"] = layout = PackedLayout(text_count, 1, height, width, 0, refs=payload.get("refs"))
    positions = [torch.arange(text_count - length, text_count) for length in tokens.prompt_lengths]
    layout.position_ids[:text_count, 0] = torch.cat(positions)
    if (tags := payload.get("text_token_tags")) is not None:
        payload["text_token_tags"] = F.pad(tags, (0, text_count - tags.shape[-1]), value=SEG_TAG["text"])
    return {"minimax_payload": payload}
