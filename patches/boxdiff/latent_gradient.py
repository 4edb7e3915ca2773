"""The gradient pass: runs the model on one cond up to the last captured layer, and backpropagates to the latent."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import comfy.samplers
import torch
from comfy.model_base import BaseModel
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError

from ...layout.errors import LayoutError
from ...layout.messages import Message
from ..comfyui import keys
from ..comfyui.autograd import (
    StopForward,
    allow_inference_tensors,
    bypass_output_caches,
    enable_backward,
    list_quantized_layers,
)
from ..comfyui.forward_context import mark_gradient_pass
from ..comfyui.memory import is_out_of_memory
from ..comfyui.sampler_guidance import SamplerStep
from ..comfyui.sampling_context import Cond
from ..comfyui.wrappers import ApplyModelFn, ModelCall, Options, add_apply_model_wrapper
from .attention_store import AttentionStore, CapturedLayers, LayerSelection

type LossFn = Callable[[AttentionStore], Tensor | None]
"""Returns the scalar to minimize, or None to skip the backward pass and get a zero gradient."""

FP16_LOSS_SCALES = (4096.0, 64.0, 1.0)
"""In descending order. A small gradient underflows in fp16 without loss scaling, and a large one overflows with it."""


class GradientUnavailableError(Exception):
    """Another node runs the model on tiles, or on a copy of the latent that is detached from the autograd graph."""


@dataclass(frozen=True)
class BackwardSettings:
    use_checkpointing: bool
    loss_scale: float
    memory_shortfall: Message | None = None
    """Raised in place of a pass, so that a run without guided steps is not refused."""


class GradientResult(NamedTuple):
    gradient: Tensor
    """With respect to the sampler's latent, and of its shape."""
    settings: BackwardSettings
    """The settings that succeeded. Pass them to the run's next call, so that it does not repeat a failed attempt."""


def select_backward_settings(
    guider: comfy.samplers.CFGGuider, layers: LayerSelection, latent_shape: Sequence[int]
) -> BackwardSettings:
    """Return the settings for a run's first gradient pass, from the free memory and the model's dtype."""
    use_checkpointing = layers.needs_gradient_checkpointing(guider.model_patcher, latent_shape, guider.conds)
    is_fp16 = guider.inner_model.get_dtype_inference() == torch.float16
    shortfall = layers.find_memory_shortfall(guider.model_patcher, latent_shape, guider.conds)
    return BackwardSettings(use_checkpointing, FP16_LOSS_SCALES[0] if is_fp16 else 1.0, shortfall)


@dataclass(frozen=True)
class LatentGradientPass:
    model: BaseModel
    layers: CapturedLayers

    @cached_property
    def _quantized_layers(self) -> list[nn.Module]:
        return list_quantized_layers(self.model)

    def compute_gradient(
        self, cond: Cond, step: SamplerStep, compute_loss: LossFn, settings: BackwardSettings
    ) -> GradientResult:
        """Differentiate `compute_loss` with respect to `step.x`, starting with `settings`.

        A pass that runs out of memory is retried with gradient checkpointing, and a pass with a non-finite gradient
        is retried with a lower loss scale. Each attempt calls `compute_loss`.
        """
        if settings.memory_shortfall:
            raise LayoutError.from_message(settings.memory_shortfall)
        while True:
            try:
                gradient = self._run_forward_and_backward(cond, step, compute_loss, settings)
            except CheckpointError:
                raise LayoutError(
                    "gradient_checkpointing_incompatible",
                    "BoxDiff needs gradient checkpointing for latent shape {shape}, but another model patch, such as "
                    "a Reference ControlNet, is incompatible with it. Reduce the resolution or batch size, or set "
                    "`method` to `fast`.",
                    shape=tuple(step.x.shape),
                ) from None
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if settings.use_checkpointing:
                    raise LayoutError(
                        "gradient_out_of_memory",
                        "BoxDiff's gradient pass ran out of memory for latent shape {shape}, even with gradient "
                        "checkpointing. Reduce the resolution or batch size, or set `method` to `fast`, which "
                        "computes no gradient.",
                        shape=tuple(step.x.shape),
                    ) from None
                settings = replace(settings, use_checkpointing=True)
                continue
            if gradient.isfinite().all():
                return GradientResult(gradient, settings)
            lower_scales = [scale for scale in FP16_LOSS_SCALES if scale < settings.loss_scale]
            if not lower_scales:
                raise LayoutError(
                    "gradient_not_finite",
                    "BoxDiff's gradient contains NaN or infinity with `model` in {dtype}. Start ComfyUI with "
                    "--bf16-unet or --fp32-unet, or set `method` to `fast`.",
                    dtype=str(self.model.get_dtype_inference()).removeprefix("torch."),
                )
            settings = replace(settings, loss_scale=lower_scales[0])

    def _run_forward_and_backward(
        self, cond: Cond, step: SamplerStep, compute_loss: LossFn, settings: BackwardSettings
    ) -> Tensor:
        store = self.layers.create_store()
        model_options = self._build_model_options(step, store)
        unmasked_cond = {key: value for key, value in cond.items() if key not in ("mask", "default")}
        with (
            enable_backward(self._quantized_layers),
            store.enable_gradient(model_options["transformer_options"], settings.use_checkpointing),
        ):
            latent = step.x.clone().requires_grad_()
            with allow_inference_tensors():
                with suppress(StopForward):
                    comfy.samplers.calc_cond_batch(
                        self.model, [[unmasked_cond]], latent, step.sigma.clone(), model_options
                    )
                loss = compute_loss(store)
            if loss is None:
                return torch.zeros_like(step.x)
            return torch.autograd.grad(loss * settings.loss_scale, latent)[0] / settings.loss_scale

    def _build_model_options(self, step: SamplerStep, store: AttentionStore) -> Options:
        """Return a copy of the step's model options under which a differentiable pass fills `store`."""

        def run_differentiable_call(_: BaseModel, call: ModelCall, apply_model: ApplyModelFn) -> Tensor:
            if call.x.shape != step.x.shape or not call.x.requires_grad:
                raise GradientUnavailableError
            call = call._replace(options=bypass_output_caches(call.options))
            return store.capture_attention(call, apply_model)

        model_options = add_apply_model_wrapper(step.model_options, keys.GRADIENT_PASS, run_differentiable_call)
        model_options = mark_gradient_pass(model_options)
        # The autograd graph cannot span the copies of the model on other GPUs.
        model_options.pop("multigpu_clones", None)
        # Context Windows would split the batch, and this pass needs the full batch in one call.
        if getattr(model_options.get("context_handler"), "dim", None) == 0:
            del model_options["context_handler"]
        return model_options
