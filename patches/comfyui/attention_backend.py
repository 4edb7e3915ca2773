"""Calls and intercepts the attention backend that the user or the checkpoint selected."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import comfy.model_management
import torch
import torch.nn.functional as F
from comfy.ldm.modules import attention
from einops import rearrange
from torch import Tensor, nn

from .monkeypatches import override_attention_kernels
from .wrappers import Options

DENSE_KERNELS = ("comfy_kitchen_int8",)
"""The kernels that a checkpoint can select and that accept any number of keys. The sparse ones need one per query."""
HEAD_DIM_MULTIPLE = 8


class AttentionFn(Protocol):
    """Maps (batch, heads, tokens, head_dim) to (batch, tokens, heads * head_dim). `bias` is added to the logits."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor: ...


def bind_attention_backend(
    backend: Callable[..., Tensor], override: Callable[..., Tensor] | None, **kwargs: Any
) -> AttentionFn:
    """Return an `AttentionFn` that calls `backend` with `kwargs`, through another node's `override` if there is one."""

    def compute_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        # Flash attention takes no mask, and logs a warning at every call that has one.
        needs_fallback = bias is not None and backend.__name__ == "attention_flash"
        function = attention.attention_pytorch if needs_fallback else backend
        arguments = {**kwargs, "mask": bias, "skip_reshape": True}
        if override:
            return override(function, q, k, v, q.shape[1], **arguments)
        return function(q, k, v, q.shape[1], **arguments)

    return compute_attention


def get_kernel_selectors(network: nn.Module) -> list[Any]:
    """Return the `ComfyAttention` objects through which a checkpoint selects a kernel for each attention layer."""
    return [module.comfy_attention for module in network.modules() if hasattr(module, "comfy_attention")]


def select_kernel(selector: Any | None) -> Callable[..., Tensor]:
    """Return the attention function that ComfyUI would call for a layer with this `ComfyAttention`."""
    kernel, default = getattr(selector, "function", None), attention.optimized_attention
    if selector is None or kernel is None or comfy.model_management.in_training:
        return default
    is_dense = selector.method in DENSE_KERNELS

    def call_kernel(q: Tensor, k: Tensor, *args: Any, mask: Tensor | None = None, **kwargs: Any) -> Tensor:
        # A sparse kernel handles a mask by calling PyTorch's attention.
        is_supported = is_dense or mask is not None or q.shape == k.shape
        return (kernel if is_supported else default)(q, k, *args, mask=mask, **kwargs)

    return call_kernel


@contextmanager
def intercept_attention(
    selectors: Sequence[Any], options: Options, override: Callable[..., Tensor]
) -> Iterator[Options]:
    """Yield transformer options under which every attention call goes to `override(backend, q, k, v, heads, ...)`.

    ComfyUI gives `optimized_attention_override` only the default backend. If the checkpoint selects kernels and no
    other override has precedence over them, `override` is installed as each layer's kernel instead.
    """
    has_kernels = any(selector.function for selector in selectors) and not comfy.model_management.in_training
    if "optimized_attention_override" in options or not has_kernels:
        yield {**options, "optimized_attention_override": override}
        return
    kernels = {selector: attention.wrap_attn(partial(override, select_kernel(selector))) for selector in selectors}
    with override_attention_kernels(kernels):
        yield options


def split_heads(tokens: Tensor, head_count: int) -> Tensor:
    """Return (batch, heads, tokens, head_dim) from (batch, tokens, ...)."""
    return rearrange(tokens.flatten(2), "b n (h d) -> b h n d", h=head_count)


def attend_and_sum(q: Tensor, k: Tensor, v: Tensor, indicators: Tensor) -> tuple[Tensor, Tensor]:
    """Return the attention output, and each query's total attention to each row of `indicators`, (sets, keys).

    The indicators are further values of one fused attention call, so no (queries, keys) matrix is allocated. The other
    tensors are (batch, heads, tokens, channels).
    """
    head_dim, widths = q.shape[-1], [v.shape[-1], len(indicators)]
    v = torch.cat([v, indicators.T.to(q).expand(*k.shape[:3], -1)], -1)
    # PyTorch's fused kernels require q, k and v to have one head dimension, which is a multiple of 8.
    padded_dim = math.ceil(max(head_dim, sum(widths)) / HEAD_DIM_MULTIPLE) * HEAD_DIM_MULTIPLE
    q, k, v = (F.pad(tensor, (0, padded_dim - tensor.shape[-1])).contiguous() for tensor in (q, k, v))
    output = F.scaled_dot_product_attention(q, k, v, scale=head_dim**-0.5)
    return output[..., : widths[0]], output[..., widths[0] : sum(widths)]


def sum_attention(q: Tensor, k: Tensor, indicators: Tensor) -> Tensor:
    """Return only the sums of `attend_and_sum`, (batch, heads, queries, sets)."""
    return attend_and_sum(q, k, k.detach()[..., :0], indicators)[1]


def compute_logits(q: Tensor, k: Tensor) -> Tensor:
    """Return the scaled logits, (batch, heads, queries, keys), in float32."""
    return q.float() @ (k.float().mT * k.shape[-1] ** -0.5)
