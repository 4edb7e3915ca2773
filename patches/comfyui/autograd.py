"""Enables backward passes through ComfyUI's models, which are loaded and run under inference mode."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import MethodWrapperType
from typing import Any

import torch
import torch.nn.functional as F
from comfy.ldm.modules import attention
from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from .monkeypatches import override_for_backward, wrap_model_loading
from .wrappers import Options

PROJECTIONS = frozenset({F.linear, F.conv2d, F.conv3d})
NORMALIZATIONS = frozenset({F.group_norm, F.layer_norm, F.rms_norm})
PASS_THROUGH_FUNCTIONS = frozenset(
    {F.dropout, F.silu, F.gelu, torch.cat}
    | {Tensor.add, Tensor.chunk, Tensor.contiguous, Tensor.dim, Tensor.movedim, Tensor.permute, Tensor.reshape}
    | {Tensor.size, Tensor.to, Tensor.transpose, Tensor.unsqueeze, Tensor.view}
)
"""The most frequent functions that save no argument, or whose only tensor argument is the one with the gradient."""
CACHE_WRAPPER_KEYS = ("easycache", "forecast_cache")
"""Core's nodes that return a stored output instead of running a forward pass."""
_saves_tensors = ContextVar("saves_tensors", default=True)
"""False in the first run of a checkpointed function."""


class StopForward(Exception):
    """Aborts a forward pass once the last required layer has been captured."""


def _to_non_inference_tensor(value: Any) -> Any:
    """Return an alias of an inference tensor that autograd can save. Any other value is returned unchanged."""
    if not (isinstance(value, Tensor) and value.is_inference()):
        return value
    return torch.empty(0, dtype=value.dtype, device=value.device).set_(value)  # type: ignore[call-overload]


def _to_saveable_weight(weight: Any) -> Any:
    """A weight cast for one call can be in a buffer that the next layer overwrites before backward reads it.

    Such a buffer predates this pass, was filled in place, or is not PyTorch's memory. A parameter and the result of a
    dequantization or a dtype conversion are none of these.
    """
    may_be_overwritten = (
        type(weight) is Tensor
        and _saves_tensors.get()
        and (weight.is_inference() or weight._version > 0 or not weight.untyped_storage().resizable())
    )
    return weight.clone() if may_be_overwritten else _to_non_inference_tensor(weight)


class _InferenceTensorMode(TorchFunctionMode):
    """This runs at every tensor operation and attribute access, so the common cases return first."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if type(func) is MethodWrapperType:  # an attribute
            return func(*args)
        kwargs = kwargs or {}
        if func in PASS_THROUGH_FUNCTIONS:
            return func(*args, **kwargs)
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor) and value.requires_grad:
                break
        else:
            return func(*args, **kwargs)
        if not torch.is_grad_enabled():
            return func(*args, **kwargs)
        if func in PROJECTIONS and len(args) > 1:  # Backward reads only the weight, and not the bias.
            return func(_to_non_inference_tensor(args[0]), _to_saveable_weight(args[1]), *args[2:], **kwargs)
        convert = _to_saveable_weight if func in NORMALIZATIONS or func in PROJECTIONS else _to_non_inference_tensor
        if func is F.layer_norm and _saves_tensors.get():
            # Advanced-ControlNet and ComfyUI 0.30's Flux then add to its input in place.
            args = (args[0].clone(), *args[1:])
        if kwargs:
            kwargs = {name: convert(value) for name, value in kwargs.items()}
        return func(*map(_to_non_inference_tensor, args[:1]), *map(convert, args[1:]), **kwargs)


def allow_inference_tensors() -> TorchFunctionMode:
    """Return a context manager for a forward pass, under which autograd can save the model's weights."""
    return _InferenceTensorMode()


def run_with_checkpointing(function: Callable[..., Any], *args: Tensor) -> Any:
    """Return `function(*args)` without saving its activations. Backward calls it again."""

    @contextmanager
    def skip_saved_copies() -> Iterator[None]:
        token = _saves_tensors.set(False)
        try:
            yield
        finally:
            _saves_tensors.reset(token)

    return checkpoint(
        function, *args, use_reentrant=False, context_fn=lambda: (skip_saved_copies(), allow_inference_tensors())
    )


def bypass_output_caches(options: Options) -> Options:
    """Return transformer options under which the network always runs, and no cache records the pass."""
    wrappers = options["wrappers"]
    others = {
        key: entries
        for key, entries in wrappers.get(WrappersMP.DIFFUSION_MODEL, {}).items()
        if key not in CACHE_WRAPPER_KEYS
    }
    return {**options, "wrappers": {**wrappers, WrappersMP.DIFFUSION_MODEL: others}}


@contextmanager
def enable_backward(quantized_layers: Sequence[nn.Module]) -> Iterator[None]:
    """Enclose a forward pass and its backward pass. The forward pass also needs `allow_inference_tensors`."""
    overrides = ExitStack()

    def install_overrides() -> None:
        unpatched_layers = [layer for layer in quantized_layers if getattr(layer, "weight_function", None) == []]
        overrides.enter_context(
            override_for_backward(_compute_differentiable_attention, _emulate_flash_attention, unpatched_layers)
        )
        overrides.enter_context(wrap_model_loading(run_outside_gradient_pass))

    def run_outside_gradient_pass(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A ControlNet encodes its image in its first pass. That reloads models, and sets their weight functions."""
        overrides.close()
        with torch.inference_mode():
            result = function(*args, **kwargs)
        install_overrides()
        return result

    # Backward casts weights when it recomputes a layer, and ComfyUI does that only on this thread.
    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False), overrides:
        install_overrides()
        yield


@attention.wrap_attn
def _compute_differentiable_attention(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run PyTorch's attention in `attn_precision`, which `attention_pytorch` ignores and SD 2.1 needs.

    `wrap_attn` converts ComfyUI's argument types to tensors.
    """
    dtype = attention.get_attn_precision(kwargs.get("attn_precision"), q.dtype) or q.dtype
    return attention.attention_pytorch(q.to(dtype), k.to(dtype), v.to(dtype), *args, **kwargs).to(q.dtype)


def _emulate_flash_attention(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
    """The inputs and the output are (batch, tokens, heads, head_dim)."""
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def is_quantized(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return weight is not None and (weight.element_size() == 1 or getattr(module, "layout_type", None) is not None)


def list_quantized_layers(model: nn.Module) -> list[nn.Module]:
    """For `enable_backward`. This visits every module, so call it once per run."""
    return [layer for layer in model.modules() if is_quantized(layer)]
