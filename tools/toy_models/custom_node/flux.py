"""The model config from which the core Load Checkpoint node builds the toy Flux."""

import comfy.supported_models
import torch
from comfy.supported_models_base import ClipTarget
from torch import Tensor

from .t5 import POOLED_DIM, T5_HIDDEN_SIZE, T5SmallModel, T5SmallTokenizer, load_t5_weights
from .unet import ToyLatentFormat

HIDDEN_SIZE = 128
FLUX_CONFIG = {
    "in_channels": 4,
    "out_channels": 4,
    "patch_size": 2,
    "vec_in_dim": POOLED_DIM,
    "depth": 2,
    "depth_single_blocks": 4,
    "num_heads": 4,
    "mlp_ratio": 4.0,
    "qkv_bias": True,
    "axes_dim": [8, 12, 12],
    # With Flux.1's 10,000, most of the six RoPE frequencies per axis would barely rotate across 16 image tokens.
    "theta": 100,
    "txt_ids_dims": [],
}


class ToyFluxLatentFormat(ToyLatentFormat):
    """Scales latents to about the magnitude of the noise, which flow matching requires."""

    scale_factor = 2.0
    latent_rgb_factors = (torch.tensor(ToyLatentFormat.latent_rgb_factors) / scale_factor).tolist()


class SmallFlux(comfy.supported_models.Flux):
    unet_config = {
        "image_model": "flux",
        "guidance_embed": False,
        "hidden_size": HIDDEN_SIZE,
        "context_in_dim": T5_HIDDEN_SIZE,
    }
    unet_extra_config = FLUX_CONFIG
    latent_format = ToyFluxLatentFormat
    supported_inference_dtypes = [torch.float32]
    memory_usage_factor = 0.2

    def process_clip_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the weights of T5-small, which the checkpoint does not contain."""
        return {f"t5xxl.transformer.{key}": weight for key, weight in load_t5_weights().items()}

    def clip_target(self, state_dict: dict[str, Tensor] | None = None) -> ClipTarget:
        return ClipTarget(T5SmallTokenizer, T5SmallModel)
