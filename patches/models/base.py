"""The interface that the pack needs from a model family."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from comfy.model_base import BaseModel
from torch import Tensor

from ...layout.geometry.size import Size
from ..comfyui.attention_backend import AttentionFn
from ..comfyui.forward_context import BatchSegment
from ..comfyui.wrappers import ApplyModelFn, ModelCall, Options


class AttentionMaskPolicy(NamedTuple):
    """The attention mask of a model with one prompt per region.

    By default, a region's image tokens attend to that region's text tokens, its image tokens and the background.
    Background tokens attend to all image tokens and the global prompt. Image-text attention is symmetric.
    """

    regions_attend_to_regions: bool = False
    regions_attend_to_global_prompt: bool = False
    requires_global_prompt: bool = False
    """If there is no background, every image token attends to the global prompt."""
    min_background_fraction: float = 0
    """With less background than this, `ENTITY_POLICY` applies, because the background is the only path between the
    regions and from the global prompt."""
    isolates_regions: bool = False
    """Regions attend only to themselves, while the background and the global prompt attend to everything."""
    isolates_background: bool = False
    """The background, too, attends only to itself and the global prompt."""
    isolation_end_percent: float = 0
    """By default, this fraction of the noise range has `SEPARATE_POLICY`, and the rest `OPEN_POLICY`."""


RESTRICTED_POLICY = AttentionMaskPolicy()
OPEN_POLICY = AttentionMaskPolicy(regions_attend_to_regions=True)
ENTITY_POLICY = AttentionMaskPolicy(regions_attend_to_regions=True, regions_attend_to_global_prompt=True)
ISOLATED_POLICY = AttentionMaskPolicy(isolates_regions=True)
SEPARATE_POLICY = AttentionMaskPolicy(isolates_background=True)


class AttentionType(Enum):
    SELF = "image tokens attend to image tokens"
    CROSS = "image tokens attend to text tokens"
    JOINT = "text and image tokens attend to both"


class AttentionCallInfo(NamedTuple):
    """The token order of one attention call. Tokens outside the text, the image and the padding are references."""

    attention_type: AttentionType
    grid: Size
    is_masked: bool = True
    """Whether the family's policy applies to this call."""
    text_offset: int = 0
    image_offset: int = 0
    padding: tuple[range, ...] = ()
    frame_count: int = 1
    """The image tokens are this many consecutive grids."""
    query_offset: int = 0
    """In joint attention, the index among the keys of the first query."""
    spliced_references: tuple[range, ...] = ()
    """References within the global prompt, which then starts at 0. `text_offset` is their total length."""


type AttentionProcessorFn = Callable[[int, AttentionCallInfo, Tensor, Tensor, Tensor, AttentionFn], Tensor]
"""Takes a segment's index, the call's token order, that segment's q, k and v, and the backend. Returns the output."""


class Backbone(Protocol):
    block_count: int
    """The number of attention calls per forward pass in which image tokens attend to text."""
    mask_policy: AttentionMaskPolicy | None
    """None if phrases are masked within the global prompt."""

    def get_token_grid(self, latent_shape: Sequence[int]) -> Size:
        """Return the size of the finest grid of image tokens."""

    def is_token_wise(self, layer_name: str) -> bool:
        """Return whether a change to this layer can be limited to some image or text tokens."""

    def should_batch_prompts(self, options: Options) -> bool:
        """Return whether a prompt with a layout may share a batch with other prompts under `options`."""

    def apply_model(
        self, model: BaseModel, call: ModelCall, processor: AttentionProcessorFn | None, apply_model: ApplyModelFn
    ) -> Tensor:
        """Run `call` with each segment's prompts concatenated, and with `processor` in place of its attention."""


def compute_unmasked_attention(
    segment_index: int, call_info: AttentionCallInfo, q: Tensor, k: Tensor, v: Tensor, attend: AttentionFn
) -> Tensor:
    return attend(q, k, v)


def concatenate_prompts(context: Tensor, segments: Sequence[BatchSegment]) -> tuple[Tensor, list[int]]:
    """Return the context with the regional prompts appended and zero padding, and each segment's unpadded length."""
    parts = []
    for segment in segments:
        part = context[segment.batch_slice]
        if segment.prompt:
            global_embedding, *regional_embeddings = segment.prompt.embeddings
            # ComfyUI repeats a short prompt to a longer one's length, which would outweigh the regional prompts.
            part = part[:, : global_embedding.shape[1]]
            part = torch.cat(
                [part, *(embedding.to(part).expand(len(part), -1, -1) for embedding in regional_embeddings)], 1
            )
        parts.append(part)
    lengths = [part.shape[1] for part in parts]
    parts = [
        F.pad(part, (0, 0, 0, max(lengths) - length)) if length < max(lengths) else part
        for part, length in zip(parts, lengths, strict=True)
    ]
    return concatenate_segments(parts), lengths


def concatenate_segments(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate along the batch. A single part is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def remove_tokens(tokens: Tensor, span: range) -> Tensor:
    """Remove `span` from (batch, heads, tokens, head_dim). The result is a view if `span` reaches the end."""
    if not span:
        return tokens
    head = tokens[:, :, : span.start]
    return head if span.stop >= tokens.shape[2] else torch.cat([head, tokens[:, :, span.stop :]], 2)
