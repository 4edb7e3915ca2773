"""Transformer options for a gradient pass through a UNet."""

from collections.abc import Callable
from typing import Any

import torch
from comfy.ldm.modules.attention import SpatialTransformer
from comfy.ldm.modules.diffusionmodules.openaimodel import ResBlock
from torch import Tensor, nn

from ....layout.errors import LayoutError
from ...comfyui.autograd import run_with_checkpointing
from ...comfyui.wrappers import Options, add_patch
from .hooks import add_layer_wrapper

BLOCK_PATCH_NAMES = (
    "input_block_patch",
    "input_block_patch_after_skip",
    "middle_block_after_patch",
    "output_block_patch",
)


def make_patches_differentiable(options: Options) -> Options:
    """Return transformer options under which other nodes' patches cannot corrupt or drop the gradient."""
    patches = {
        name: [_guard_in_place_writes(patch) for patch in entries] if name in BLOCK_PATCH_NAMES else entries
        for name, entries in options.get("patches", {}).items()
    }
    replacements = {
        name: {slot: _require_gradient(patch) for slot, patch in entries.items()}
        for name, entries in options.get("patches_replace", {}).items()
    }
    options = {**options, "patches": patches, "patches_replace": replacements}
    options.pop("optimized_attention_override", None)
    # ControlNet adds to a skip connection in place, after the next block has saved it.
    return add_patch(options, "input_block_patch_after_skip", lambda hidden, _: hidden.clone())


def _guard_in_place_writes(patch: Callable[..., Any]) -> Callable[..., Any]:
    """FreeU_V2 overwrites a tensor that it has just multiplied, so backward needs copies."""

    def wrapper(*args: Any) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
            return patch(*(arg.clone() if isinstance(arg, Tensor) else arg for arg in args))

    return wrapper


def _require_gradient(patch: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A node that imported ComfyUI's attention function by name still calls that one, which may have no backward."""

    def wrapper(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        output = patch(q, k, v, options)
        if q.requires_grad and not output.requires_grad:
            raise LayoutError(
                "attention_not_differentiable",
                "Another node replaces attention with a kernel that has no backward pass. "
                "Start ComfyUI with --use-pytorch-cross-attention, or set BoxDiff's `method` to `fast`.",
            )
        return output

    return wrapper


def enable_gradient_checkpointing(options: Options, excluded_layer: nn.Module | None = None) -> Options:
    """Return transformer options that save only each layer's input, and run the layer again in backward."""

    def checkpoint_layer(layer: nn.Module, x: Tensor, _: Options, run_layer: Callable[[Tensor], Tensor]) -> Tensor:
        return run_layer(x) if layer is excluded_layer else run_with_checkpointing(run_layer, x)

    return add_layer_wrapper(options, (ResBlock, SpatialTransformer), checkpoint_layer)
