"""A UNet as a backbone. Its attention is replaced through each block's `patches_replace` slot."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from comfy.ldm.modules.attention import CrossAttention
from comfy.model_base import BaseModel
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ....layout.errors import LayoutError
from ....layout.geometry.size import Size
from ....layout.messages import Message
from ...comfyui import keys as option_keys
from ...comfyui.attention_backend import AttentionFn, bind_attention_backend, select_kernel, split_heads
from ...comfyui.forward_context import ForwardContext, MaskedKVFn, get_forward_context, set_forward_context
from ...comfyui.masked_kv import MaskedKV, QuerySelection
from ...comfyui.wrappers import ApplyModelFn, ModelCall, Options
from ..base import (
    AttentionCallInfo,
    AttentionMaskPolicy,
    AttentionProcessorFn,
    AttentionType,
    compute_unmasked_attention,
    concatenate_prompts,
    concatenate_segments,
    remove_tokens,
)
from .hooks import add_unet_input_transform, wrap_unet_inputs
from .introspection import SpatialTransformerInfo

type AttentionReplacement = Callable[[Tensor, Tensor, Tensor, Options], Tensor]

ATTENTION_RESHAPED = Message(
    "attention_reshaped",
    "Another node changes the batch size or token count in attention, as Attention Couple does, so the layout cannot "
    "locate its regions. Remove that node from `model`, and set each region's `prompt` instead.",
)


def get_feature_map_size(options: Options) -> Size:
    return Size(*options["activations_shape"][2:])


def has_original_tokens(tokens: Tensor, options: Options) -> bool:
    """Return whether `tokens` has the layer's batch size and token count. Other nodes merge, tile or add tokens."""
    batch_size, _, height, width = options["activations_shape"]
    return tokens.shape[:2] == (batch_size, height * width)


class UNetBackbone:
    mask_policy: AttentionMaskPolicy | None = None

    def __init__(self, transformers: Sequence[SpatialTransformerInfo]) -> None:
        self._blocks_by_slot = {
            (*transformer.block, index): block
            for transformer in transformers
            for index, block in enumerate(transformer.module.transformer_blocks)
        }
        self.block_count = len(self._blocks_by_slot)

    def get_token_grid(self, latent_shape: Sequence[int]) -> Size:
        return Size(*latent_shape[-2:])

    def is_token_wise(self, layer_name: str) -> bool:
        """Even a change to the time embedding or a text projection can be applied per position."""
        return True

    def should_batch_prompts(self, options: Options) -> bool:
        return True

    def apply_model(
        self, model: BaseModel, call: ModelCall, processor: AttentionProcessorFn | None, apply_model: ApplyModelFn
    ) -> Tensor:
        return apply_model(
            add_unet_input_transform(call, option_keys.UNET_ATTENTION, partial(self._patch_inputs, processor))
        )

    def add_masked_kv(self, options: Options, get_masked_kv: MaskedKVFn) -> Options:
        """Return transformer options under which cross-attention blends in each layer's `MaskedKV`."""
        if option_keys.UNET_ATTENTION not in options.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL, {}):
            options = wrap_unet_inputs(options, option_keys.UNET_ATTENTION, partial(self._patch_inputs, None))
        return set_forward_context(options, replace(get_forward_context(options), get_masked_kv=get_masked_kv))

    def _patch_inputs(
        self, processor: AttentionProcessorFn | None, context: Tensor, options: Options
    ) -> tuple[Tensor, Options]:
        forward = get_forward_context(options)
        context, text_lengths = concatenate_prompts(context, forward.segments)
        if processor is None and forward.get_masked_kv is None:
            return context, options
        attention = _SegmentedAttention(forward, processor or compute_unmasked_attention, text_lengths)
        replacements = options.get("patches_replace", {})
        cross_patches, self_patches = dict(replacements.get("attn2", {})), dict(replacements.get("attn1", {}))
        for slot, block in self._blocks_by_slot.items():
            # A block has one slot for a replacement, so this one calls any replacement that was in it.
            other_patch = cross_patches.get(slot) or cross_patches.get(slot[:2])
            cross_patches[slot] = partial(attention.compute_cross_attention, block.attn2, other_patch)
            if processor and slot not in self_patches and slot[:2] not in self_patches:
                self_patches[slot] = partial(attention.compute_self_attention, block.attn1)
        return context, {**options, "patches_replace": {**replacements, "attn1": self_patches, "attn2": cross_patches}}


