"""One sampling run, as a SAMPLER_SAMPLE wrapper receives it."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from comfy.patcher_extension import WrapperExecutor
from comfy.samplers import CFGGuider
from torch import Tensor

from ...layout.messages import Message
from .notifications import notify_user
from .patch_introspection import is_compiled
from .sigmas import ModelSampling, sigma_to_timestep

type Cond = dict[str, Any]
"""One entry of a conditioning, after ComfyUI has converted it for sampling."""

MAX_IMG2IMG_TIMESTEP = 850
"""A run that starts above this timestep keeps none of the input image's composition."""


@dataclass(frozen=True, eq=False)
class SamplingContext:
    """The wrapper's arguments, in ComfyUI's order.

    It is immutable so that a wrapper in the model options can refer to an earlier context without a reference cycle.
    ComfyUI reports a model that a cycle keeps alive as a memory leak.
    """

    executor: WrapperExecutor
    guider: CFGGuider
    sigmas: Tensor
    extra_args: Mapping[str, Any]
    callback: Callable[..., None] | None
    noise: Tensor
    latent: Tensor | None = None
    noise_mask: Tensor | None = None
    disable_progress: bool = False

    @property
    def model_options(self) -> Mapping[str, Any]:
        return self.extra_args["model_options"]

    @property
    def model_sampling(self) -> ModelSampling:
        return self.guider.inner_model.model_sampling

    @cached_property
    def timesteps(self) -> list[int]:
        """The timestep, from 0 to 999, at which each step starts."""
        return [sigma_to_timestep(self.model_sampling, sigma) for sigma in self.sigmas[:-1].tolist()]

    @cached_property
    def is_continuation(self) -> bool:
        """Whether this is a later part of a split run, which adds no noise."""
        return not self.noise.any()

    @cached_property
    def is_img2img(self) -> bool:
        """Whether the run keeps an input image's composition, as an upscaler and a detailer do."""
        has_input_image = self.latent is not None and bool(self.latent.any())
        return has_input_image and not self.is_continuation and self.timesteps[0] <= MAX_IMG2IMG_TIMESTEP

    @property
    def starts_from_noise(self) -> bool:
        return not (self.is_continuation or self.is_img2img)

    def iter_conds(self, *, negative: bool = False) -> Iterator[Cond]:
        """Yield the user's positive or negative conds.

        This skips the copies that ComfyUI appends to match an area, which mix one cond's keys with another's text.
        """
        for name, conds in self.guider.conds.items():
            if ("negative" in name) == negative:
                yield from conds[: len(self.guider.original_conds.get(name, conds))]

    def replace_model_options(self, model_options: Mapping[str, Any]) -> Self:
        return replace(self, extra_args={**self.extra_args, "model_options": model_options})

    def run_sampler(self) -> Tensor:
        """Run the inner wrappers and the sampler, and return the final latent."""
        return self.executor(
            self.guider,
            self.sigmas,
            self.extra_args,
            self.callback,
            self.noise,
            self.latent,
            self.noise_mask,
            self.disable_progress,
        )

    def run_sampler_uncompiled(self) -> Tensor:
        """TorchCompileModel drops its guards on the transformer options, so a compiled graph would skip the patches."""
        if "torch._dynamo" not in sys.modules:
            return self.run_sampler()
        if is_compiled(self.guider.model_patcher):
            notify_user(
                Message(
                    "model_runs_uncompiled",
                    "`model` ran uncompiled in this sampler, because a compiled model would ignore the layout. "
                    "The image is correct, but TorchCompileModel gives no speedup here, so you can remove it.",
                )
            )
        with torch.compiler.set_stance("force_eager"):
            return self.run_sampler()


def create_sampler_wrapper(sample: Callable[[SamplingContext], Tensor]) -> Callable[..., Tensor]:
    """Return a SAMPLER_SAMPLE wrapper that calls `sample`, unless the run has no steps."""

    def wrapper(*args: Any) -> Tensor:
        sampling = SamplingContext(*args)
        return sample(sampling) if len(sampling.sigmas) > 1 else sampling.run_sampler()

    return wrapper


def is_cond_active(cond: Cond, sigma: float) -> bool:
    """Return whether `sigma` is in the cond's timestep range, whose bounds ComfyUI stores as sigmas."""
    return bool(cond.get("timestep_end", sigma) <= sigma <= cond.get("timestep_start", sigma))
