"""The inputs that the guidance methods share during one sampling run, and their gradient descent step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..comfyui.sampler_guidance import SamplerStep
from ..comfyui.sampling_context import SamplingContext, is_cond_active
from ..comfyui.sigmas import sigma_to_timestep
from ..models.registry import get_model_family
from .attention_store import LayerSelection
from .config import DEFAULT_STEP_SIZE, BoxDiffConfig
from .loss_targets import LossTargets
from .visualization import GuidanceReport

MAX_UPDATE_RMS = 0.1
"""The limit on a clamped update's root mean square (RMS), relative to the latent's RMS."""
MAX_UPDATE_VALUE = 1.0
"""The limit on each element of a clamped update, relative to the latent's RMS."""
DIT_UPDATE_RMS_PER_TIMESTEP = 0.0012
"""Relative to the latent's RMS, at the default `step_size`. It gives 0.06 per step in a run of 20 steps."""


@dataclass(frozen=True)
class GuidanceContext:
    sampling: SamplingContext
    config: BoxDiffConfig
    layers: LayerSelection
    targets: list[LossTargets]
    """One for each positive cond that has regions."""
    report: GuidanceReport

    @property
    def is_dit(self) -> bool:
        return get_model_family(self.sampling.guider.model_patcher) is not None

    def get_timestep(self, step: SamplerStep) -> int:
        return self.sampling.timesteps[step.step_index]

    def get_next_timestep(self, step: SamplerStep) -> int:
        return sigma_to_timestep(self.sampling.model_sampling, float(self.sampling.sigmas[step.step_index + 1]))

    def get_active_targets(self, step: SamplerStep) -> list[LossTargets]:
        """Return the targets whose conds are active at `step`, or an empty list after `guide_until`."""
        if not self.config.is_guided(self.get_timestep(step)):
            return []
        return [targets for targets in self.targets if is_cond_active(targets.prompt.cond, float(step.sigma[0]))]

    def compute_latent_update(self, step: SamplerStep, gradient: Tensor, *, clamp: bool) -> Tensor:
        """Return the change to `step.x` that equals one gradient descent step on the network's input (eq. 16).

        `gradient` is with respect to `step.x`. The network's input is `input_scale * step.x`, so the gradient and the
        update are each divided by `input_scale`. The update is zero outside the noise mask.
        """
        latent = step.x
        input_scale = self.sampling.model_sampling.calculate_input(step.sigma, torch.ones_like(latent))
        if step.noise_mask is not None:
            gradient = gradient * step.noise_mask
        update = -self._compute_step_size(step, gradient) * gradient / input_scale**2
        return _clamp_update(update, latent) if clamp else update

    def _compute_step_size(self, step: SamplerStep, gradient: Tensor) -> Tensor | float:
        """On a transformer, the step normalizes each sample's gradient, whose magnitude depends on the model."""
        timestep = self.get_timestep(step)
        if not self.is_dit:
            return self.config.compute_step_size(timestep)
        strength = max(float(targets.prompt.strengths.max()) for targets in self.targets)
        scale = strength * self.config.step_size / DEFAULT_STEP_SIZE
        update_rms = scale * DIT_UPDATE_RMS_PER_TIMESTEP * max(timestep - self.get_next_timestep(step), 0)
        return update_rms * _compute_rms(step.x) / _compute_rms(gradient)


def _clamp_update(update: Tensor, latent: Tensor) -> Tensor:
    latent_rms = _compute_rms(latent)
    update = update * (MAX_UPDATE_RMS * latent_rms / _compute_rms(update)).clamp(max=1)
    return update.clamp(-MAX_UPDATE_VALUE * latent_rms, MAX_UPDATE_VALUE * latent_rms)


def _compute_rms(latents: Tensor) -> Tensor:
    """Return each sample's root mean square, with the dimensions of `latents`. It is never zero."""
    return latents.square().mean(tuple(range(1, latents.ndim)), keepdim=True).sqrt().clamp(min=1e-20)
