"""Computes what a LoRA adds to one layer's output, with ComfyUI's weight adapters."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from comfy.weight_adapter import BypassForwardHook, LoKrAdapter, LoRAAdapter, WeightAdapterBase
from torch import Tensor

type LinearOrConv = Any
"""A linear or convolutional layer. ComfyUI's quantized layers do not derive from PyTorch's."""
type DeltaFn = Callable[[Tensor], Tensor]
"""Maps a layer's input to the tensor to add to its output. A convolution's input must be padded already."""


class LayerDelta(NamedTuple):
    layer_name: str
    output_slice: slice
    """The output channels. A file may treat a fused projection as several layers."""
    patch: WeightAdapterBase | Tensor
    """A tensor is the full difference of the weight."""


def list_patch_tensors(patch: Any) -> list[Tensor]:
    """`patch` is a `LayerDelta.patch`, or any value of `comfy.lora.load_lora`."""
    parts = patch[1] if isinstance(patch, tuple) else getattr(patch, "weights", [patch])
    return [part for part in parts if isinstance(part, Tensor)]


def is_convolution(module: LinearOrConv) -> bool:
    return hasattr(module, "kernel_size")


def _get_weight_shape(delta: LayerDelta, module: LinearOrConv) -> tuple[int, ...]:
    if is_convolution(module):
        return len(range(module.out_channels)[delta.output_slice]), module.in_channels, *module.kernel_size
    return len(range(module.out_features)[delta.output_slice]), module.in_features


def has_compatible_shape(delta: LayerDelta, module: LinearOrConv) -> bool:
    channel_count, *input_shape = _get_weight_shape(delta, module)
    x = torch.empty(1, *input_shape, device="meta")
    try:
        return create_delta_function(delta, module, 1, x.device, x.dtype)(x).shape[1] == channel_count
    except RuntimeError:
        return False


def get_rank(delta: LayerDelta) -> int:
    """Return 0 unless the delta is a product of two matrices."""
    patch = delta.patch
    return len(patch.weights[1]) if isinstance(patch, LoRAAdapter) and patch.weights[3] is None else 0


def load_factors(delta: LayerDelta, strength: float, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the (rank, inputs) and (rank, outputs) matrices of a delta that has a rank."""
    up, down, alpha, *_ = cast(LoRAAdapter, delta.patch).weights
    scale = strength if alpha is None else strength * alpha / len(down)
    # `up` is trained from 0, so scaling it could underflow in float16.
    return (down.to(device, torch.float32) * scale).to(dtype), up.to(device, dtype).T


def create_delta_function(
    delta: LayerDelta, module: LinearOrConv, strength: float, device: torch.device, dtype: torch.dtype
) -> DeltaFn:
    """Return a function that holds a copy of the delta's weights on `device` in `dtype`."""
    patch, weight_shape = delta.patch, _get_weight_shape(delta, module)

    def apply_weight(weight: Tensor, x: Tensor) -> Tensor:
        return strength * (F.conv2d(x, weight, stride=module.stride) if is_convolution(module) else F.linear(x, weight))

    if isinstance(patch, Tensor):
        difference = patch.to(device, dtype)
        return lambda x: apply_weight(difference, x)
    weights = tuple(weight.to(device, dtype) if isinstance(weight, Tensor) else weight for weight in patch.weights)
    adapter = type(patch)(patch.loaded_keys, weights)
    if isinstance(adapter, LoKrAdapter) and is_convolution(module):
        # ComfyUI's bypass form of a LoKr fails on factored kernels.
        return lambda x: apply_weight(
            adapter.calculate_weight(x.new_zeros(weight_shape), "", 1, 1, None, lambda weight: weight), x
        )
    BypassForwardHook(module, adapter, strength)  # the constructor copies the layer's parameters to the adapter
    adapter.kw_dict.pop("padding", None)
    return lambda x: adapter.h(x, None)