class _SegmentedAttention:
    """The attention replacements of one forward pass. They call the processor once per batch segment."""

    def __init__(self, forward: ForwardContext, processor: AttentionProcessorFn, text_lengths: list[int]) -> None:
        self._forward, self._processor = forward, processor
        self._token_counts = [length // forward.rows_per_token for length in text_lengths]

    def compute_cross_attention(
        self,
        module: CrossAttention,
        other_patch: AttentionReplacement | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: Options,
    ) -> Tensor:
        self._validate_cross_attention(q, k, options)
        queries, keys, values, attend = _prepare_attention(module, q, k, v, options)
        call_info = AttentionCallInfo(AttentionType.CROSS, get_feature_map_size(options))
        segments, get_masked_kv = self._forward.segments, self._forward.get_masked_kv

        def process_segment(index: int, q: Tensor, k: Tensor, v: Tensor, attend: AttentionFn) -> Tensor:
            # An adapter's task prompts follow the padding.
            padding = range(self._token_counts[index], max(self._token_counts))
            return self._processor(index, call_info, q, remove_tokens(k, padding), remove_tokens(v, padding), attend)

        def process_loras(index: int, masked_kv: MaskedKV) -> Tensor:
            """Return (batch, LoRAs, selected queries, channels)."""
            batch_slice, lora_count = segments[index].batch_slice, len(masked_kv.projections[0])
            lora_q, lora_k, lora_v = (
                split_heads(tensor[:, batch_slice].flatten(0, 1), keys.shape[1])
                for tensor in (q.expand(lora_count, *q.shape), *masked_kv.projections)
            )
            output = process_segment(index, lora_q, lora_k, lora_v, _select_queries(masked_kv.selection, attend))
            return output.unflatten(0, (lora_count, -1)).transpose(0, 1)

        output = concatenate_segments(
            [
                process_segment(index, queries[batch_slice], keys[batch_slice], values[batch_slice], attend)
                for index, (batch_slice, *_) in enumerate(segments)
            ]
        )
        if get_masked_kv and (masked_kv := get_masked_kv(module, (k, v), segments, call_info.grid)):
            lora_outputs = concatenate_segments([process_loras(index, masked_kv) for index in range(len(segments))])
            output = masked_kv.selection.blend_results(output, lora_outputs)
        if other_patch is None:
            return output
        # IPAdapter and similar patches return unmasked attention plus a term of their own. Keep that term.
        return output + (other_patch(q, k, v, options) - attend(queries, keys, values))

    def _validate_cross_attention(self, q: Tensor, k: Tensor, options: Options) -> None:
        if not has_original_tokens(q, options):
            raise LayoutError.from_message(ATTENTION_RESHAPED)
        token_count, rows_per_token = max(self._token_counts), self._forward.rows_per_token
        has_key_per_row = k.shape[1] >= token_count * rows_per_token
        if any(segment.prompt for segment in self._forward.segments) and has_key_per_row != (rows_per_token == 1):
            raise LayoutError(
                "key_count_mismatch",
                "Cross-attention got {key_count} keys for a prompt of {token_count} tokens, so the layout cannot "
                "locate its phrases. If you use CLIP NegPip, connect both of its outputs: `model` to the sampler and "
                "`clip` to every text encoder. Otherwise remove the node that patches cross-attention.",
                key_count=k.shape[1],
                token_count=token_count,
            )

    def compute_self_attention(
        self, module: CrossAttention, q: Tensor, k: Tensor, v: Tensor, options: Options
    ) -> Tensor:
        queries, keys, values, attend = _prepare_attention(module, q, k, v, options)
        # Merged or tiled tokens do not correspond to the positions of the region masks.
        if not has_original_tokens(q, options) or k.shape[1] < q.shape[1]:
            return attend(queries, keys, values)
        call_info, segments = (
            AttentionCallInfo(AttentionType.SELF, get_feature_map_size(options)),
            self._forward.segments,
        )
        if len({segment.tile_box for segment in segments}) == 1:
            return self._processor(0, call_info, queries, keys, values, attend)
        batch_slices = (segment.batch_slice for segment in segments)
        return concatenate_segments(
            [
                self._processor(index, call_info, queries[batch_slice], keys[batch_slice], values[batch_slice], attend)
                for index, batch_slice in enumerate(batch_slices)
            ]
        )


def _prepare_attention(
    module: CrossAttention, q: Tensor, k: Tensor, v: Tensor, options: Options
) -> tuple[Tensor, Tensor, Tensor, AttentionFn]:
    """Return q, k and v as (batch, heads, tokens, head_dim), and the backend that `module` would call."""
    kernel = select_kernel(getattr(module, "comfy_attention", None))
    attend = bind_attention_backend(
        kernel, None, attn_precision=options.get("attn_precision"), transformer_options=options
    )
    # HyperTile moves tiles of the queries into the batch, and ComfyUI reshapes the keys and values to match.
    queries, keys, values = (
        split_heads(tensor.reshape(len(q), -1, tensor.shape[-1]), options["n_heads"]) for tensor in (q, k, v)
    )
    return queries, keys, values, attend


def _select_queries(selection: QuerySelection, attend: AttentionFn) -> AttentionFn:
    """Return an attention function that computes only each LoRA's queries."""

    def compute_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is not None:
            bias = selection.gather_queries(bias.expand(len(q), -1, -1))
        return attend(selection.gather_queries(q.transpose(1, 2)).transpose(1, 2), k, v, bias)

    return compute_attention
