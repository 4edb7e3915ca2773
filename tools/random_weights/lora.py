"""LoRA state dicts with seeded random weights, in each format that ComfyUI's loader reads."""

import math
from collections.abc import Callable

import torch
from comfy.model_patcher import ModelPatcher
from comfy.weight_adapter.base import factorization
from torch import Tensor

from .unet import create_weight

type Shape = tuple[int, ...]
type ShapesByKey = dict[str, Shape]


def _get_lora_shapes(rank: int, weight_shape: Shape) -> ShapesByKey:
    out_channels, in_channels, *kernel_size = weight_shape
    unit_kernel_size = [1] * len(kernel_size)
    return {
        "lora_up.weight": (out_channels, rank, *unit_kernel_size),
        "lora_down.weight": (rank, in_channels, *kernel_size),
    }


def _get_tucker_shapes(rank: int, weight_shape: Shape) -> ShapesByKey:
    out_channels, in_channels, *kernel_size = weight_shape
    unit_kernel_size = [1] * len(kernel_size)
    shapes = _get_lora_shapes(rank, (out_channels, in_channels, *unit_kernel_size))
    if kernel_size:
        shapes["lora_mid.weight"] = (rank, rank, *kernel_size)
    return shapes


def _get_loha_shapes(rank: int, weight_shape: Shape) -> ShapesByKey:
    up_shape = (weight_shape[0], rank)
    down_shape = (rank, math.prod(weight_shape[1:]))
    return {"hada_w1_a": up_shape, "hada_w1_b": down_shape, "hada_w2_a": up_shape, "hada_w2_b": down_shape}


def _get_lokr_shapes(rank: int, weight_shape: Shape) -> ShapesByKey:
    out_channels, in_channels, *kernel_size = weight_shape
    outer_rows, inner_rows = factorization(out_channels, 4)
    outer_columns, inner_columns = factorization(in_channels, 4)
    return {"lokr_w1": (outer_rows, outer_columns), "lokr_w2": (inner_rows, inner_columns, *kernel_size)}


def _get_factored_lokr_shapes(rank: int, weight_shape: Shape) -> ShapesByKey:
    shapes = _get_lokr_shapes(rank, weight_shape)
    inner_shape = shapes.pop("lokr_w2")
    return shapes | {"lokr_w2_a": (inner_shape[0], rank), "lokr_w2_b": (rank, math.prod(inner_shape[1:]))}


def _get_difference_shapes(rank: int, weight_shape: Shape) -> ShapesByKey:
    return {"diff": weight_shape}


LORA_FORMATS: dict[str, Callable[[int, Shape], ShapesByKey]] = {
    "LoRA": _get_lora_shapes,
    "Tucker LoCon": _get_tucker_shapes,
    "LoHa": _get_loha_shapes,
    "LoKr": _get_lokr_shapes,
    "factored LoKr": _get_factored_lokr_shapes,
    "difference": _get_difference_shapes,
}
"""For each adapter format, a function from a rank and a layer's weight shape to the shapes of the adapter's tensors."""


def create_lora(
    model: ModelPatcher,
    seed_name: str,
    layer_filter: Callable[[str], object] = bool,
    kind: str = "LoRA",
    rank: int = 4,
    size: float = 0.1,
) -> dict[str, Tensor]:
    """Return a LoRA state dict for each linear and convolutional layer whose name `layer_filter` accepts.

    `size` is the magnitude of the weight delta relative to the layer's weight.
    """
    state_dict: dict[str, Tensor] = {}
    for layer_name, module in model.model.diffusion_model.named_modules():
        if isinstance(module, (torch.nn.Linear, torch.nn.Conv2d)) and layer_filter(layer_name):
            prefix = f"diffusion_model.{layer_name}"
            factors = {
                f"{prefix}.{key}": create_weight(f"{seed_name} {layer_name} {key}", shape)
                for key, shape in LORA_FORMATS[kind](rank, tuple(module.weight.shape)).items()
            }
            first_factor = next(iter(factors.values()))
            first_factor.mul_(2 * size)
            state_dict |= factors | {f"{prefix}.alpha": torch.tensor(rank / 2)}
    return state_dict
