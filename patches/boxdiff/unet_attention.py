"""A UNet's attention maps. The inputs of its attention layers are captured, and the maps are computed on demand."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from comfy.ldm.modules.attention import CrossAttention
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...layout.errors import LayoutError
from ...layout.geometry.region_masks import FULL_IMAGE
from ...layout.geometry.size import Size
from ..comfyui import keys
from ..comfyui.attention_backend import compute_logits, split_heads, sum_attention
from ..comfyui.autograd import StopForward
from ..comfyui.forward_context import BatchSegment, MaskedKVFn, get_forward_context
from ..comfyui.memory import CondGroups
from ..comfyui.wrappers import ApplyModelFn, ModelCall, Options, add_patch
from ..models.unet import memory_estimation
from ..models.unet.backbone import ATTENTION_RESHAPED, get_feature_map_size, has_original_tokens
from ..models.unet.gradient_checkpointing import enable_gradient_checkpointing, make_patches_differentiable
from ..models.unet.hooks import add_unet_input_transform
from ..models.unet.introspection import BlockId, SpatialTransformerInfo, get_context_dim, get_downsampled_size
from .loss_targets import LossTargets
from .losses import aggregate_phrase_maps, compute_constraint_maps

SELF_ATTENTION = "attn1"
CROSS_ATTENTION = "attn2"
PAPER_BLOCKS = [("input", 7), ("input", 8), ("output", 3), ("output", 4), ("output", 5)]
PAPER_TRANSFORMER_COUNT = 16
SD2_CONTEXT_DIM = 1024


class TransformerGroup(list[SpatialTransformerInfo]):
    """In execution order. The last one has the resolution of the phrase maps."""

    def create_store(self) -> "UNetAttentionStore":
        return UNetAttentionStore(self)


class UNetLayerSelection(NamedTuple):
    transformers: list[SpatialTransformerInfo]
    """All spatial transformers of the UNet, in execution order."""
    coarse: TransformerGroup
    extended: TransformerGroup

    @property
    def traversed_transformers(self) -> list[SpatialTransformerInfo]:
        """The transformers that a gradient pass runs."""
        return self.transformers[: self.transformers.index(self.coarse[-1]) + 1]

    @property
    def is_paper_architecture(self) -> bool:
        blocks = [transformer.block for transformer in self.coarse]
        return blocks == PAPER_BLOCKS and len(self.transformers) == PAPER_TRANSFORMER_COUNT

    def get_map_size(self, latent_shape: Sequence[int]) -> Size:
        return get_downsampled_size(self.coarse[-1].downsample_level, Size(*latent_shape[-2:]))

    def needs_gradient_checkpointing(
        self, model: ModelPatcher, latent_shape: Sequence[int], cond_groups: CondGroups
    ) -> bool:
        return memory_estimation.needs_gradient_checkpointing(model, self.traversed_transformers, latent_shape)

    def estimate_checkpointed_bytes(
        self, model: ModelPatcher, latent_shape: Sequence[int], cond_groups: CondGroups
    ) -> float:
        return memory_estimation.estimate_checkpointed_bytes(model, latent_shape)

    def find_memory_shortfall(self, model: ModelPatcher, latent_shape: Sequence[int], cond_groups: CondGroups) -> None:
        """A UNet's pass is always attempted. It takes seconds, and reports an out-of-memory error itself."""


class _LayerInput(NamedTuple):
    module: CrossAttention
    downsample_level: int
    hidden_states: Tensor
    context: Tensor
    size: Size
    get_masked_kv: MaskedKVFn | None


