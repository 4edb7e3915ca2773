"""A diffusion transformer as a backbone. Its attention is intercepted through ComfyUI's attention override."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from comfy.model_base import BaseModel
from torch import Tensor, nn

from ....layout.errors import LayoutError
from ....layout.geometry.size import Size
from ....layout.messages import Message
from ...comfyui import keys as option_keys
from ...comfyui.attention_backend import bind_attention_backend, get_kernel_selectors, intercept_attention, split_heads
from ...comfyui.forward_context import BatchSegment, TokenLayout, get_forward_context, set_forward_context
from ...comfyui.instance_cache import cache_per_instance
from ...comfyui.wrappers import ApplyModelFn, ModelCall, Options
from ..base import (
    AttentionCallInfo,
    AttentionMaskPolicy,
    AttentionProcessorFn,
    compute_unmasked_attention,
    concatenate_prompts,
    concatenate_segments,
    remove_tokens,
)
from .token_layout import (
    CallClassifier,
    LayerInput,
    StreamPatterns,
    TokenOffsets,
    TokenStream,
    create_default_classifier,
    get_default_offsets,
)

type BlockId = tuple[str | None, int]
"""ComfyUI's `block_type` and `block_index`."""
type AttentionObserverFn = Callable[[BlockId, BatchSegment, AttentionCallInfo, Tensor, Tensor, Tensor], Tensor | None]
"""Receives one segment's q, k and v before the processor does. An output that it returns replaces the processor's."""

ATTENTION_MASK_CONFLICT = Message(
    "attention_mask_conflict",
    "Another node has set an `attention_mask` on this prompt, which cannot be combined with a layout. "
    "In Apply Style Model, set `strength_type` to `multiply`.",
)


class ModelFamily(NamedTuple):
    """One row of the table in registry.py."""

    name: str
    mask_policy: AttentionMaskPolicy
    stream_patterns: StreamPatterns
    """For Region LoRA."""
    block_attributes: tuple[str, ...]
    """The network's attributes that list the blocks in which image tokens attend to text."""
    mask_interval: int = 2
    """Mask every nth block, from the first. InvokeAI masks every second one, which keeps the image coherent."""
    get_patch_size: Callable[[Any], int] = lambda network: network.patch_size
    """The side of an image token, in latent positions."""
    supports_video: bool = False
    create_classifier: Callable[[TokenLayout], CallClassifier] = create_default_classifier
    get_offsets: Callable[[TokenLayout, LayerInput], TokenOffsets | None] = get_default_offsets
    """For Region LoRA."""
    patch_options: Callable[[TokenLayout, Options], Options] = lambda _, options: options
    """One of forward_patches.py, as are the next two."""
    get_model_inputs: Callable[[TokenLayout], Mapping[str, Any]] = lambda _: {}
    """Returns the model inputs that must change when the prompts are concatenated."""
    patch_text_mask: Callable[[TokenLayout, Tensor], None] = lambda tokens, mask: None
    """Modifies a mask that the model passes to an attention call without image queries."""
    runs_output_patches: bool = False
    """Whether its blocks call `attn1_output_patch`. The image's position ids must not depend on the text's length."""
    saved_elements_per_input: float = 21
    """The elements that a block saves for backward per element of its input, as `./run bench memory` measures them."""
    min_prompt_length: int = 0
    """ComfyUI pads each prompt to this many tokens."""


