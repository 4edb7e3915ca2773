"""Stable Diffusion's architectures with seeded random weights. Each tensor is a function of its name and shape.

The reference values in tests/data were computed with these weights, so the formulas must not change.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import comfy.model_management
import comfy.supported_models
import numpy as np
import torch
from comfy.model_patcher import ModelPatcher
from layout_control.layout.regions import Layout
from layout_control.patches.conditioning.layout_conditioning import (
    EncodedRegionalPrompt,
    LayoutConditioning,
    RegionConditioning,
    attach_layout_conditioning,
)
from layout_control.patches.layoutdiffuse.adapter import CLASS_EMBEDDING_KEY, Adapter, initialize_weights
from layout_control.patches.layoutdiffuse.instance_masks import AdapterConfig
from layout_control.patches.models.unet.introspection import get_context_dim, list_spatial_transformers
from torch import Tensor

type ModelConfig = dict[str, Any]
type Conditioning = list[list[Any]]
"""ComfyUI's CONDITIONING: a list of [embeddings, options] pairs."""

CLIP_CHUNK_LENGTH = 77
ADAPTER_CLASS_COUNT = 181

SD1 = {
    "image_size": 32,
    "in_channels": 4,
    "out_channels": 4,
    "use_spatial_transformer": True,
    "legacy": False,
    "use_temporal_attention": False,
    "adm_in_channels": None,
    "use_linear_in_transformer": False,
    "channel_mult": [1, 2, 4, 4],
    "num_res_blocks": [2, 2, 2, 2],
    "transformer_depth": [1, 1, 1, 1, 1, 1, 0, 0],
    "transformer_depth_middle": 1,
    "transformer_depth_output": [1] * 9 + [0] * 3,
    "context_dim": 768,
}
SD2 = SD1 | {"context_dim": 1024, "use_linear_in_transformer": True}
SDXL = SD2 | {
    "num_classes": "sequential",
    "adm_in_channels": 2816,
    "channel_mult": [1, 2, 4],
    "num_res_blocks": [2, 2, 2],
    "transformer_depth": [0, 0, 2, 2, 10, 10],
    "transformer_depth_middle": 10,
    "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10],
    "context_dim": 2048,
}
FAMILIES: dict[str, ModelConfig] = {"SD15": SD1, "SD20": SD2, "SDXL": SDXL}


def create_noise(seed_name: str, shape: Sequence[int]) -> Tensor:
    """Return float32 standard normal noise, seeded by the CRC-32 of `seed_name`."""
    rng = np.random.default_rng(zlib.crc32(seed_name.encode()))
    return torch.from_numpy(rng.standard_normal(tuple(shape), dtype=np.float32))


def create_weight(key: str, shape: Sequence[int]) -> Tensor:
    """Return noise seeded by `key`: scaled by fan-in for a matrix, near 1 for a norm's weight, near 0 for a bias."""
    noise = create_noise(key, shape)
    if len(shape) > 1:
        return noise / math.sqrt(math.prod(shape[1:]))
    return 1 + 0.1 * noise if key.endswith(".weight") else 0.02 * noise


def fill_weights(module: torch.nn.Module) -> None:
    for key, tensor in module.state_dict().items():
        tensor.copy_(create_weight(key, tensor.shape))


def build_unet(
    family: str = "SD15",
    channels: int = 320,
    dtype: torch.dtype = torch.float32,
    manual_cast_dtype: torch.dtype | None = None,
    operations: type | None = None,
    builder: Callable[..., ModelPatcher] | None = None,
    **config_overrides: Any,
) -> ModelPatcher:
    """Return a UNet of one of `FAMILIES`. `builder` replaces `build_model_patcher`, e.g. to avoid inference mode."""
    unet_config = {**FAMILIES[family], "model_channels": channels, **config_overrides}
    return (builder or build_model_patcher)(family, unet_config, dtype, manual_cast_dtype, operations)


@torch.inference_mode()
def build_model_patcher(
    config_class_name: str,
    unet_config: ModelConfig,
    dtype: torch.dtype = torch.float32,
    manual_cast_dtype: torch.dtype | None = None,
    operations: type | None = None,
) -> ModelPatcher:
    """Return a model as a loader node does. `config_class_name` is a class in `comfy.supported_models`."""
    config = getattr(comfy.supported_models, config_class_name)(unet_config)
    config.set_inference_dtype(dtype, manual_cast_dtype)
    config.custom_operations = operations
    base_model = config.get_model({})
    fill_weights(base_model.diffusion_model)
    return ModelPatcher(
        base_model,
        load_device=comfy.model_management.get_torch_device(),
        offload_device=comfy.model_management.unet_offload_device(),
    )


def create_conditioning(
    model: ModelPatcher,
    seed_name: str,
    layout: Layout | None = None,
    token_indices: Sequence[int] = (),
    chunk_count: int = 1,
) -> Conditioning:
    """Return (1, 77 * chunk_count, context_dim) embeddings, with each region of `layout` bound to one token."""
    token_count = CLIP_CHUNK_LENGTH * chunk_count
    options: dict[str, Any] = {"pooled_output": create_noise(f"{seed_name} pooled", (1, 1280))}
    if layout is not None:
        token_indices = token_indices or [1 + index % 74 for index in range(len(layout))]
        regions = tuple(
            RegionConditioning(region, (index,)) for region, index in zip(layout, token_indices, strict=True)
        )
        options = attach_layout_conditioning(options, LayoutConditioning(regions, tuple(range(token_count))))
    context_dim = get_context_dim(list_spatial_transformers(model))
    return [[4 * create_noise(seed_name, (1, token_count, context_dim)), options]]


def add_regional_prompts(
    conditioning: Conditioning, layout: Layout, regional_conditionings: Sequence[Conditioning]
) -> Conditioning:
    """Return `conditioning` with a ten-token regional prompt for each region, as Layout Text Encode attaches them."""
    ((context, options),) = conditioning
    word_indices = tuple(range(1, 11))
    prompts = [EncodedRegionalPrompt(entry, word_indices[-1:], word_indices) for (entry,) in regional_conditionings]
    regions = tuple(
        RegionConditioning(replace(region, prompt="placeholder"), regional_prompt=prompt)
        for region, prompt in zip(layout, prompts, strict=True)
    )
    return [[context, attach_layout_conditioning(options, LayoutConditioning(regions, word_indices))]]


def create_adapter(model: ModelPatcher, task_prompts: bool = False, image_tokens: bool = False) -> Adapter:
    """Return a LayoutDiffuse adapter with `ADAPTER_CLASS_COUNT` classes, each named by its class id."""
    transformers = list_spatial_transformers(model)
    weights = {}
    for key, tensor in initialize_weights(transformers, ADAPTER_CLASS_COUNT, task_prompts, image_tokens).items():
        is_embedding = key == CLASS_EMBEDDING_KEY or key.endswith(".prompt")
        weights[key] = create_noise(key, tensor.shape) if is_embedding else create_weight(key, tensor.shape)
    class_names = tuple(map(str, range(ADAPTER_CLASS_COUNT)))
    return Adapter(weights, class_names, AdapterConfig(), get_context_dim(transformers))
