"""Adds wrappers and patches to ComfyUI's options. Every function returns a copy and leaves its argument unchanged."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from comfy.model_base import BaseModel
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch import Tensor

type Options = dict[str, Any]
"""ComfyUI's `model_options`, or the `transformer_options` in them."""


class ModelCall(NamedTuple):
    """The arguments of `BaseModel.apply_model`, which are the same for every model family."""

    x: Tensor
    sigma: Tensor
    concat: Tensor | None
    context: Tensor
    control: dict[str, list[Tensor]] | None
    options: Options
    """The transformer options."""
    extras: dict[str, Any]
    """The keyword arguments."""


type ApplyModelFn = Callable[[ModelCall], Tensor]
type ApplyModelWrapper = Callable[[BaseModel, ModelCall, ApplyModelFn], Tensor]
"""Takes the model, the call, and the function that runs the inner wrappers and the model."""


def add_wrapper(options: Options, wrapper_type: str, key: str, wrapper: Callable[..., Any]) -> Options:
    """Replace any wrapper with this `key`. `wrapper` runs innermost, so it receives every other node's changes."""
    wrappers = options.get("wrappers", {})
    others = {name: entries for name, entries in wrappers.get(wrapper_type, {}).items() if name != key}
    return {**options, "wrappers": {**wrappers, wrapper_type: {**others, key: [wrapper]}}}


def add_apply_model_wrapper(model_options: Mapping[str, Any], key: str, wrapper: ApplyModelWrapper) -> Options:
    def run_wrapper(executor: WrapperExecutor, *args: Any, **extras: Any) -> Tensor:
        call = ModelCall._make((*args, extras))
        return wrapper(executor.class_obj, call, lambda call: executor(*call[:-1], **call.extras))

    options = add_wrapper(model_options.get("transformer_options", {}), WrappersMP.APPLY_MODEL, key, run_wrapper)
    return {**model_options, "transformer_options": options}


def add_patch(options: Options, name: str, patch: Callable[..., Any]) -> Options:
    patches = options.get("patches", {})
    return {**options, "patches": {**patches, name: [*patches.get(name, ()), patch]}}
