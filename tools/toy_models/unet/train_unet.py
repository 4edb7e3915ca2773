"""Trains the toy UNet by v-prediction on images and captions, resuming from its last saved state."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.ops
import torch
import torch.nn.functional as F
from comfy.clip_model import CLIPTextModel
from comfy.ldm.modules.attention import CrossAttention
from comfy.model_base import BaseModel
from einops import rearrange
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from ..checkpoints import StateDict, Stateful, load_training_state, save_training_state
from ..custom_node.autoencoder import ToyAutoencoder
from ..custom_node.unet import SmallModel
from ..muon import Muon
from ..optimization import step_optimizers
from .dataloader import sample_batch
from .train_text_encoder import tokenize_captions

BATCH_SIZE = 16
LEARNING_RATE = 2e-3
WARMUP_STEPS = 50
MIN_START_TOKEN_PROBABILITY = 0.85
SAVE_INTERVAL_STEPS = 100


def build_trainable_unet() -> BaseModel:
    """Return the toy UNet with randomly initialized weights that require gradients."""
    config = SmallModel({"dtype": torch.float32})
    config.custom_operations = comfy.ops.disable_weight_init
    model = config.get_model({})
    for name, weight in model.diffusion_model.named_parameters():
        if weight.ndim == 1:
            weight.fill_(1.0 if name.endswith("weight") else 0.0)
        else:
            is_branch_output = name.endswith(("out_layers.3.weight", "proj_out.weight", "out.2.weight"))
            weight.normal_(0, (0.1 if is_branch_output else 0.8) * weight[0].numel() ** -0.5)
    model.diffusion_model.requires_grad_(True).to(memory_format=torch.channels_last)
    return model


def _create_optimizers(unet: nn.Module) -> list[torch.optim.Optimizer]:
    """Return Muon for the hidden layers' matrices, and Adam for vectors and the 4-channel input and output layers."""
    muon_parameters: list[Tensor] = []
    adam_parameters: list[Tensor] = []
    for parameter in unet.parameters():
        if parameter.ndim > 1 and min(parameter.shape[:2]) > 4:
            muon_parameters.append(parameter)
        else:
            adam_parameters.append(parameter)
    return [Muon(muon_parameters, LEARNING_RATE, weight_decay=0.03), torch.optim.Adam(adam_parameters, fused=True)]


def _register_start_token_hooks(unet: nn.Module) -> list[Tensor]:
    """Return a list to which each cross-attention call appends a penalty for low attention to the start token.

    In Stable Diffusion that token receives most of each image token's attention, which BoxDiff's factor of 100 assumes.
    """
    penalties: list[Tensor] = []

    def record_penalty(attention: CrossAttention, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        hidden_states = args[0]
        sampled_tokens = hidden_states[:, torch.randperm(hidden_states.shape[1])[:32]]
        queries = rearrange(attention.to_q(sampled_tokens), "b n (h d) -> b h n d", h=attention.heads)
        keys = rearrange(attention.to_k(kwargs["context"]), "b n (h d) -> b h n d", h=attention.heads)
        start_probability = (queries @ keys.mT * attention.dim_head**-0.5).softmax(-1)[..., 0].mean(1)
        penalties.append(F.relu(MIN_START_TOKEN_PROBABILITY - start_probability.float()).square().mean())

    for name, module in unet.named_modules():
        if name.endswith("attn2") and not name.startswith("middle"):
            module.register_forward_pre_hook(record_penalty, with_kwargs=True)
    return penalties


def _compute_attention_in_float32(
    attention_function: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """On a CPU, the backward pass of attention is the only operation that is slower in bfloat16."""
    with torch.autocast("cpu", enabled=False):
        return attention_function(q.float(), k.float(), v.float(), *args, **kwargs)


def sample_input_and_target(model: BaseModel, latents: Tensor, timesteps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scaled noisy latents and the v-prediction target, both with the shape of `latents`."""
    sigmas = model.model_sampling.sigma(timesteps).view(-1, 1, 1, 1)
    noise = torch.randn_like(latents)
    scale = (1 + sigmas**2).rsqrt()
    return (latents + sigmas * noise) * scale, (noise - sigmas * latents) * scale


def _compute_denoising_loss(
    model: BaseModel, text_encoder: CLIPTextModel, autoencoder: ToyAutoencoder, step: int, autocast: torch.autocast
) -> Tensor:
    torch.manual_seed(step)
    images, captions = sample_batch(step, BATCH_SIZE)
    captions[step % BATCH_SIZE] = ""  # trains the unconditional branch of CFG
    with torch.no_grad():
        latents = autoencoder.encode(images)
        context = text_encoder(tokenize_captions(captions))[0]
    # Stratified, and biased toward high noise levels, which determine the count and the kind of the objects.
    timesteps = (((torch.arange(BATCH_SIZE) + torch.rand(BATCH_SIZE)) / BATCH_SIZE) ** 0.65 * 999).round()
    noisy_latents, target = sample_input_and_target(model, latents, timesteps)
    noisy_latents = noisy_latents.contiguous(memory_format=torch.channels_last)
    options = {"optimized_attention_override": _compute_attention_in_float32}
    with autocast:
        prediction = model.diffusion_model(noisy_latents, timesteps, context, transformer_options=options)
    return F.mse_loss(prediction.float(), target)


def train_unet(
    text_encoder: CLIPTextModel, *, step_count: int, state_path: Path, initial_weights: StateDict, use_bfloat16: bool
) -> StateDict:
    """Train up to `step_count` and return the EMA weights. Empty `initial_weights` select a random initialization."""
    torch.manual_seed(0)
    model = build_trainable_unet()
    autoencoder = ToyAutoencoder()
    unet = model.diffusion_model
    if initial_weights:
        unet.load_state_dict(initial_weights)
    ema_model = AveragedModel(unet, multi_avg_fn=get_ema_multi_avg_fn(0.998))
    optimizers = _create_optimizers(unet)
    components: list[Stateful] = [unet, ema_model, *optimizers]
    completed_steps = 0
    if state_path.exists():
        (completed_steps,) = load_training_state(state_path, components, torch.device("cpu"))

    autocast = torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16)
    start_token_penalties = _register_start_token_hooks(unet)
    losses = []
    start_time = time.monotonic()
    for step in range(completed_steps + 1, step_count + 1):
        start_token_penalties.clear()
        loss = _compute_denoising_loss(model, text_encoder, autoencoder, step, autocast)
        penalty = torch.stack(start_token_penalties).mean()
        unet.zero_grad()
        (loss + 0.1 * penalty).backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 0.5)
        learning_rate = LEARNING_RATE * min(step / WARMUP_STEPS, 1, 0.02 + (1 - step / step_count) / 0.5)
        with autocast:
            step_optimizers(optimizers, learning_rate)
        ema_model.update_parameters(unet)
        losses.append(loss.item())
        if step % SAVE_INTERVAL_STEPS == 0 or step == step_count:
            save_training_state(state_path, [step], components)
            print(
                f"unet: step {step}, loss {statistics.mean(losses):.5f}, start token penalty {penalty.item():.4f}, "
                f"{time.monotonic() - start_time:.0f} s",
                flush=True,
            )
            losses.clear()
    return dict(ema_model.module.state_dict())
