"""Extracts and compares BoxDiff's latent updates, for the benchmarks and the tests."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import comfy.sample
import comfy.samplers
import torch
from comfy.model_patcher import ModelPatcher
from layout_control.patches.boxdiff import layer_selection
from layout_control.patches.boxdiff.latent_gradient import GradientResult, LatentGradientPass
from layout_control.patches.models.dit import memory_estimation as dit_memory_estimation
from layout_control.patches.models.unet import memory_estimation
from torch import Tensor

from ..comfyui.in_process import call_node
from ..random_weights.dit import ARCHITECTURES
from ..random_weights.unet import add_regional_prompts, create_conditioning, create_noise
from .comfyui_types import Conditioning
from .seeded_inputs import create_box_layout

DIT_RESOLUTION = 1024


def compute_relative_error(actual: Tensor, reference: Tensor) -> float:
    """Return the L2 norm of the difference, divided by that of `reference`."""
    return float((actual - reference).norm() / reference.norm())


@torch.inference_mode()
def compute_first_latent_update(
    model: ModelPatcher, positive: Conditioning, x: Tensor, sigma: Tensor, method: str
) -> Tensor:
    """Return what BoxDiff's `method` adds to the sampler's latent `x` in one step at `sigma[0]`, shaped like `x`."""

    def sample_without_stepping(
        denoise: Callable[..., Tensor], latent: Tensor, sigmas: Tensor, extra_args: dict[str, Any], **_: Any
    ) -> Tensor:
        denoise(latent.copy_(x), sigmas[0].expand(len(x)), **extra_args)
        return latent

    result = comfy.sample.sample_custom(
        call_node("BoxDiffApply", model=model, method=method),
        noise=0 * x,
        cfg=1.0,
        sampler=comfy.samplers.KSAMPLER(sample_without_stepping),
        sigmas=sigma[:1].repeat(2),
        positive=positive,
        negative=positive,
        latent_image=0 * x,
        seed=0,
    )
    return model.model.process_latent_in(result) - x


def run_gradient_pass(model: ModelPatcher, resolution: int, method: str, *, checkpointing: bool) -> Tensor:
    """Return the latent update for three seeded boxes, and skip the denoising pass that would follow it.

    `resolution` is the image side in pixels. `checkpointing` overrides the pack's choice of gradient checkpointing.
    """
    sigma = torch.tensor([8.0])
    x = create_noise("latent", (1, 4, resolution // 8, resolution // 8)) * sigma
    positive = create_conditioning(model, "positive", create_box_layout(3))
    with patch.object(memory_estimation, "needs_gradient_checkpointing", lambda *_, **__: checkpointing):
        return compute_first_latent_update(skip_denoising(model), positive, x, sigma, method)


def create_dit_inputs(model: ModelPatcher, family: str, resolution: int) -> tuple[Conditioning, Tensor]:
    """Return a prompt with four regional prompts, and seeded noise, for a full-width model of `family`."""
    architecture = ARCHITECTURES[family]
    pooled_output = create_noise("pooled", (1, 2048 if family == "SD3" else 768))
    global_prompt, *regional_prompts = (
        [[create_noise(str(index), (1, length, architecture.context_dims[0])), {"pooled_output": pooled_output}]]
        for index, length in enumerate([architecture.token_counts[0], *[architecture.token_counts[1]] * 4])
    )
    latent = torch.zeros(1, 4, resolution // 8, resolution // 8)
    shape = comfy.sample.fix_empty_latent_channels(model, latent, downscale_ratio_spacial=8).shape
    return add_regional_prompts(global_prompt, create_box_layout(4), regional_prompts), create_noise("latent", shape)


def run_dit_gradient_pass(
    model: ModelPatcher, positive: Conditioning, x: Tensor, *, block_count: int, checkpointing: bool
) -> Tensor:
    """Return the gradient of `strict` from the first `block_count` blocks, and skip the denoising pass."""
    results, compute_gradient = [], LatentGradientPass.compute_gradient

    def record_gradient(*args: Any) -> GradientResult:
        results.append(compute_gradient(*args))
        return results[-1]

    with (
        patch.object(LatentGradientPass, "compute_gradient", record_gradient),
        patch.object(layer_selection, "select_dit_blocks", lambda _: range(block_count)),
        patch.object(dit_memory_estimation, "needs_gradient_checkpointing", lambda *_: checkpointing),
    ):
        compute_first_latent_update(skip_denoising(model), positive, x, torch.tensor([0.99]), "strict")
    return results[0].gradient


def skip_denoising(model: ModelPatcher) -> ModelPatcher:
    """Return a clone that runs only the gradient pass."""
    model = model.clone()
    model.set_model_sampler_calc_cond_batch_function(lambda arguments: [arguments["input"]] * 2)
    return model