class UNetAttentionStore:
    """Holds one pass's layer inputs, and projects them on demand with each layer's weights, including any LoRA."""

    def __init__(self, transformers: Sequence[SpatialTransformerInfo]) -> None:
        self._transformers = {transformer.block: transformer for transformer in transformers}
        self._last_transformer = transformers[-1]
        self._coarse_level = transformers[-1].downsample_level
        self._is_gradient_pass = self._use_checkpointing = False
        self._inputs: dict[tuple[str, BlockId, int], _LayerInput] = {}
        self._cross_attention: dict[tuple[int, LossTargets, int | None], Tensor] = {}

    @property
    def is_empty(self) -> bool:
        return not self._inputs

    def enable_gradient(self, options: Options, use_checkpointing: bool) -> AbstractContextManager[None]:
        self._is_gradient_pass, self._use_checkpointing = True, use_checkpointing
        return nullcontext()

    def capture_attention(self, call: ModelCall, apply_model: ApplyModelFn) -> Tensor:
        def patch_inputs(context: Tensor, options: Options) -> tuple[Tensor, Options]:
            options = self._add_capture_patches(options)
            if self._is_gradient_pass:
                options = make_patches_differentiable(options)
            if self._use_checkpointing:
                # The last transformer raises `StopForward`, so it cannot be recomputed.
                options = enable_gradient_checkpointing(options, self._last_transformer.module)
            return context, options

        return apply_model(add_unet_input_transform(call, keys.ATTENTION_CAPTURE, patch_inputs))

    def _add_capture_patches(self, options: Options) -> Options:
        # These are input patches, because a block has only one slot for a replacement patch and IPAdapter uses it.
        for layer_name in (SELF_ATTENTION, CROSS_ATTENTION):
            options = add_patch(options, f"{layer_name}_patch", partial(self._capture_input, layer_name))
        return options

    def _capture_input(
        self, layer_name: str, hidden_states: Tensor, context: Tensor, value: Tensor, options: Options
    ) -> tuple[Tensor, Tensor, Tensor]:
        if transformer := self._transformers.get(options["block"]):
            is_cross_attention = layer_name == CROSS_ATTENTION
            if is_cross_attention and not has_original_tokens(hidden_states, options):
                raise LayoutError.from_message(ATTENTION_RESHAPED)
            blocks, block_index = transformer.module.transformer_blocks, options["block_index"]
            layer_input = _LayerInput(
                module=getattr(blocks[block_index], layer_name),
                downsample_level=transformer.downsample_level,
                hidden_states=hidden_states,
                context=context,
                size=get_feature_map_size(options),
                get_masked_kv=get_forward_context(options).get_masked_kv,
            )
            # Gradient checkpointing runs the layer again during backward. The first call's input is kept.
            self._inputs.setdefault((layer_name, transformer.block, block_index), layer_input)
            is_last_block = transformer is self._last_transformer and block_index == len(blocks) - 1
            if self._is_gradient_pass and is_cross_attention and is_last_block:
                raise StopForward
        return hidden_states, context, value

    def compute_phrase_maps(self, targets: LossTargets, batch_slice: slice = slice(None)) -> Tensor:
        attention = self.compute_cross_attention(self._coarse_level, targets, batch_slice)
        return aggregate_phrase_maps(attention, targets.object_token_mask)

    def compute_constraint_maps(self, targets: LossTargets) -> Tensor:
        # The original implementation excludes padding tokens from the softmax on SD 2.x.
        include_padding = get_context_dim([self._last_transformer]) != SD2_CONTEXT_DIM
        return compute_constraint_maps(
            self.compute_cross_attention(self._coarse_level, targets), targets, include_padding
        )

    def compute_fine_phrase_maps(self, targets: LossTargets) -> Tensor | None:
        fine_level = self._coarse_level - 1
        if all(transformer.downsample_level != fine_level for transformer in self._transformers.values()):
            return None
        return aggregate_phrase_maps(self.compute_cross_attention(fine_level, targets), targets.object_token_mask)

    def compute_self_attention_maps(self, targets: LossTargets) -> Tensor:
        compute_layer = partial(_compute_region_attention, targets=targets)
        maps = self._average_layers(SELF_ATTENTION, self._coarse_level, targets.prompt.latent_size, compute_layer)
        return maps.movedim(-1, 1)

    def compute_cross_attention(
        self, downsample_level: int, targets: LossTargets, batch_slice: slice = slice(None)
    ) -> Tensor:
        """Return (batch, height, width, tokens): each position's attention to each token of the prompt."""
        key = downsample_level, targets, batch_slice.start
        if key not in self._cross_attention:
            prompt = targets.prompt
            compute_layer = partial(_compute_text_attention, token_count=prompt.token_count, batch_slice=batch_slice)
            self._cross_attention[key] = self._average_layers(
                CROSS_ATTENTION, downsample_level, prompt.latent_size, compute_layer
            )
        return self._cross_attention[key]

    def _average_layers(
        self, layer_name: str, downsample_level: int, latent_size: Size, compute_layer: Callable[[_LayerInput], Tensor]
    ) -> Tensor:
        """Return the mean over heads and layers. `compute_layer` returns (batch, heads, positions, columns)."""
        size = get_downsampled_size(downsample_level, latent_size)
        layer_maps = []
        for (captured_name, _, _), layer_input in self._inputs.items():
            if captured_name != layer_name or layer_input.downsample_level != downsample_level:
                continue
            maps = compute_layer(layer_input).mean(1).unflatten(1, layer_input.size)
            if layer_input.size != size:  # Deep Shrink downscales some layers.
                maps = F.interpolate(maps.movedim(-1, 1), size, mode="bilinear").movedim(1, -1)
            layer_maps.append(maps)
        if not layer_maps:
            raise LayoutError(
                "attention_layers_skipped",
                "BoxDiff needs the UNet's {layer_name} layers at downsample level {downsample_level}, but another "
                "patch on `model`, such as a caching node, skipped them. Remove that node.",
                layer_name=layer_name,
                downsample_level=downsample_level,
            )
        return torch.stack(layer_maps).mean(0)


