"""Locates the text and image tokens in each family's attention calls and linear layers."""

import math
import re
from collections import Counter
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from ...comfyui.forward_context import TokenLayout
from ..base import AttentionCallInfo, AttentionType

type CallClassifier = Callable[[int, int, int], AttentionCallInfo | None]
"""Maps (block index, query count, key count) to the token order of that attention call.

None leaves the call unmasked. A call is classified only if its queries include every image token.
"""


class TokenStream(Enum):
    IMAGE = "image"
    TEXT = "text"
    JOINT = "joint"


class StreamPatterns(NamedTuple):
    """Regular expressions for the names of the layers that process each stream. Any other layer is not token-wise."""

    image: str
    text: str | None
    joint: str | None = None

    def find_stream(self, layer_name: str) -> TokenStream | None:
        patterns = zip(TokenStream, self, strict=True)
        return next((stream for stream, pattern in patterns if pattern and re.search(pattern, layer_name)), None)


class TokenOffsets(NamedTuple):
    """The indices at which the image and the concatenated prompts start in a layer's input. None if absent.

    If the input is one chunk of its stream, an offset can be negative or past the input's end.
    """

    image: int | None = None
    text: int | None = None


class LayerInput(NamedTuple):
    """One call of a token-wise layer."""

    layer_name: str
    stream: TokenStream
    token_count: int


def _advance_chunk(tokens: TokenLayout, layer_input: LayerInput, stream_length: int) -> int:
    """Return the index in its stream of the input's first token, for a layer that receives consecutive chunks."""
    start = tokens.processed_token_counts[layer_input.layer_name] % stream_length
    tokens.processed_token_counts[layer_input.layer_name] += layer_input.token_count
    return start


def get_default_offsets(tokens: TokenLayout, layer_input: LayerInput) -> TokenOffsets | None:
    stream = layer_input.stream
    if stream is TokenStream.JOINT:
        return TokenOffsets(image=tokens.text_stream_length, text=tokens.text_offset)
    return TokenOffsets(image=0) if stream is TokenStream.IMAGE else TokenOffsets(text=tokens.text_offset)


def create_default_classifier(tokens: TokenLayout) -> CallClassifier:
    """For the order text, image, references. Some blocks of SD 3.5 make a second call, on the image alone."""

    def classify_call(block_index: int, query_count: int, key_count: int) -> AttentionCallInfo | None:
        if query_count == key_count == tokens.image_token_count:
            return AttentionCallInfo(AttentionType.SELF, tokens.grid, is_masked=False)
        joint_length = tokens.text_stream_length + tokens.image_token_count
        # Flux KV Cache keeps the references' keys and drops their queries.
        if query_count in (key_count, joint_length) and key_count >= joint_length:
            return AttentionCallInfo(
                AttentionType.JOINT, tokens.grid, text_offset=tokens.text_offset, image_offset=tokens.text_stream_length
            )
        return None

    return classify_call


def _get_padded_length(tokens: TokenLayout, length: int) -> int:
    return length + -length % (getattr(tokens.network, "pad_tokens_multiple", None) or 1)


def _count_reference_caption_tokens(tokens: TokenLayout) -> int:
    captions = tokens.model_inputs.get("ref_contexts", [])
    reference_count = len(tokens.model_inputs.get("ref_latents", []))
    lengths = (captions[index].shape[1] if index < len(captions) else 1 for index in range(reference_count))
    return sum(_get_padded_length(tokens, length) for length in lengths)


def get_z_image_offsets(tokens: TokenLayout, layer_input: LayerInput) -> TokenOffsets | None:
    """Z-Image's embedders receive each text and each image alone, before it is padded."""
    _, stream, token_count = layer_input
    text_count, image_count = tokens.text_token_count, tokens.image_token_count
    image_offset = 0 if token_count == image_count else token_count - _get_padded_length(tokens, image_count)
    text_offset = 0 if token_count == text_count else _count_reference_caption_tokens(tokens)
    if stream is TokenStream.JOINT:
        return TokenOffsets(image=image_offset, text=text_offset)
    if stream is TokenStream.IMAGE:
        return TokenOffsets(image=image_offset) if image_offset >= 0 else None
    return TokenOffsets(text=text_offset) if text_offset + text_count <= token_count else None


def create_z_image_classifier(tokens: TokenLayout) -> CallClassifier:
    """For the order reference captions, text, reference images, image. Z-Image pads each of them."""
    text_offset = _count_reference_caption_tokens(tokens)
    text_count, image_count = tokens.text_token_count, tokens.image_token_count
    text_padding = range(text_offset + text_count, text_offset + _get_padded_length(tokens, text_count))

    def classify_call(block_index: int, query_count: int, key_count: int) -> AttentionCallInfo | None:
        image_offset = query_count - _get_padded_length(tokens, image_count)
        if query_count != key_count or image_offset < text_offset + text_count:
            return None
        padding = text_padding, range(image_offset + image_count, query_count)
        return AttentionCallInfo(
            AttentionType.JOINT, tokens.grid, text_offset=text_offset, image_offset=image_offset, padding=padding
        )

    return classify_call


