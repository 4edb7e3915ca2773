"""Updates the latent inside any k-diffusion sampler. ComfyUI has no hook that can change that tensor."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from comfy.k_diffusion.sa_solver import get_tau_interval_func
from comfy.patcher_extension import WrapperExecutor
from comfy.samplers import KSAMPLER, KSamplerX0Inpaint
from torch import Tensor

from ...layout.errors import LayoutError
from .wrappers import Options

STOCHASTIC_NAME_PARTS = ("ancestral", "sde", "ddpm", "lcm", "seeds")
"""A sampler function is stochastic if its name contains one of these."""


class SamplerStep(NamedTuple):
    """The sampler's first model call in one step."""

    step_index: int
    x: Tensor
    """The latent as the model will receive it, after the inpainting blend."""
    sigma: Tensor
    noise_mask: Tensor | None
    model_options: Options
    """With the changes of every wrapper, whatever the order of the nodes."""


type LatentUpdateFn = Callable[[SamplerStep], Tensor | None]
"""Returns the tensor to add to the latent, or None to leave it unchanged."""


class GuidedDenoiser:
    """A proxy for the sampler's denoiser that applies one latent update per step of the schedule.

    A deterministic sampler scales a change to its latent in proportion to sigma. So the denoiser can be given
    `x + drift * sigma`, however the sampler stores `x`. A stochastic sampler decays a change faster, by its own rule:
    there the update is added in place to its latent, and to any intermediate latent of the same step. SA-Solver is
    stochastic but does not expose its latent, so `drift` decays by its rule, with its `tau`.
    """

    def __init__(
        self,
        denoiser: KSamplerX0Inpaint,
        sigmas: Tensor,
        compute_update: LatentUpdateFn,
        *,
        updates_in_place: bool,
        get_tau: Callable[[float], float],
    ) -> None:
        self._denoiser, self._compute_update = denoiser, compute_update
        self._updates_in_place, self._get_tau = updates_in_place, get_tau
        self._previous_sigma = float(sigmas[0])
        self._step_sigmas = sigmas[:-1].tolist()
        self._next_step_index = self._finished_step_count = 0
        self._pending_update: Tensor | None = None
        self.drift: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._denoiser, name)

    def finish_step(self) -> None:
        self._finished_step_count += 1
        if self._next_step_index == self._finished_step_count:
            self._pending_update = None

    def __call__(self, x: Tensor, sigma: Tensor, **kwargs: Any) -> Tensor:
        sigma_value = float(sigma.flatten()[0])
        if self._pending_update is not None:
            x.add_(self._pending_update)
        if self.drift is not None:
            self.drift *= (sigma_value / self._previous_sigma) ** self._get_tau(sigma_value) ** 2
            x = x + self.drift * sigma_value
        self._previous_sigma = sigma_value
        while self._is_update_due(sigma_value):
            update = self._compute_update(
                self._create_step(x, sigma, kwargs.get("denoise_mask"), kwargs["model_options"])
            )
            self._next_step_index += 1
            if update is not None and self._updates_in_place:
                x.add_(update)
                self._pending_update = update if self._next_step_index > self._finished_step_count else None
            elif update is not None:
                x = x + update
                self.drift = update / sigma_value if self.drift is None else self.drift + update / sigma_value
        return self._denoiser(x, sigma, **kwargs)

    def _is_update_due(self, sigma: float) -> bool:
        index = self._next_step_index
        if index >= len(self._step_sigmas) or (self._updates_in_place and index > self._finished_step_count):
            return False
        return index == 0 or sigma <= self._step_sigmas[index] * 1.001

    def _create_step(self, x: Tensor, sigma: Tensor, noise_mask: Tensor | None, model_options: Options) -> SamplerStep:
        """Repeat the inpainting blend that the denoiser will apply to `x`."""
        if noise_mask is not None:
            denoiser = self._denoiser
            if "denoise_mask_function" in model_options:
                extra_options = {"model": denoiser.inner_model, "sigmas": denoiser.sigmas}
                noise_mask = model_options["denoise_mask_function"](sigma, noise_mask, extra_options=extra_options)
            noised_input = denoiser.inner_model.inner_model.scale_latent_inpaint(
                x=x, sigma=sigma, noise=denoiser.noise, latent_image=denoiser.latent_image, denoise_mask=noise_mask
            )
            x = torch.lerp(noised_input, x, noise_mask)
        return SamplerStep(self._next_step_index, x, sigma, noise_mask, model_options)


def _get_default_tau_function(denoiser: KSamplerX0Inpaint) -> Callable[[float], float]:
    """Return the `tau_func` that SA-Solver uses if it is given none."""
    model_sampling = denoiser.inner_model.inner_model.model_sampling
    return get_tau_interval_func(model_sampling.percent_to_sigma(0.2), model_sampling.percent_to_sigma(0.8))


def wrap_sampler_with_guidance(executor: WrapperExecutor, compute_update: LatentUpdateFn) -> WrapperExecutor:
    """Return a copy of a SAMPLER_SAMPLE executor whose sampler calls `compute_update` once per step."""
    sampler = executor.class_obj
    if type(sampler).sample is not KSAMPLER.sample:
        raise LayoutError(
            "unsupported_sampler",
            "BoxDiff cannot update the latent of the sampler {sampler_class}, which overrides `KSAMPLER.sample`. "
            "Choose one of KSampler's samplers, or set `method` to `fast`.",
            sampler_class=type(sampler).__name__,
        )
    function_name = getattr(sampler.sampler_function, "__name__", "")
    is_stochastic = any(part in function_name for part in STOCHASTIC_NAME_PARTS)

    def sample_with_guidance(
        denoiser: KSamplerX0Inpaint, x: Tensor, sigmas: Tensor, *, callback: Callable[..., None], **kwargs: Any
    ) -> Tensor:
        is_sa_solver = "sa_solver" in function_name
        get_tau = (kwargs.get("tau_func") or _get_default_tau_function(denoiser)) if is_sa_solver else lambda _: 0.0
        guided = GuidedDenoiser(denoiser, sigmas, compute_update, updates_in_place=is_stochastic, get_tau=get_tau)
        final_sigma = float(sigmas[-1])

        def finish_step(progress: dict[str, Any]) -> None:
            guided.finish_step()
            callback(progress)

        x = sampler.sampler_function(guided, x, sigmas, callback=finish_step, **kwargs)
        return x if guided.drift is None else x + guided.drift * final_sigma

    guided_sampler = KSAMPLER(sample_with_guidance, sampler.extra_options, sampler.inpaint_options)
    return WrapperExecutor.new_class_executor(guided_sampler.sample, guided_sampler, executor.wrappers, executor.idx)
