"""Estimates the device memory of a gradient pass through a UNet. ComfyUI's estimates cover inference only."""

import math
from collections.abc import Sequence

from comfy.model_patcher import ModelPatcher

from .introspection import SpatialTransformerInfo, list_spatial_transformers

SAVED_ELEMENTS_PER_INPUT = 44
"""Elements saved for backward per element of a transformer block's input. Measured on SD 1.5, which needs most."""
PEAK_ELEMENTS_PER_INPUT = 120
"""With checkpointing, the peak per element of the widest layer's input. It is the same on SD 1.5 and SDXL."""
ATTENTION_MAP_COPIES = 3
"""In backward: the probabilities, their gradient, and the logits' gradient."""
SAFETY_FACTOR = 1.25


def estimate_activation_bytes(
    model: ModelPatcher, transformers: Sequence[SpatialTransformerInfo], latent_shape: Sequence[int]
) -> float:
    """For a pass through `transformers` and the layers between them, without gradient checkpointing."""
    elements_per_position = sum(
        len(transformer.module.transformer_blocks) * transformer.module.in_channels / 4**transformer.downsample_level
        for transformer in transformers
    )
    position_count = latent_shape[0] * math.prod(latent_shape[2:])
    element_bytes = model.model.get_dtype_inference().itemsize
    map_bytes = sum(_estimate_attention_map_bytes(model, transformer, latent_shape) for transformer in transformers)
    return float(SAVED_ELEMENTS_PER_INPUT * elements_per_position * position_count * element_bytes + map_bytes)


def estimate_checkpointed_bytes(model: ModelPatcher, latent_shape: Sequence[int]) -> float:
    """For a pass that saves only each layer's input."""
    channel_count = model.model.model_config.unet_config["model_channels"]
    element_count = latent_shape[0] * channel_count * math.prod(latent_shape[2:])
    element_bytes = model.model.get_dtype_inference().itemsize
    map_bytes = max(
        _estimate_attention_map_bytes(model, transformer, latent_shape)
        for transformer in list_spatial_transformers(model)
    )
    return float(PEAK_ELEMENTS_PER_INPUT * element_count * element_bytes + ATTENTION_MAP_COPIES * map_bytes)


def _estimate_attention_map_bytes(
    model: ModelPatcher, transformer: SpatialTransformerInfo, latent_shape: Sequence[int]
) -> float:
    """Apple's MPS has no fused attention with a backward pass, so PyTorch saves each self-attention map in float32."""
    if model.load_device.type != "mps":
        return 0
    blocks = transformer.module.transformer_blocks
    token_count = math.prod(latent_shape[2:]) / 4**transformer.downsample_level
    return float(4 * latent_shape[0] * len(blocks) * blocks[0].n_heads * token_count**2)


def needs_gradient_checkpointing(
    model: ModelPatcher, transformers: Sequence[SpatialTransformerInfo], latent_shape: Sequence[int]
) -> bool:
    """Return whether the activations exceed the free memory. Weights that are cast per call are saved as well."""
    required_bytes = estimate_activation_bytes(model, transformers, latent_shape)
    if model.is_dynamic() or model.model.model_lowvram or model.model.manual_cast_dtype is not None:
        required_bytes += model.model_size() * model.model.get_dtype_inference().itemsize / model.model_dtype().itemsize
    return bool(SAFETY_FACTOR * required_bytes > model.get_free_memory(model.load_device))
