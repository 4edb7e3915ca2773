"""The model config, text encoder and VAE class from which the core Load Checkpoint node builds the toy UNet."""

from typing import Any

import comfy.latent_formats
import comfy.sd
import comfy.sd1_clip
import comfy.supported_models
import torch
from comfy.model_base import BaseModel, ModelType
from comfy.model_patcher import ModelPatcher
from comfy.supported_models_base import ClipTarget
from torch import Tensor

from .autoencoder import DOWNSCALE_FACTOR, LATENT_TO_RGB, ToyAutoencoder

CONTEXT_DIM = 64
TEXT_ENCODER_CONFIG = {
    "hidden_size": CONTEXT_DIM,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}
# As in SD 1.5, the lowest resolution has attention in the middle block only.
UNET_CONFIG = {
    "image_size": 32,
    "in_channels": 4,
    "out_channels": 4,
    "model_channels": 32,
    "channel_mult": [1, 2, 3],
    "num_res_blocks": [0, 1, 1],
    "transformer_depth": [1, 0],
    "transformer_depth_middle": 2,
    "transformer_depth_output": [0, 1, 1, 0, 0],
    "context_dim": CONTEXT_DIM,
    "num_heads": 4,
    "num_head_channels": -1,
    "use_spatial_transformer": True,
    "legacy": False,
}


class ToyClipModel(comfy.sd1_clip.SD1ClipModel):
    def __init__(
        self,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
        model_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(device, dtype, {**(model_options or {}), "clip_l_model_config": TEXT_ENCODER_CONFIG})


class ToyLatentFormat(comfy.latent_formats.LatentFormat):
    latent_rgb_factors = [*LATENT_TO_RGB.T.tolist(), [0.0, 0.0, 0.0]]


class SmallModel(comfy.supported_models.SD15):
    unet_config = {"model_channels": 32, "context_dim": CONTEXT_DIM}
    unet_extra_config = UNET_CONFIG
    latent_format = ToyLatentFormat
    supported_inference_dtypes = [torch.float32]

    def model_type(self, state_dict: dict[str, Tensor], prefix: str = "") -> ModelType:
        return ModelType.V_PREDICTION

    def get_model(
        self, state_dict: dict[str, Tensor], prefix: str = "", device: torch.device | None = None
    ) -> BaseModel:
        model = super().get_model(state_dict, prefix, device)
        # ComfyUI's 32 groups would have one channel each, which cancels the timestep and the background's brightness.
        for module in model.modules():
            if isinstance(module, torch.nn.GroupNorm):
                module.num_groups = 4
        return model

    def clip_target(self, state_dict: dict[str, Tensor] | None = None) -> ClipTarget:
        return ClipTarget(comfy.sd1_clip.SD1Tokenizer, ToyClipModel)


class ToyCompatibleVAE(comfy.sd.VAE):
    """Replaces `comfy.sd.VAE`, which has no registry of architectures, so that it also loads `ToyAutoencoder`."""

    def __init__(self, sd: dict[str, Tensor] | None = None, *args: Any, **kwargs: Any) -> None:
        if not sd or "sharpen.0.weight" not in sd:
            super().__init__(sd, *args, **kwargs)
            return
        super().__init__({"pixel_space_vae": torch.tensor(1.0)}, dtype=torch.float32)
        self.first_stage_model = ToyAutoencoder().requires_grad_(False)
        self.first_stage_model.load_state_dict(sd)
        self.downscale_ratio = self.upscale_ratio = DOWNSCALE_FACTOR
        self.latent_channels = 4
        self.patcher = ModelPatcher(self.first_stage_model, self.device, torch.device("cpu"))