def _compute_text_attention(layer_input: _LayerInput, token_count: int, batch_slice: slice) -> Tensor:
    """Return (batch, heads or 1, positions, `token_count`), with the regional LoRAs' keys blended in."""
    module = layer_input.module
    q = module.to_q(layer_input.hidden_states[batch_slice])
    k = module.to_k(layer_input.context[batch_slice])

    def compute_probabilities(q: Tensor, k: Tensor) -> Tensor:
        logits = compute_logits(split_heads(q, module.heads), split_heads(k, module.heads))
        # Keys after the prompt's are an adapter's task prompts, or padding to the length of a longer prompt.
        return logits.softmax(-1)[..., :token_count]

    probabilities = compute_probabilities(q, k)
    get_masked_kv, segments = layer_input.get_masked_kv, [BatchSegment(slice(None), None, FULL_IMAGE)]
    if not (get_masked_kv and (masked_kv := get_masked_kv(module, [k], segments, layer_input.size))):
        return probabilities
    selection, (lora_keys,) = masked_kv
    lora_queries = selection.gather_queries(q.expand(len(lora_keys), -1, -1, -1).flatten(0, 1))
    lora_probabilities = compute_probabilities(lora_queries, lora_keys.flatten(0, 1)).mean(1)
    results = lora_probabilities.unflatten(0, lora_keys.shape[:2]).transpose(0, 1)
    return selection.blend_results(probabilities.mean(1), results)[:, None]


def _compute_region_attention(layer_input: _LayerInput, targets: LossTargets) -> Tensor:
    """Return (batch, heads, positions, regions)."""
    module, masks = layer_input.module, targets.get_region_masks(layer_input.size).inside
    if not layer_input.hidden_states.shape[1] == layer_input.context.shape[1] == masks[0].numel():
        raise LayoutError.from_message(ATTENTION_RESHAPED)
    q, k = module.to_q(layer_input.hidden_states), module.to_k(layer_input.context)
    return sum_attention(split_heads(q.float(), module.heads), split_heads(k.float(), module.heads), masks.flatten(1))
