"""Estimates the device memory of passes through a diffusion transformer with regional prompts."""

import math
from collections.abc import Sequence
from statistics import mode
from typing import Any, NamedTuple

from comfy.model_patcher import ModelPatcher
from torch import nn

from ....layout.messages import Message
from ...comfyui import keys
from ...comfyui.autograd import is_quantized
from ...comfyui.memory import CondGroups
from ...comfyui.sampling_context import Cond
from ..base import Backbone
from .backbone import DiTBackbone, count_frames

BACKWARD_PEAK_FACTOR = 1.5
"""The peak memory of one block's backward pass, relative to the activations that the block saves."""
HEAD_DIM = 128
"""Of every family but SD3, which has 64."""
ATTENTION_MAP_BYTES = 8
"""Per element of an unfused attention matrix: two copies in float32."""
SAFETY_FACTOR = 1.25
BYTES_PER_GB = 2**30


class GradientBytes(NamedTuple):
    """The peak memory of a gradient pass above the weights."""

    saved: float
    """With every activation saved."""
    checkpointed: float


def _list_layout_conds(cond_groups: CondGroups) -> list[Cond]:
    return [cond for group in cond_groups.values() for cond in group if keys.LAYOUT in cond]


def _list_regional_prompts(cond: Cond) -> list[Any]:
    return [region.regional_prompt for region in cond[keys.LAYOUT].regions if region.regional_prompt]


def estimate_inference_bytes(
    backbone: Backbone, model: ModelPatcher, latent_shape: Sequence[int], cond_groups: CondGroups
) -> float:
    """Scale ComfyUI's estimate, which counts only image tokens, to include the regional prompts' tokens."""
    token_counts = (
        sum(prompt.conditioning[0].shape[1] for prompt in _list_regional_prompts(cond))
        for cond in _list_layout_conds(cond_groups)
    )
    image_token_count = count_frames(latent_shape) * math.prod(backbone.get_token_grid(latent_shape))
    extra_fraction = max(token_counts, default=0) / image_token_count
    return float(model.model.memory_required(latent_shape) * (1 + extra_fraction))


def estimate_gradient_bytes(
    backbone: DiTBackbone, block_count: int, model: ModelPatcher, latent_shape: Sequence[int], cond_groups: CondGroups
) -> GradientBytes:
    """For a pass through the first `block_count` blocks."""
    conds, element_bytes = _list_layout_conds(cond_groups), model.model.get_dtype_inference().itemsize
    token_count = max((_count_tokens(backbone, latent_shape, cond) for cond in conds), default=0)
    block_count += max((_count_auxiliary_blocks(backbone, model, cond) for cond in conds), default=0)
    layers = [vars(layer) for layer in backbone.blocks[0].modules() if "in_features" in vars(layer)]
    width = mode(layer["in_features"] for layer in layers)

    input_bytes = latent_shape[0] * token_count * width * element_bytes
    block_bytes = backbone.family.saved_elements_per_input * input_bytes
    if model.load_device.type == "mps":  # PyTorch has no fused attention with a backward pass there.
        block_bytes += ATTENTION_MAP_BYTES * latent_shape[0] * width // HEAD_DIM * token_count**2
    # Backward needs each weight that is cast or dequantized per call. Loading may yet offload any weight.
    weight_bytes = element_bytes * sum(layer["in_features"] * layer["out_features"] for layer in layers)
    modules = nn.ModuleList(backbone.blocks).modules()
    is_cast = any(getattr(module, "comfy_cast_weights", False) or is_quantized(module) for module in modules)
    return GradientBytes(
        saved=block_count * (block_bytes + (weight_bytes if is_cast else 0)),
        checkpointed=block_count * input_bytes + BACKWARD_PEAK_FACTOR * block_bytes + weight_bytes,
    )


def _count_tokens(backbone: DiTBackbone, latent_shape: Sequence[int], cond: Cond) -> int:
    """For a gradient pass, which has only the words of a regional prompt if they are known."""
    min_length = backbone.family.min_prompt_length
    references = cond.get("reference_latents") or [entry["latent"] for entry in cond.get("minimax_refs", ())]
    shapes = [latent_shape, *(reference.shape[-2:] for reference in references)]
    text_count = max(cond["cross_attn"].shape[1], min_length) + sum(
        len(prompt.word_tokens) or max(prompt.conditioning[0].shape[1], min_length)
        for prompt in _list_regional_prompts(cond)
    )
    return text_count + sum(math.prod(backbone.get_token_grid(shape)) for shape in shapes)


def _count_auxiliary_blocks(backbone: DiTBackbone, model: ModelPatcher, cond: Cond) -> int:
    """Count the blocks of refiners, ControlNets and model patches, through which the gradient also flows."""
    patchers = [model, *model.model_patches_models(), *(cond["control"].get_models() if cond.get("control") else ())]
    block_types = tuple({type(block) for block in backbone.blocks})
    modules = nn.ModuleList(patcher.model for patcher in patchers).modules()
    return sum(isinstance(module, block_types) for module in modules) - backbone.block_count


def needs_gradient_checkpointing(model: ModelPatcher, estimate: GradientBytes) -> bool:
    return bool(SAFETY_FACTOR * estimate.saved > model.get_free_memory(model.load_device))


def find_memory_shortfall(model: ModelPatcher, estimate: GradientBytes) -> Message | None:
    """Return an error if a checkpointed pass would not fit the device with all of the loaded `model` offloaded."""
    available_bytes = model.get_free_memory(model.load_device)
    # Dynamic VRAM already counts its weights as free. The CPU and Apple's MPS have nowhere to offload to.
    if not (model.is_dynamic() or model.load_device.type in ("cpu", "mps")):
        available_bytes += model.loaded_size()
    if estimate.checkpointed <= available_bytes:
        return None
    return Message(
        "gradient_exceeds_memory",
        "BoxDiff's gradient needs {needed_gb:.1f} GB on {device}, and {available_gb:.1f} GB are available, even with "
        "gradient checkpointing and offloaded weights. Set `method` to `fast`, which computes no gradient, or reduce "
        "the resolution, the batch size or the number of regions.",
        needed_gb=estimate.checkpointed / BYTES_PER_GB,
        device=str(model.load_device),
        available_gb=available_bytes / BYTES_PER_GB,
    )