class DiTBackbone:
    def __init__(self, family: ModelFamily, network: nn.Module) -> None:
        self.family = family
        self.mask_policy: AttentionMaskPolicy | None = family.mask_policy
        self.blocks: list[nn.Module] = [
            block for name in family.block_attributes for block in getattr(network, name, ())
        ]
        self.block_count = len(self.blocks)
        self._patch_size = family.get_patch_size(network)
        self._validated_cond_ids: set[int] = set()

    def get_token_grid(self, latent_shape: Sequence[int]) -> Size:
        if (frame_count := count_frames(latent_shape)) > 1 and not self.family.supports_video:
            raise LayoutError(
                "multiple_frames_unsupported",
                "The latent has {frame_count} frames or layers, and Layout Apply supports only 1 on {model_name}. "
                "Use Layout to Conditioning instead.",
                frame_count=frame_count,
                model_name=self.family.name,
            )
        height, width = latent_shape[-2:]
        return Size(math.ceil(height / self._patch_size), math.ceil(width / self._patch_size))

    def is_token_wise(self, layer_name: str) -> bool:
        return self._find_stream(layer_name) is not None

    def locate_tokens(self, tokens: TokenLayout, layer_name: str, token_count: int) -> TokenOffsets | None:
        """Call this once per call of a token-wise layer, because some layers receive their stream in chunks."""
        stream = self._find_stream(layer_name)
        return self.family.get_offsets(tokens, LayerInput(layer_name, stream, token_count)) if stream else None

    @cache_per_instance
    def _find_stream(self, layer_name: str) -> TokenStream | None:
        return self.family.stream_patterns.find_stream(layer_name)

    def should_batch_prompts(self, options: Options) -> bool:
        """Padding the negative prompt costs time. Normalized Attention Guidance needs both prompts in one batch."""
        return self.family.runs_output_patches and "attn1_output_patch" in options.get("patches", {})

    def add_token_layout(
        self,
        options: Options,
        network: nn.Module,
        latent_shape: Sequence[int],
        prompt_lengths: list[int],
        model_inputs: Mapping[str, Any],
    ) -> tuple[TokenLayout, Options]:
        """Return this pass's token layout, and transformer options that have it and the family's patches."""
        grid, frame_count = self.get_token_grid(latent_shape), count_frames(latent_shape)
        tokens = TokenLayout(network, grid, frame_count, prompt_lengths, model_inputs)
        options = set_forward_context(options, replace(get_forward_context(options), token_layout=tokens))
        return tokens, self.family.patch_options(tokens, options)

    def apply_model(
        self, model: BaseModel, call: ModelCall, processor: AttentionProcessorFn | None, apply_model: ApplyModelFn
    ) -> Tensor:
        segments, network, extras = get_forward_context(call.options).segments, model.diffusion_model, dict(call.extras)
        if first_prompt := segments[0].prompt:
            extras |= {key: value.expand(len(call.x), -1, -1) for key, value in first_prompt.token_inputs.items()}
        self._validate_attention_mask(extras.pop("attention_mask", None), segments)
        context, text_lengths = concatenate_prompts(call.context, segments)
        padded_length = context.shape[1]
        longest_prompt = segments[text_lengths.index(padded_length)].prompt
        prompt_lengths = (
            [embedding.shape[1] for embedding in longest_prompt.embeddings] if longest_prompt else [padded_length]
        )
        # Some models leave their last block's index in the caller's options, where a refiner block would read it.
        options = {key: value for key, value in call.options.items() if key != "block_index"}
        tokens, options = self.add_token_layout(options, network, call.x.shape, prompt_lengths, extras)
        extras = {**extras, **self.family.get_model_inputs(tokens)}
        override = self._create_override(tokens, text_lengths, processor or compute_unmasked_attention, options)
        with intercept_attention(self._get_kernel_selectors(network), options, override) as options:
            return apply_model(call._replace(context=context, options=options, extras=extras))

    def _validate_attention_mask(self, mask: Tensor | None, segments: Sequence[BatchSegment]) -> None:
        """Reading `mask` synchronizes the device, so each cond's is read once per run."""
        cond_ids = {id(segment.cond) for segment in segments}
        if mask is not None and not (mask.ndim == 2 and (cond_ids <= self._validated_cond_ids or mask.all())):
            raise LayoutError.from_message(ATTENTION_MASK_CONFLICT)
        self._validated_cond_ids |= cond_ids

    @cache_per_instance
    def _get_kernel_selectors(self, network: nn.Module) -> list[Any]:
        return get_kernel_selectors(network)

    def _create_override(
        self, tokens: TokenLayout, text_lengths: Sequence[int], processor: AttentionProcessorFn, options: Options
    ) -> Callable[..., Tensor]:
        """Return an attention override that calls `processor` once per segment, without that segment's text padding."""
        forward = get_forward_context(options)
        segments = forward.segments
        classify_call = self.family.create_classifier(tokens)
        patch_text_mask_once = cache(partial(self.family.patch_text_mask, tokens))
        # Another node's override is usually a kernel without a backward pass.
        other_override = None if forward.is_gradient_pass else options.get("optimized_attention_override")
        padded_length, batch_size = max(text_lengths), segments[-1].batch_slice.stop

        def override_attention(
            backend: Callable[..., Tensor],
            q: Tensor,
            k: Tensor,
            v: Tensor,
            heads: int,
            mask: Tensor | None = None,
            **kwargs: Any,
        ) -> Tensor:
            block_options = kwargs["transformer_options"]
            block_index = block_options.get("block_index")
            call_info = None if block_index is None else classify_call(block_index, q.shape[-2], k.shape[-2])
            # Krea 2's text fusion attends to the text alone, before the first block.
            is_text_only = block_index is None and (len(q), q.shape[-2]) == (batch_size, padded_length)
            if call_info is None and not (is_text_only and min(text_lengths) < padded_length):
                if mask is not None:
                    patch_text_mask_once(mask)
                return (partial(other_override, backend) if other_override else backend)(
                    q, k, v, heads, mask=mask, **kwargs
                )
            if mask is not None:
                raise LayoutError.from_message(ATTENTION_MASK_CONFLICT)
            if not kwargs.get("skip_reshape"):
                q, k, v = (split_heads(tensor, heads) for tensor in (q, k, v))
            attend, outputs = bind_attention_backend(backend, other_override, **kwargs), []
            for index, (segment, text_length) in enumerate(zip(segments, text_lengths, strict=True)):
                padding = range(tokens.text_offset + text_length, tokens.text_offset + padded_length)
                queries, keys, values = (remove_tokens(tensor[segment.batch_slice], padding) for tensor in (q, k, v))
                if call_info is None:
                    output = attend(queries, keys, values)
                else:
                    segment_info = call_info._replace(
                        is_masked=call_info.is_masked and block_index % self.family.mask_interval == 0,
                        image_offset=call_info.image_offset - len(padding),
                    )
                    observe = block_options.get(option_keys.ATTENTION_OBSERVER)
                    block = block_options.get("block_type"), block_index
                    observed = observe(block, segment, segment_info, queries, keys, values) if observe else None
                    output = (
                        processor(index, segment_info, queries, keys, values, attend) if observed is None else observed
                    )
                outputs.append(_insert_zero_tokens(output, padding))
            return concatenate_segments(outputs)

        return override_attention


def count_frames(latent_shape: Sequence[int]) -> int:
    return math.prod(latent_shape[2:-2])


def _insert_zero_tokens(output: Tensor, span: range) -> Tensor:
    """`output` is (batch, tokens, channels)."""
    if not span:
        return output
    zeros = output.new_zeros(len(output), len(span), output.shape[2])
    return torch.cat([output[:, : span.start], zeros, output[:, span.start :]], 1)
