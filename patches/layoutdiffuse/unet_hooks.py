"""Runs an adapter's layers within one forward pass of ComfyUI's UNet, for sampling and for training."""

from collections.abc import Callable, Sequence

import torch
from comfy.ldm.modules.attention import SpatialTransformer
from torch import Tensor, nn

from ...layout.geometry.region_masks import FULL_IMAGE
from ...layout.geometry.size import Size
from ...layout.regions import Box
from ..comfyui.instance_cache import cache_per_instance
from ..comfyui.wrappers import Options, add_patch
from ..models.unet.hooks import add_layer_wrapper
from ..models.unet.introspection import SpatialTransformerInfo
from .adapter import LayoutDiffuseModel, get_block_key, get_prompt_key
from .instance_masks import AdapterConfig, Instance, InstanceMasks, build_instance_masks


class InstanceMaskCache:
    """Builds the `InstanceMasks` of one layout on demand, once per feature map size, device and dtype."""

    def __init__(
        self, instances: Sequence[Instance], null_class_id: int, config: AdapterConfig, crop_box: Box = FULL_IMAGE
    ) -> None:
        self._instances = instances
        self._null_class_id = null_class_id
        self._config = config
        self._crop_box = crop_box

    @cache_per_instance
    def get_masks(self, size: Size, device: torch.device, dtype: torch.dtype) -> InstanceMasks:
        # A gradient pass may reuse the masks, and autograd cannot save inference tensors.
        with torch.inference_mode(False):
            return build_instance_masks(
                self._instances, self._null_class_id, self._config, size, device, dtype, self._crop_box
            )


def add_adapter_hooks(
    options: Options,
    network: LayoutDiffuseModel,
    transformers: Sequence[SpatialTransformerInfo],
    batch_layouts: Sequence[tuple[slice, InstanceMaskCache]],
    strength: float = 1.0,
) -> Options:
    """Return transformer options under which the UNet runs the layout blocks and task prompts of `network`.

    `batch_layouts` pairs consecutive slices of the batch with their layouts. `strength` scales the layout blocks only.
    """
    transformer_by_block = {transformer.block: transformer for transformer in transformers}

    def apply_layout_block(
        layer: nn.Module, hidden_states: Tensor, layer_options: Options, run_layer: Callable[[Tensor], Tensor]
    ) -> Tensor:
        hidden_states = run_layer(hidden_states)
        block = network.blocks.get(get_block_key(transformer_by_block[layer_options["block"]]))
        if block is None:
            return hidden_states
        size, device, dtype = Size(*hidden_states.shape[2:]), hidden_states.device, hidden_states.dtype
        batch_masks = [
            (batch_slice, mask_cache.get_masks(size, device, dtype)) for batch_slice, mask_cache in batch_layouts
        ]
        residual = block(hidden_states, network.class_embeddings.to(hidden_states), batch_masks)
        return hidden_states.add(residual, alpha=strength)

    def append_task_prompt(
        hidden_states: Tensor, keys: Tensor, values: Tensor, layer_options: Options
    ) -> tuple[Tensor, Tensor, Tensor]:
        transformer = transformer_by_block[layer_options["block"]]
        task_prompt = network.prompts.get(get_prompt_key(transformer, layer_options["block_index"]))
        if task_prompt is None:
            return hidden_states, keys, values
        tokens = task_prompt(hidden_states)
        return hidden_states, torch.cat([keys, tokens], 1), torch.cat([values, tokens], 1)

    options = add_layer_wrapper(options, SpatialTransformer, apply_layout_block)
    return add_patch(options, "attn2_patch", append_task_prompt) if network.prompts else options
