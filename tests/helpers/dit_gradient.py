"""Tiny DiTs with short seeded prompts, and their gradient under a loss that no guidance method defines."""

from functools import cache
from unittest.mock import patch

import torch
import torch.nn.functional as F
from layout_control.patches.boxdiff import apply
from layout_control.patches.boxdiff.latent_gradient import BackwardSettings, LatentGradientPass

from helpers.dit import GRID, LAYOUT, SIGMA, UNPATCHIFIED_FAMILIES, get_tiny_context_dim, limit_batch_size
from tools.benchmarks.gradient_utils import compute_first_latent_update, skip_denoising
from tools.random_weights import dit
from tools.random_weights.unet import add_regional_prompts, build_model_patcher, create_noise

PROMPT_LENGTHS = (14, 11, 17, 12)
WORD_TOKENS = slice(1, 11)
"""Those of each regional prompt in `add_regional_prompts`. The last one names the object."""


def build_dit(family, for_autograd=False, **options):
    """With `for_autograd`, the weights are not inference tensors. Anima's text adapter, which is large, is omitted."""
    builder = build_model_patcher.__wrapped__ if for_autograd else build_model_patcher
    with (
        patch.object(dit, "build_model_patcher", builder),
        patch("comfy.ldm.anima.model.LLMAdapter", torch.nn.Identity),
        torch.inference_mode(False),
    ):
        return dit.build_tiny_dit(family, **options)


get_dit = cache(build_dit)


def create_latent(family, batch=1, grid=GRID):
    """Return seeded noise of `grid` image tokens. Its sides are odd, so that ComfyUI pads it to whole patches."""
    latent_format = get_dit(family).model.latent_format
    size = grid if family in UNPATCHIFIED_FAMILIES else [2 * side - 1 for side in grid]
    frames = [1] * (latent_format.latent_dimensions - 2)
    return create_noise("latent", (limit_batch_size(family, batch), latent_format.latent_channels, *frames, *size))


def create_contexts(family):
    """Return the global prompt's embeddings and each region's. Flux.2 would pad a prompt of under 512 tokens."""
    lengths = [512] * 4 if family == "Flux.2" else PROMPT_LENGTHS
    # MiniMax does not refine embeddings that have its blocks' width.
    dim = dit.TINY_MINIMAX["hidden_size"] if family == "MiniMax H3 Image" else get_tiny_context_dim(family)
    return [create_noise(str(index), (1, length, dim)) for index, length in enumerate(lengths)]


def create_gradient_contexts(family):
    """Return the embeddings in a gradient pass, and the (regions, tokens) mask of the tokens that name the objects."""
    global_context, *regional_contexts = create_contexts(family)
    contexts = [global_context, *(context[:, WORD_TOKENS] for context in regional_contexts)]
    prompt_ends = torch.tensor([context.shape[1] for context in contexts]).cumsum(0)
    return contexts, F.one_hot(prompt_ends[1:] - 1).float()


def create_positive(family, **extras):
    pooled_output = create_noise("pooled", (1, 8))
    prompts = [[[context, {"pooled_output": pooled_output, **extras}]] for context in create_contexts(family)]
    return add_regional_prompts(prompts[0], LAYOUT, prompts[1:])


def compute_seeded_loss(maps):
    """Every element has its own weight, and the logarithm makes the gradient independent of the maps' scale."""
    return (maps.log() * create_noise("loss weights", maps.shape)).sum()


def compute_gradients(model, positive, x):
    """Return the gradients of `compute_seeded_loss` without and with checkpointing."""
    results = []

    def create_guidance(context):
        (targets,) = context.targets
        gradient_pass = LatentGradientPass(context.sampling.guider.inner_model, context.layers.extended)

        def compute_loss(store):
            return compute_seeded_loss(store.compute_phrase_maps(targets))

        def record_gradients(step):
            for use_checkpointing in (False, True):
                settings = BackwardSettings(use_checkpointing, loss_scale=1.0)
                results.append(
                    gradient_pass.compute_gradient(targets.prompt.cond, step, compute_loss, settings).gradient
                )

        return record_gradients

    with patch.dict(apply.METHODS, strict=apply.METHODS["strict"]._replace(create_guidance=create_guidance)):
        compute_first_latent_update(skip_denoising(model), positive, x, SIGMA, "strict")
    return results