def create_cross_attention_classifier(
    tokens: TokenLayout, image_offset: int = 0, calls_per_block: int = 2
) -> CallClassifier:
    """For blocks that run self-attention and then cross-attention. Only the order separates equal key counts."""
    ambiguous_call_counts: Counter[int] = Counter()

    def classify_call(block_index: int, query_count: int, key_count: int) -> AttentionCallInfo | None:
        is_self, is_cross = key_count == query_count, key_count == tokens.text_token_count
        if query_count < image_offset + tokens.image_token_count or not (is_self or is_cross):
            return None
        if is_self and is_cross:
            is_cross = ambiguous_call_counts[block_index] % calls_per_block > 0
            ambiguous_call_counts[block_index] += 1
        return AttentionCallInfo(
            AttentionType.CROSS if is_cross else AttentionType.SELF,
            tokens.grid,
            is_masked=is_cross,
            image_offset=image_offset,
            frame_count=tokens.frame_count,
        )

    return classify_call


def _count_wan_reference_tokens(tokens: TokenLayout) -> int:
    """Only the Fun Control models read `reference_latent`, which becomes a frame before the first."""
    has_reference = tokens.network.ref_conv is not None and "reference_latent" in tokens.model_inputs
    return math.prod(tokens.grid) if has_reference else 0


def get_wan_offsets(tokens: TokenLayout, layer_input: LayerInput) -> TokenOffsets | None:
    if layer_input.stream is TokenStream.TEXT:
        return TokenOffsets(text=0)
    return TokenOffsets(image=_count_wan_reference_tokens(tokens))


def create_wan_classifier(tokens: TokenLayout) -> CallClassifier:
    """Wan 2.1's image-to-video blocks also attend to `clip_fea`, or, if there is none, a second time to the text."""
    repeats_text = tokens.network.img_emb is not None and "clip_fea" not in tokens.model_inputs
    return create_cross_attention_classifier(tokens, _count_wan_reference_tokens(tokens), 3 if repeats_text else 2)


def list_qwen_21_slots(tokens: TokenLayout) -> list[int]:
    """Return the index in the global prompt at which each reference is spliced. The default is its end."""
    reference_count = len(tokens.model_inputs.get("ref_latents", ()))
    slots = [*tokens.model_inputs.get("image_slots", ()), *[tokens.prompt_lengths[0]] * reference_count]
    return slots[:reference_count]


def list_qwen_21_reference_lengths(tokens: TokenLayout) -> list[int]:
    return [math.prod(latent.shape[-2:]) for latent in tokens.model_inputs.get("ref_latents", ())]


def get_qwen_21_offsets(tokens: TokenLayout, layer_input: LayerInput) -> TokenOffsets | None:
    """`img_in` receives each reference and then the image, in separate calls."""
    reference_length = sum(list_qwen_21_reference_lengths(tokens))
    if layer_input.stream is TokenStream.TEXT:
        return TokenOffsets(text=0)
    if layer_input.stream is TokenStream.JOINT:
        return TokenOffsets(image=reference_length + tokens.text_token_count, text=reference_length)
    if layer_input.layer_name == "img_in":
        start = _advance_chunk(tokens, layer_input, reference_length + tokens.image_token_count)
        return TokenOffsets(image=reference_length - start)
    return TokenOffsets(image=0)


def create_qwen_21_classifier(tokens: TokenLayout) -> CallClassifier:
    """For the order global prompt with references, regional prompts, image.

    Each run of text and each image makes its own call, with the keys up to its end.
    """
    references, reference_length = [], 0
    for slot, length in zip(list_qwen_21_slots(tokens), list_qwen_21_reference_lengths(tokens), strict=True):
        references.append(range(slot + reference_length, slot + reference_length + length))
        reference_length += length
    image_offset = reference_length + tokens.text_token_count
    call_info = AttentionCallInfo(
        AttentionType.JOINT,
        tokens.grid,
        text_offset=reference_length,
        image_offset=image_offset,
        query_offset=image_offset,
        spliced_references=tuple(references),
    )
    token_counts = tokens.image_token_count, image_offset + tokens.image_token_count
    return lambda _, query_count, key_count: call_info if (query_count, key_count) == token_counts else None


def _get_minimax_image_offset(tokens: TokenLayout) -> int:
    references = tokens.model_inputs["minimax_payload"].get("refs") or ()
    patch_area = math.prod(tokens.network.patch_size)
    return tokens.text_token_count + sum(math.prod(entry["latent"].shape[2:]) // patch_area for entry in references)


def get_minimax_offsets(tokens: TokenLayout, layer_input: LayerInput) -> TokenOffsets | None:
    """The MLP receives a sequence of over 8,192 tokens in two halves."""
    if layer_input.stream is TokenStream.IMAGE:
        return TokenOffsets(image=layer_input.token_count - tokens.image_token_count)
    image_offset = _get_minimax_image_offset(tokens)
    start = _advance_chunk(tokens, layer_input, image_offset + tokens.image_token_count)
    return TokenOffsets(image=image_offset - start, text=-start)


def create_minimax_classifier(tokens: TokenLayout) -> CallClassifier:
    """For the order text, references, image."""
    call_info = AttentionCallInfo(AttentionType.JOINT, tokens.grid, image_offset=_get_minimax_image_offset(tokens))
    token_count = call_info.image_offset + tokens.image_token_count
    return lambda _, query_count, key_count: call_info if query_count == key_count == token_count else None
