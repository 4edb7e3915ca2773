"""Every assignment that the pack makes to ComfyUI's modules, classes and layers.

The permanent patches are post-hooks on four functions that have no extension point. The others last for one `with`
block. docs/compatibility.md gives the reason for each, and test_api_contract.py tests what each relies on.
"""

import functools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import comfy.model_management
import comfy.model_prefetch
import comfy.sampler_helpers
import comfy.sd
import comfy_kitchen
import nodes
from comfy.ldm.modules import attention
from comfy.ldm.modules.diffusionmodules import mmdit
from comfy_kitchen.backends.eager import rope

from . import keys

REGISTRY_ATTRIBUTE = "_layout_control_post_hooks"
"""A dictionary from function name to hook. It is stored on the patched owner, so it survives a reload of the pack."""


class PatchTarget(NamedTuple):
    owner: Any
    name: str
    parameter_names: tuple[str, ...]
    """The leading parameters in ComfyUI's signature. Another pack's wrapper may hide that signature behind `*args`."""


PREPARE_MODEL_PATCHER = PatchTarget(comfy.sampler_helpers, "prepare_model_patcher", ("model", "conds", "model_options"))
CLIP_ENCODE = PatchTarget(comfy.sd.CLIP, "encode_from_tokens_scheduled", ("self", "tokens"))
CONDITIONING_CONCAT = PatchTarget(nodes.ConditioningConcat, "concat", ("self", "conditioning_to", "conditioning_from"))
CONDITIONING_AVERAGE = PatchTarget(
    nodes.ConditioningAverage,
    "addWeighted",
    ("self", "conditioning_to", "conditioning_from", "conditioning_to_strength"),
)


def install_post_hook(target: PatchTarget, hook: Callable[..., None]) -> None:
    """Call `hook(result, *arguments)` after each call of `target`, with one argument per name in `parameter_names`.

    A second installation replaces the hook and adds no wrapper. An exception in the hook propagates only if the call's
    arguments contain a layout.
    """
    owner, name, parameter_names = target
    if (original := getattr(owner, name, None)) is None:
        logging.warning("Layout Control: this ComfyUI has no %s.%s. Update Layout Control.", owner.__name__, name)
        return
    hooks = vars(owner).get(REGISTRY_ATTRIBUTE, {})

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        arguments = dict(zip(parameter_names, args, strict=False)) | kwargs
        try:
            hooks[name](result, *(arguments[parameter] for parameter in parameter_names))
        except Exception:
            if _contains_layout(arguments):
                raise
            logging.debug("Layout Control: skipped the post-hook of %s.", name, exc_info=True)
        return result

    if name not in hooks:
        setattr(owner, REGISTRY_ATTRIBUTE, hooks)
        setattr(owner, name, wrapper)
    hooks[name] = hook


def has_post_hook(target: PatchTarget) -> bool:
    return target.name in vars(target.owner).get(REGISTRY_ATTRIBUTE, {})


def _contains_layout(value: Any) -> bool:
    if isinstance(value, dict):
        return keys.LAYOUT in value or any(map(_contains_layout, value.values()))
    return isinstance(value, (list, tuple)) and any(map(_contains_layout, value))


@contextmanager
def _override_attributes(overrides: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Set each (owner, name, value) for the duration of the block."""
    with ExitStack() as stack:
        for owner, name, value in overrides:
            if name in vars(owner):
                stack.callback(setattr, owner, name, vars(owner)[name])
            else:
                stack.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield


@functools.lru_cache(maxsize=1)
def _list_attention_imports(loaded_module_count: int) -> list[tuple[ModuleType, str]]:
    """Each model's module imports ComfyUI's attention functions by name. The argument is only the cache key."""
    return [
        (module, name)
        for module_name, module in list(sys.modules.items())
        if module_name.startswith("comfy.ldm.")
        for name in ("optimized_attention", "optimized_attention_masked")
        if name in vars(module)
    ]


def override_for_backward(
    attention_function: Callable[..., Any], flash_function: Callable[..., Any], quantized_layers: Iterable[Any]
) -> AbstractContextManager[None]:
    """Make ComfyUI use only operators that have a backward pass."""
    return _override_attributes(
        [
            # ComfyUI then skips its inference-only kernels, including an attention kernel that the checkpoint selects.
            (comfy.model_management, "in_training", True),
            # ControlNet and GLIGEN pass no transformer options, so `optimized_attention_override` would miss them.
            *((module, name, attention_function) for module, name in _list_attention_imports(len(sys.modules))),
            # Anima calls this fused kernel even with `in_training`.
            (comfy_kitchen, "rms_rope_split_half", rope.rms_rope_split_half),
            # A pass that stops early would leave a block's weights marked as prefetched, in a buffer that is reused.
            (comfy.model_prefetch, "make_prefetch_queue", lambda *_: None),
            # The memory compiler reuses a block's allocations, which backward reads.
            (comfy.model_prefetch, "malloc_graph_enabled", lambda _: False),
            # SD3 checkpoints a block that has a replacement patch, and would recompute it on inference tensors.
            (mmdit, "block_mixing", functools.partial(mmdit.block_mixing, use_checkpoint=False)),
            # IPAdapter imports the selected back end by name, and `attention_flash` looks this up at each call.
            (attention, "flash_attn_wrapper", flash_function),
            # A layer with a weight function multiplies in full precision. The fp8 product has no backward.
            *((layer, "weight_function", [lambda weight: weight]) for layer in quantized_layers),
        ]
    )


def _wrap_functions(targets: Iterable[tuple[Any, str]], wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Make each (owner, name) call `wrapper(original_function, *args, **kwargs)`."""

    def bind_wrapper(original_function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: wrapper(original_function, *args, **kwargs)

    return _override_attributes([(owner, name, bind_wrapper(getattr(owner, name))) for owner, name in targets])


def wrap_module_calls(module_types: Iterable[type], wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    return _wrap_functions(((module_type, "__call__") for module_type in module_types), wrapper)


def wrap_model_loading(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    return _wrap_functions([(comfy.model_management, "load_models_gpu"), (comfy.sd.VAE, "encode")], wrapper)


def force_module_calls(layers: Iterable[Any]) -> AbstractContextManager[None]:
    """Make ComfyUI call each layer, and so its hooks, where it would pass the layer's weight to a fused function."""
    return _override_attributes((layer, "comfy_force_forward", True) for layer in layers)


def override_attention_kernels(kernels: dict[Any, Callable[..., Any]]) -> AbstractContextManager[None]:
    """`kernels` maps each layer's `ComfyAttention` to the function that the layer is to call."""
    return _override_attributes((selector, "function", kernel) for selector, kernel in kernels.items())
