"""The standard diffusion training loss, through a frozen UNet with an adapter."""

from collections.abc import Sequence

import comfy.samplers
import torch
import torch.nn.functional as F
from comfy.conds import CONDRegular
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ...comfyui.autograd import allow_inference_tensors
from ...comfyui.wrappers import Options
from ...models.unet import memory_estimation
from ...models.unet.gradient_checkpointing import enable_gradient_checkpointing, make_patches_differentiable
from ...models.unet.introspection import list_spatial_transformers
from ..adapter import LayoutDiffuseModel
from ..instance_masks import AdapterConfig
from ..unet_hooks import InstanceMaskCache, add_adapter_hooks
from .dataset import TrainingSample

VAE_SCALE_FACTOR = 8
MIN_SCHEDULE_PERCENT = 1e-4
"""At 0, ComfyUI's `percent_to_sigma` returns a sentinel, not a sigma of the schedule."""


class DenoisingLoss(nn.Module):
    """`network` is the only child module, so only the adapter is trained and synchronized between processes."""

    def __init__(self, network: LayoutDiffuseModel, model: ModelPatcher, adapter_config: AdapterConfig) -> None:
        super().__init__()
        self.network = network
        self._patcher = model
        self._adapter_config = adapter_config
        self._transformers = list_spatial_transformers(model)

    def forward(self, batch: Sequence[TrainingSample], generator: torch.Generator) -> Tensor:
        """Return the mean squared error of the model's prediction. `generator` supplies the sigmas and the noise."""
        model, device = self._patcher.model, self._patcher.load_device
        latents = model.process_latent_in(torch.cat([sample.latent for sample in batch]).to(device))
        sigmas = self._sample_sigmas(len(batch), generator).view(-1, 1, 1, 1)
        noise = torch.randn(latents.shape, generator=generator).to(device)
        noisy_latents = model.model_sampling.noise_scaling(sigmas, noise, latents)

        options = self._build_transformer_options(batch, sigmas.flatten(), latents.shape)
        conds = comfy.samplers.cond_cat([self._build_conds(sample, noisy_latents[:1]) for sample in batch])
        with allow_inference_tensors():
            denoised = model.apply_model(noisy_latents, sigmas.flatten(), **conds, transformer_options=options)
        # `denoised` is linear in the UNet's output. Dividing by the coefficient gives the error of that output, for
        # both epsilon prediction and v-prediction.
        output_scale = model.model_sampling.calculate_denoised(
            sigmas.flatten(), torch.ones_like(sigmas), torch.zeros_like(sigmas)
        )
        return F.mse_loss(denoised / output_scale, latents / output_scale)

    def _sample_sigmas(self, batch_size: int, generator: torch.Generator) -> Tensor:
        """Return (batch_size,) by stratified sampling: one sigma from each equal interval of the schedule."""
        percents = (torch.arange(batch_size) + torch.rand(batch_size, generator=generator)) / batch_size
        model_sampling = self._patcher.model.model_sampling
        sigmas = [model_sampling.percent_to_sigma(max(percent, MIN_SCHEDULE_PERCENT)) for percent in percents.tolist()]
        return torch.tensor(sigmas, device=self._patcher.load_device)

    def _build_transformer_options(
        self, batch: Sequence[TrainingSample], sigmas: Tensor, latent_shape: torch.Size
    ) -> Options:
        options = make_patches_differentiable({**self._patcher.model_options["transformer_options"], "sigmas": sigmas})
        if memory_estimation.needs_gradient_checkpointing(self._patcher, self._transformers, latent_shape):
            options = enable_gradient_checkpointing(options)
        null_class_id = len(self.network.class_embeddings) - 1
        batch_layouts = [
            (slice(index, index + 1), InstanceMaskCache(sample.instances, null_class_id, self._adapter_config))
            for index, sample in enumerate(batch)
        ]
        return add_adapter_hooks(options, self.network, self._transformers, batch_layouts)

    def _build_conds(self, sample: TrainingSample, latent: Tensor) -> dict[str, CONDRegular]:
        """Return the model's conditioning inputs for one sample. `latent` supplies the size and the device."""
        conds = self._patcher.model.extra_conds(
            **sample.encoded_prompt,
            height=VAE_SCALE_FACTOR * latent.shape[2],
            width=VAE_SCALE_FACTOR * latent.shape[3],
            noise=latent,
            device=latent.device,
        )
        return {key: cond.process_cond(batch_size=1, area=None) for key, cond in conds.items()}
