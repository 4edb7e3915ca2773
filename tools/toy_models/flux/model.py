"""Adapts ComfyUI's Flux for training on a CPU. Flux adds in place, so tensors that autograd saves are cloned first."""

from collections.abc import Callable
from functools import partial
from typing import Any

import comfy.model_management
import torch
from comfy.ldm.flux.layers import DoubleStreamBlock, SingleStreamBlock
from comfy.ldm.flux.model import Flux
from comfy.model_base import BaseModel
from torch import Tensor, nn

from ..custom_node.flux import SmallFlux

type VelocityFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps noisy latents, (batch,) timesteps and text embeddings to a velocity with the shape of the latents."""
type BlockForward = Callable[[Any, dict[str, Tensor]], dict[str, Tensor]]

ZERO_INITIALIZED_SUFFIXES = (
    "mod.lin.weight",
    "modulation.lin.weight",
    "adaLN_modulation.1.weight",
    "final_layer.linear.weight",
    "bias",
)
TEXT_INPUT_GAIN = 5
"""Compensates for the magnitude of T5's embeddings, which is about 0.2."""
BLOCK_INPUT_NAMES = ("img", "txt", "vec", "pe")


class _TrainingOperations:
    """Substitutes for the layers of `comfy.ops`."""

    Linear = nn.Linear

    class LayerNorm(nn.LayerNorm):
        def forward(self, x: Tensor) -> Tensor:
            return super().forward(x.clone())

    class RMSNorm(nn.RMSNorm):
        def forward(self, x: Tensor) -> Tensor:
            """Uses elementary operations, because torch's kernel is slow when the last dimension is one small head."""
            x = x.float()
            return x * (x.square().mean(-1, keepdim=True) + torch.finfo(x.dtype).eps).rsqrt() * self.weight


def build_trainable_flux(device: torch.device) -> BaseModel:
    """Return the toy Flux with randomly initialized weights that require gradients."""
    config = SmallFlux({**SmallFlux.unet_config, "dtype": torch.float32})
    config.custom_operations = _TrainingOperations
    model = config.get_model({}).to(device)
    for name, weight in model.diffusion_model.named_parameters():
        if name.endswith(ZERO_INITIALIZED_SUFFIXES):
            weight.data.zero_()
        elif weight.ndim > 1:
            gain = TEXT_INPUT_GAIN if name == "txt_in.weight" else 1
            weight.data.normal_(0, gain * weight.shape[1] ** -0.5)
    model.diffusion_model.requires_grad_(True)
    return model


def _compute_unfused_attention(
    original_attention: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Return (batch, tokens, heads * head_dim). On a CPU, torch's fused kernel is slow for so small a head_dim."""
    return (((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2)


def _run_double_block(block: DoubleStreamBlock, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    options = {"optimized_attention_override": _compute_unfused_attention}
    img, txt = block(
        inputs["img"].clone(), inputs["txt"].clone(), inputs["vec"], inputs["pe"], transformer_options=options
    )
    return {"img": img, "txt": txt}


def _run_single_block(block: SingleStreamBlock, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    options = {"optimized_attention_override": _compute_unfused_attention}
    return {"img": block(inputs["img"].clone(), inputs["vec"], inputs["pe"], transformer_options=options)}


def _run_block_patch(
    run_block: BlockForward, block: nn.Module, args: dict[str, Any], extra_options: dict[str, Any]
) -> dict[str, Tensor]:
    """Implements a `patches_replace` entry that runs `block` in bfloat16 while gradients are enabled."""
    inputs = {name: args[name] for name in BLOCK_INPUT_NAMES if name in args}
    with torch.autocast(inputs["img"].device.type, torch.bfloat16, enabled=torch.is_grad_enabled()):
        return run_block(block, inputs)


def create_velocity_function(transformer: Flux, compile_blocks: bool = False) -> VelocityFunction:
    """Return a differentiable forward pass. Blocks are compiled separately, so that each block type compiles once."""
    block_types: list[tuple[str, nn.ModuleList, BlockForward]] = [
        ("double_block", transformer.double_blocks, _run_double_block),
        ("single_block", transformer.single_blocks, _run_single_block),
    ]
    block_patches = {}
    for block_type, blocks, run_block in block_types:
        if compile_blocks:
            run_block = torch.compile(run_block, dynamic=False)
        for index, block in enumerate(blocks):
            block_patches[block_type, index] = partial(_run_block_patch, run_block, block)

    def predict_velocity(noisy_latents: Tensor, timesteps: Tensor, text_embeddings: Tensor) -> Tensor:
        options = {"patches_replace": {"dit": block_patches}}
        # `in_training` selects ComfyUI's differentiable RoPE implementation.
        was_in_training = comfy.model_management.in_training
        comfy.model_management.in_training = True
        try:
            return transformer(noisy_latents, timesteps, text_embeddings, transformer_options=options)
        finally:
            comfy.model_management.in_training = was_in_training

    return predict_velocity
