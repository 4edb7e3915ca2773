"""Train one LoRA per texture for a toy model."""

import argparse
import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ...comfyui.in_process import call_node, load_checkpoint, load_comfyui, load_nodes
from ...paths import TOY_MODELS, get_toy_lora_path
from ..checkpoints import DIFFUSION_MODEL_PREFIX, StateDict, load_component
from ..optimization import step_optimizers

type EncodeFunction = Callable[[list[str]], Tensor]
type LossFunction = Callable[[int], Tensor]
"""Returns the loss on the batch that a step index seeds."""

RANK = 8
BATCH_SIZE = 4
LEARNING_RATE = 8e-3
WARMUP_STEPS = 20


class LoRAParametrization(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        unit_kernel_size = [1] * (weight.ndim - 2)
        # The attribute names become part of the LoRA file's keys.
        self.down = nn.Parameter(torch.randn(RANK, *weight.shape[1:]) * weight[0].numel() ** -0.5)
        self.up = nn.Parameter(torch.zeros(len(weight), RANK, *unit_kernel_size))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + (self.up.flatten(1) @ self.down.flatten(1)).view_as(weight)


def _build_unet_and_loss(encode_captions: EncodeFunction, texture: str) -> tuple[nn.Module, LossFunction]:
    from ..unet.dataloader import sample_batch
    from ..unet.train_unet import build_trainable_unet, sample_input_and_target
    from .textures import encode_textured_latents

    model = build_trainable_unet()

    def compute_loss(step: int) -> Tensor:
        images, captions = sample_batch(step, BATCH_SIZE)
        captions[0] = ""  # trains the unconditional branch of CFG
        latents = encode_textured_latents(images, texture)
        timesteps = torch.randint(1000, (BATCH_SIZE,))
        noisy_latents, target = sample_input_and_target(model, latents, timesteps)
        return F.mse_loss(model.diffusion_model(noisy_latents, timesteps, encode_captions(captions)), target)

    return model.diffusion_model, compute_loss


def _build_flux_and_loss(encode_captions: EncodeFunction, texture: str) -> tuple[nn.Module, LossFunction]:
    from ..flux.captions import sample_caption
    from ..flux.dataset import DEFAULT_IMAGE_SIZE
    from ..flux.flow_matching import compute_flow_matching_loss
    from ..flux.model import build_trainable_flux, create_velocity_function
    from ..flux.renderer import pack_scenes, render_packed_scenes
    from ..flux.scenes import sample_scene
    from .textures import encode_textured_latents

    model = build_trainable_flux(torch.device("cpu"))
    predict_velocity = create_velocity_function(model.diffusion_model)

    def compute_loss(step: int) -> Tensor:
        rng = random.Random(step)
        scenes = [sample_scene(rng, DEFAULT_IMAGE_SIZE, rng.randint(1, 3)) for _ in range(BATCH_SIZE)]
        images = render_packed_scenes(pack_scenes(scenes), DEFAULT_IMAGE_SIZE)
        latents = model.process_latent_in(encode_textured_latents(images, texture))
        text_embeddings = encode_captions([sample_caption(rng, scene) for scene in scenes])
        return compute_flow_matching_loss(predict_velocity, model.model_sampling, latents, text_embeddings)

    return model.diffusion_model, compute_loss


def _train_lora(diffusion_model: nn.Module, compute_loss: LossFunction, step_count: int) -> StateDict:
    """Return a float16 LoRA for every layer of the blocks, as kohya's trainers do. For the UNet it is a LoCon."""
    adapters = {}
    for layer_name, layer in list(diffusion_model.requires_grad_(False).named_modules()):
        if isinstance(layer, (nn.Linear, nn.Conv2d)) and "block" in layer_name:
            adapters[layer_name] = LoRAParametrization(layer.weight)
            parametrize.register_parametrization(layer, "weight", adapters[layer_name])
    optimizer = torch.optim.Adam([parameter for adapter in adapters.values() for parameter in adapter.parameters()])
    for step in range(step_count):
        optimizer.zero_grad()
        compute_loss(step).backward()
        step_optimizers([optimizer], LEARNING_RATE * min((step + 1) / WARMUP_STEPS, 1, 2 * (1 - step / step_count)))
    return {
        f"lora_unet_{layer_name.replace('.', '_')}.lora_{factor_name}.weight": factor.detach().half()
        for layer_name, adapter in adapters.items()
        for factor_name, factor in adapter.named_parameters()
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="run train-small-loras", description=__doc__)
    parser.add_argument("--model", choices=list(TOY_MODELS), default="unet")
    parser.add_argument("--steps", type=int, default=600, help="the training steps of each LoRA")
    args = parser.parse_args()
    load_comfyui("--cpu", "--use-pytorch-cross-attention")
    load_nodes()
    from .textures import TEXTURES

    checkpoint_path = TOY_MODELS[args.model]
    _, clip, _ = load_checkpoint(checkpoint_path)
    build_model_and_loss = _build_flux_and_loss if args.model == "flux" else _build_unet_and_loss

    def encode_captions(captions: list[str]) -> Tensor:
        embeddings = [call_node("CLIPTextEncode", clip=clip, text=caption)[0][0] for caption in captions]
        return torch.cat(embeddings).clone()

    for texture in TEXTURES:
        torch.manual_seed(0)
        with torch.no_grad():
            diffusion_model, compute_loss = build_model_and_loss(encode_captions, texture)
        diffusion_model.load_state_dict(load_component(checkpoint_path, DIFFUSION_MODEL_PREFIX))
        output_path = get_toy_lora_path(args.model, texture)
        save_file(_train_lora(diffusion_model, compute_loss, args.steps), output_path)
        print(f"Wrote {output_path}", flush=True)


if __name__ == "__main__":
    main()
